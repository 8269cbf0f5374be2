"""Plain HTTP and HTTPS servers, which get no credentials and cannot be listed."""

import errno
import os
import string
from collections.abc import Callable, Sequence
from urllib.parse import quote, unquote, urljoin

from feedline.errors import DataError
from feedline_server.data.storage.retries import StoreError
from feedline_server.data.storage.status import WEB_TAG, tag_of, time_of
from feedline_server.data.storage.stores import urls
from feedline_server.data.storage.stores.connections import Connections
from feedline_server.data.storage.stores.outages import Outages
from feedline_server.data.storage.stores.store import Read, Store, settle
from feedline_server.data.storage.stores.transfer import Transfer

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 5
_HEADERS = ["Accept-Encoding: identity"]


class Web(Store):
    """It follows a redirect only to a canonical URL that `is_allowed`."""

    def __init__(self, is_allowed: Callable[[str], bool], outages: Outages) -> None:
        super().__init__(outages)
        self._is_allowed = is_allowed
        self._connections = Connections(outages.reached)

    def _attempt(self, reads: Sequence[Read]) -> None:
        places = {read: read.url for read in reads}
        for _ in range(_MOST_REDIRECTS + 1):
            transfers = {read: Transfer(url, _HEADERS, read.start, read.target) for read, url in places.items()}
            self._connections.run(list(transfers.values()))
            places = {}
            for read, transfer in transfers.items():
                modified = transfer.header("last-modified")
                settle(read, transfer, time_of(modified), tag_of(WEB_TAG, transfer.header("etag") or modified))
                if transfer.status in _REDIRECTS:
                    try:
                        places[read] = self._redirected(transfer)
                    except OSError as error:
                        read.error = error.with_traceback(None)
            if not places:
                return
        for read in places:
            read.error = StoreError(errno.ELOOP, f"the server redirects more than {_MOST_REDIRECTS} times")

    def _redirected(self, transfer: Transfer) -> str:
        location = quote(transfer.header("location").partition("#")[0], string.punctuation, "latin-1")
        try:
            url = urljoin(transfer.url, location)
            # A query may be a signature, so it is sent on but never shown.
            plain = urls.canonical(written := url.partition("?")[0])
        except (DataError, ValueError):
            plain = written = ""
        if not urls.is_web(plain) or ".." in unquote(written).split("/"):
            raise StoreError(errno.EPERM, "the server redirects to something other than a plain HTTP URL")
        if url == f"{transfer.url}/":
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
        if not self._is_allowed(plain):
            raise StoreError(
                errno.EPERM,
                f"the server redirects to {plain}, outside the worker's data roots. To read it, give the worker one "
                "more --data-root that holds the target",
            )
        return url
