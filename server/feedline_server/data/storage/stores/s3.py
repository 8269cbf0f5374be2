"""Amazon S3 and the stores that speak its protocol."""

import asyncio
import contextlib
import errno
import functools
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote, unquote_plus, urlencode, urlsplit
from xml.etree import ElementTree

from aiobotocore.awsrequest import AioAWSResponse
from aiobotocore.config import AioConfig
from aiobotocore.session import AioSession
from botocore import exceptions
from botocore.loaders import create_loader
from botocore.parsers import ResponseParserError
from fsspec.asyn import sync
from s3fs import S3FileSystem

from feedline_server.data.storage.retries import PassingError, StoreError, passing
from feedline_server.data.storage.status import S3_TAG, Status, tag_of, time_of
from feedline_server.data.storage.stores import tokens
from feedline_server.data.storage.stores.bucket import Page, no_bucket
from feedline_server.data.storage.stores.connections import Connections
from feedline_server.data.storage.stores.exchange import Exchange
from feedline_server.data.storage.stores.signing import Signer
from feedline_server.data.storage.stores.store import error_of
from feedline_server.data.storage.stores.transfer import Transfer

# Reading botocore's descriptions of the service takes most of the time and memory of a new session.
_loader = functools.cache(create_loader)

# botocore renews credentials ten minutes or more before they expire.
_SIGNER_SECONDS = 60
_CODE = re.compile(rb"<Code>(\w{1,60})</Code>")
_CONTAINER_ANSWER = re.compile(r"non 200 response \(?(\d{3})[^:]*: (.*)", re.DOTALL)
_SCOPE = re.compile(r"Credential=[^,]*/([^/]+)/([^/]+)/aws4_request")
# These come with the status 400.
_BAD_CREDENTIALS = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")


def _without_traceback(record: logging.LogRecord) -> bool:
    """The library logs one for each attempt at credentials, with the whole answer. Our own error has the cause."""
    record.exc_info = None
    return True


logging.getLogger("aiobotocore.credentials").addFilter(_without_traceback)


class S3Session:
    """Where no credentials are found its requests are unsigned, which is enough for a public bucket."""

    def __init__(self, bucket: str, reached: set[str]) -> None:
        self._bucket = bucket
        self._signer: Signer | None = None
        with _translating():
            session = AioSession()
            session.register_component("data_loader", _loader(session.get_config_variable("data_path")))
            session.set_default_client_config(AioConfig(retries={"total_max_attempts": 1}))
            self.connections = Connections(reached, session.get_config_variable("ca_bundle"))
            # Not a method: in a cycle, s3fs's clean-up could run on its own loop's thread.
            session.register("before-send", functools.partial(_send, self.connections))
            _ask_the_instance_directly(session)
            self._fs = S3FileSystem(session=session, skip_instance_cache=True)
            self._credentials = None if self._fs.anon else sync(self._fs.loop, session.get_credentials)
            self._fs.anon = self._credentials is None
            self._url, self._region = self._locate()
        self.advice = (
            "Check that the worker's AWS credentials are current, and allow s3:GetObject and s3:ListBucket"
            if self._credentials
            else "The worker has no AWS credentials: give it AWS_PROFILE, AWS_ACCESS_KEY_ID or a role"
        )

    def page(self, prefix: str, token: str | None) -> Page:
        asked = {"continuation-token": token} if token else {}
        asked |= {"delimiter": "/", "encoding-type": "url", "list-type": "2", "prefix": prefix}
        path, query = self._url.path or "/", urlencode(asked, errors="surrogateescape", quote_via=quote)
        headers = signer.headers(path, query) if (signer := self._current_signer()) else []
        self.connections.run([answer := Exchange(f"{self._url.scheme}://{self._url.netloc}{path}?{query}", headers)])
        if answer.status != 200:
            raise no_bucket(self._bucket) if answer.status == 404 else self.explain(answer)
        try:
            return _page_in(ElementTree.fromstring(answer.body))
        except (ElementTree.ParseError, ValueError):
            raise passing("the server's answer is not a listing") from None

    def requester(self) -> Callable[[str], tuple[str, list[str]]]:
        origin, base = f"{self._url.scheme}://{self._url.netloc}", self._url.path.removesuffix("/")
        signer = self._current_signer()

        def request(key: str) -> tuple[str, list[str]]:
            path = f"{base}/{quote(key, errors='surrogateescape')}"
            return origin + path, signer.headers(path) if signer else []

        return request

    def time_and_tag(self, transfer: Transfer) -> tuple[int, int]:
        return time_of(transfer.header("last-modified")), tag_of(S3_TAG, transfer.header("etag"))

    def explain(self, exchange: Exchange) -> OSError:
        code = found[1].decode() if (found := _CODE.search(exchange.body)) else ""
        if code == "NoSuchBucket":
            return no_bucket(self._bucket)
        if code == "RequestTimeout":
            return passing("the server did not get the request in time")
        if code == "KeyTooLongError":
            return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        if code in _BAD_CREDENTIALS:
            return StoreError(errno.EACCES, f"access was refused (HTTP {exchange.status} {code})")
        return error_of(exchange, code)

    def _locate(self) -> tuple[Any, str]:
        """The bucket's URL and region, from a request of botocore's: it knows the settings, and follows a redirect."""
        sent: list[Any] = []
        client = self._fs.connect()
        client.meta.events.register_first("before-send.s3.HeadBucket", lambda request, **_: sent.append(request))
        try:
            sync(self._fs.loop, client.head_bucket, Bucket=self._bucket)
        except exceptions.ClientError as error:
            if (status := error.response["ResponseMetadata"]["HTTPStatusCode"]) == 404:
                raise no_bucket(self._bucket) from None
            # Credentials may be good for a part of the bucket only. If they are bad, a read will be told why.
            if status not in (400, 401, 403):
                raise StoreError(errno.EPROTO, f"the server answered HTTP {status}") from None
        if not self._credentials:
            return urlsplit(sent[-1].url), ""
        claim = sent[-1].headers.get("Authorization", b"")
        scope = _SCOPE.search(claim.decode() if isinstance(claim, bytes) else claim)
        if not scope or scope[2] != "s3":
            raise StoreError(errno.ENOTSUP, "only general purpose buckets with Signature Version 4 can be read")
        return urlsplit(sent[-1].url), scope[1]

    def _current_signer(self) -> Signer | None:
        if not self._credentials:
            return None
        now = time.time()
        if not self._signer or abs(now - self._signer.made) > _SIGNER_SECONDS:
            with _translating():
                keys = sync(self._fs.loop, self._credentials.get_frozen_credentials)
            self._signer = Signer(keys.access_key, keys.secret_key, keys.token, self._region, self._url.netloc, now)
        return self._signer


