"""The grpc transport: a batch is read with Read calls, on the port that the stream itself uses."""

import functools
from typing import Any

import grpc
import numpy as np

from feedline._service.endpoint import Endpoint
from feedline._transport.base import Handshake, Receiver, Transport
from feedline._transport.chunks import decode_chunk
from feedline._transport.link import ending_of
from feedline._transport.segments import SegmentReceiver
from feedline._transport.stripes import LEAST_BYTES_FOR_A_HELPER, StripeReader, broken_off, connection_count
from feedline.errors import TransportError
from feedline.v1 import worker_pb2 as wire

_READ = f"/{wire.DESCRIPTOR.services_by_name['WorkerService'].full_name}/Read"


class Grpc(Transport):
    name, number = "grpc", wire.TRANSPORT_GRPC

    def receiver(self, handshake: Handshake, offer: wire.Offer) -> Receiver:
        if handshake.claim_from_helper:
            return SegmentReceiver(handshake.claim_from_helper)
        return self.helper_reader(handshake, offer)

    def wants_helper(self, endpoint: Endpoint, batch_bytes: float) -> bool:
        return batch_bytes >= LEAST_BYTES_FOR_A_HELPER

    def helper_reader(self, handshake: Handshake, offer: wire.Offer) -> StripeReader:
        connections = [_Connection(handshake.endpoint, handshake.timeout) for _ in range(connection_count())]
        return StripeReader(connections, handshake.allocate)


class GrpcOnDemand(Grpc):
    """A batch stays on the worker. In place of its memory comes a function that fills an array from an offset."""

    def receiver(self, handshake: Handshake, offer: wire.Offer) -> Receiver:
        return _Connection(handshake.endpoint, handshake.timeout)


class _Connection(Receiver):
    """One connection for Read calls. As a receiver by itself, it reads only what is asked for, and when it is."""

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self._timeout = timeout
        self._address = endpoint.address
        self._metadata = endpoint.metadata
        self._cancelled = False
        self._channel = endpoint.channel()
        self._call = self._channel.unary_stream(_READ, wire.ReadRequest.SerializeToString)

    def receive(self, batch: wire.Batch) -> Any:
        return functools.partial(self._read_now, batch.segment.secret)

    def cancel(self) -> None:
        self._cancelled = True
        self._channel.close()

    def close(self) -> None:
        self.cancel()

    def _read_now(self, secret: bytes, offset: int, target: np.ndarray) -> None:
        try:
            self.read(secret, offset, target)
        except grpc.RpcError as error:
            raise ending_of(self._address, error) from None

    def read(self, secret: bytes, offset: int, target: np.ndarray) -> None:
        request = wire.ReadRequest(secret=secret, offset=offset, size=len(target))
        try:
            for message in self._call(request, timeout=self._timeout, metadata=self._metadata):
                data = decode_chunk(message)
                target[: len(data)] = data
                target = target[len(data) :]
        except (grpc.RpcError, ValueError) as error:  # the second is what a closed channel raises
            # A worker forgets a stream's segments when the stream ends.
            if self._cancelled or (isinstance(error, grpc.RpcError) and error.code() == grpc.StatusCode.NOT_FOUND):
                error.__traceback__ = None  # gRPC raises the call itself, whose frames would keep batches in a cycle
                raise broken_off(self._address) from None
            raise
        if len(target):
            raise TransportError(f"the worker ended a batch {len(target):,} bytes early.")
