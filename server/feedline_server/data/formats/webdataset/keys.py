"""Decides which sample and which extension each member of a tar file belongs to.

A key is a member's path up to the first dot of its last part. Members with one key form a sample wherever they lie,
since `tar` packs a folder in the order of its directory. A key starts another sample only when it comes back, after
other keys, with a wanted extension that it has already had. Samples are numbered as they first appear.
"""

import os
import re
from collections.abc import Sequence

import numpy as np

from feedline_server.data.formats.webdataset.tar import Members
from feedline_server.native.compiling import cached_jit, jit

MAX_EXTENSIONS = 63

_SLASH, _DOT, _UPPER_A, _UPPER_Z = b"/.AZ"
_MACOS_FOLDER = np.frombuffer(b"__MACOSX/", np.uint8)
_FNV_PRIME = 0x100000001B3

_inner = jit()


class Keys:
    """`extensions` are the wanted ones, in lower case unless `case_sensitive`."""

    def __init__(self, extensions: Sequence[bytes], case_sensitive: bool) -> None:
        self._wanted = joined(extensions)
        self._folds_case = not case_sensitive
        self.count = 0
        self._text = np.zeros(0, np.uint8)
        self._bounds = np.zeros(1, np.int64)
        self._seen = np.zeros(0, np.int64)  # for each sample, a bit for each wanted extension
        self._slots = np.zeros(0, np.int32)  # a hash table of each key's latest sample
        self._neighbours = np.array([-1, 0])  # the last member's sample, and the extensions since the key changed
        self._repeats = [np.zeros((0, 2), np.int64)]

    def add(self, members: Members) -> tuple[np.ndarray, np.ndarray]:
        """For each member, its sample and the number of its extension. The second is -1 if it is not wanted."""
        most = self.count + len(members.table)
        self._text.resize(self._bounds[self.count] + len(members.text), refcheck=False)
        self._bounds.resize(most + 1, refcheck=False)
        self._seen.resize(most, refcheck=False)
        if must_hash := 2 * most > len(self._slots):
            self._slots = np.full(1 << (2 * most).bit_length(), -1, np.int32)
        results = np.full((3, len(members.table)), -1)
        table = self._text, self._bounds, self._slots, self._seen
        wanted = *self._wanted, self._folds_case
        self.count = _assign(*members, *wanted, *table, self.count, must_hash, self._neighbours, results)
        samples, extensions, earlier = results
        self._repeats.append(np.stack([earlier, samples], 1)[earlier >= 0])
        return samples, extensions

    def name(self, sample: int) -> str:
        return os.fsdecode(self._text[self._bounds[sample] : self._bounds[sample + 1]].tobytes())

    def names(self) -> tuple[np.ndarray, np.ndarray]:
        """The keys one after another, and where each ends."""
        return self._text[: self._bounds[self.count]], self._bounds[1 : self.count + 1]

    def repeats(self) -> tuple[np.ndarray, np.ndarray]:
        """The samples whose key an earlier one has, and whether each lacks an extension of that one."""
        earlier, later = np.concatenate(self._repeats).T
        return later, self._seen[earlier] & ~self._seen[later] != 0


