"""Finished batches that only the worker can see, on its device. The oldest go first.

A batch that has gone while a loader's queue still holds it lives on until it is delivered. It then counts against the
memory budget, but not against the cache, which a paused loader therefore cannot clog.
"""

import collections
import contextlib
import math
import mmap
import threading
import time
import weakref
from typing import NamedTuple

from feedline._core.order import Rows
from feedline.errors import DeviceError
from feedline_server.engine.compile.program import Computed, Prepared
from feedline_server.engine.core import Engine
from feedline_server.engine.memory.arenas import Block
from feedline_server.worker.memory.budget import Budget
from feedline_server.worker.memory.cost import BatchSizes

# Each is a mapping, of which Linux allows a process 65,530 by default.
_MOST_ENTRIES = 4096
_OBJECT_BYTES = 4096

Key = tuple[object, Rows]  # a group of batches that go together, and one of them


class Entry(NamedTuple):
    batch: Computed
    sizes: BatchSizes  # of computing it
    stored_at: float


class BatchCache:
    def __init__(self, capacity: int, engine: Engine, budget: Budget) -> None:
        self.capacity = capacity
        self.nbytes = 0  # with the batches that are being computed
        self._engine = engine
        self._budget = budget
        self._entries = collections.OrderedDict[Key, Entry]()
        self._lock = threading.Lock()

    def get(self, key: Key) -> Entry | None:
        return self._entries.get(key)

    def compute(self, key: Key, batch: Prepared, sizes: BatchSizes) -> Entry | None:
        """Run the batch's kernels into a new entry. None, with nothing run, if there is no room."""
        nbytes = batch.nbytes + _described_bytes(batch)
        if not (block := self._block(nbytes + -nbytes % mmap.PAGESIZE)):
            return None
        try:
            entry = Entry(self._engine.compute(batch, block), sizes, time.monotonic())
        except BaseException:
            with self._lock:
                self.nbytes -= block.nbytes
            raise
        with self._lock:
            self._entries[key] = entry
        return entry

    def drop_oldest(self, stored_before: float = math.inf) -> bool:
        """Whether there was one."""
        with self._lock:
            key = next(iter(self._entries), None)
            if key is None or self._entries[key].stored_at >= stored_before:
                return False
            self._remove(key)
            return True

    def drop_group(self, group: object) -> None:
        with self._lock:
            for key in [key for key in self._entries if key[0] is group]:
                self._remove(key)

    def _block(self, nbytes: int) -> Block | None:
        with self._lock:
            block = None
            while block is None and nbytes <= self.capacity:
                if self.nbytes + nbytes <= self.capacity and len(self._entries) < _MOST_ENTRIES:
                    # A trainer may have filled the GPU, and loaders can do without the cache.
                    with contextlib.suppress(MemoryError, DeviceError):
                        block = self._budget.lend(nbytes, self._engine.block)
                if block or not self._entries:
                    break
                block = self._remove(next(iter(self._entries)))
                if block and not nbytes <= block.nbytes <= 2 * nbytes:
                    block = None
            self.nbytes += block.nbytes if block else 0
            return block

    def _remove(self, key: Key) -> Block | None:
        """Returns the entry's block if nobody is reading it. Using it again saves page faults, or a call to CUDA."""
        batch = self._entries.pop(key).batch
        block, still_read = batch.block, weakref.ref(batch)
        self.nbytes -= block.nbytes
        del batch
        return None if still_read() else block


def _described_bytes(batch: Prepared) -> int:
    """What an entry keeps on the heap, which for tiny samples is more than the data. Its block is that much longer."""
    tables = [batch.task.epochs, batch.task.positions, batch.task.mask]
    tables += [table for _, value, _ in batch.places for table in (value.shapes, value.offsets)]
    return _OBJECT_BYTES + sum(table.nbytes for table in tables)
