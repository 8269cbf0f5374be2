"""Chooses what fetches a listing's bytes, and checks that they are the ones that were listed."""

import re
from collections.abc import Callable
from typing import Protocol

import numpy as np

from feedline_server.data.formats.tfrecord.crc32c import link_crc32c
from feedline_server.data.formats.webdataset.tar import LEAD
from feedline_server.data.listing.listing import Listing
from feedline_server.data.storage.roots import Roots
from feedline_server.data.storage.stores import urls
from feedline_server.graph.context import MismatchError
from feedline_server.graph.ragged import Ragged
from feedline_server.ops.readers.fetch.checksums import first_wrong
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


def storage_for(folder: str, files: Listing) -> type[LocalFiles | RemoteFiles]:
    """A Source that checks what storage says of a file, but not its bytes."""
    return RemoteFiles if urls.is_url(folder) or re.search(b"://", files.names.data) else LocalFiles


def source_for(roots: Roots, folder: str, listing: Listing, headers: HeaderCheck | None = None) -> Source:
    """Relative paths start at `folder`, which has been resolved."""
    return _Checked(roots, folder, listing, headers)


class _Checked:
    def __init__(self, roots: Roots, folder: str, listing: Listing, headers: HeaderCheck | None) -> None:
        self._folder, self._listing = folder, listing
        self._storage = storage_for(folder, listing.files)(roots, folder, listing)
        self._checks = checks = listing.checks
        self._headers = None if checks and checks.is_whole else headers
        if checks and checks.span:
            link_crc32c()

    def read(self, indices: np.ndarray, copies: np.ndarray, contents: Ragged, rows: slice) -> float:
        leads = np.empty((len(indices), LEAD), np.uint8) if self._headers else None
        waited = self._storage.read(indices, copies, contents, rows, leads)
        samples, addresses, sizes = indices[rows], contents.addresses[rows], contents.counts[rows]
        if self._headers and leads is not None:
            wrong = self._headers(samples, addresses, sizes * (copies[rows] == 0), leads[rows])
            self._refuse(indices, rows, wrong, "another member lies in the sample's place")
        if self._checks and self._checks.span:
            wrong = first_wrong(self._checks.sums[0], self._checks.span, samples, copies[rows], addresses, sizes)
            self._refuse(indices, rows, wrong, "the sample's bytes differ")
        return waited

    def _refuse(self, indices: np.ndarray, rows: slice, wrong: int, how: str) -> None:
        if wrong >= 0:
            index = indices[row := rows.start + wrong]
            path = Roots.join(self._folder, self._listing.container(index) or self._listing.name(index))
            raise MismatchError(row, changed(path, how))
