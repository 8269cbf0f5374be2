"""Amazon S3 and the stores that speak its protocol."""

import contextlib
import errno
import functools
import re
import time
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp
from aiobotocore.session import AioSession
from botocore import exceptions
from botocore.loaders import create_loader
from botocore.parsers import ResponseParserError
from fsspec.asyn import sync
from s3fs import S3FileSystem

from feedline_server.data.storage.retries import StoreError, passing
from feedline_server.data.storage.status import S3_TAG, Status, tag_of, time_of
from feedline_server.data.storage.stores import connections
from feedline_server.data.storage.stores.bucket import Page, no_bucket
from feedline_server.data.storage.stores.signing import Signer
from feedline_server.data.storage.stores.store import error_of
from feedline_server.data.storage.stores.transfer import Transfer

# Reading botocore's descriptions of the service takes most of the time and memory of a new session.
_loader = functools.cache(create_loader)

# botocore renews credentials ten minutes or more before they expire.
_SIGNER_SECONDS = 60
_CODE = re.compile(rb"<Code>(\w{1,60})</Code>")
_SCOPE = re.compile(r"Credential=[^,]*/([^/]+)/([^/]+)/aws4_request")
# These come with the status 400.
_BAD_CREDENTIALS = ("ExpiredToken", "InvalidToken", "TokenRefreshRequired")
_UNREACHABLE = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
    ResponseParserError,
    aiohttp.ClientError,
    OSError,
)


class S3Session:
    """Where no credentials are found its requests are unsigned, which is enough for a public bucket."""

    def __init__(self, bucket: str) -> None:
        self._bucket = bucket
        self._signer: Signer | None = None
        with self._translating():
            session = AioSession()
            session.register_component("data_loader", _loader(session.get_config_variable("data_path")))
            # botocore's parsing of dates would take most of a listing's time.
            session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
            seconds = connections.STALL_SECONDS
            config = {"connect_timeout": seconds, "read_timeout": seconds, "retries": {"total_max_attempts": 1}}
            config |= {"max_pool_connections": 32}
            self._fs = S3FileSystem(session=session, config_kwargs=config, skip_instance_cache=True)
            self._fs.retries = 1
            self._credentials = None if self._fs.anon else sync(self._fs.loop, session.get_credentials)
            self._fs.anon = self._credentials is None
            self._url, self._region = self._locate()
            self.connections = connections.Connections(session.get_config_variable("ca_bundle"))
        self.advice = (
            "Check that the worker's AWS credentials are current, and allow s3:GetObject and s3:ListBucket"
            if self._credentials
            else "The worker has no AWS credentials: give it AWS_PROFILE, AWS_ACCESS_KEY_ID or a role"
        )

    def page(self, prefix: str, token: str | None) -> Page:
        with self._translating():
            more = {"ContinuationToken": token} if token else {}
            page = self._fs.call_s3("list_objects_v2", Bucket=self._bucket, Prefix=prefix, Delimiter="/", **more)
        objects = [
            (one["Key"], Status(one["Size"], time_of(one.get("LastModified")), tag_of(S3_TAG, one.get("ETag"))))
            for one in page.get("Contents", ())
        ]
        prefixes = [one["Prefix"] for one in page.get("CommonPrefixes", ())]
        return Page(objects, prefixes, page.get("NextContinuationToken"))

    def requester(self) -> Callable[[str], tuple[str, list[str]]]:
        origin, base = f"{self._url.scheme}://{self._url.netloc}", self._url.path.removesuffix("/")
        signer = self._current_signer()

        def request(key: str) -> tuple[str, list[str]]:
            path = f"{base}/{quote(key, errors='surrogateescape')}"
            return origin + path, signer.headers(path) if signer else []

        return request

    def time_and_tag(self, transfer: Transfer) -> tuple[int, int]:
        return time_of(transfer.header("last-modified")), tag_of(S3_TAG, transfer.header("etag"))

    def explain(self, transfer: Transfer) -> OSError:
        code = _CODE.search(transfer.error_body)
        return self._error(transfer.status, code[1].decode() if code else "")

    def _locate(self) -> tuple[Any, str]:
        """The bucket's URL and region, from a request of botocore's: it knows the settings, and follows a redirect."""
        sent: list[Any] = []
        client = self._fs.connect()
        client.meta.events.register("before-send.s3.HeadBucket", lambda request, **_: sent.append(request))
        try:
            self._fs.call_s3("head_bucket", Bucket=self._bucket)
        except OSError as error:
            # Credentials may be good for a part of the bucket only. If they are bad, a read will be told why.
            if _answer(error)[0] not in (400, 401, 403):
                raise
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
            with self._translating():
                keys = sync(self._fs.loop, self._credentials.get_frozen_credentials)
            self._signer = Signer(keys.access_key, keys.secret_key, keys.token, self._region, self._url.netloc, now)
        return self._signer

    def _error(self, status: int, code: str) -> OSError:
        if code == "NoSuchBucket":
            return no_bucket(self._bucket)
        if code == "RequestTimeout":
            return passing("the server did not get the request in time")
        if code == "KeyTooLongError":
            return error_of(404)
        if code in _BAD_CREDENTIALS:
            return StoreError(errno.EACCES, f"access was refused (HTTP {status} {code})")
        return error_of(status, code)

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        """The libraries' own messages name endpoints, key ids and files of credentials."""
        try:
            yield
        except StoreError:
            raise
        except Exception as error:
            status, code = _answer(error)
            if status:
                raise (no_bucket(self._bucket) if status == 404 else self._error(status, code)) from None
            kind = type(error.__cause__ or error).__name__
            if isinstance(error, exceptions.SSLError):
                raise StoreError(errno.EPROTO, "TLS failed. For a private authority, set AWS_CA_BUNDLE") from None
            if isinstance(error, _UNREACHABLE):
                raise passing(f"S3 cannot be reached ({kind})") from None
            raise StoreError(errno.EINVAL, f"S3 cannot be used ({kind}). Check the worker's AWS settings") from None


def _answer(error: BaseException) -> tuple[int, str]:
    """The status and the code behind an error of s3fs, or 0 if the server gave none."""
    cause = error.__cause__ or error
    if not isinstance(cause, exceptions.ClientError):
        return 0, ""
    code = str(cause.response.get("Error", {}).get("Code", ""))
    return cause.response["ResponseMetadata"]["HTTPStatusCode"], code if code.isalpha() else ""
