"""`shm`: a segment is a memfd, which the loader maps."""

import contextlib
import os
from collections.abc import Sequence

from feedline._transport.memfd import has_memfd, sealed_memfd
from feedline_server.engine.device import Gpu
from feedline_server.worker.transport.base import Segment, Transport, mapped_bytes, rounded_sum
from feedline_server.worker.transport.fd_server import FdServer


class ShmTransport(Transport):
    def __init__(self, gpu: Gpu | None, fd_server: FdServer) -> None:
        self.refusal = "" if has_memfd() else "the worker's system has no memfd."
        self._gpu = gpu
        self._fd_server = fd_server

    def allocate(self, size: int) -> Segment:
        with contextlib.ExitStack() as cleanup:
            descriptor = sealed_memfd(size, "the worker")
            cleanup.callback(os.close, descriptor)
            memory = mapped_bytes(size, descriptor)
            if self._gpu:
                cleanup.callback(self._gpu.pin(memory))
            return Segment(size, memory, self._fd_server.publish(descriptor, cleanup), cleanup.pop_all())

    def cost(self, segments: Sequence[int], batch_bytes: int) -> tuple[int, int]:
        return rounded_sum(segments), 0
