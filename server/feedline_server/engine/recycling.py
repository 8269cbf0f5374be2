"""Memory for in-process results, used again once the caller has dropped them.

On the host, fresh pages cost a fault and a clearing each, which takes longer than most operators' own work. On a GPU,
freeing waits for all of the trainer's kernels, and so would taking memory from CuPy's pool for another stream.
"""

import collections
import functools
import weakref
from typing import Any

import numpy as np

from feedline._arrays.cuda_driver import DeviceMemory, Fence
from feedline._arrays.span import aligned_bytes
from feedline_server.engine.device import Gpu
from feedline_server.engine.memory.arenas import ALIGNMENT, with_room

# The allocator itself keeps smaller blocks.
_LEAST_BYTES = 1 << 20
# How many batches a trainer's Python may run ahead of its kernels before the pipeline waits for them.
_MOST_BEING_READ = 3


class Recycler:
    def __init__(self, kept: int) -> None:
        # A finalizer may run on any thread at any time, and a deque needs no lock.
        self._idle: collections.deque[np.ndarray] = collections.deque(maxlen=kept)

    def allocate(self, nbytes: int) -> np.ndarray:
        """Bytes that stay the caller's for as long as any view of them lives. It serves one thread at a time."""
        if nbytes < _LEAST_BYTES:
            return aligned_bytes(nbytes)
        block = self._idle.popleft() if self._idle else None
        if block is None or not nbytes <= block.nbytes <= 2 * nbytes:
            block = aligned_bytes(with_room(nbytes))  # pages that are never touched cost nothing
        # Through a memoryview, so that NumPy makes this array, and not the block, the base of every later view.
        lease = np.frombuffer(block.data, np.uint8, nbytes)
        weakref.finalize(lease, self._idle.append, block).atexit = False
        return lease


class _Lease:
    """Lives as long as any view of a block."""


class GpuRecycler:
    """A dropped block is written again, or freed, when the default stream has done what was queued by then."""

    def __init__(self, gpu: Gpu, kept: int) -> None:
        self._gpu = gpu
        self._dropped: collections.deque[DeviceMemory] = collections.deque(maxlen=kept + _MOST_BEING_READ)
        self._being_read = collections.deque[tuple[DeviceMemory, Fence]]()

    def allocate(self, nbytes: int) -> Any:
        """As `Recycler.allocate`, with a CuPy array."""
        driver = self._gpu.driver
        while self._dropped:
            self._being_read.append((dropped := self._dropped.popleft(), fence := driver.fence_from_aside(0)))
            dropped.readers[:] = [functools.partial(fence, True)]
        block = self._idle_block(nbytes) or driver.allocate(with_room(nbytes) // ALIGNMENT * ALIGNMENT + ALIGNMENT)
        block.readers[:] = [lambda: driver.fence_from_aside(0)(True)]
        weakref.finalize(lease := _Lease(), self._dropped.append, block).atexit = False
        return self._gpu.array(lease, block.pointer, block.size)

    def _idle_block(self, nbytes: int) -> DeviceMemory | None:
        while self._being_read:
            block, passed = self._being_read[0]
            if not passed(len(self._being_read) > _MOST_BEING_READ):
                break
            self._being_read.popleft()
            block.readers.clear()
            if block.size >= nbytes:
                return block
        return None
