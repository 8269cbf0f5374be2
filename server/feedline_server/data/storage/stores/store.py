"""What all stores share: reads that are repeated until they succeed or the reason is known to last."""

import copy
import errno
import os
from collections.abc import Sequence
from dataclasses import dataclass

from feedline_server.data.storage import progress
from feedline_server.data.storage.retries import StoreError, is_passing, passing
from feedline_server.data.storage.status import Status
from feedline_server.data.storage.stores.exchange import Exchange
from feedline_server.data.storage.stores.outages import Outages
from feedline_server.data.storage.stores.proxies import proxy_refusal
from feedline_server.data.storage.stores.transfer import Transfer


@dataclass(eq=False, slots=True)
class Read:
    """Fills `target` as far as the object goes. Afterwards it has either an error or the whole object's status."""

    url: str
    start: int = 0
    target: memoryview = memoryview(b"")  # noqa: RUF009
    status: Status = Status(0)  # noqa: RUF009
    error: OSError | None = None


class Store:
    """Many threads may use it at once. Making one is cheap, and touches nothing."""

    def __init__(self, outages: Outages) -> None:
        self._outages = outages

    def fetch(self, reads: Sequence[Read]) -> None:
        """Make the reads at once. If one ends with a StoreError, the others may be left with any error.

        Raises OutageError if the store stays away.
        """
        left = list(reads)

        def attempt() -> None:
            self._attempt(left)
            if any(isinstance(read.error, StoreError) for read in left):
                return
            count, left[:] = len(left), [read for read in left if read.error and is_passing(read.error)]
            if len(left) < count:
                progress.advance()
            if left and (error := left[0].error):
                raise copy.copy(error)  # a traceback on the read's own would keep its batch's memory

        try:
            self._outages.wait_out(attempt, lambda: ("read", left[0].url, len(left)))
        except StoreError as error:
            for read in left:
                read.error = error.with_traceback(None)

    def _attempt(self, reads: Sequence[Read]) -> None:
        """Ask once for each, and `settle` it."""
        raise NotImplementedError


def settle(read: Read, transfer: Transfer, time: int, tag: int, error: OSError | None = None) -> None:
    """`error` is what the store makes of the answer, where it knows more than the status tells."""
    read.error, read.status = transfer.broke_off or error, Status(transfer.size or 0, time, tag)
    if read.error:
        return
    if transfer.misses_range:
        reason = "the server does not honour Range requests. Use one that does, or copy the data to a folder"
        read.error = StoreError(errno.ESPIPE, reason)
    elif transfer.status == 416:
        # The object ends before the range begins. Not every server says where.
        stated = transfer.header("content-range").rpartition("/")[2]
        read.status = Status(min(int(stated), read.start) if stated.isdecimal() else read.start, time, tag)
    elif transfer.status not in (200, 206):
        read.error = error_of(transfer)
    elif not transfer.is_complete:
        read.error = passing("the answer was cut short")


def error_of(exchange: Exchange, code: str = "") -> OSError:
    """`code` is the store's own word for it. The rest of a body is never repeated: it may quote the credentials."""
    if exchange.broke_off:
        return exchange.broke_off
    answer = f"HTTP {(status := exchange.status)} {code}".strip()
    if status in (404, 410, 414):
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    if status == 408 or status >= 500 or exchange.is_throttled:
        return passing(f"the server answered {answer}")
    if status == 407:
        return proxy_refusal(status)
    if status in (401, 403):
        return StoreError(errno.EACCES, f"access was refused ({answer})")
    return StoreError(errno.EPROTO, f"the server answered {answer}")


def is_refusal(error: OSError | None) -> bool:
    return isinstance(error, StoreError) and error.errno == errno.EACCES
