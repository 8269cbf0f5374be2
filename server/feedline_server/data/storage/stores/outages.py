"""Repeats requests while a store is away, for as long as their caller can wait, and says so in the log."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from feedline._core.deadline import Deadline
from feedline.errors import UnavailableError
from feedline_server.data.storage.retries import PassingError, is_passing, pauses
from feedline_server.data.storage.stores import urls
from feedline_server.graph.context import OutageError

log = logging.getLogger("feedline")

T = TypeVar("T")

# Short, since the loader then learns the cause, and may know a worker that reaches the store. It asks again anyway.
RETRY_SECONDS = 10.0
_QUIET_SECONDS, _REMIND_SECONDS = 2.0, 30.0


class UnknownHostError(PassingError):
    """A server's name is not known. If it never was, it is more likely mistyped than its name server down."""


class Outages:
    """Of the stores behind one set of roots. Many threads may use it at once.

    Attributes:
        seconds: How long to go on without progress, where that is longer than RETRY_SECONDS.
        reached: The servers that have ever answered.
    """

    def __init__(self) -> None:
        self.seconds = self._seconds_once_reached = 0.0
        self.reached: set[str] = set()
        self._causes: dict[object, str] = {}  # of the calls that are waiting
        self._logged: dict[str, float] = {}  # when, for each store

    @property
    def cause(self) -> str | None:
        """Why a call is waiting, if one is."""
        return next(iter(self._causes.copy().values()), None)

    @contextlib.contextmanager
    def patient_once_reached(self, seconds: float) -> Iterator[None]:
        """For a listing whose caller has given no timeout. Threads that outlast it soon give up."""
        self._seconds_once_reached = seconds
        try:
            yield
        finally:
            self._seconds_once_reached = 0.0

    def wait_out(self, attempt: Callable[[], T], task: Callable[[], tuple[str, str, int]]) -> T:
        """Repeats it after a passing failure. Raises OutageError once it has not got on for too long.

        `task` gives the verb and the URL for a message, and how many requests are left.
        """
        since, left, failures, waits, call = time.monotonic(), task()[2], 0, pauses(), object()
        try:
            while True:
                try:
                    return attempt()
                except OSError as error:
                    if not is_passing(error):
                        raise
                    reason, is_mistyped = error.strerror, isinstance(error, UnknownHostError)
                    asked = error.retry_after if isinstance(error, PassingError) else 0.0
                verb, url, still_left = task()
                if still_left < left:
                    since, left, failures, waits = time.monotonic(), still_left, 0, pauses()
                    self._causes.pop(call, None)
                waited, failures = time.monotonic() - since, failures + 1
                patience = max(self.seconds, self._seconds_once_reached if self.reached else 0.0)
                limit = RETRY_SECONDS if is_mistyped else max(RETRY_SECONDS, patience)
                cause = f"cannot {verb} {url}: {reason}"
                if waited >= limit and failures > 1:  # one stalled request may take all of the time
                    advice = " Check its spelling, and that of the worker's endpoint." * is_mistyped
                    raise OutageError(f"{cause}, and still after {limit:g} s of trying again.{advice}")
                if waited + asked >= _QUIET_SECONDS:
                    self._causes[call] = cause
                    self._log(url, cause)
                time.sleep(max(asked, min(next(waits), limit - waited)))
        finally:
            self._causes.pop(call, None)

    def _log(self, url: str, cause: str) -> None:
        store, now = "://".join(urls.split(url)[:2]), time.monotonic()
        if now - self._logged.get(store, -math.inf) >= _REMIND_SECONDS:
            self._logged[store] = now
            log.warning("waiting for %s: %s", store, cause)


def again_in_an_outage(work: Callable[[], T], seconds: float, is_wanted: Callable[[], bool]) -> T:
    """Asks for a batch again, as a loader does. The reads' own threads wait less long, since an exit joins them."""
    deadline = Deadline(seconds)
    while True:
        try:
            return work()
        except UnavailableError as error:
            if not (isinstance(error.__context__, OutageError) and deadline.left and is_wanted()):
                raise
