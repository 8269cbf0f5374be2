"""`tcp`: a segment is a memfd, whose bytes the worker sends over the loader's sockets."""

import contextlib
import os
import secrets
import threading
from collections.abc import Iterator

import numpy as np

from feedline._transport.stripes import MOST_CONNECTIONS
from feedline._transport.tcp.channel import READ, WELCOME, Channel
from feedline.errors import AccessError, ArgumentError, LimitError, NotFoundError
from feedline.v1 import worker_pb2 as wire
from feedline_server.engine.device import Gpu
from feedline_server.worker.transport.base import SECRET_BYTES
from feedline_server.worker.transport.memfd import MemfdTransport


class TcpTransport(MemfdTransport):
    """A TcpServer sets `port`, and hands over the connections that it accepts."""

    def __init__(self, gpu: Gpu | None) -> None:
        super().__init__(gpu)
        self.port = 0
        self.greeting = secrets.token_bytes(SECRET_BYTES)
        self._segments: dict[bytes, tuple[int, np.ndarray]] = {}
        self._streams: dict[bytes, set[Channel]] = {}
        self._lock = threading.Lock()

    def offer(self, probes: contextlib.ExitStack, stream: contextlib.ExitStack) -> wire.Offer:
        secret = secrets.token_bytes(SECRET_BYTES)
        self._streams[secret] = set()
        stream.callback(self._hang_up, secret)
        return wire.Offer(probe=wire.Segment(secret=secret), port=self.port, greeting=self.greeting)

    @contextlib.contextmanager
    def joining(self, secret: bytes, channel: Channel) -> Iterator[None]:
        """Count the connection as that stream's, which shuts it down as it ends."""
        with self._lock:
            if (channels := self._streams.get(secret)) is None:
                raise AccessError("no stream has that secret.")
            if len(channels) >= MOST_CONNECTIONS:
                raise LimitError(f"a stream may have {MOST_CONNECTIONS} connections.")
            channels.add(channel)
        try:
            yield
        finally:
            with self._lock:
                channels.remove(channel)

    def serve(self, channel: Channel) -> None:
        """Answer reads until the connection fails or one is wrong, and raise that."""
        channel.send(WELCOME)
        while True:
            self._send(channel, *READ.unpack(channel.read(READ.size)))

    def _publish(self, descriptor: int, memory: np.ndarray, cleanup: contextlib.ExitStack) -> bytes:
        secret = secrets.token_bytes(SECRET_BYTES)
        self._segments[secret] = descriptor, memory
        cleanup.callback(self._revoke, secret)
        return secret

    def _revoke(self, secret: bytes) -> None:
        with self._lock:
            del self._segments[secret]

    def _hang_up(self, secret: bytes) -> None:
        with self._lock:
            for channel in self._streams.pop(secret):
                channel.shut_down()

    def _send(self, channel: Channel, secret: bytes, offset: int, size: int) -> None:
        with self._lock:
            if secret not in self._segments:
                raise NotFoundError("no segment has that secret.")
            descriptor, memory = self._segments[secret]
            if offset + size > len(memory):
                raise ArgumentError(f"the range ends at byte {offset + size:,}, and the segment at {len(memory):,}.")
            # The segment may close meanwhile, and another's then get the number.
            descriptor = os.dup(descriptor)
        try:
            if channel.is_encrypted:
                channel.send(memory[offset : offset + size].data)
            else:
                channel.send_file(descriptor, offset, size)
        finally:
            os.close(descriptor)
