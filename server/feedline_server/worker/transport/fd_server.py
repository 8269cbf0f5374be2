"""Gives out segments' descriptors over a Unix socket, each once and for its secret. Any local user may connect.

A worker removes no socket but its own: one that refuses connections may belong to a worker that is just starting,
or to another machine that mounts the same folder.
"""

import contextlib
import os
import secrets
import socket
import socketserver
import threading

from feedline._transport.socket_names import new_socket_name
from feedline.errors import ArgumentError
from feedline_server.worker.transport.base import SECRET_BYTES

_CLAIM_SECONDS = 10


class FdServer:
    def __init__(self, socket_dir: str) -> None:
        self.socket_path = os.path.join(os.path.abspath(socket_dir), new_socket_name())
        self._descriptors: dict[bytes, int] = {}
        self._lock = threading.Lock()
        try:
            os.makedirs(socket_dir, exist_ok=True)
            self._server = _Server(self.socket_path, lambda connection, *_: self._hand_over(connection))  # type: ignore[arg-type]
            os.chmod(self.socket_path, 0o666)
        except OSError as error:
            raise ArgumentError(
                f"cannot make a socket in {socket_dir}: {error.strerror or error}. Pass another --socket-dir."
            ) from None
        threading.Thread(target=self._server.serve_forever, args=[0.2], name="feedline-fd-server", daemon=True).start()

    def publish(self, descriptor: int, cleanup: contextlib.ExitStack) -> bytes:
        """Return the descriptor's secret, which holds until `cleanup` is closed."""
        secret = secrets.token_bytes(SECRET_BYTES)
        self._descriptors[secret] = descriptor
        cleanup.callback(self._revoke, secret)
        return secret

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.socket_path)

    def _revoke(self, secret: bytes) -> None:
        with self._lock:
            self._descriptors.pop(secret, None)

    def _hand_over(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            connection.settimeout(_CLAIM_SECONDS)
            secret = connection.recv(SECRET_BYTES)
            # Under the lock, so that the descriptor is not closed, and its number reused, on the way.
            with self._lock:
                if secret in self._descriptors:
                    socket.send_fds(connection, [b"\0"], [self._descriptors.pop(secret)])


class _Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 1024
