"""Checks that the tar headers before a sample's bytes still name it, where no checksum of all its bytes does."""

import os
import threading

import numpy as np

from feedline.errors import DataError
from feedline_server.data.formats.webdataset import tar
from feedline_server.data.formats.webdataset.keys import extension_of, is_named, joined, key_of
from feedline_server.data.formats.webdataset.samples import INLINE, Request
from feedline_server.data.listing.listing import Listing
from feedline_server.data.listing.shards import Shard, open_shard
from feedline_server.data.storage.roots import Roots
from feedline_server.native.primitives import copy_bytes, native

_NO_MEMBER = -1
# A key and an extension, where their bytes lie, and the name that the headers there seem to give.
_Alias = tuple[bytes, bytes, int, bytes]


class TarHeaders:
    """`located` has the offsets and sizes of each output that is read from the shards, by its place in the request."""

    def __init__(
        self, roots: Roots, listing: Listing, request: Request, located: dict[int, tuple[np.ndarray, np.ndarray]]
    ) -> None:
        self._roots, self._listing, self._request = roots, listing, request
        self._components = {
            place: (*columns, *joined(request.components[place].alternatives), not request.case_sensitive)
            for place, columns in located.items()
        }
        self._scanning = threading.Lock()
        self._aliases: dict[int, set[_Alias]] = {}

    def first_wrong(
        self, run_offsets: np.ndarray, samples: np.ndarray, addresses: np.ndarray, sizes: np.ndarray, leads: np.ndarray
    ) -> int:
        """A HeaderCheck for the runs that begin at `run_offsets`."""
        keys, runs = (self._listing.names, self._listing.name_ends), (samples, run_offsets, addresses, sizes, leads)
        room = _room()
        for place, component in self._components.items():
            row = -1
            while True:
                row, start, end = _first_doubt(*component, *keys, *runs, *room, row + 1)
                if row < 0:
                    break
                sample, name = int(samples[row]), room[1][start:end].tobytes()
                if start == _NO_MEMBER or not self._is_alias(place, sample, int(component[0][sample]), name):
                    return int(row)
        return -1

    def name_at(self, sample: int, offset: int) -> str:
        """Of the member whose bytes begin there. Empty if that is not under the sample's key, as a link's target."""
        assert self._listing.packing
        with open_shard(self._roots, self._listing.files, self._listing.packing.file[sample]) as shard:
            name = _name_before(shard, offset)
        return (
            os.fsdecode(name) if extension_of(name) and key_of(name) == os.fsencode(self._listing.name(sample)) else ""
        )

    def _is_alias(self, place: int, sample: int, offset: int, name: bytes) -> bool:
        """Whether the member of this other name is the sample's all the same. Only the whole shard can tell."""
        assert self._listing.packing
        file = int(self._listing.packing.file[sample])
        with self._scanning:
            if file not in self._aliases:
                try:
                    self._aliases[file] = self._find_aliases(file)
                except DataError:
                    return False
        key, aliases = os.fsencode(self._listing.name(sample)), self._aliases[file]
        return any((key, one, offset, name) in aliases for one in self._request.components[place].alternatives)

    def _find_aliases(self, file: int) -> set[_Alias]:
        """Those of links, and of names that may need more extended headers than a lead holds."""
        links, others = [], []
        with open_shard(self._roots, self._listing.files, file) as shard:
            for members in tar.read_members(shard):
                for member in members.each():
                    if member.kind != tar.FILE and self._request.wants(extension_of(member.name) or b""):
                        links.append(member)
                    elif member.kind == tar.FILE and not tar.fits_in_a_header(member.name):
                        others.append(member)
            pairs = zip(links + others, tar.follow_links(shard, links) + others, strict=True)
            return {self._alias(shard, member.name, target.offset) for member, target in pairs}

    def _alias(self, shard: Shard, name: bytes, offset: int) -> _Alias:
        extension, seen = extension_of(name) or b"", _name_before(shard, offset)
        return key_of(name), extension if self._request.case_sensitive else extension.lower(), offset, seen


def _name_before(shard: Shard, offset: int) -> bytes:
    table, text, window = _room()
    lead = min(offset, tar.LEAD)
    shard.read(offset - lead, window[tar.LEAD - lead : tar.LEAD])
    row = tar.member_after(window, offset, table, text)
    return text[table[row]["name"] : table[row]["body"]].tobytes() if row >= 0 else b""


def _room() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The table, text and window of `tar.member_after`."""
    return np.empty(4, tar.MEMBER), np.empty(2 * tar.LEAD, np.uint8), np.zeros(tar.LEAD + tar.SMALL, np.uint8)


@native
def _first_doubt(
    offsets: np.ndarray,
    sizes: np.ndarray,
    extensions: np.ndarray,
    extension_bounds: np.ndarray,
    folds_case: bool,
    keys: np.ndarray,
    key_ends: np.ndarray,
    samples: np.ndarray,
    run_offsets: np.ndarray,
    run_addresses: np.ndarray,
    run_sizes: np.ndarray,
    leads: np.ndarray,
    table: np.ndarray,
    text: np.ndarray,
    window: np.ndarray,
    first: int,
) -> tuple[int, int, int]:
    """The next row whose component has another name, or -1, and where `text` has it. Or no member of its size."""
    for row in range(first, len(samples)):
        sample = samples[row]
        at, size = offsets[sample] - run_offsets[sample], sizes[sample]
        if size <= INLINE or at < 0 or at + size > run_sizes[row]:
            continue
        before = max(tar.LEAD - at, 0)
        copy_bytes(window.ctypes.data, leads.ctypes.data + (row + 1) * tar.LEAD - before, before)
        copy_bytes(window.ctypes.data + before, run_addresses[row] + max(at - tar.LEAD, 0), tar.LEAD - before)
        found = tar.member_after(window, offsets[sample], table, text)
        if found < 0 or table[found].size != size:
            return row, _NO_MEMBER, _NO_MEMBER
        key = keys[key_ends[sample - 1] if sample else 0 : key_ends[sample]]
        if not is_named(text, table[found].name, table[found].body, key, extensions, extension_bounds, folds_case):
            return row, table[found].name, table[found].body
    return -1, 0, 0
