"""A worker's cache of encoded files, for slow storage.

It keeps the first files that are read until it is full, and does not replace them. In a shuffled epoch every file is
as likely as any other, so a cache of a third of the data set then serves a third of the reads, where one that kept the
most recent files would serve almost none. Only a version that nobody is using gives up space, when another needs it.
"""

import contextlib
import mmap
import threading
import weakref
from collections.abc import Callable, Iterator

import numpy as np

from feedline_server.graph.ragged import Ragged
from feedline_server.native.primitives import copy_bytes, native

# Taking space from a partition scans its whole index, so it is taken in steps of at least this share of the cache.
_LEAST_TAKEN = 1 / 64
# In an index: a thread is copying this file in.
_ARRIVING = -1


class FileCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity - capacity % mmap.PAGESIZE
        self.lock = threading.Lock()
        self.partitions = weakref.WeakSet["CachePartition"]()
        self.hits = self.misses = 0

    def make_room(self, partition: "CachePartition", wanted: int) -> int:
        """How many bytes `partition` may have in all, after an attempt to make that `wanted`. Needs the lock."""
        others = [other for other in self.partitions if other is not partition]
        room = self.capacity - sum(other.charged for other in others)
        for other in others:
            if room < wanted and other.charged and not other.users:
                room += other.give_up(max(wanted - room, int(self.capacity * _LEAST_TAKEN)))
        return room


class CachePartition:
    """One reader's files: an index with the offset of each, or 0, and then the files back to back.

    Its memory is one mapping, whose pages cost nothing until they are written, and goes when the partition does.
    """

    def __init__(self, cache: FileCache, sizes: np.ndarray) -> None:
        self._cache = cache
        self._sizes = sizes
        self._index_bytes = 8 * len(sizes)
        self._memory = mmap.mmap(-1, self._index_bytes + min(int(sizes.sum()), cache.capacity), mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            self._memory.madvise(mmap.MADV_NOHUGEPAGE)  # a huge page would take more than is charged
        self._index = np.frombuffer(self._memory, np.int64, len(sizes))
        self._address = self._index.ctypes.data
        self._end = 0  # of what has been written
        self.users = 0
        with cache.lock:
            cache.partitions.add(self)

    @property
    def charged(self) -> int:
        return self._end + -self._end % mmap.PAGESIZE

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Its files stay where they are for the length of the block."""
        with self._cache.lock:
            self.users += 1
        try:
            yield
        finally:
            with self._cache.lock:
                self.users -= 1

    def read_through(self, indices: np.ndarray, contents: Ragged, read: Callable[[np.ndarray], None]) -> None:
        """`read` fills `contents`, given the address of each row's cached copy, or 0. Nothing is kept if it raises."""
        with self.in_use():
            offsets = self._index[indices]
            read(np.where(offsets > 0, self._address + offsets, 0))
            hits = int((offsets > 0).sum())
            with self._cache.lock:
                self._cache.hits += hits
                self._cache.misses += len(offsets) - hits
            if not offsets.all():
                self._keep(indices, contents)

    def give_up(self, nbytes: int) -> int:
        """Drop the latest files, to free at least `nbytes` or else everything. Returns the bytes freed."""
        before, end = self.charged, self.charged - nbytes
        self._end = end - end % mmap.PAGESIZE if end > self._index_bytes + mmap.PAGESIZE else 0
        self._index[(self._index > 0) & (self._index + self._sizes > self._end)] = 0
        self._memory.madvise(mmap.MADV_DONTNEED, self._end)
        return before - self._end

    def _keep(self, indices: np.ndarray, contents: Ragged) -> None:
        indices, rows = np.unique(indices, return_index=True)
        sizes = self._sizes[indices]
        with self._cache.lock:
            start, new = max(self._end, self._index_bytes), self._index[indices] == 0
            room = self._cache.make_room(self, start + int(sizes[new].sum())) - start
            new &= sizes <= room
            ends = np.cumsum(sizes * new)
            new &= ends <= room
            if not new.any():
                return
            self._end = start + int(ends[new][-1])
            self._index[indices[new]] = _ARRIVING
        offsets = (start + ends - sizes)[new]
        copy_each(self._address + offsets, contents.addresses[rows[new]], sizes[new])
        self._index[indices[new]] = offsets


@native
def copy_each(targets: np.ndarray, sources: np.ndarray, sizes: np.ndarray) -> None:
    for i in range(len(sizes)):
        copy_bytes(targets[i], sources[i], sizes[i])
