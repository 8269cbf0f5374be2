"""Google Cloud Storage."""

import contextlib
import errno
import json
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import google.auth
from fsspec.config import apply_config
from gcsfs.core import GCSFileSystem
from google.auth import exceptions
from google.auth.transport.requests import Request

from feedline_server.data.storage.retries import PassingError, StoreError, is_passing, passing
from feedline_server.data.storage.status import GCS_TAG, Status, tag_of, time_of_generation
from feedline_server.data.storage.stores import tokens
from feedline_server.data.storage.stores.bucket import Page, no_bucket
from feedline_server.data.storage.stores.connections import STALL_SECONDS, Connections
from feedline_server.data.storage.stores.exchange import Exchange
from feedline_server.data.storage.stores.store import error_of
from feedline_server.data.storage.stores.transfer import Transfer

_SCOPE = "https://www.googleapis.com/auth/devstorage.read_only"
_FIELDS = "items(name,size,generation,crc32c),prefixes,nextPageToken"
_CRC32C = re.compile(r"crc32c=([^,\s]+)")


class GcsSession:
    """Where no credentials are found its requests are anonymous, which is enough for a public bucket."""

    def __init__(self, bucket: str, reached: set[str]) -> None:
        self._bucket = bucket
        self.connections = Connections(reached)
        self._request, self._renewing = _AuthRequest(self.connections), threading.Lock()
        # As in Google's own clients, an emulator gets no credentials and none are looked for.
        is_emulated = os.environ.get("STORAGE_EMULATOR_HOST", "") not in ("", "default")
        token = "anon" if is_emulated else apply_config(GCSFileSystem, {}).get("token")
        with _translating():
            fs = GCSFileSystem(access="read_only", token=token or "anon", skip_instance_cache=True)
            self._credentials = fs.credentials.credentials if token else _default_credentials(self._request)
        self._objects = f"{fs.base}b/{bucket}/o"
        self.advice = (
            "Check that the worker's Google credentials are current, and have the role Storage Object Viewer"
            if self._credentials
            else "The worker has no Google credentials: give it GOOGLE_APPLICATION_CREDENTIALS or a service account"
        )

    def page(self, prefix: str, token: str | None) -> Page:
        asked = {"prefix": prefix, "delimiter": "/", "fields": _FIELDS} | ({"pageToken": token} if token else {})
        query = urlencode(asked, errors="surrogateescape", quote_via=quote)
        self.connections.run([answer := Exchange(f"{self._objects}?{query}", self._authorization())])
        if answer.status != 200:
            raise no_bucket(self._bucket) if answer.status == 404 else self.explain(answer)
        try:
            return _page_in(json.loads(answer.body))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise passing("the server's answer is not a listing") from None

    def requester(self) -> Callable[[str], tuple[str, list[str]]]:
        # Without this, an object that was stored compressed would come unpacked, whole and not of its listed size.
        headers = ["Accept-Encoding: gzip", *self._authorization()]
        return lambda key: (f"{self._objects}/{quote(key, '', errors='surrogateescape')}?alt=media", headers)

    def time_and_tag(self, transfer: Transfer) -> tuple[int, int]:
        # The answer to a range may lack the hash, which leaves the generation.
        stated = _CRC32C.search(transfer.header("x-goog-hash"))
        return time_of_generation(transfer.header("x-goog-generation")), tag_of(GCS_TAG, stated[1] if stated else None)

    def explain(self, exchange: Exchange) -> OSError:
        if exchange.status == 404 and b"bucket does not exist" in exchange.body:
            return no_bucket(self._bucket)
        return error_of(exchange)

    def _authorization(self) -> list[str]:
        fields: dict[str, str] = {}
        if self._credentials:
            with self._renewing, _translating():
                if not self._credentials.valid:
                    self._credentials.refresh(self._request)
                self._credentials.apply(fields)
        return [f"{name}: {value}" for name, value in fields.items()]


class _Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]
    data: bytes


class _AuthRequest(Request):
    """Makes google-auth's requests, so that they take the proxy that reads take, and the metadata server's none."""

    def __init__(self, connections: Connections) -> None:
        super().__init__()
        self.session.trust_env = False
        self._connections = connections

    def __call__(
        self,
        url: str,
        method: str = "GET",
        body: Any = None,
        headers: Any = None,
        timeout: float = STALL_SECONDS,
        **more: Any,
    ) -> Any:
        if any(name.lower() == "metadata-flavor" for name in headers or ()):
            return super().__call__(url, method, body, headers, timeout, **more)
        lines = [f"{name}: {value}" for name, value in (headers or {}).items()]
        self._connections.run([answer := Exchange(url, lines, method, os.fsencode(body or b""))])
        error = tokens.failure_of("Google's token service", answer)
        # Tokens come by POST. The library does without some of what it asks for otherwise, such as the project.
        if error and (method == "POST" or answer.broke_off or is_passing(error)):
            raise error
        return _Answer(answer.status, answer.all_headers(), bytes(answer.body))


def _default_credentials(request: _AuthRequest) -> Any:
    try:
        return google.auth.default([_SCOPE], request)[0]
    except exceptions.DefaultCredentialsError:
        if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
            reason = "the file that GOOGLE_APPLICATION_CREDENTIALS names is missing, or holds no credentials"
            raise StoreError(errno.EINVAL, reason) from None
        return None


def _page_in(page: Mapping[str, Any]) -> Page:
    objects = []
    for one in page.get("items", ()):
        time, tag = time_of_generation(str(one.get("generation"))), tag_of(GCS_TAG, one.get("crc32c"))
        objects.append((one["name"], Status(int(one["size"]), time, tag)))
    return Page(objects, page.get("prefixes", []), page.get("nextPageToken"))


@contextlib.contextmanager
def _translating() -> Iterator[None]:
    """The libraries' own messages name endpoints, accounts and files of credentials."""
    try:
        yield
    except (StoreError, PassingError):
        raise
    except Exception as error:
        if isinstance(cause := error.__cause__ or error, exceptions.TransportError):
            # With an answer, the library passes that on as the second argument.
            answer = cause.args[1] if len(cause.args) > 1 else None
            if isinstance(status := getattr(answer, "status", None), int):
                raise tokens.refusal("Google's metadata server", status, "") from None
            raise passing("Google's metadata server does not answer") from None
        reason = f"Cloud Storage cannot be used ({type(error).__name__}). Check the worker's Google credentials"
        raise StoreError(errno.EINVAL, reason) from None
