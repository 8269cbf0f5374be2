"""An HTTP and SOCKS5 proxy that leads to one FakeStore, whatever it is asked for."""

import base64
import contextlib
import re
import select
import socket
import socketserver
import threading


class ForwardProxy(socketserver.ThreadingTCPServer):
    """`ports` are those that its connections to the store come from."""

    daemon_threads = True

    def __init__(self, store, login=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.ports = store.server_address, set()
        self.login = login and ":".join(login).encode()
        self.address = f"127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError):
            first = self.request.recv(1 << 16)
            unsent = self.socks() if first.startswith(b"\5") else self.http(first)
            if unsent is not None:
                self.relay(unsent)

    def socks(self):
        self.request.sendall(b"\5\2")
        login = self.request.recv(1024)
        user, password = login[2 : 2 + login[1]], login[3 + login[1] :]
        if user + b":" + password != self.server.login:
            return self.request.sendall(b"\1\1")
        self.request.sendall(b"\1\0")
        self.request.recv(1024)
        self.request.sendall(b"\5\0\0\1" + bytes(6))
        return b""

    def http(self, head):
        if self.server.login and base64.b64encode(self.server.login) not in head:
            return self.request.sendall(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
        if not head.startswith(b"CONNECT"):
            return head
        self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        return b""

    def relay(self, unsent):
        with socket.create_connection(self.server.target) as far:
            self.server.ports.add(far.getsockname()[1])
            receiver = far
            while True:
                receiver.sendall(re.sub(rb"^([A-Z]+ )http://[^/]+", rb"\1", unsent))
                sender = select.select([self.request, far], [], [])[0][0]
                receiver = far if sender is self.request else self.request
                if not (unsent := sender.recv(1 << 16)):
                    return
