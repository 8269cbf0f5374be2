"""Which side of a `split` a sample is on. A change would move samples between sides, so golden tests freeze this.

A sample has a key, which is a hash of what names it, and the key gives it one of a million places.
"""

import os
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from feedline.errors import DataError
from feedline_server.data.listing.rows import take_ragged
from feedline_server.data.order import rng
from feedline_server.native.compiling import cached_jit, jit

PLACES = 1_000_000
_SEED = np.uint64(0x73706C6974)
_SLASH, _BACKSLASH, _DOT, _COLON, _ZERO, _NINE = b"/\\.:09"
_LONGEST_EXTENSION = 5
_FEW_KEYS = 100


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


def name_keys(names: np.ndarray, ends: np.ndarray, has_extension: bool = True) -> np.ndarray:
    """For paths as a listing holds them.

    An extension is left out, so that 1.jpg goes with 1.png. Of a path that is absolute, a URL or starts with "../" only
    the last folder and the name count, since the rest says where the data set is mounted.
    """
    if len(names) and names.max() > 127:  # a copy through macOS may spell accents otherwise
        text = np.insert(names, ends, 0).tobytes().decode(errors="surrogateescape")
        joined = np.frombuffer(unicodedata.normalize("NFC", text).encode(errors="surrogateescape"), np.uint8)
        # A database's key may hold zeros itself, and is then no text.
        if len(zeros := np.flatnonzero(joined == 0)) == len(ends):
            names, ends = joined[joined != 0], zeros - np.arange(len(ends))
    names, ends = np.require(names, requirements="W"), np.require(ends, requirements="W")
    keys = _hash_names(names, ends, has_extension, False)
    # In /data/case_1/t1/scan.npy it is an earlier folder that names the sample, and the split would be one by "t1".
    if len(np.unique(keys[:_FEW_KEYS])) < _FEW_KEYS and (endings := len(np.unique(keys))) < _FEW_KEYS:
        paths = len(np.unique(_hash_names(names, ends, has_extension, True)))
        if paths > 2 * endings:
            raise DataError(
                f"'split' goes by the last folder and the name of an absolute path, and those of {paths:,} paths such "
                f"as {os.fsdecode(names[: ends[0]].tobytes())} come in only {endings} forms. Give paths relative to "
                "the data set's folder, which count whole."
            )
    return keys


def folder_keys(names: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """By the folder alone, for paths such as "video/frame.jpg"."""
    slashes = np.flatnonzero(names == _SLASH)
    folders, folder_ends = take_ragged(names, np.stack([slashes, ends], 1).ravel(), 2 * np.arange(len(ends)))
    return name_keys(folders, folder_ends, has_extension=False)


def text_keys(texts: Sequence[str], has_extension: bool = False) -> np.ndarray:
    """As `name_keys`, for names that no listing holds."""
    encoded = [text.encode(errors="surrogateescape") for text in texts]
    ends = np.cumsum(list(map(len, encoded)), dtype=np.int64)
    return name_keys(np.frombuffer(b"".join(encoded), np.uint8), ends, has_extension)


def record_keys(paths: Sequence[str], file: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """For samples that have only a number in one of these files. A shard's "-of-00128" changes as others are added."""
    names = [re.sub(r"-of-[0-9]+", "", path.rpartition("/")[2]) for path in paths]
    return rng.derive(text_keys(names)[file], numbers)


def number_keys(numbers: np.ndarray) -> np.ndarray:
    return rng.derive(np.full(len(numbers), _SEED), numbers)


@cached_jit(nogil=True)
def _hash_names(names: np.ndarray, ends: np.ndarray, has_extension: bool, with_place: bool) -> np.ndarray:
    keys, room = np.full(len(ends), _SEED), np.empty(0, np.uint8)
    for i in range(len(ends)):
        name = names[ends[i - 1] if i else 0 : ends[i]]
        room = room if len(name) <= len(room) else np.empty(2 * len(name), np.uint8)
        name = _plainly_spelled(name, room)
        name = name if with_place else _without_place(name)
        for byte in _without_extension(name) if has_extension else name:
            keys[i] = rng.hashed(keys[i], byte)
    return keys


@jit()
def _plainly_spelled(name: np.ndarray, room: np.ndarray) -> np.ndarray:
    """A copy in `room`, with single slashes and without "./"."""
    end = start = 0  # of the copy, and of its last part
    for at in range(len(name)):
        if name[at] != _SLASH and name[at] != _BACKSLASH:
            room[end] = name[at]
            end += 1
        elif (end == start and at > 0) or (end == start + 1 and room[start] == _DOT):
            end = start
        else:
            room[end] = _SLASH
            end = start = end + 1
    return room[:end]


@jit()
def _without_place(name: np.ndarray) -> np.ndarray:
    is_placed, last, before = False, -1, -1
    for at in range(len(name)):
        if name[at] == _SLASH:
            if last < 0:
                is_placed = at == 0 or name[at - 1] == _COLON or (at == 2 and name[0] == _DOT and name[1] == _DOT)
            before, last = last, at
    return name[before + 1 :] if is_placed else name


@jit()
def _without_extension(name: np.ndarray) -> np.ndarray:
    """Digits alone are none, as in the IM.0001 of a scanner."""
    has_letter = False
    for at in range(len(name) - 1, max(len(name) - 2 - _LONGEST_EXTENSION, 0), -1):
        if name[at] == _DOT and has_letter:
            return name[:at]
        if name[at] == _DOT or name[at] == _SLASH:
            break
        has_letter |= not _ZERO <= name[at] <= _NINE
    return name
