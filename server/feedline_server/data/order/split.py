"""Which side of a `split` a sample is on. A change would move samples between sides, so golden tests freeze this.

A sample has a key, which is a hash of what names it, and the key gives it one of a million places.
"""

import itertools
import os
import re
import unicodedata
from collections.abc import Sequence
from urllib.parse import unquote

import numpy as np

from feedline.errors import DataError
from feedline_server.data.listing.rows import take_ragged
from feedline_server.data.order import rng
from feedline_server.native.compiling import cached_jit, jit

PLACES = 1_000_000
_SEED = np.uint64(0x73706C6974)
_SLASH, _BACKSLASH, _DOT, _PERCENT, _ZERO, _NINE = b"/\\.%09"
_LONGEST_EXTENSION = 5
_WEB_ADDRESS = re.compile(r"(?<![^\0])https?://[^\0]*")
_ALL_PARTS = 1 << 30
# One name may be in a few folders, or have its share of the paths among so many names. `_dealt` lets fewer numbers do.
_FEW_FOLDERS, _LEAST_NAMES, _LEAST_NUMBERED_NAMES = 10, 100, 8


def places_of(bounds: Sequence[float]) -> tuple[int, int]:
    """The same for a bound in single precision as in double, and for 0.1 + 0.2 as for 0.3."""
    start, end = (round(float(np.float32(bound)) * PLACES) for bound in bounds)
    return start, end


def is_within(keys: np.ndarray, places: tuple[int, int]) -> np.ndarray:
    own = keys % np.uint64(PLACES)
    return (own >= places[0]) & (own < places[1])


def rows_within(keys: np.ndarray, bounds: Sequence[float], things: str, hashed: str) -> np.ndarray:
    """Refuses to choose none. `things` says what has the keys, and `hashed` what those were made of."""
    rows = np.flatnonzero(is_within(keys, places_of(bounds)))
    if not len(rows):
        names = len(np.unique(keys))
        together = f", and they have only {names:,} different ones" * (names < len(keys))
        raise DataError(
            f"split={tuple(bounds)} chooses none of the {len(keys):,} {things}. It goes by a hash of "
            f"{hashed}{together}. Widen the range, or name the samples with 'indices'."
        )
    return rows


def path_keys(names: np.ndarray, ends: np.ndarray, parts: int | None, has_extension: bool = True) -> np.ndarray:
    """By the last `parts` of each path, or else by the file's own name.

    Only a path's end is the same wherever the data set lies and whichever folder a reader starts from. An extension is
    left out, so that 1.jpg goes with 1.png.
    """
    names, ends = _plain(names, ends)
    if parts is None:
        parts = 1
        _refuse_common_names(names, ends, has_extension)
    keys, found, _ = _hash_paths(names, ends, parts, has_extension)
    if parts > 1 and (is_short := found < parts).any():
        raise DataError(
            f"'split' goes by the last {parts} parts of a path, and {_name(names, ends, is_short.argmax())} has fewer. "
            "Start the paths from a folder further up, or give a lower 'split_parts'."
        )
    return keys


