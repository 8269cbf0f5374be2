"""The trainer's end of the tcp transport."""

import signal
import socket
import ssl

import numpy as np

from feedline._core import timing
from feedline._service.endpoint import Endpoint
from feedline._service.tls import client_context
from feedline._transport.base import Handshake, NoAnswerError, Receiver, Transport
from feedline._transport.segments import SegmentReceiver
from feedline._transport.stripes import LEAST_BYTES_FOR_A_HELPER, StripeReader, broken_off, connection_count
from feedline._transport.tcp import openssl
from feedline._transport.tcp.channel import HELLO, READ, WELCOME, Channel
from feedline.errors import TransportError
from feedline.v1 import worker_pb2 as wire


class Tcp(Transport):
    name, number = "tcp", wire.TRANSPORT_TCP

    def receiver(self, handshake: Handshake, offer: wire.Offer) -> Receiver:
        connections = _connections(handshake.endpoint, offer)
        connections[0].test()
        if handshake.claim_from_helper:
            connections[0].close()
            return SegmentReceiver(handshake.claim_from_helper)
        return StripeReader(connections, handshake.allocate)

    def wants_helper(self, endpoint: Endpoint, batch_bytes: float) -> bool:
        return bool(endpoint.tls_name) and not openssl.library() and batch_bytes >= LEAST_BYTES_FOR_A_HELPER

    def helper_reader(self, handshake: Handshake, offer: wire.Offer) -> StripeReader:
        return StripeReader(_connections(handshake.endpoint, offer), handshake.allocate)


def _connections(endpoint: Endpoint, offer: wire.Offer) -> list["_Connection"]:
    context = client_context(endpoint.credentials) if endpoint.tls_name else None
    return [_Connection(endpoint, offer, context) for _ in range(connection_count())]


class _Connection:
    """It is made when it is first needed."""

    def __init__(self, endpoint: Endpoint, offer: wire.Offer, context: ssl.SSLContext | None) -> None:
        self._endpoint, self._offer, self._context = endpoint, offer, context
        self._host = endpoint.address.rpartition(":")[0]
        self._channel: Channel | None = None
        self._cancelled = False

    def test(self) -> None:
        try:
            self._open()
        except OSError as error:
            self.close()
            kind = NoAnswerError if isinstance(error, TimeoutError) else TransportError
            raise kind(
                f"the worker cannot be reached at {self._host}:{self._offer.port} ({error.strerror or error}). "
                "Set that port with --tcp-port and let it through, or name the mapped one in --advertise."
            ) from None

    def read(self, secret: bytes, offset: int, target: np.ndarray) -> None:
        if not len(target):  # the slot would be released, and perhaps replaced, before the worker had read the request
            return
        # Only Feedline's threads read. OpenSSL cannot write with MSG_NOSIGNAL, and SIGPIPE may have been made fatal.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        try:
            channel = self._channel or self._open()
            channel.send(READ.pack(secret, offset, len(target)))
            channel.fill(target.data)
        except OSError:
            self.cancel()  # the rest of the answer may still come, and must not be taken for the next one
            raise broken_off(self._endpoint.address) from None

    def cancel(self) -> None:
        self._cancelled = True
        if self._channel:
            self._channel.shut_down()

    def close(self) -> None:
        if self._channel:
            self._channel.close()

    def _open(self) -> Channel:
        connection = socket.create_connection((self._host.strip("[]"), self._offer.port), timing.CONNECT_TIMEOUT)
        if self._context:
            name = self._endpoint.tls_name
            connection = self._context.wrap_socket(connection, server_hostname=name, do_handshake_on_connect=False)
        channel = self._channel = Channel(connection)
        if self._cancelled:
            raise ConnectionAbortedError
        channel.open(timing.CONNECT_TIMEOUT)
        # Behind a port mapping, anything may listen there. It must not get the token.
        if channel.read(len(self._offer.greeting)) != self._offer.greeting:
            raise ConnectionError("another program answers there")
        authorization = dict(self._endpoint.metadata).get("authorization", "").encode()
        channel.send(HELLO.pack(self._offer.probe.secret, len(authorization)) + authorization)
        channel.read(len(WELCOME))
        channel.allow_silence(timing.PING_INTERVAL + timing.PING_TIMEOUT)
        return channel
