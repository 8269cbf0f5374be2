"""Gives out segments in return for their secrets: descriptors over a Unix socket, or bytes for Read.

A secret travels only on the stream that owns its segment, so it is all the proof that a caller needs.
That is why any local user may connect to the socket.

A worker removes no socket but its own: one that refuses connections may belong to a worker that is just starting,
or to another machine that mounts the same folder.
"""

import contextlib
import os
import secrets
import socket
import socketserver
import threading

import numpy as np

from feedline._transport.socket_names import new_socket_name
from feedline.errors import ArgumentError, NotFoundError
from feedline_server.worker.transport.segments import Segment

_SECRET_BYTES = 16
_CLAIM_SECONDS = 10


class FdServer:
    def __init__(self, socket_dir: str) -> None:
        self.socket_path = os.path.join(os.path.abspath(socket_dir), new_socket_name())
        self._segments: dict[bytes, Segment] = {}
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

    def deposit(self, segment: Segment) -> bytes:
        """Return the segment's secret, which holds until the segment is closed."""
        secret = secrets.token_bytes(_SECRET_BYTES)
        self._segments[secret] = segment
        segment.cleanup.callback(self._revoke, secret)
        return secret

    def readable(self, secret: bytes) -> np.ndarray:
        if len(secret) != _SECRET_BYTES:
            raise ArgumentError(f"expected a ReadRequest with a secret of {_SECRET_BYTES} bytes.")
        segment = self._segments.get(secret)
        if segment is None or segment.descriptor is not None or isinstance(segment.target, int):
            raise NotFoundError("no segment has that secret. Its stream may have ended.")
        return segment.target

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.socket_path)

    def _revoke(self, secret: bytes) -> None:
        with self._lock:
            self._segments.pop(secret, None)

    def _hand_over(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            connection.settimeout(_CLAIM_SECONDS)
            secret = connection.recv(_SECRET_BYTES)
            # Under the lock, so that the descriptor is not closed, and its number reused, on the way.
            with self._lock:
                segment = self._segments.get(secret)
                if segment is not None and segment.descriptor is not None:
                    del self._segments[secret]
                    socket.send_fds(connection, [b"\0"], [segment.descriptor])


class _Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 1024
