"""Uploads batches that arrive in host memory, on the receiver thread and ahead of the trainer.

    gRPC chunks -> pinned buffer  \\
                                   -> a stream of its own -> one of a few GPU buffers -> Ownership
    a pinned shm segment          /

A batch is announced only when its upload has finished, as a `cuda` slot is, and its buffer comes back only when
the trainer's stream has finished with it. So no stream waits for another, and one pinned buffer is enough.
"""

import contextlib
import functools
import mmap
import queue
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from feedline._arrays.cuda_driver import CudaDevice, DeviceMemory
from feedline.errors import DeviceError, UnavailableError

# One batch waits for the trainer while the next is uploaded.
_AHEAD = 2


@dataclass(eq=False)
class _Buffer:
    memory: DeviceMemory | None = None


class Uploader:
    """Only `stop` and the calls that `upload` returns are for other threads. Nothing is allocated before a batch."""

    def __init__(self, gpu: CudaDevice, spare_slots: int) -> None:
        self.gpu = gpu
        self._buffers = [_Buffer() for _ in range(spare_slots + _AHEAD)]
        self._free = queue.SimpleQueue[_Buffer | None]()
        for buffer in self._buffers:
            self._free.put(buffer)
        self._stream: int | None = None
        self._staging: np.ndarray | None = None
        self._segments: dict[int, tuple[np.ndarray, bool]] = {}  # by slot, with whether it could be pinned

    def pinned(self, nbytes: int) -> np.ndarray:
        """Memory to receive a batch in. It is valid until the next call."""
        if self._staging is None or len(self._staging) < nbytes:
            size = _with_room(nbytes, self._staging is not None)
            self._free_staging()
            self._staging = self.gpu.allocate_pinned(size)
        return self._staging[:nbytes]

    def upload(self, source: np.ndarray | mmap.mmap, nbytes: int, slot: int) -> tuple[DeviceMemory, Callable[[], None]]:
        """Copy from `pinned` or a slot's segment. Return the copy, and the call that gives its buffer back."""
        if self._stream is None:
            self._stream = self.gpu.create_stream()
        if isinstance(source, mmap.mmap):
            source = self._pinned_segment(source, nbytes, slot)
        if (buffer := self._free.get()) is None:
            raise UnavailableError("the stream has ended.")
        if buffer.memory is None or buffer.memory.size < nbytes:
            size, buffer.memory = _with_room(nbytes, buffer.memory is not None), None
            try:
                buffer.memory = self.gpu.allocate(size)
            except DeviceError as error:
                raise DeviceError(
                    f"no room for {len(self._buffers)} upload buffers of {size:,} bytes: {error} "
                    "Use a smaller batch, or device='cpu' and batch.to(device)."
                ) from None
        self.gpu.upload(buffer.memory.pointer, source.ctypes.data, nbytes, self._stream)
        return buffer.memory, functools.partial(self._free.put, buffer)

    def stop(self) -> None:
        """End a wait for a buffer. Safe in a finalizer."""
        self._free.put(None)

    def close(self) -> None:
        """Batches that are still in use keep their memory."""
        for buffer in self._buffers:
            buffer.memory = None
        with contextlib.suppress(DeviceError):  # a broken context has nothing left to free
            for slot in list(self._segments):
                self._forget_segment(slot)
            self._free_staging()
            if self._stream is not None:
                self.gpu.destroy_stream(self._stream)

    def _pinned_segment(self, segment: mmap.mmap, nbytes: int, slot: int) -> np.ndarray:
        memory = np.frombuffer(segment, np.uint8)
        if slot in self._segments and self._segments[slot][0].ctypes.data != memory.ctypes.data:
            self._forget_segment(slot)
        if slot not in self._segments:
            self._segments[slot] = memory, self.gpu.pin(memory)
        if self._segments[slot][1]:
            return memory
        staging = self.pinned(nbytes)
        staging[:] = memory[:nbytes]
        return staging

    def _forget_segment(self, slot: int) -> None:
        memory, pinned = self._segments.pop(slot)
        if pinned:
            self.gpu.unpin(memory)

    def _free_staging(self) -> None:
        staging, self._staging = self._staging, None
        if staging is not None:
            self.gpu.free_pinned(staging)


def _with_room(nbytes: int, outgrown: bool) -> int:
    """Freeing waits for the whole GPU, so batches that differ in size should seldom need a new buffer."""
    return max(nbytes + nbytes // 4 if outgrown else nbytes, mmap.PAGESIZE)
