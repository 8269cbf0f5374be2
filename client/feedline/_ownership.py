"""Turns a payload into the trainer's arrays, and gives its slot back once nothing can see it.

A view keeps its slot until the last reference to it dies. The trainer may keep the stream's spare slots
that way; beyond them batches are copied, so that holding on to batches never stalls the worker.
"""

import collections
import queue
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from feedline._cuda import CudaDevice, SharedMemory
from feedline._frameworks import Framework
from feedline._stream import Arrival, WorkerStream

# Labels and the like are always copied: a list of them kept for a metric should not pin whole batches.
_SMALL_BYTES = 1 << 16


class Span(NamedTuple):
    """Where one output lies in a payload."""

    dtype: np.dtype
    offset: int
    size: int  # in elements

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class _GpuView:
    def __init__(self, lease: "_Lease", span: Span) -> None:
        self._lease = lease
        self.__cuda_array_interface__ = {
            "shape": (span.size,),
            "typestr": span.dtype.str,
            "data": (lease.memory.pointer + span.offset, False),
            "version": 3,
        }


class _Lease:
    def __init__(self, memory: SharedMemory) -> None:
        self.memory = memory


class Ownership:
    def __init__(self, stream: WorkerStream, framework: Framework, zero_copy: bool | None) -> None:
        self._stream = stream
        self._framework = framework
        self._zero_copy = zero_copy
        self._views: list[weakref.finalize] = []
        # GPU slots: those whose views have died, and those that wait for the trainer's stream to pass an event.
        self._dropped = queue.SimpleQueue[tuple[int, CudaDevice]]()
        self._draining = collections.deque[tuple[int, CudaDevice, Any]]()

    def take(self, arrival: Arrival, spans: Sequence[Span]) -> list[Any]:
        """A flat array for each span."""
        memory, gpu, slot = arrival.payload.memory, arrival.payload.gpu, arrival.batch.slot
        if isinstance(memory, SharedMemory):
            assert gpu is not None
            return self._take_from_gpu(memory, gpu, slot, spans)
        base = memory if isinstance(memory, np.ndarray) else np.frombuffer(memory, np.uint8)
        copy = arrival.holds_slot and (self._zero_copy is False or not self._may_view())
        views = [base[span.offset : span.offset + span.nbytes].view(span.dtype) for span in spans]
        if arrival.holds_slot:
            self._views.append(weakref.finalize(base, self._stream.release, slot))
        return [self._framework.from_host(v.copy() if copy or v.nbytes <= _SMALL_BYTES else v) for v in views]

    def settle(self, everything: bool = False) -> None:
        """Release GPU slots that the trainer has finished with, waiting if the worker would run short."""
        viewed = self._viewed()  # counted first, so a view that dies just now is not missed altogether
        while not self._dropped.empty():
            self._drain(*self._dropped.get())
        while self._draining:
            slot, gpu, event = self._draining[0]
            if not gpu.passed(event, wait=everything or viewed + len(self._draining) > self._stream.spare_slots):
                break
            self._draining.popleft()
            self._stream.release(slot)

    def _take_from_gpu(self, memory: SharedMemory, gpu: CudaDevice, slot: int, spans: Sequence[Span]) -> list[Any]:
        framework = self._framework
        if not framework.holds_gpu_arrays:
            copies = [np.empty(span.size, span.dtype) for span in spans]
            for copy, span in zip(copies, spans, strict=True):
                gpu.download(copy.ctypes.data, memory.pointer + span.offset, span.nbytes)
            self._stream.release(slot)
            return [framework.from_host(copy) for copy in copies]
        lease, view, arrays = _Lease(memory), self._zero_copy and self._may_view(), []
        self._views.append(weakref.finalize(lease, self._dropped.put, (slot, gpu)))
        for span in spans:
            if view and span.nbytes > _SMALL_BYTES:
                arrays.append(framework.view_on_gpu(gpu.ordinal, _GpuView(lease, span)))
            else:
                array, address = framework.empty_on_gpu(gpu.ordinal, span.size, span.dtype)
                gpu.copy(address, memory.pointer + span.offset, span.nbytes, framework.current_stream(gpu.ordinal))
                arrays.append(array)
        del lease
        self.settle()  # so that the event of a copy lies right behind it, on the same stream
        return arrays

    def _drain(self, slot: int, gpu: CudaDevice) -> None:
        self._draining.append((slot, gpu, gpu.record(self._framework.current_stream(gpu.ordinal))))

    def _viewed(self) -> int:
        self._views = [view for view in self._views if view.alive]
        return len(self._views)

    def _may_view(self) -> bool:
        return self._viewed() < self._stream.spare_slots
