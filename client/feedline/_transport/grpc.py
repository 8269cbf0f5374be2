"""The grpc transport: a batch is read in stripes, over several connections, straight into its final memory."""

import collections
import concurrent.futures
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import grpc
import numpy as np

from feedline._arrays.span import aligned_bytes
from feedline._service.endpoint import Endpoint
from feedline._transport.base import Handshake, HelperReader, Receiver, Transport
from feedline._transport.chunks import decode_chunk
from feedline._transport.link import ending_of
from feedline._transport.segments import SegmentReceiver
from feedline.errors import TransportError, UnavailableError
from feedline.v1 import worker_pb2 as wire

_READ = f"/{wire.DESCRIPTOR.services_by_name['WorkerService'].full_name}/Read"
_MOST_CONNECTIONS = 4
_LEAST_BYTES_A_STRIPE = 1 << 22
# A smaller batch crosses in a few milliseconds, which is not worth a process.
_LEAST_BYTES_FOR_A_HELPER = 1 << 22


class Grpc(Transport):
    name, number = "grpc", wire.TRANSPORT_GRPC

    def receiver(self, handshake: Handshake, offer: wire.Offer) -> Receiver:
        if handshake.claim_from_helper:
            return SegmentReceiver(handshake.claim_from_helper)
        return ChunkReader(handshake.endpoint, handshake.timeout, handshake.allocate)

    def wants_helper(self, batch_bytes: float) -> bool:
        return batch_bytes >= _LEAST_BYTES_FOR_A_HELPER

    def helper_reader(self, endpoint: Endpoint, timeout: float) -> HelperReader:
        return ChunkReader(endpoint, timeout, aligned_bytes)


class GrpcOnDemand(Grpc):
    """A batch stays on the worker. In place of its memory comes a function that fills an array from an offset."""

    def receiver(self, handshake: Handshake, offer: wire.Offer) -> Receiver:
        return _StripeConnection(handshake.endpoint, handshake.timeout)


class ChunkReader(Receiver):
    """Each connection reads its stripes in turn, so the next batch begins while the last stripes of one are read."""

    def __init__(self, endpoint: Endpoint, timeout: float, allocate: Callable[[int], np.ndarray]) -> None:
        self._allocate = allocate
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count = min(_MOST_CONNECTIONS, cores)  # one connection is bound by a single core at each end
        self._connections = collections.deque(_StripeConnection(endpoint, timeout) for _ in range(count))

    def receive(self, batch: wire.Batch) -> np.ndarray:
        memory = self._allocate(batch.size)
        finish = self.start(batch, memory)
        finish()
        return memory

    def start(self, batch: wire.Batch, memory: np.ndarray) -> Callable[[], None]:
        count = min(len(self._connections), max(1, batch.size // _LEAST_BYTES_A_STRIPE))
        stripes = []
        for number in range(count):
            start, end = batch.size * number // count, batch.size * (number + 1) // count
            stripes.append(self._connections[0].start(batch.segment.secret, start, memory[start:end]))
            if batch.size >= _LEAST_BYTES_A_STRIPE:  # for small batches the other connections need never be made
                self._connections.rotate()
        return functools.partial(_finish, stripes)

    def cancel(self) -> None:
        for connection in self._connections.copy():
            connection.cancel()

    def close(self) -> None:
        for connection in self._connections:
            connection.close()


def _finish(stripes: Sequence[concurrent.futures.Future[None]]) -> None:
    concurrent.futures.wait(stripes)  # before any error, for pinned memory must not be freed under them
    for stripe in stripes:
        stripe.result()


class _StripeConnection(Receiver):
    """One connection for Read calls. As a receiver by itself, it reads only what is asked for, and when it is."""

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self._timeout = timeout
        self._address = endpoint.address
        self._metadata = endpoint.metadata
        self._cancelled = False
        self._channel = endpoint.channel()
        self._call = self._channel.unary_stream(_READ, wire.ReadRequest.SerializeToString)
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "feedline-receive")

    def receive(self, batch: wire.Batch) -> Any:
        return functools.partial(self._read_now, batch.segment.secret)

    def start(self, secret: bytes, offset: int, target: np.ndarray) -> concurrent.futures.Future[None]:
        return self._thread.submit(self._read, secret, offset, target)

    def cancel(self) -> None:
        self._cancelled = True
        self._channel.close()

    def close(self) -> None:
        self.cancel()
        self._thread.shutdown()

    def _read_now(self, secret: bytes, offset: int, target: np.ndarray) -> None:
        try:
            self._read(secret, offset, target)
        except grpc.RpcError as error:
            raise ending_of(self._address, error) from None

    def _read(self, secret: bytes, offset: int, target: np.ndarray) -> None:
        request = wire.ReadRequest(secret=secret, offset=offset, size=len(target))
        try:
            for message in self._call(request, timeout=self._timeout, metadata=self._metadata):
                data = decode_chunk(message)
                target[: len(data)] = data
                target = target[len(data) :]
        except (grpc.RpcError, ValueError) as error:  # the second is what a closed channel raises
            # A worker forgets a stream's segments when the stream ends.
            if self._cancelled or (isinstance(error, grpc.RpcError) and error.code() == grpc.StatusCode.NOT_FOUND):
                raise UnavailableError(f"the stream from the worker at {self._address} broke off in a batch.") from None
            raise
        if len(target):
            raise TransportError(f"the worker ended a batch {len(target):,} bytes early.")
