"""Stands before the REST application, and turns callers away before any of a request's body is read.

What is open, and what a reader may do, are lists. So a new route needs the full token until it is added to one.
"""

import asyncio
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from feedline._core.error_codes import encode_error
from feedline._service.job import RANKS_PATH
from feedline.errors import AccessError
from feedline_server.net.access import Access, Role

_PROBES = ("/healthz", "/readyz")
# They hold nothing of the user's, and a browser that opens them cannot send a token.
_MANUAL = ("/docs", "/openapi.json")
_PAGE = re.compile(r"/|/page/([\w-]+/)?[\w.-]+")
_FOR_READERS = ("/v1/", "/metrics")
_HOST = re.compile(r"(?:\[(?P<address>[^\]]+)\]|(?P<name>[^:]+))(?::[0-9]*)?")
_CERTIFIED = "feedline.certified"


class CertificateAwareProtocol(H11Protocol):
    """Tells the guard whether a client has shown a valid certificate, which uvicorn does not pass on.

    If TLS itself demanded one, probes would need one too, and a client without would get no reason.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = self.app_state | {_CERTIFIED: bool(transport.get_extra_info("peercert"))}


class _Forbidden(AccessError):
    """No other token is asked for."""


class Guard:
    """`host` is the name that the service was told to listen on."""

    def __init__(self, app: ASGIApp, access: Access, host: str) -> None:
        self._app = app
        self._access = access
        self._own_names = {"localhost", host.lower()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        try:
            if scope["type"] != "lifespan":
                self._admit(scope)
        except AccessError as error:
            status, headers = (403, {}) if isinstance(error, _Forbidden) else (401, {"www-authenticate": "Bearer"})
            kind, detail = encode_error(error)
            answer = JSONResponse({"error": kind, "detail": detail}, status, headers)
        await answer(scope, receive, send)

    def _admit(self, scope: Scope) -> None:
        path, headers, only_reads = scope["path"], Headers(scope=scope), scope.get("method") in ("GET", "HEAD")
        if only_reads and path in _PROBES:
            return
        if self._access.client_ca and not scope.get("state", {}).get(_CERTIFIED):
            raise _Forbidden(
                "the control plane needs a client certificate. Set FEEDLINE_CLIENT_CERT and FEEDLINE_CLIENT_KEY, or "
                "pass client_cert= and client_key= to connect()."
            )
        is_page = only_reads and _PAGE.fullmatch(path)
        if not self._access.token:
            # A browser sends an Origin even for a page's own modules, and behind a proxy it is the proxy's.
            if not is_page:
                self._refuse_other_origins(headers)
            self._refuse_other_names(headers)
        if is_page or (only_reads and path in _MANUAL):
            return
        role = self._access.role_of(headers.get("authorization"), "the control plane")
        if role is Role.READER and not (path.startswith(_FOR_READERS) if only_reads else path == RANKS_PATH):
            raise _Forbidden(
                "this token is read-only. To register or delete a pipeline, or to join as a worker, use the control "
                "plane's --token."
            )

    def _refuse_other_origins(self, headers: Headers) -> None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        own_origins = (f"http://{host}", f"https://{host}") if self._is_own(host) else ()
        calls = origin is not None and origin.lower() not in own_origins
        # An <img> or a frame sends no Origin, and could show a preview. Following a link is the user's own act.
        from_elsewhere = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if calls or (from_elsewhere and headers.get("sec-fetch-dest") != "document"):
            raise _Forbidden("a web page may not call a control plane that has no token. Start it with --token.")

    def _refuse_other_names(self, headers: Headers) -> None:
        """A page can have its own name resolve to this machine, and then sends it as Host."""
        # Under TLS the browser has already checked the name. With --insecure, the network's names are not known.
        if not (self._is_own(headers.get("host", "").lower()) or self._access.tls_cert or self._access.insecure):
            raise _Forbidden(
                "a control plane that has no token answers only to localhost or an IP address, so that web pages "
                "cannot reach it. Use one of those, or start it with --token or --insecure."
            )

    def _is_own(self, host: str) -> bool:
        """Whether no stranger's DNS could be behind this Host header."""
        if not (parts := _HOST.fullmatch(host)):
            return False
        try:
            ipaddress.ip_address(parts["address"] or parts["name"])
        except ValueError:
            return parts["name"] in self._own_names
        return True
