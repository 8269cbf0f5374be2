"""Reads samples from object stores and web servers: one ranged request for each, all of a call's in flight at once."""

import time

import numpy as np

from feedline.errors import DataError
from feedline_server.data.listing.listing import Listing
from feedline_server.data.storage.retries import StoreError
from feedline_server.data.storage.roots import Roots
from feedline_server.data.storage.status import NO_TIME, follows_contents, kind_of
from feedline_server.data.storage.stores import urls
from feedline_server.data.storage.stores.store import Read
from feedline_server.graph.context import MismatchError
from feedline_server.graph.ragged import Ragged
from feedline_server.ops.readers.fetch.copies import place_of
from feedline_server.ops.readers.fetch.local_files import LocalFiles, changed, resized, unreadable

_ABOUT_COPIES = "If equal copies differ in that, as mirrors may, give the reader checksums=True."


class RemoteFiles:
    """A Source for a listing with URLs in it, or under one. Local files and cached copies go to LocalFiles."""

    def __init__(self, roots: Roots, folder: str, listing: Listing) -> None:
        self._roots = roots
        self._folder = folder
        self._listing = listing
        self._files = listing.files
        self._is_listed_folder = bool(listing.checks and listing.checks.place[1] == place_of(folder)[1])
        self._local = LocalFiles(roots, folder, listing)

    def read(
        self, indices: np.ndarray, copies: np.ndarray, contents: Ragged, rows: slice, leads: np.ndarray | None = None
    ) -> float:
        """As `LocalFiles.read`."""
        entries = indices[rows]
        starts = np.zeros_like(entries)
        if packing := self._listing.packing:
            entries, starts = packing.file[entries], packing.offsets[entries]
        reads: dict[int, Read] = {}
        local: list[int] = []
        memory, offsets, counts = contents.data.data, contents.offsets[rows].tolist(), contents.counts[rows].tolist()
        wanted = zip(entries.tolist(), starts.tolist(), offsets, counts, copies[rows].tolist(), strict=True)
        for row, (entry, start, offset, count, copy) in enumerate(wanted, rows.start):
            if not (url := not copy and self._url(row, entry)):
                local.append(row)
            elif leads is None:
                reads[row] = Read(url, start, memory[offset : offset + count])
            else:  # the lead comes in the same request
                lead = min(start, leads.shape[1])
                reads[row] = Read(url, start - lead, np.empty(lead + count, np.uint8).data)
        waited = self._local.read(indices, copies, contents, np.array(local), leads) if local else 0.0
        if not reads:
            return waited
        began = time.perf_counter()
        self._roots.stores.fetch(list(reads.values()))
        waited += time.perf_counter() - began
        self._check(reads, indices[rows], entries.tolist(), rows.start)
        if leads is not None:
            for row, read in reads.items():
                lead = len(read.target) - counts[row - rows.start]
                leads[row, leads.shape[1] - lead :], contents[row][:] = read.target[:lead], read.target[lead:]
        return waited

    def _url(self, row: int, entry: int) -> str | None:
        # Resolved for each read, since the worker that made the listing may have had other roots.
        try:
            path = self._roots.join(self._folder, self._files.name(entry))
            return self._roots.resolve(path) if urls.is_url(path) else None
        except DataError as error:
            raise MismatchError(row, str(error)) from None

    def _check(self, reads: dict[int, Read], samples: np.ndarray, entries: list[int], first_row: int) -> None:
        # A failure of the store first: it ends the other reads' retries, whose errors must not pass for bad samples.
        for row, read in reads.items():
            if isinstance(read.error, StoreError):
                raise unreadable(row, read.url, read.error)
        is_in_doubt = self._listing.lacks_whole_sums(samples) & bool(self._listing.checks)
        for row, read in reads.items():
            if read.error:
                raise unreadable(row, read.url, read.error)
            listed = int(self._files.sizes[entry := entries[row - first_row]])
            if read.size != listed or read.start + len(read.target) > listed:
                raise MismatchError(row, resized(read.url, listed, read.size))
            if is_in_doubt[row - first_row] and (what := self._difference(entry, read)):
                raise MismatchError(row, f"{changed(read.url, f'it has another {what}')} {_ABOUT_COPIES}")

    def _difference(self, entry: int, read: Read) -> str | None:
        listed = self._files.status(entry)
        if listed.tag and kind_of(listed.tag) == kind_of(read.tag):
            if read.tag == listed.tag:
                return None
            if follows_contents(listed.tag):
                return "ETag or hash"
            what = "ETag"
        elif read.time == listed.time or NO_TIME in (read.time, listed.time):
            return None
        else:
            what = "modification time"
        # Under another URL lies another copy, which has times of its own.
        return what if self._is_listed_folder or urls.is_url(self._files.name(entry)) else None
