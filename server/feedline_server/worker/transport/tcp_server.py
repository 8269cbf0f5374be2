"""The port of the tcp transport. It lets in callers with a token and a stream's secret, and bounds what others hold."""

import contextlib
import logging
import math
import socket
import ssl
import threading
import time

from feedline._transport.tcp.channel import HELLO, Channel
from feedline.errors import FeedlineError
from feedline_server.net.access import Access
from feedline_server.net.tls import ServerTls
from feedline_server.worker.transport.tcp import TcpTransport

log = logging.getLogger("feedline.worker")

# For callers that have yet to show both. The oldest makes way for a new one, so idle ones cannot lock a trainer out.
_MOST_UNKNOWN_CALLERS = 128
_UNKNOWN_SECONDS = 10
_POLL_SECONDS = 0.5
_BACKLOG = 1024


class TcpServer:
    """Serves from the moment it is made until `stop`. Loaders are told `advertised_port`, or else the listener's."""

    def __init__(
        self, transport: TcpTransport, listener: socket.socket, advertised_port: int | None, access: Access
    ) -> None:
        self.port: int = listener.getsockname()[1]
        transport.port = advertised_port or self.port
        self._transport, self._listener, self._access = transport, listener, access
        self._context = ServerTls(access).context if access.tls_cert else None
        if self._context and access.client_ca:
            self._context.verify_mode = ssl.CERT_REQUIRED
        self._unknown: dict[Channel, float] = {}  # when each came, oldest first
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        listener.listen(_BACKLOG)
        listener.settimeout(_POLL_SECONDS)
        self._thread = threading.Thread(target=self._accept_loop, name="feedline-tcp-server", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()
        self._dismiss(came_before=math.inf)

    def _accept_loop(self) -> None:
        while not self._stopped.is_set():
            try:
                self._start(self._listener.accept()[0])
            except TimeoutError:
                pass
            except (OSError, RuntimeError) as error:  # out of descriptors or threads, which may pass
                log.debug("a caller of --tcp-port was not accepted: %s", error)
                self._stopped.wait(0.01)
            self._dismiss(came_before=time.monotonic() - _UNKNOWN_SECONDS)

    def _start(self, connection: socket.socket) -> None:
        if self._context:  # the hands are shaken on the caller's thread, so that a silent one holds up nobody
            connection = self._context.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        channel = Channel(connection)
        with self._lock:
            self._unknown[channel] = time.monotonic()
        threading.Thread(target=self._serve, args=[channel], name="feedline-tcp", daemon=True).start()

    def _dismiss(self, came_before: float) -> None:
        with self._lock:
            for channel, came_at in list(self._unknown.items()):
                if came_at >= came_before and len(self._unknown) <= _MOST_UNKNOWN_CALLERS:
                    break
                del self._unknown[channel]
                channel.shut_down()

    def _serve(self, channel: Channel) -> None:
        try:
            channel.open()
            channel.send(self._transport.greeting)
            secret, length = HELLO.unpack(channel.read(HELLO.size))
            self._access.role_of(channel.read(length).decode("latin-1"), "the worker")
            with self._transport.joining(secret, channel):
                self._forget(channel)
                self._transport.serve(channel)
        except (OSError, FeedlineError) as error:
            log.debug("a connection to --tcp-port has ended: %s", error)
        finally:
            self._forget(channel)
            channel.close()

    def _forget(self, channel: Channel) -> None:
        with self._lock:
            self._unknown.pop(channel, None)
