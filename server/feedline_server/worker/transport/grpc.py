"""`grpc`: a segment is the worker's own memory, which the loader copies out with Read calls."""

import contextlib
import secrets
from collections.abc import Sequence

import numpy as np

from feedline.errors import ArgumentError, NotFoundError
from feedline.v1 import worker_pb2 as wire
from feedline_server.engine.device import Gpu
from feedline_server.worker.transport.base import SECRET_BYTES, Segment, Transport, mapped_bytes, rounded_sum

# Four connections may each have a chunk of 4 MiB, in Python and again in gRPC.
_MOST_CHUNK_BYTES = 32 << 20


class GrpcTransport(Transport):
    def __init__(self, gpu: Gpu | None) -> None:
        self._gpu = gpu
        self._by_secret: dict[bytes, np.ndarray] = {}

    def allocate(self, size: int) -> Segment:
        secret, cleanup = secrets.token_bytes(SECRET_BYTES), contextlib.ExitStack()
        memory = self._by_secret[secret] = self._gpu.pinned(size) if self._gpu else mapped_bytes(size)
        cleanup.callback(self._by_secret.pop, secret)
        return Segment(size, memory, secret, cleanup)

    def cost(self, segments: Sequence[int], batch_bytes: int) -> tuple[int, int]:
        return rounded_sum(segments) + min(2 * batch_bytes, _MOST_CHUNK_BYTES), 0

    def offer(self, probes: contextlib.ExitStack, stream: contextlib.ExitStack) -> wire.Offer:
        return wire.Offer()  # the stream itself is the test

    def read(self, request: wire.ReadRequest) -> np.ndarray:
        if len(request.secret) != SECRET_BYTES:
            raise ArgumentError(f"expected a ReadRequest with a secret of {SECRET_BYTES} bytes.")
        memory, end = self._by_secret.get(request.secret), request.offset + request.size
        if memory is None:
            raise NotFoundError("no segment has that secret. Its stream may have ended.")
        if end > len(memory):
            raise ArgumentError(f"the range ends at byte {end:,}, and the segment at {len(memory):,}.")
        return memory[request.offset : end]