def joined(extensions: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Their bytes one after another, and their bounds."""
    return np.frombuffer(bytearray(b"".join(extensions)), np.uint8), np.cumsum([0, *map(len, extensions)])


def extension_of(name: bytes) -> bytes | None:
    """None for a member that is part of no sample."""
    dot = _first_dot(np.frombuffer(bytearray(name), np.uint8), 0, len(name))
    return name[dot + 1 :] if dot >= 0 else None


def key_of(name: bytes) -> bytes:
    return re.sub(rb"^(\./)+", b"", name).removesuffix(b"." + (extension_of(name) or b""))


@_inner
def is_named(
    text: np.ndarray, start: int, end: int, key: np.ndarray, wanted: np.ndarray, bounds: np.ndarray, folds_case: bool
) -> bool:
    """Whether the member's name text[start:end] has this key, and one of the wanted extensions."""
    start = _after_dots(text, start, end)
    dot = start + len(key)
    if dot >= end or text[dot] != _DOT or not _equal(text, start, dot, key, 0, len(key), False):
        return False
    found = False
    for number in range(len(bounds) - 1):
        found |= _equal(text, dot + 1, end, wanted, bounds[number], bounds[number + 1], folds_case)
    return found


@cached_jit(nogil=True)
def _assign(
    members: np.ndarray,
    text: np.ndarray,
    wanted: np.ndarray,
    wanted_bounds: np.ndarray,
    folds_case: bool,
    keys: np.ndarray,
    bounds: np.ndarray,
    slots: np.ndarray,
    seen: np.ndarray,
    count: int,
    must_hash: bool,
    neighbours: np.ndarray,
    results: np.ndarray,
) -> int:
    if must_hash:
        for old in range(count):
            slots[_slot(keys, bounds, slots, keys, bounds[old], bounds[old + 1])] = old
    for row in range(len(members)):
        end = members[row].body
        start = _after_dots(text, members[row].name, end)
        dot = _first_dot(text, start, end)
        if dot < 0:
            continue
        bit = 0
        for number in range(len(wanted_bounds) - 1):
            if _equal(text, dot + 1, end, wanted, wanted_bounds[number], wanted_bounds[number + 1], folds_case):
                results[1, row], bit = number, 1 << number
        slot = _slot(keys, bounds, slots, text, start, dot)
        sample = slots[slot]
        if sample != neighbours[0] or sample < 0:
            neighbours[1] = 0
        if sample < 0 or seen[sample] & bit & ~neighbours[1]:
            for i in range(dot - start):
                keys[bounds[count] + i] = text[start + i]
            bounds[count + 1] = bounds[count] + dot - start
            results[2, row], slots[slot], sample, count = sample, count, count, count + 1
        seen[sample] |= bit
        results[0, row] = neighbours[0] = sample
        neighbours[1] |= bit
    return count


@cached_jit()
def _first_dot(text: np.ndarray, start: int, end: int) -> int:
    """Where the extension begins, or -1 if there is none or any part of the path is hidden."""
    part, dot = start, -1
    for at in range(start, end):
        if text[at] == _SLASH:
            is_relative = at - part <= 2 and dot == part and text[at - 1] == _DOT  # "." or ".."
            is_macos = at + 1 - part == len(_MACOS_FOLDER)
            for i in range(len(_MACOS_FOLDER)):
                is_macos = is_macos and text[part + i] == _MACOS_FOLDER[i]
            if is_macos or (dot == part and not is_relative):
                return -1
            part, dot = at + 1, -1
        elif text[at] == _DOT and dot < 0:
            dot = at
    return dot if part < dot < end - 1 else -1


@_inner
def _after_dots(text: np.ndarray, start: int, end: int) -> int:
    """Where a name begins, without any "./" before it."""
    while start + 1 < end and text[start] == _DOT and text[start + 1] == _SLASH:
        start += 2
    return start


@_inner
def _slot(keys: np.ndarray, bounds: np.ndarray, slots: np.ndarray, text: np.ndarray, start: int, end: int) -> int:
    """The one that holds this key, or the free one that it should get."""
    mixed = 0
    for at in range(start, end):
        mixed = (mixed ^ text[at]) * _FNV_PRIME
        mixed ^= mixed >> 29
    slot = mixed & (len(slots) - 1)
    while slots[slot] >= 0 and not _equal(text, start, end, keys, bounds[slots[slot]], bounds[slots[slot] + 1], False):
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@_inner
def _equal(text: np.ndarray, at: int, end: int, other: np.ndarray, start: int, stop: int, folds_case: bool) -> bool:
    if end - at != stop - start:
        return False
    for i in range(end - at):
        byte = text[at + i]
        if byte + 32 * (folds_case and _UPPER_A <= byte <= _UPPER_Z) != other[start + i]:
            return False
    return True
