"""Reads samples from object stores and web servers: one ranged request for each, all of a call's in flight at once."""

import time

import numpy as np

from feedline.errors import DataError
from feedline_server.data.storage.retries import StoreError
from feedline_server.data.storage.stores import urls
from feedline_server.data.storage.stores.store import Read
from feedline_server.graph.context import MismatchError
from feedline_server.graph.ragged import Ragged
from feedline_server.ops.readers.fetch.local_files import LocalFiles, resized, unreadable


class RemoteFiles(LocalFiles):
    """A Source for a listing with URLs in it, or under one. Local files and cached copies are left to LocalFiles."""

    def read(
        self,
        indices: np.ndarray,
        copies: np.ndarray,
        contents: Ragged,
        rows: slice | np.ndarray,
        leads: np.ndarray | None = None,
        seen: np.ndarray | None = None,
        found: np.ndarray | None = None,
    ) -> float:
        numbers, entries = np.arange(len(indices))[rows].tolist(), indices[rows]
        starts = np.zeros_like(entries)
        if packing := self._listing.packing:
            entries, starts = packing.file[entries], packing.offsets[entries]
        reads: dict[int, Read] = {}
        local: list[int] = []
        memory, offsets, counts = contents.data.data, contents.starts[rows].tolist(), contents.counts[rows].tolist()
        wanted = zip(numbers, entries.tolist(), starts.tolist(), offsets, counts, copies[rows].tolist(), strict=True)
        for row, entry, start, offset, count, copy in wanted:
            if not (url := not copy and self._url(row, entry)):
                local.append(row)
            elif leads is None:
                reads[row] = Read(url, start, memory[offset : offset + count])
            else:  # the lead comes in the same request
                lead = min(start, leads.shape[1])
                reads[row] = Read(url, start - lead, np.empty(lead + count, np.uint8).data)
        waited = super().read(indices, copies, contents, np.array(local), leads, seen, found) if local else 0.0
        if not reads:
            return waited
        began = time.perf_counter()
        self._roots.stores.fetch(list(reads.values()))
        waited += time.perf_counter() - began
        self._check(reads, dict(zip(numbers, self._files.sizes[entries].tolist(), strict=True)))
        if seen is not None:
            seen[list(reads)] = [read.status for read in reads.values()]
        if leads is not None:
            for row, read in reads.items():
                lead = len(read.target) - len(contents[row])
                leads[row, leads.shape[1] - lead :], contents[row][:] = read.target[:lead], read.target[lead:]
        return waited

    def _url(self, row: int, entry: int) -> str | None:
        # Resolved for each read, since the worker that made the listing may have had other roots.
        try:
            path = self._roots.join(self._folder, self._files.name(entry))
            return self._roots.resolve(path) if urls.is_url(path) else None
        except DataError as error:
            raise MismatchError(row, str(error)) from None

    def _check(self, reads: dict[int, Read], file_sizes: dict[int, int]) -> None:
        # A failure of the store first: it ends the other reads' retries, whose errors must not pass for bad samples.
        for row, read in reads.items():
            if isinstance(read.error, StoreError):
                raise unreadable(row, read.url, read.error)
        for row, read in reads.items():
            if read.error:
                raise unreadable(row, read.url, read.error)
            listed = file_sizes[row]
            if read.status.size != listed or read.start + len(read.target) > listed:
                raise MismatchError(row, resized(read.url, listed, read.status.size))
