"""One connection of the tcp transport, as both ends use it. worker.proto describes what crosses it."""

import contextlib
import os
import socket
import ssl
import struct
import threading

from feedline._transport.tcp.openssl import WholeTransfers

HELLO = struct.Struct("<16sH")  # the stream's secret, and the length of the Authorization header that follows
WELCOME = b"\1"
READ = struct.Struct("<16sQQ")  # a segment's secret, an offset and a size

# Silence is counted in such steps and not by a clock, which would also run while this process is stopped.
_SILENT_STEPS = 8
# A router forgets a connection that is idle for some minutes, as these are while a trainer validates.
_KEEPALIVE_SECONDS = 60


class Channel:
    """It owns the socket, and raises OSError. Any thread may call `shut_down`; the rest is for one at a time."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._tls: WholeTransfers | None = None
        self._closing = threading.Lock()

    @property
    def is_encrypted(self) -> bool:
        return isinstance(self._socket, ssl.SSLSocket)

    def open(self, most_silence: float | None = None) -> None:
        """Shake hands, under TLS. A read fails after `most_silence` seconds without a byte."""
        connection = self._socket
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
        if isinstance(connection, ssl.SSLSocket):
            connection.settimeout(most_silence)
            connection.do_handshake()
            self._tls = WholeTransfers.over(connection)
        self.allow_silence(most_silence)

    def allow_silence(self, seconds: float | None) -> None:
        if self.is_encrypted and not self._tls:
            self._socket.settimeout(seconds)
            return
        # With Python's own timeout, a call would return to it for every piece that arrives.
        self._socket.settimeout(None)
        step = divmod(round(1e6 * (seconds or 0) / _SILENT_STEPS), 1_000_000)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", *step))

    def read(self, size: int) -> bytes:
        self.fill(memoryview(data := bytearray(size)))
        return bytes(data)

    def fill(self, target: memoryview) -> None:
        silent_steps = 0
        while target:
            try:
                count, silent_steps = self._receive(target), 0
            except BlockingIOError:
                if (silent_steps := silent_steps + 1) == _SILENT_STEPS:
                    raise TimeoutError("timed out") from None
                continue
            if not count:
                raise ConnectionError("the connection was closed")
            target = target[count:]

    def send(self, data: bytes | memoryview) -> None:
        if self._tls:
            self._tls.send(memoryview(data))
        else:
            self._socket.sendall(data)

    def send_file(self, descriptor: int, offset: int, size: int) -> None:
        """Without a copy, so the bytes must not change until they have arrived. Not under TLS."""
        end = offset + size
        while offset < end:
            offset += os.sendfile(self._socket.fileno(), descriptor, offset, end - offset)

    def shut_down(self) -> None:
        """End every wait, now and later."""
        with self._closing, contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # SSLSocket's own would go on without TLS

    def close(self) -> None:
        self.shut_down()  # or a forked child's copy would keep the connection open
        with self._closing:
            if self._tls:
                self._tls.close()
            self._tls = None
            self._socket.close()

    def _receive(self, target: memoryview) -> int:
        if self._tls:
            return self._tls.receive(target)
        return self._socket.recv_into(target, 0, 0 if self.is_encrypted else socket.MSG_WAITALL)
