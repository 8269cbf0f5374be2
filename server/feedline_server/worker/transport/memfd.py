"""What the transports share whose segments are memfds."""

import abc
import contextlib
import os
from collections.abc import Sequence

import numpy as np

from feedline._transport.memfd import has_memfd, sealed_memfd
from feedline_server.engine.device import Gpu
from feedline_server.worker.transport.base import Segment, Transport, mapped_bytes, rounded_sum


class MemfdTransport(Transport):
    def __init__(self, gpu: Gpu | None) -> None:
        self.refusal = "" if has_memfd() else "the worker's system has no memfd."
        self._gpu = gpu

    def allocate(self, size: int) -> Segment:
        with contextlib.ExitStack() as cleanup:
            descriptor = sealed_memfd(size, "the worker")
            cleanup.callback(os.close, descriptor)
            memory = mapped_bytes(size, descriptor)
            if self._gpu:
                cleanup.callback(self._gpu.pin(memory))
            return Segment(size, memory, self._publish(descriptor, memory, cleanup), cleanup.pop_all())

    def cost(self, segments: Sequence[int], batch_bytes: int) -> tuple[int, int]:
        return rounded_sum(segments), 0

    @abc.abstractmethod
    def _publish(self, descriptor: int, memory: np.ndarray, cleanup: contextlib.ExitStack) -> bytes:
        """Return the segment's secret, which holds until `cleanup` is closed."""
