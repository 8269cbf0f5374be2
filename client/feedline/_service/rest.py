"""Calls to the control plane, with its errors raised as the types they had there."""

import copy
import dataclasses
import json
import os
import socket
import ssl
from typing import Any, Self, TypeVar

import httpx

from feedline._core.error_codes import decode_error
from feedline._service import outages
from feedline._service.credentials import Credentials
from feedline._service.outages import SHORTEST_PAUSE, AwayError, Outage, Waiting
from feedline._service.tls import client_context
from feedline.errors import AccessError, ArgumentError, UnavailableError

E = TypeVar("E", bound=BaseException)

DEFAULT_URL = "http://127.0.0.1:8400"

_CONNECT_SECONDS = 10.0
# A call that is cut off this often may be what brings the control plane down.
_MOST_CUTS = 3
_GATEWAY_ERRORS = 502, 503, 504
# A host that vanishes closes no connection. With these, a call that waits on one notices in 20 s.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
# httpcore copies the rest of a body after each send: 300 MiB took 6.6 s of CPU in one piece, and 0.1 s in these.
_PIECE_BYTES = 1 << 20


class _CutOffError(AwayError):
    """The call may have taken effect."""


class ControlPlane:
    def __init__(
        self, url: str, timeout: float, credentials: Credentials | None = None, waiting: Waiting = "briefly"
    ) -> None:
        credentials = credentials or Credentials()
        parsed = _parse_url(url, "https" if credentials.ca_cert or credentials.client_cert else "http")
        self.url = str(parsed).rstrip("/")
        self.timeout = timeout
        self.waiting = waiting
        self.credentials = dataclasses.replace(credentials, tls_only=parsed.scheme == "https")
        self._http = _http_client(self.url, self.credentials)
        self._extensions = {"sni_hostname": credentials.control_name} if credentials.control_name else {}

    def with_timeout(self, seconds: float) -> Self:
        """For a caller that names its own."""
        other = copy.copy(self)
        other.timeout, other.waiting = seconds, "briefly" if self.waiting == "briefly" else "always"
        return other

    def request(self, method: str, path: str, timeout: float | None = None, **options: Any) -> httpx.Response:
        """`options` are httpx's. Parameters that are None are left out. A call may arrive more than once."""
        if len(content := options.get("content", b"")) > _PIECE_BYTES:
            options["content"] = [content[at : at + _PIECE_BYTES] for at in range(0, len(content), _PIECE_BYTES)]
            options["headers"] = options.get("headers", {}) | {"content-length": str(len(content))}
        options["params"] = {key: value for key, value in options.get("params", {}).items() if value is not None}
        outage, cuts = Outage(self.url, self.timeout if timeout is None else timeout, self.waiting), 0
        while True:
            try:
                response = self._try(method, path, outage, options)
                break
            except AwayError as error:
                if (cuts := cuts + isinstance(error, _CutOffError)) == _MOST_CUTS:
                    raise UnavailableError(f"{error} It has cut this call off {cuts} times; see its log.") from None
                self._wait_until_back(outage, error)
        if not (response.is_success or (cuts and method == "DELETE" and response.status_code == 404)):
            raise self._refusal(response)
        outages.known.add(self.url)
        return response

    def json(self, method: str, path: str, timeout: float | None = None, **options: Any) -> Any:
        return self._parse(self.request(method, path, timeout, **options))

    def _wait_until_back(self, outage: Outage, error: AwayError) -> None:
        """Ask with a small call, since the real one may have a large body."""
        while True:
            outage.wait(error)
            try:
                self._try("GET", "/readyz", outage, {})
                return
            except AwayError as later:
                error = later

    def _try(self, method: str, path: str, outage: Outage, options: dict[str, Any]) -> httpx.Response:
        seconds = outage.deadline.seconds
        # A busy or suspended process may wake long after its time is up. It gets one short last try.
        left = max(outage.deadline.left, min(seconds, SHORTEST_PAUSE))
        timeout = httpx.Timeout(left, connect=min(left, _CONNECT_SECONDS))
        try:
            response = self._http.request(method, path, timeout=timeout, extensions=self._extensions, **options)
        except httpx.ConnectTimeout:
            raise AwayError(f"the service at {self.url} did not answer within {timeout.connect:.3g} s.") from None
        except httpx.HTTPError as error:
            if isinstance(error, httpx.TimeoutException) and outage.deadline.left < SHORTEST_PAUSE:
                raise UnavailableError(f"the service at {self.url} did not answer within {seconds:g} s.") from None
            raise self._failure(error, min(seconds, _CONNECT_SECONDS)) from None
        if response.status_code in _GATEWAY_ERRORS:
            refusal = self._refusal(response)
            # The control plane's own 503 passes only if it says so: a preview without a worker gets one too.
            if isinstance(refusal, AwayError) or "retry-after" in response.headers:
                raise AwayError(str(refusal))
        return response

    def _failure(self, error: httpx.HTTPError, seconds: float) -> Exception:
        if refusal := self._tls_refusal(error, seconds):
            return AccessError(refusal)
        where = f"{self.url} through FEEDLINE_PROXY" if _proxy_for(self.url) else self.url
        message = f"cannot reach the service at {where}: {str(error).rstrip('.')}. Is `feedline serve` running there?"
        if isinstance(error, httpx.ConnectError | httpx.ProxyError):
            return AwayError(message, was_refused=bool(_cause(error, ConnectionRefusedError)))
        if self.url in outages.known:
            return _CutOffError(message)
        return UnavailableError(message if self.credentials.tls_only else f"{message} If it uses TLS, write https://.")

    def _refusal(self, response: httpx.Response) -> Exception:
        try:
            body = json.loads(response.content)
            refusal = decode_error(str(body["error"]), str(body["detail"]))
        except (ValueError, LookupError, TypeError):
            return self._stranger(response)
        outages.known.add(self.url)
        return refusal

    def _tls_refusal(self, error: httpx.HTTPError, seconds: float) -> str | None:
        """What to tell the user, if it is TLS that has failed and not the connection."""
        cause = _cause(error, ssl.SSLError)
        if isinstance(cause, ssl.SSLCertVerificationError):
            return (
                f"the certificate of {self.url} is not trusted: {cause.verify_message.rstrip('.')}. Use a host name "
                "that it is valid for, and give the authority that signed it as ca_cert= or FEEDLINE_CA_CERT."
            )
        if getattr(cause, "reason", None) in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            return f"{self.url} does not speak TLS. Write http://, or start the service with --tls-cert."
        was_cut_off = cause or not isinstance(error, httpx.ConnectError)
        if was_cut_off and self.credentials.tls_only and self._refuses_certificate(seconds):
            return (
                f"{self.url} refuses the client certificate {self.credentials.client_cert}. It must be in date, allow "
                "client authentication, and be signed by the service's --client-ca."
            )
        return None

    def _refuses_certificate(self, seconds: float) -> bool:
        """asyncio hangs up without a TLS alert, as a crash does. Only a refusal spares the calls without one."""

        def answers(credentials: Credentials) -> bool | None:
            try:
                with _http_client(self.url, credentials) as http:
                    http.get("/healthz", timeout=seconds, extensions=self._extensions)
            except httpx.HTTPError as error:
                return None if isinstance(error, httpx.TimeoutException) else False
            return True

        anonymous = dataclasses.replace(self.credentials, client_cert=None, client_key=None)
        # Between two answers, so that a control plane that is just stopping or starting is not mistaken.
        trials = (anonymous, True), (self.credentials, False), (anonymous, True)
        return bool(self.credentials.client_cert) and all(answers(shown) is wanted for shown, wanted in trials)

    def _parse(self, response: httpx.Response) -> Any:
        try:
            return json.loads(response.content)
        except ValueError:
            raise self._stranger(response) from None

    def _stranger(self, response: httpx.Response) -> UnavailableError:
        return (AwayError if response.status_code in _GATEWAY_ERRORS else UnavailableError)(
            f"{self.url} answered {response.status_code} {response.reason_phrase}, but not as a Feedline control "
            "plane does. Check the address."
        )


