"""Google Cloud Storage."""

import contextlib
import errno
import os
import re
from collections.abc import Callable, Iterator
from urllib.parse import quote

from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError, is_retriable
from google.auth.exceptions import TransportError

from feedline_server.data.storage.retries import StoreError, passing
from feedline_server.data.storage.status import GCS_TAG, Status, tag_of, time_of_generation
from feedline_server.data.storage.stores import connections
from feedline_server.data.storage.stores.bucket import Page, no_bucket
from feedline_server.data.storage.stores.store import error_of
from feedline_server.data.storage.stores.transfer import Transfer

_FIELDS = "items(name,size,generation,crc32c),prefixes,nextPageToken"
_CRC32C = re.compile(r"crc32c=([^,\s]+)")


class GcsSession:
    """Where no credentials are found its requests are anonymous, which is enough for a public bucket."""

    def __init__(self, bucket: str) -> None:
        self._bucket = bucket
        self.connections = connections.Connections()
        # As in Google's own clients, an emulator gets no credentials and none are looked for.
        emulated = {"token": "anon"} if os.environ.get("STORAGE_EMULATOR_HOST", "") not in ("", "default") else {}
        with self._translating():
            self._fs = GCSFileSystem(access="read_only", skip_instance_cache=True, **emulated)
        self.advice = (
            "Check that the worker's Google credentials are current, and have the role Storage Object Viewer"
            if self._fs.credentials.credentials
            else "The worker has no Google credentials: give it GOOGLE_APPLICATION_CREDENTIALS or a service account"
        )

    def page(self, prefix: str, token: str | None) -> Page:
        query = {"prefix": prefix, "delimiter": "/", "pageToken": token, "fields": _FIELDS}
        with self._translating():
            # The timeout also ends gcsfs's own retries, which would go on for longer than ours.
            seconds = connections.STALL_SECONDS
            page = self._fs.call("GET", "b/{}/o", self._bucket, json_out=True, timeout=seconds, **query)
        objects = []
        for one in page.get("items", ()):
            time, tag = time_of_generation(str(one.get("generation"))), tag_of(GCS_TAG, one.get("crc32c"))
            objects.append((one["name"], Status(int(one["size"]), time, tag)))
        return Page(objects, page.get("prefixes", []), page.get("nextPageToken"))

    def requester(self) -> Callable[[str], tuple[str, list[str]]]:
        # Without this, an object that was stored compressed would come unpacked, whole and not of its listed size.
        fields = {"Accept-Encoding": "gzip"}
        with self._translating():
            self._fs.credentials.apply(fields)
        headers, base = [f"{name}: {value}" for name, value in fields.items()], f"{self._fs.base}b/{self._bucket}/o/"
        return lambda key: (f"{base}{quote(key, '', errors='surrogateescape')}?alt=media", headers)

    def time_and_tag(self, transfer: Transfer) -> tuple[int, int]:
        # The answer to a range may lack the hash, which leaves the generation.
        stated = _CRC32C.search(transfer.header("x-goog-hash"))
        return time_of_generation(transfer.header("x-goog-generation")), tag_of(GCS_TAG, stated[1] if stated else None)

    def explain(self, transfer: Transfer) -> OSError:
        if transfer.status == 404 and b"bucket does not exist" in transfer.error_body:
            return no_bucket(self._bucket)
        return error_of(transfer.status)

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        """The libraries' own messages name endpoints, accounts and files of credentials."""
        try:
            yield
        except FileNotFoundError:
            raise no_bucket(self._bucket) from None
        except Exception as error:
            kind = type(error).__name__
            if isinstance(error, HttpError) and str(error.code).isdecimal():
                raise error_of(int(error.code)) from None
            if str(error).startswith("Forbidden"):
                raise error_of(403) from None
            if isinstance(error, TimeoutError | ConnectionError | TransportError) or is_retriable(error):
                raise passing(f"Cloud Storage cannot be reached, or keeps failing ({kind})") from None
            advice = "Check the worker's Google credentials"
            raise StoreError(errno.EINVAL, f"Cloud Storage cannot be used ({kind}). {advice}") from None
