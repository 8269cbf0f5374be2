"""The worker's end of each transport: memory that a batch is computed into and a loader can get at.

A transport is a function from a size to a Segment. Everything else about delivery is the same for all.
"""

import contextlib
import mmap
import os
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from feedline._transport.memfd import has_memfd, sealed_memfd
from feedline.errors import LimitError, TransportError
from feedline.v1 import worker_pb2 as wire
from feedline_server.engine.device import Gpu


@dataclass(eq=False)
class Segment:
    size: int
    target: np.ndarray | int  # host bytes, or a device address
    descriptor: int | None  # None if the loader reads it through gRPC
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def close(self) -> None:
        """Drop the worker's hold. A loader that has mapped the segment keeps it."""
        self.cleanup.close()


Allocator = Callable[[int], Segment]


def allocator_for(transport: int, gpu: Gpu | None) -> Allocator:
    """Raises TransportError, with the reason, if this worker cannot use the transport."""
    if transport == wire.TRANSPORT_GRPC:
        return lambda size: Segment(size, gpu.pinned(size) if gpu else _host_bytes(-1, size), None)
    if transport == wire.TRANSPORT_SHM:
        if not has_memfd():
            raise TransportError("the worker's system has no memfd.")
        return lambda size: _shared_segment(size, gpu)
    if transport == wire.TRANSPORT_CUDA:
        if gpu is None:
            raise TransportError("the worker runs on the CPU.")
        return lambda size: _cuda_segment(size, gpu)
    raise TransportError(f"the worker does not know transport {transport}.")


def _host_bytes(descriptor: int, size: int) -> np.ndarray:
    # Mapped rather than taken from the heap, so that it returns to the system when its stream ends.
    try:
        return np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
    except OSError as error:
        raise LimitError(f"the worker cannot map {size:,} bytes for a batch: {error.strerror}.") from None


def _shared_segment(size: int, gpu: Gpu | None) -> Segment:
    with contextlib.ExitStack() as cleanup:
        descriptor = sealed_memfd(size, "the worker")
        cleanup.callback(os.close, descriptor)
        memory = _host_bytes(descriptor, size)
        if gpu:
            cleanup.callback(gpu.pin(memory))
        return Segment(size, memory, descriptor, cleanup.pop_all())


def _cuda_segment(size: int, gpu: Gpu) -> Segment:
    memory, descriptor = gpu.driver.create_shared(size)
    segment = Segment(memory.size, memory.pointer, descriptor)
    segment.cleanup.callback(lambda: memory.unmap())  # the closure keeps the mapping alive until then
    segment.cleanup.callback(os.close, descriptor)
    return segment