def _cause(error: BaseException | None, kind: type[E]) -> E | None:
    while error:
        if isinstance(error, kind):
            return error
        error = error.__cause__ or error.__context__
    return None


def _parse_url(url: str, default_scheme: str) -> httpx.URL:
    if "@" in str(url):  # every message quotes the address
        raise ArgumentError("a service's address cannot hold a user or a password. Use token= or FEEDLINE_TOKEN.")
    if not (parsed := _http_url(url, default_scheme)):
        raise ArgumentError(f"{url!r} is not the address of a service. It should look like {DEFAULT_URL}.")
    return parsed


def _http_url(text: str, default_scheme: str) -> httpx.URL | None:
    try:
        url = httpx.URL(text if "://" in text else f"{default_scheme}://{text}")
    except (httpx.InvalidURL, TypeError):
        return None
    return url if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 65536 else None


def _http_client(url: str, credentials: Credentials) -> httpx.Client:
    tuning = [(socket.IPPROTO_TCP, getattr(socket, key), n) for key, n in _KEEPALIVE.items() if hasattr(socket, key)]
    transport = httpx.HTTPTransport(
        # Loading the certificates takes longer than a whole request, and plain HTTP never uses them.
        verify=credentials.tls_only and client_context(credentials),
        # Without idle connections there is nothing for a forked child to share with its parent.
        limits=httpx.Limits(max_keepalive_connections=0),
        proxy=_proxy_for(url),
        socket_options=[(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1), *tuning],
    )
    # HTTP_PROXY and its like are set for other traffic, and their proxy would see the token.
    return httpx.Client(base_url=url, headers=credentials.headers, transport=transport, trust_env=False)


def _proxy_for(url: str) -> httpx.URL | None:
    """No proxy can reach this machine's loopback."""
    if not (proxy := os.environ.get("FEEDLINE_PROXY")) or httpx.URL(url).host in ("127.0.0.1", "localhost", "::1"):
        return None
    if not (parsed := _http_url(proxy, "http")):  # the message does not quote it, since it may hold a password
        raise ArgumentError("FEEDLINE_PROXY must be the address of an HTTP proxy, such as http://proxy:3128.")
    return parsed
