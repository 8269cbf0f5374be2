"""`cuda`: a segment is GPU memory, which a loader on the same GPU maps."""

import contextlib
import os
from collections.abc import Sequence

from feedline_server.engine.device import Gpu
from feedline_server.worker.transport.base import Segment, Transport, rounded_sum
from feedline_server.worker.transport.fd_server import FdServer

# What NVIDIA's GPUs round a shareable allocation up to.
_GRANULARITY = 2 << 20


class CudaTransport(Transport):
    def __init__(self, gpu: Gpu | None, fd_server: FdServer) -> None:
        self.refusal = "" if gpu else "the worker runs on the CPU."
        self._gpu = gpu
        self._fd_server = fd_server

    def allocate(self, size: int) -> Segment:
        assert self._gpu
        memory, descriptor = self._gpu.driver.create_shared(size)
        cleanup = contextlib.ExitStack()
        cleanup.callback(lambda: memory.unmap())  # the closure keeps the mapping alive until then
        cleanup.callback(os.close, descriptor)
        return Segment(memory.size, memory.pointer, self._fd_server.publish(descriptor, cleanup), cleanup)

    def cost(self, segments: Sequence[int], batch_bytes: int) -> tuple[int, int]:
        return 0, rounded_sum(segments, _GRANULARITY)
