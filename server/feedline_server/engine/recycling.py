"""GPU memory for in-process results, used again once the caller has dropped them.

Freeing waits for all of the trainer's kernels, and so would taking memory from CuPy's pool for another stream.
"""

import collections
import functools
import weakref
from typing import Any

from feedline._arrays.cuda_driver import DeviceMemory, Fence
from feedline_server.engine.device import Gpu
from feedline_server.engine.memory.arenas import ALIGNMENT, with_room

# How many batches a trainer's Python may run ahead of its kernels before the pipeline waits for them.
_MOST_BEING_READ = 3


class _Lease:
    """Lives as long as any view of a block."""


class GpuRecycler:
    """A dropped block is written again, or freed, when the default stream has done what was queued by then."""

    def __init__(self, gpu: Gpu, kept: int) -> None:
        self._gpu = gpu
        self._dropped: collections.deque[DeviceMemory] = collections.deque(maxlen=kept + _MOST_BEING_READ)
        self._being_read = collections.deque[tuple[DeviceMemory, Fence]]()

    def allocate(self, nbytes: int) -> Any:
        """A CuPy array that stays the caller's for as long as any view of it lives. For one thread at a time."""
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