def _refuse_common_names(names: np.ndarray, ends: np.ndarray, has_extension: bool) -> None:
    """They would give uneven shares. To take folders in unasked would move every sample once other names have come."""
    paths = np.unique(_hash_paths(names, ends, _ALL_PARTS, has_extension)[0], return_index=True)[1]
    fault = ""
    for parts in itertools.count(1):
        keys, _, is_numbered = (one[paths] for one in _hash_paths(names, ends, parts, has_extension))
        _, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
        most_numbered = max(_FEW_FOLDERS, len(paths) // _LEAST_NUMBERED_NAMES)
        most_others = max(min(_FEW_FOLDERS, len(counts)), len(paths) // _LEAST_NAMES)
        if not (is_common := counts > np.where(is_numbered[firsts], most_numbered, most_others)).any():
            break
        if not fault:
            worst = (counts * is_common).argmax()
            example = _name(names, ends, paths[firsts[worst]])
            fault = f"{counts[worst]:,} of the {len(paths):,} paths end as {example} does"
    if fault:
        raise DataError(
            f"'split' goes by a file's own name, and {fault}, so they would all be on one side. Give "
            f"split_parts={parts} to every reader that splits this data set, so that folders count too."
        )


def whole_keys(names: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """For names that are no paths of files."""
    return _hash_paths(*_plain(names, ends), _ALL_PARTS, False)[0]


def folder_keys(names: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """By the folder alone, for paths such as "video/frame.jpg"."""
    slashes = np.flatnonzero(names == _SLASH)
    return whole_keys(*take_ragged(names, np.stack([slashes, ends], 1).ravel(), 2 * np.arange(len(ends))))


def record_keys(paths: Sequence[str], file: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """For samples that have only a number in one of these files. A shard's "-of-00128" changes as others are added."""
    names = [os.fsencode(re.sub(r"-of-[0-9]+", "", path)) for path in paths]
    ends = np.cumsum(list(map(len, names)), dtype=np.int64)
    return rng.derive(path_keys(np.frombuffer(b"".join(names), np.uint8), ends, 1, False)[file], numbers)


def number_keys(numbers: np.ndarray) -> np.ndarray:
    return rng.derive(np.full(len(numbers), _SEED), numbers)


def _name(names: np.ndarray, ends: np.ndarray, row: int | np.integer) -> str:
    return os.fsdecode(names[ends[row - 1] if row else 0 : ends[row]].tobytes())


def _plain(names: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Without a web address's escapes, and with accents in one form, since a copy through macOS may have the other."""
    if len(names) and (names.max() > 127 or _PERCENT in names):
        text = np.insert(names, ends, 0).tobytes().decode(errors="surrogateescape")
        text = _WEB_ADDRESS.sub(lambda url: unquote(url[0].partition(":")[2], errors="surrogateescape"), text)
        joined = np.frombuffer(unicodedata.normalize("NFC", text).encode(errors="surrogateescape"), np.uint8)
        # A database's key may hold zeros itself, and is then no text.
        if len(zeros := np.flatnonzero(joined == 0)) == len(ends):
            names, ends = joined[joined != 0], zeros - np.arange(len(ends))
    return np.require(names, requirements="W"), np.require(ends, requirements="W")


@cached_jit(nogil=True)
def _hash_paths(
    names: np.ndarray, ends: np.ndarray, parts: int, has_extension: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each one's key, how many of the parts it has, and whether its own name ends in a digit."""
    keys, found, is_numbered = (
        np.empty(len(ends), np.uint64),
        np.zeros(len(ends), np.int32),
        np.zeros(len(ends), np.bool_),
    )
    for i in range(len(ends)):
        first, end = ends[i - 1] if i else 0, ends[i]
        key, digit, ups = _SEED, 0, 0
        while end > first and found[i] < parts:
            start = end
            while start > first and names[start - 1] != _SLASH and names[start - 1] != _BACKSLASH:
                start -= 1
            part, end = names[start:end], start - 1
            if len(part) == 0 or (len(part) <= 2 and part[0] == _DOT and part[-1] == _DOT):
                ups += len(part) == 2
            elif ups:
                ups -= 1
            else:
                if not found[i]:
                    part = _without_extension(part) if has_extension else part
                    if _ZERO <= part[-1] <= _NINE:
                        is_numbered[i], digit, part = True, part[-1] - _ZERO, part[:-1]
                for byte in part:
                    key = rng.hashed(key, byte)
                key = rng.hashed(key, _SLASH)
                found[i] += 1
        keys[i] = _dealt(key, digit) if is_numbered[i] else key
    return keys, found, is_numbered


@jit()
def _dealt(key: np.uint64, digit: int) -> np.uint64:
    """Ten names that differ in their last digit get a tenth of the places each.

    So shares are even also where many folders number their files alike, and there are few names.
    """
    own, places, tenth = rng.hashed(key, digit) >> np.uint64(1), np.uint64(PLACES), np.uint64(PLACES // 10)
    turn = (key % np.uint64(10) + np.uint64(3 * digit)) % np.uint64(10)
    return own - own % places + turn * tenth + own % tenth


@jit()
def _without_extension(name: np.ndarray) -> np.ndarray:
    """Digits alone are none, as in the IM.0001 of a scanner."""
    has_letter = False
    for at in range(len(name) - 1, max(len(name) - 2 - _LONGEST_EXTENSION, 0), -1):
        if name[at] == _DOT and has_letter:
            return name[:at]
        if name[at] == _DOT:
            break
        has_letter |= not _ZERO <= name[at] <= _NINE
    return name
