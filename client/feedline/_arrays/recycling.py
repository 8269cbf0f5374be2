"""Host memory for batches, used again once the trainer has dropped them.

Fresh pages cost a fault and a clearing each, which takes as long as receiving a batch, or most operators' own work.
"""

import collections
import weakref

import numpy as np

from feedline._arrays.span import aligned_bytes

# The allocator itself keeps smaller blocks.
_LEAST_BYTES = 1 << 20


class Recycler:
    """At most `kept` blocks lie idle. If that is fewer than can be in use at once, some batches get fresh pages."""

    def __init__(self, kept: int) -> None:
        # A finalizer may run on any thread at any time, and a deque needs no lock.
        self._idle: collections.deque[np.ndarray] = collections.deque(maxlen=kept)

    def allocate(self, nbytes: int) -> np.ndarray:
        """Bytes that stay the caller's for as long as any view of them lives."""
        if nbytes < _LEAST_BYTES:
            return aligned_bytes(nbytes)
        idle = self._idle
        try:
            block = idle.pop()  # the one that was dropped last may still be in the processor's caches
        except IndexError:
            block = None
        if block is None or not nbytes <= block.nbytes <= 2 * nbytes:
            block = aligned_bytes(nbytes + nbytes // 4)  # pages that are never touched cost nothing
        # Through a memoryview, so that NumPy makes this array, and not the block, the base of every later view.
        lease = np.frombuffer(block.data, np.uint8, nbytes)
        weakref.finalize(lease, idle.append, block).atexit = False
        return lease

    def close(self) -> None:
        """Free the idle blocks. Those in use are freed with the last of them."""
        self._idle = collections.deque(maxlen=0)
