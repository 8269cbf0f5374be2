"""What S3 and Cloud Storage share: listings in pages, and credentials that are looked up when needed."""

import errno
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol

from feedline_server.data.storage import progress
from feedline_server.data.storage.retries import StoreError
from feedline_server.data.storage.status import Status
from feedline_server.data.storage.stores import urls
from feedline_server.data.storage.stores.connections import Connections
from feedline_server.data.storage.stores.exchange import Exchange
from feedline_server.data.storage.stores.outages import Outages
from feedline_server.data.storage.stores.store import Read, Store, is_refusal, settle
from feedline_server.data.storage.stores.transfer import Transfer


class Page(NamedTuple):
    objects: list[tuple[str, Status]]  # by their whole keys
    prefixes: list[str]
    token: str | None  # of the next page


class Session(Protocol):
    """One service's dialect, with the credentials that were found. It raises only OSError."""

    connections: Connections
    advice: str  # for one who was refused

    def page(self, prefix: str, token: str | None) -> Page: ...

    def requester(self) -> Callable[[str], tuple[str, list[str]]]:
        """What gives a key's URL and headers, for the next minutes."""

    def time_and_tag(self, transfer: Transfer) -> tuple[int, int]:
        """Of the object in an answer, as `page` gives them."""

    def explain(self, exchange: Exchange) -> OSError:
        """An answer that is an error."""


def no_bucket(name: str) -> StoreError:
    return StoreError(errno.ENXIO, f"the bucket '{name}' does not exist. Check its name, and the worker's endpoint")


class Bucket(Store):
    def __init__(self, connect: Callable[[], Session], outages: Outages) -> None:
        super().__init__(outages)
        self._connect = connect
        self._lock = threading.Lock()
        self._current: Future[Session] | None = None

    def pages(self, folder: str) -> Iterator[tuple[list[tuple[str, Status]], list[str]]]:
        """Names and statuses of a folder's own objects, and names of its folders. Raises OSError or OutageError."""
        key, token = urls.split(folder)[2], None
        prefix = key and f"{key}/"
        while True:
            attempt = functools.partial(self._page, prefix, token)
            objects, prefixes, token = self._outages.wait_out(attempt, lambda: ("list", folder, 1))
            progress.advance()
            yield [(key[len(prefix) :], found) for key, found in objects], [one[len(prefix) : -1] for one in prefixes]
            if not token:
                return

    def _page(self, prefix: str, token: str | None) -> Page:
        session = self._session()
        try:
            return session.page(prefix, token)
        except StoreError as error:
            if not is_refusal(error):
                raise
        session = self._session(refused=session)
        try:
            return session.page(prefix, token)
        except StoreError as error:
            raise _advised(error, session) from None

    def _attempt(self, reads: Sequence[Read]) -> None:
        session = self._session()
        if refused := _read(session, reads):
            session = self._session(refused=session)
            for read in _read(session, refused):
                assert read.error
                read.error = _advised(read.error, session)

    def _session(self, refused: Session | None = None) -> Session:
        """After a refusal it looks for credentials again: a file of them may have been renewed."""
        with self._lock:
            found = self._current
            is_stale = found is None or (found.done() and (found.exception() or found.result() is refused))
            if found is None or is_stale:
                found = self._current = Future()
        # Outside the lock, so that those who wait share a failure, and do not each take the time to repeat it.
        if is_stale:
            try:
                found.set_result(self._connect())
            except BaseException as error:
                found.set_exception(error)
        return found.result()


def _read(session: Session, reads: Sequence[Read]) -> list[Read]:
    """Returns those that were refused."""
    request = session.requester()
    transfers = [Transfer(*request(urls.split(read.url)[2]), read.start, read.target) for read in reads]
    session.connections.run(transfers)
    for read, transfer in zip(reads, transfers, strict=True):
        error = None if transfer.status in (200, 206, 416) else session.explain(transfer)
        settle(read, transfer, *session.time_and_tag(transfer), error)
    return [read for read in reads if is_refusal(read.error)]


def _advised(error: OSError, session: Session) -> OSError:
    return StoreError(errno.EACCES, f"{error.strerror}. {session.advice}") if is_refusal(error) else error
