"""Finds the store for a URL. The libraries are imported only when one is first used."""

import functools
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from feedline.errors import DataError
from feedline_server.data.storage.stores import urls
from feedline_server.data.storage.stores.outages import Outages
from feedline_server.data.storage.stores.store import Read, Store

if TYPE_CHECKING:
    from feedline_server.data.storage.stores.bucket import Bucket, Session

_EXTRAS = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs")}


def require_library(url: str) -> None:
    scheme = urls.split(url)[0]
    if scheme in _EXTRAS and not importlib.util.find_spec((needed := _EXTRAS[scheme])[0]):
        raise DataError(f"reading {url} needs {needed[0]}. Install it with: pip install 'feedline[{needed[1]}]'")


class Stores:
    """It takes canonical URLs that are known to be allowed. `is_allowed` is asked where a server redirects."""

    def __init__(self, is_allowed: Callable[[str], bool]) -> None:
        self._is_allowed = is_allowed
        self.outages = Outages()
        # By process too: a fork has none of its parent's threads, and must leave its connections alone.
        self._webs: dict[int, Store] = {}
        self._buckets: dict[tuple[int, str, str], Bucket] = {}

    def fetch(self, reads: Sequence[Read]) -> None:
        """As `Store.fetch`."""
        by_place: dict[tuple[str, str], list[Read]] = {}
        for read in reads:
            by_place.setdefault(("", "") if urls.is_web(read.url) else urls.split(read.url)[:2], []).append(read)
        for (scheme, _), some in by_place.items():
            (self.bucket(some[0].url) if scheme else self._web()).fetch(some)

    def bucket(self, url: str) -> "Bucket":
        from feedline_server.data.storage.stores.bucket import Bucket

        scheme, name, _ = urls.split(url)
        if (key := (os.getpid(), scheme, name)) not in self._buckets:
            require_library(f"{scheme}://{name}")
            self._buckets.setdefault(key, Bucket(functools.partial(_connect, scheme, name, self.outages), self.outages))
        return self._buckets[key]

    def _web(self) -> Store:
        from feedline_server.data.storage.stores.web import Web

        return self._webs.get(os.getpid()) or self._webs.setdefault(os.getpid(), Web(self._is_allowed, self.outages))


def _connect(scheme: str, bucket: str, outages: Outages) -> "Session":
    if scheme == "s3":
        from feedline_server.data.storage.stores.s3 import S3Session

        return S3Session(bucket, outages.reached)
    from feedline_server.data.storage.stores.gcs import GcsSession

    return GcsSession(bucket, outages.reached)
