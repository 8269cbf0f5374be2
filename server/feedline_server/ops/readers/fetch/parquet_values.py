"""Reads values that lie compressed in Parquet and Arrow files.

Runs are fetched by the Source that any packed file has. One that is much larger than its value is a whole page, which
is decompressed once for all threads and kept for its other values.
"""

import ctypes
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

import numpy as np

from feedline_server.data.formats.tables import snappy
from feedline_server.data.formats.tables.pages import decompress
from feedline_server.data.formats.tables.runs import PAGE_CACHE_BYTES, RUN_COLUMNS, SNAPPY
from feedline_server.data.listing.listing import Listing
from feedline_server.graph.context import MismatchError, SampleError
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.readers.fetch.sources import Source

# What one thread fetches at once, unless a single run is larger.
_FETCH_BYTES = 8 << 20


class PageCache:
    """Keeps the pages that were used last, and the newest whatever its size."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._changed = threading.Condition()
        self._pages: OrderedDict[Hashable, np.ndarray] = OrderedDict()
        self._arriving: dict[Hashable, int] = {}
        self.nbytes = 0

    def get(self, key: Hashable, size: int, load: Callable[[], np.ndarray]) -> np.ndarray:
        def may_go_on() -> bool:
            # Pages that are being decompressed have a bound too, or each thread could hold a huge one.
            has_room = not self._arriving or sum(self._arriving.values()) + size <= self._capacity
            return key in self._pages or (key not in self._arriving and has_room)

        with self._changed:
            self._changed.wait_for(may_go_on)
            if key in self._pages:
                self._pages.move_to_end(key)
                return self._pages[key]
            self._arriving[key] = size
        try:
            page = load()
            with self._changed:
                self._pages[key] = page
                self.nbytes += page.nbytes
                while self.nbytes > self._capacity and len(self._pages) > 1:
                    self.nbytes -= self._pages.popitem(last=False)[1].nbytes
            return page
        finally:
            with self._changed:
                del self._arriving[key]
                self._changed.notify_all()


_PAGES = PageCache(PAGE_CACHE_BYTES)


def cached_page(key: Hashable, size: int, load: Callable[[], np.ndarray]) -> np.ndarray:
    """From the one cache of the process."""
    return _PAGES.get(key, size, load)


def stored_runs(listing: Listing) -> Listing:
    """With each value's compressed run as its sample."""
    return replace(listing, sizes=listing.columns["run.stored"].astype(np.int64))


class ParquetValues:
    """A Source for a listing that has runs."""

    def __init__(self, listing: Listing, source_of: Callable[[Listing], Source], are_small: bool = False) -> None:
        """If the values `are_small`, as texts are, even a block is kept where it is likely to be wanted again."""
        assert listing.packing
        self._packing = listing.packing
        self._codecs, self._stored, self._sizes, self._starts = (listing.columns[name] for name in RUN_COLUMNS)
        self._runs = source_of(stored_runs(listing))
        self._are_small, self._all_fit = are_small, listing.sizes.sum() <= PAGE_CACHE_BYTES // 2
        self.forget()

    def forget(self) -> None:
        """Use none of the pages that the cache has."""
        self._token = object()  # another version may have another file under the same name

    def read(self, indices: np.ndarray, copies: np.ndarray, contents: Ragged, rows: slice) -> float:
        for target, copy, size in np.stack([contents.addresses, copies, contents.counts], 1)[rows].tolist():
            if copy:
                ctypes.memmove(target, copy, size)
        wanted = rows.start + np.flatnonzero(copies[rows] == 0)
        wanted = wanted[np.argsort(indices[wanted], kind="stable")]  # so that a page's values come together
        in_page = self._sizes[indices[wanted]] > contents.counts[wanted] + 2 * snappy.BLOCK
        if self._are_small:
            follows = np.diff(self._packing.offsets[indices[wanted]], prepend=-1) == 0
            in_page |= self._all_fit | follows | np.roll(follows, -1)
        waits: list[float] = []

        def unpack(some: np.ndarray) -> Iterator[np.ndarray]:
            runs, waited = self._fetch(indices, some)
            waits.append(waited)
            return (self._decompress(int(row), indices[row], runs[place]) for place, row in enumerate(some))

        def unpack_one(row: int) -> np.ndarray:
            return next(unpack(np.array([row])))

        def keep(row: int, run: np.ndarray) -> None:
            target, start = contents[row], self._starts[indices[row]]
            target[:] = run[start : start + len(target)]

        small = wanted[~in_page]
        groups = np.cumsum(self._sizes[indices[small]], dtype=np.int64) // _FETCH_BYTES
        for some in np.split(small, np.flatnonzero(np.diff(groups)) + 1) if len(small) else ():
            for row, run in zip(some, unpack(some), strict=True):
                keep(row, run)
        for row in wanted[in_page]:
            index = indices[row]
            key = self._token, self._packing.file[index], self._packing.offsets[index], self._stored[index]
            keep(row, cached_page(key, int(self._sizes[index]), functools.partial(unpack_one, row)))
        return sum(waits)

    def _fetch(self, indices: np.ndarray, rows: np.ndarray) -> tuple[Ragged, float]:
        runs = Extents.of(Spec(np.dtype(np.uint8), (None,)), self._stored[indices[rows], None]).on_host()
        try:
            return runs, self._runs.read(indices[rows], np.zeros(len(rows), np.int64), runs, slice(0, len(rows)))
        except SampleError as error:
            error.row = int(rows[error.row])
            raise

    def _decompress(self, row: int, index: int, run: np.ndarray) -> np.ndarray:
        codec, size = int(self._codecs[index]), int(self._sizes[index])
        if not codec:
            return run
        try:
            return np.frombuffer(
                decompress(snappy.with_length(run, size) if codec == SNAPPY else run, codec, size), np.uint8
            )
        except OSError as error:
            raise MismatchError(
                row, f"its bytes have been damaged since the table was listed ({error}). Restore the file."
            ) from None
