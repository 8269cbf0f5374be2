"""Turns a batch's memory into the trainer's arrays, and gives its slot back once nothing can see it.

A view keeps its slot until the last reference to it dies. The trainer may keep the stream's spare slots
that way; beyond them batches are copied, so that holding on to batches never stalls the worker.
An upload buffer counts as a GPU slot.
"""

import collections
import functools
import queue
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from feedline._arrays.base import Framework
from feedline._arrays.cuda_driver import DeviceMemory, Fence
from feedline._arrays.frameworks import framework_for
from feedline._arrays.span import Span, aligned_bytes
from feedline._transport.connection import Arrival

# Labels and the like are always copied: a list of them kept for a metric should not pin whole batches.
_SMALL_BYTES = 1 << 16


class _GpuSlot(NamedTuple):
    memory: DeviceMemory
    release: Callable[[], None]


class _Lease:
    """Lives as long as any view of a GPU slot, and keeps its memory mapped."""

    def __init__(self, slot: _GpuSlot) -> None:
        self.slot = slot


class Ownership:
    def __init__(self, spare_slots: int, framework: Framework, zero_copy: bool | None) -> None:
        self._spare_slots = spare_slots
        self._framework = framework
        self._zero_copy = zero_copy
        self._views: list[weakref.ref[Any]] = []
        # GPU slots: those whose views have died, and those that wait for the trainer's stream to pass a fence.
        self._dropped = queue.SimpleQueue[_GpuSlot]()
        self._draining = collections.deque[tuple[_GpuSlot, Fence]]()

    def take(self, arrival: Arrival, spans: Sequence[Span]) -> list[Any]:
        """The output for each span."""
        memory = arrival.memory
        if isinstance(memory, DeviceMemory):
            return self._take_from_gpu(_GpuSlot(memory, arrival.release), spans)
        if isinstance(memory, np.ndarray):
            base, copy = memory, False
        else:
            base, copy = np.frombuffer(memory, np.uint8), self._zero_copy is False or not self._may_view()
            self._when_dropped(base, arrival.release)
        parts = [base[span.offset : span.offset + span.nbytes] for span in spans]
        parts = [_copied(part) if copy or len(part) <= _SMALL_BYTES else part for part in parts]
        del base  # or an error's traceback would keep the slot
        return [self._from_host(part, span) for part, span in zip(parts, spans, strict=True)]

    def settle(self, everything: bool = False) -> None:
        """Release GPU slots that the trainer has finished with, waiting if the worker would run short."""
        viewed = self._viewed()  # counted first, so a view that dies just now is not missed altogether
        while not self._dropped.empty():
            slot = self._dropped.get()
            self._draining.append((slot, fence := self._framework.fence(slot.memory.gpu)))
            slot.memory.readers[:] = [functools.partial(fence, True)]
        while self._draining:
            slot, passed = self._draining[0]
            if not passed(everything or viewed + len(self._draining) > self._spare_slots):
                break
            self._draining.popleft()
            slot.memory.readers.clear()
            slot.release()

    def close(self) -> None:
        self.settle(everything=True)
        self._views = []  # so that the slots of the remaining views end with them

    def _take_from_gpu(self, slot: _GpuSlot, spans: Sequence[Span]) -> list[Any]:
        framework, gpu, outputs = self._framework, slot.memory.gpu, []
        if not framework.holds_gpu_arrays:
            try:
                return [self._download(slot, span) for span in spans]
            finally:
                slot.release()
        lease, view = _Lease(slot), self._zero_copy and framework.gives_gpu_views and self._may_view()
        self._when_dropped(lease, functools.partial(self._dropped.put, slot))
        if view:  # it may outlive the loader, and then no `settle` comes
            slot.memory.readers[:] = [framework.reader(gpu)]
        try:
            for span in spans:
                address = slot.memory.pointer + span.offset
                if span.on_host or not framework.takes_from_gpu(span):
                    outputs.append(self._download(slot, span))
                elif view and span.nbytes > _SMALL_BYTES:
                    outputs.append(span.cut(framework.view_on_gpu(gpu.ordinal, _exporter(lease, address, span))))
                else:
                    outputs.append(framework.copy_on_gpu(gpu, address, span))
        finally:
            del lease
            self.settle()  # so that the fence of a copy lies right behind it, on the same stream
        return outputs

    def _download(self, slot: _GpuSlot, span: Span) -> Any:
        copy = aligned_bytes(span.nbytes)
        slot.memory.gpu.download(copy.ctypes.data, slot.memory.pointer + span.offset, span.nbytes)
        return self._from_host(copy, span)

    def _from_host(self, memory: np.ndarray, span: Span) -> Any:
        if span.is_text:
            return memory.view(span.dtype)
        framework = framework_for(self._framework.name, "cpu") if span.on_host else self._framework
        return framework.output_from_host(memory.view(span.dtype), span)

    def _when_dropped(self, view: object, put: Callable[..., None]) -> None:
        """`put` is a SimpleQueue's with its item, and takes the reference for its unused `block`.

        So no Python code runs, in which Ctrl-C would be swallowed and the slot lost.
        """
        self._views.append(weakref.ref(view, put))

    def _viewed(self) -> int:
        self._views = [view for view in self._views if view() is not None]
        return len(self._views)

    def _may_view(self) -> bool:
        return self._viewed() < self._spare_slots


def _exporter(lease: _Lease, address: int, span: Span) -> object:
    interface = {"shape": (span.size,), "typestr": span.dtype.str, "data": (address, False), "version": 3}
    return SimpleNamespace(lease=lease, __cuda_array_interface__=interface)


def _copied(memory: np.ndarray) -> np.ndarray:
    copy = aligned_bytes(len(memory))
    copy[:] = memory
    return copy
