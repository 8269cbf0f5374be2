"""A worker's transports, by their numbers on the wire."""

import contextlib

from feedline.errors import FeedlineError, TransportError
from feedline.v1 import worker_pb2 as wire
from feedline_server.engine.device import Gpu
from feedline_server.worker.transport.base import Transport
from feedline_server.worker.transport.cuda import CudaTransport
from feedline_server.worker.transport.fd_server import FdServer
from feedline_server.worker.transport.grpc import GrpcTransport
from feedline_server.worker.transport.shm import ShmTransport
from feedline_server.worker.transport.tcp import TcpTransport


class Transports:
    def __init__(self, gpu: Gpu | None, socket_dir: str) -> None:
        self.fd_server = FdServer(socket_dir)
        self.tcp = TcpTransport(gpu)
        self.grpc = GrpcTransport(gpu)
        self._by_number: dict[int, Transport] = {
            wire.TRANSPORT_CUDA: CudaTransport(gpu, self.fd_server),
            wire.TRANSPORT_SHM: ShmTransport(gpu, self.fd_server),
            wire.TRANSPORT_TCP: self.tcp,
            wire.TRANSPORT_GRPC: self.grpc,
        }

    @property
    def usable(self) -> list[Transport]:
        return [transport for transport in self._by_number.values() if not transport.refusal]

    def get(self, number: int) -> Transport:
        """Raises TransportError, with the reason, if this worker cannot use it."""
        transport = self._by_number.get(number)
        if transport is None or transport.refusal:
            raise TransportError(transport.refusal if transport else f"the worker does not know transport {number}.")
        return transport

    def offer(self, number: wire.Transport, probes: contextlib.ExitStack, stream: contextlib.ExitStack) -> wire.Offer:
        try:
            offer = self.get(number).offer(probes, stream)
        except FeedlineError as error:
            offer = wire.Offer(refusal=str(error))
        offer.transport = number
        return offer

    def close(self) -> None:
        self.fd_server.close()
