"""A worker's HTTP port, for Prometheus and for probes. Kubernetes' gRPC probes cannot speak TLS."""

import json
import logging
import socket
import socketserver
import ssl
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any

import prometheus_client

from feedline._core.error_codes import encode_error
from feedline.errors import AccessError, FeedlineError, NotFoundError, UnavailableError
from feedline_server.net.access import Access
from feedline_server.net.addresses import bind
from feedline_server.net.tls import ServerTls

log = logging.getLogger("feedline.worker")

_TIMEOUT_SECONDS = 10
_JSON = "application/json"


class HttpServer(socketserver.ThreadingTCPServer):
    """Serves from the moment it is made until `stop`. `unready` says why no new trainer should come, if that is so."""

    daemon_threads = True

    def __init__(
        self,
        host: str,
        port: int,
        access: Access,
        metrics: prometheus_client.CollectorRegistry,
        unready: Callable[[], str | None],
    ) -> None:
        socketserver.BaseServer.__init__(self, (host, port), _Handler)
        self.access, self.metrics, self.unready = access, metrics, unready
        self.socket = bind(host, port, "--metrics-port")
        self.port: int = self.socket.getsockname()[1]
        if access.tls_cert:
            # Shaking hands is left to each request's thread, so that a silent caller holds up nobody.
            context = ServerTls(access).context
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=[0.1], name="feedline-http", daemon=True).start()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.exception("a request to --metrics-port failed")


class _Handler(BaseHTTPRequestHandler):
    server: HttpServer
    connection: socket.socket
    timeout = _TIMEOUT_SECONDS

    def handle(self) -> None:
        try:
            super().handle()
        except OSError as error:
            log.debug("a caller of --metrics-port has gone: %s", error)

    def do_GET(self) -> None:
        status, kind, body = self._answer(self.path.partition("?")[0])
        self.send_response_only(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(body)))
        if status == 401:
            self.send_header("www-authenticate", "Bearer")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        log.debug(format, *args)

    def _answer(self, path: str) -> tuple[int, str, bytes]:
        if path == "/readyz" and (why := self.server.unready()):
            return _refusal(503, UnavailableError(why))
        if path in ("/healthz", "/readyz"):
            return 200, _JSON, b'{"status": "ok"}'
        if path != "/metrics":
            return _refusal(404, NotFoundError("a worker answers only /metrics, /healthz and /readyz."))
        certified = isinstance(self.connection, ssl.SSLSocket) and self.connection.getpeercert()
        if self.server.access.client_ca and not certified:
            return _refusal(403, AccessError("the worker needs a client certificate."))
        try:
            self.server.access.role_of(self.headers.get("authorization"), "the worker")
        except AccessError as error:
            return _refusal(401, error)
        return 200, prometheus_client.CONTENT_TYPE_LATEST, prometheus_client.generate_latest(self.server.metrics)


def _refusal(status: int, error: FeedlineError) -> tuple[int, str, bytes]:
    kind, detail = encode_error(error)
    return status, _JSON, json.dumps({"error": kind, "detail": detail}).encode()
