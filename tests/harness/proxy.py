"""A TCP relay on loopback that a test puts between a loader and a worker, and then breaks."""

import contextlib
import socket
import threading


class Proxy:
    """`ports` has its own port for each of the targets."""

    def __init__(self, *targets):
        self._listeners = {target: socket.create_server(("127.0.0.1", 0)) for target in targets}
        self.ports = {target: listener.getsockname()[1] for target, listener in self._listeners.items()}
        self._ends, self._silenced = {}, set()
        for target in targets:
            threading.Thread(target=self._accept, args=[target], daemon=True).start()

    def cut(self, only=None):
        """Close the connections that there are, to all targets or to one. New ones work."""
        for end in self._ends_to(only):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def silence(self, only=None):
        """Drop whatever comes on those connections, as a pulled cable does. New ones work."""
        self._silenced.update(self._ends_to(only))

    def close(self):
        for listener in self._listeners.values():
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
        self.cut()
        for end in (*self._listeners.values(), *self._ends_to(None)):
            end.close()

    def _port_for(self, target):
        return target

    def _ends_to(self, only):
        return [end for end, target in self._ends.copy().items() if only in (None, target)]

    def _accept(self, target):
        with contextlib.suppress(OSError):
            while near := self._listeners[target].accept()[0]:
                try:
                    far = socket.create_connection(("127.0.0.1", self._port_for(target)))
                except OSError:
                    near.close()
                    continue
                self._ends |= {near: target, far: target}
                for source, sink in ((near, far), (far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=[source, sink], daemon=True).start()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if source not in self._silenced:
                    sink.sendall(data)
        if source not in self._silenced:
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)
