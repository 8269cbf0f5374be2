"""Chooses what fetches a listing's bytes, and checks that they are the ones that were listed."""

import re
from collections.abc import Callable
from typing import Protocol

import numpy as np

from feedline_server.data.formats.tfrecord.crc32c import link_crc32c
from feedline_server.data.formats.webdataset.tar import LEAD
from feedline_server.data.listing.listing import Listing
from feedline_server.data.storage.roots import Roots
from feedline_server.data.storage.status import Status, has_hash_of
from feedline_server.data.storage.stores import urls
from feedline_server.graph.context import MismatchError
from feedline_server.graph.ragged import Ragged
from feedline_server.ops.readers.fetch.checksums import first_wrong
from feedline_server.ops.readers.fetch.copies import status_check
from feedline_server.ops.readers.fetch.local_files import LocalFiles, changed
from feedline_server.ops.readers.fetch.remote_files import RemoteFiles

# Given some samples, the addresses and sizes of their runs, and the LEAD bytes before each: the first of them whose
# headers are not the listed ones, or -1.
HeaderCheck = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], int]


class Source(Protocol):
    def read(self, indices: np.ndarray, copies: np.ndarray, contents: Ragged, rows: slice) -> float:
        """Fill `rows` of `contents` with the samples `indices[rows]`. Returns the seconds spent waiting for storage.

        `copies` has the address of each sample's bytes, or 0 if they are not in memory. Many threads call this at once.
        It raises MismatchError for a sample that is missing or has changed, and StorageError if the storage has failed.
        """


def is_remote(folder: str, files: Listing) -> bool:
    """Whether any of the files is in a store or on a web server."""
    return urls.is_url(folder) or bool(re.search(b"://", files.names.data))


def storage_for(folder: str, files: Listing) -> type[LocalFiles]:
    """A Source that checks only a file's size."""
    return RemoteFiles if is_remote(folder, files) else LocalFiles


class CheckedSource:
    """A sample without a checksum is held to its file's status and its headers.

    Where there is room for one, it then gets a checksum, so that a later change of status alone does no harm.
    Relative paths start at `folder`, which has been resolved.
    """

    def __init__(self, roots: Roots, folder: str, listing: Listing, headers: HeaderCheck | None = None) -> None:
        self._folder, self._listing, self._headers = folder, listing, headers
        self._storage = storage_for(folder, listing.files)(roots, folder, listing)
        self._in_doubt, self._why = status_check(roots, folder, listing)
        self._sums = listing.checks.sums if listing.checks else np.zeros((1, len(listing)), np.uint32)
        link_crc32c()

    def read(self, indices: np.ndarray, copies: np.ndarray, contents: Ragged, rows: slice) -> float:
        samples, addresses, sizes = indices[rows], contents.addresses[rows], contents.counts[rows]
        found = np.zeros(len(indices), np.int64) if len(self._sums) else None
        if len(self._sums) and self._sums[0][samples].all():
            waited = self._storage.read(indices, copies, contents, rows, found=found)
        else:
            waited = self._read_without_sums(indices, copies, contents, rows, found)
        if found is not None:
            wrong = first_wrong(self._sums[0], samples, copies[rows], addresses, sizes, found[rows])
            self._refuse(indices, rows, wrong, "the sample's bytes differ")
        return waited

    def _read_without_sums(
        self, indices: np.ndarray, copies: np.ndarray, contents: Ragged, rows: slice, found: np.ndarray | None
    ) -> float:
        leads = np.empty((len(indices), LEAD), np.uint8) if self._headers else None
        seen = np.zeros((len(indices), len(Status._fields)), np.int64)
        waited = self._storage.read(indices, copies, contents, rows, leads, seen, found)
        samples, packing, files = indices[rows], self._listing.packing, self._listing.files
        unproven = contents.counts[rows] * (copies[rows] == 0)
        if len(self._sums):
            unproven[self._sums[0][samples] > 0] = 0
        if self._headers and leads is not None:
            wrong = self._headers(samples, contents.addresses[rows], unproven, leads[rows])
            self._refuse(indices, rows, wrong, "another member lies in the sample's place")
        entries = packing.file[samples] if packing else samples
        doubts = self._in_doubt(files.status(entries), Status(*seen[rows].T))
        for row in np.flatnonzero(doubts & (unproven > 0)).tolist():
            if not has_hash_of(files.status(entries[row]), contents[rows.start + row]):
                self._refuse(indices, rows, row, self._why)
        return waited

    def _refuse(self, indices: np.ndarray, rows: slice, wrong: int, how: str) -> None:
        if wrong >= 0:
            index = indices[row := rows.start + wrong]
            path = Roots.join(self._folder, self._listing.container(index) or self._listing.name(index))
            raise MismatchError(row, changed(path, how))