class _Body:
    """What aiobotocore uses of aiohttp's response."""

    def __init__(self, exchange: Exchange) -> None:
        self.raw_headers = [(name.encode(), value.encode()) for name, value in exchange.all_headers().items()]
        self._content = bytes(exchange.body)

    async def read(self) -> bytes:
        return self._content


async def _send(connections: Connections, request: Any, event_name: str, **_: object) -> Any:
    """Makes botocore's requests, to S3 and for credentials, so that they take the proxy that reads take."""
    headers = [f"{name}: {os.fsdecode(value)}" for name, value in request.headers.items()]
    exchange = Exchange(request.url, headers, request.method, os.fsencode(request.body or b""))
    await asyncio.to_thread(connections.run, [exchange])
    if (service := event_name.split(".")[1]) != "s3":
        if error := tokens.failure_of(service.upper(), exchange):
            raise error
    elif exchange.broke_off or exchange.status > 404:
        error = error_of(exchange)
        if isinstance(error, PassingError) and exchange.is_throttled:
            error.retry_after = exchange.retry_after  # the next attempt has other connections, which do not know of it
        raise error
    return AioAWSResponse(request.url, exchange.status, exchange.all_headers(), _Body(exchange))


def _ask_the_instance_directly(session: Any) -> None:
    """botocore would ask the environment's proxy for the instance's role, and has no setting against it."""
    fetcher = session.get_component("credential_provider").get_provider("iam-role")._role_fetcher
    fetcher._session = type(fetcher._session)(timeout=fetcher._timeout)


def _page_in(root: ElementTree.Element) -> Page:
    space, _, kind = root.tag.rpartition("}")
    if kind != "ListBucketResult":
        raise ValueError(kind)
    space += "}" * bool(space)

    def text(element: ElementTree.Element, name: str) -> str:
        return element.findtext(space + name, "")

    decoded = unquote_plus if text(root, "EncodingType") == "url" else str
    objects = []
    for one in root.iter(f"{space}Contents"):
        status = Status(int(text(one, "Size")), time_of(text(one, "LastModified")), tag_of(S3_TAG, text(one, "ETag")))
        objects.append((decoded(text(one, "Key")), status))
    prefixes = [decoded(text(one, "Prefix")) for one in root.iter(f"{space}CommonPrefixes")]
    return Page(objects, prefixes, text(root, "NextContinuationToken"))


@contextlib.contextmanager
def _translating() -> Iterator[None]:
    """The libraries' own messages name endpoints, key ids and files of credentials."""
    try:
        yield
    except (StoreError, PassingError):
        raise
    except exceptions.CredentialRetrievalError as error:
        raise _no_credentials(error.kwargs["provider"], str(error.kwargs["error_msg"])) from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError, ResponseParserError) as error:
        raise passing(f"a service for AWS credentials gave none ({type(error).__name__})") from None
    except OSError as error:
        reason = f"a file of the worker's AWS credentials, such as its web identity, cannot be read ({error.strerror})"
        raise StoreError(errno.EINVAL, reason) from None
    except Exception as error:
        reason = f"S3 cannot be used ({type(error).__name__}). Check the worker's AWS settings"
        raise StoreError(errno.EINVAL, reason) from None


def _no_credentials(provider: str, message: str) -> OSError:
    if provider == "custom-process":  # what it printed may be anything
        return StoreError(errno.EINVAL, "the profile's credential_process has failed. Run it by hand to see why")
    if answer := _CONTAINER_ANSWER.search(message):
        secret = os.environ.get("AWS_CONTAINER_AUTHORIZATION_TOKEN", "")
        return tokens.refusal("the container's credentials endpoint", int(answer[1]), answer[2], [secret])
    return passing(f"the source of AWS credentials '{provider}' does not answer")
