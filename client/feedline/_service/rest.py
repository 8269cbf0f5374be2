"""Calls to the control plane, with its errors raised as the types they had there."""

import dataclasses
import json
import ssl
import time
from typing import Any

import httpx

from feedline._core.deadline import Deadline
from feedline._core.error_codes import decode_error
from feedline._service.credentials import Credentials
from feedline._service.tls import client_context
from feedline.errors import AccessError, ArgumentError, UnavailableError

DEFAULT_URL = "http://127.0.0.1:8400"

# Long enough for a service that is just starting; short enough that a mistyped address is soon reported.
_RETRY_SECONDS = 3.0
_PAUSE_SECONDS = 0.1
# httpcore copies the rest of a body after each send: 300 MiB took 6.6 s of CPU in one piece, and 0.1 s in these.
_PIECE_BYTES = 1 << 20


class ControlPlane:
    def __init__(self, url: str, timeout: float, credentials: Credentials | None = None) -> None:
        credentials = credentials or Credentials()
        parsed = _parse_url(url, "https" if credentials.ca_cert or credentials.client_cert else "http")
        self.url = str(parsed).rstrip("/")
        self.timeout = timeout
        self.credentials = dataclasses.replace(credentials, tls_only=parsed.scheme == "https")
        self._http = _http_client(self.url, self.credentials)
        self._extensions = {"sni_hostname": credentials.control_name} if credentials.control_name else {}

    def request(self, method: str, path: str, timeout: float | None = None, **options: Any) -> httpx.Response:
        """`options` are httpx's. Parameters that are None are left out."""
        if len(content := options.get("content", b"")) > _PIECE_BYTES:
            options["content"] = [content[at : at + _PIECE_BYTES] for at in range(0, len(content), _PIECE_BYTES)]
            options["headers"] = options.get("headers", {}) | {"content-length": str(len(content))}
        seconds = self.timeout if timeout is None else timeout
        options["params"] = {key: value for key, value in options.get("params", {}).items() if value is not None}
        options["extensions"] = self._extensions
        deadline, retries = Deadline(seconds), Deadline(min(seconds, _RETRY_SECONDS))
        while True:
            # A busy or suspended process may wake long after its time is up. It gets one short last try.
            left = max(deadline.left, min(seconds, _PAUSE_SECONDS))
            try:
                response = self._http.request(method, path, timeout=left, **options)
                break
            except httpx.TimeoutException:
                raise UnavailableError(f"the service at {self.url} did not answer within {seconds:g} s.") from None
            except httpx.HTTPError as error:
                retry = isinstance(error, httpx.ConnectError)
                if refusal := self._tls_refusal(error, retries.seconds):
                    raise AccessError(refusal) from None
                if not retry or retries.left < 3 * _PAUSE_SECONDS:
                    hint = "" if retry or self.credentials.tls_only else " If it uses TLS, write https://."
                    raise UnavailableError(
                        f"cannot reach the service at {self.url}: {str(error).rstrip('.')}. "
                        f"Is `feedline serve` running there?{hint}"
                    ) from None
                time.sleep(_PAUSE_SECONDS)
        if not response.is_success:
            body = self._parse(response)
            if not isinstance(body, dict) or not {"error", "detail"} <= body.keys():
                raise self._stranger(response)
            raise decode_error(str(body["error"]), str(body["detail"]))
        return response

    def json(self, method: str, path: str, timeout: float | None = None, **options: Any) -> Any:
        return self._parse(self.request(method, path, timeout, **options))

    def _tls_refusal(self, error: httpx.HTTPError, seconds: float) -> str | None:
        """What to tell the user, if it is TLS that has failed and not the connection."""
        cause: BaseException | None = error
        while cause and not isinstance(cause, ssl.SSLError):
            cause = cause.__cause__ or cause.__context__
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
        return UnavailableError(
            f"{self.url} answered {response.status_code} {response.reason_phrase}, but not as a Feedline control "
            "plane does. Check the address."
        )


def _parse_url(url: str, default_scheme: str) -> httpx.URL:
    if "@" in str(url):  # every message quotes the address
        raise ArgumentError("a service's address cannot hold a user or a password. Use token= or FEEDLINE_TOKEN.")
    try:
        parsed = httpx.URL(url if "://" in url else f"{default_scheme}://{url}")
    except (httpx.InvalidURL, TypeError):
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or not 0 <= (parsed.port or 0) < 65536:
        raise ArgumentError(f"{url!r} is not the address of a service. It should look like {DEFAULT_URL}.")
    return parsed


def _http_client(url: str, credentials: Credentials) -> httpx.Client:
    return httpx.Client(
        base_url=url,
        headers=credentials.headers,
        # A proxy from the environment cannot reach this machine's loopback.
        trust_env=httpx.URL(url).host not in ("127.0.0.1", "localhost", "::1"),
        # Loading the certificates takes longer than a whole request, and plain HTTP never uses them.
        verify=credentials.tls_only and client_context(credentials),
        # Without idle connections there is nothing for a forked child to share with its parent.
        limits=httpx.Limits(max_keepalive_connections=0),
    )
