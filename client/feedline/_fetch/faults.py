"""Which errors send a loader's batch or a runner's call to another worker, and what happens when none is left."""

import logging
import math
import threading
import time
from collections.abc import Collection

from feedline._core import timing
from feedline._core.deadline import Deadline
from feedline._core.error_codes import BusyError, OtherCodeError, WorkerArgumentError, WorkerDataError
from feedline._service.readiness import POLL_SECONDS
from feedline.errors import (
    ArgumentError,
    DataError,
    FeedlineError,
    LimitError,
    NotFoundError,
    TransportError,
    UnavailableError,
)

log = logging.getLogger("feedline")

_LONGEST_REST = 300.0
_PUBLIC: dict[type[FeedlineError], type[FeedlineError]] = {
    BusyError: LimitError,
    WorkerArgumentError: ArgumentError,
    WorkerDataError: DataError,
}


def is_of_the_worker(error: FeedlineError) -> bool:
    """Whether another worker may not fail so. The rest are faults of the data or of the request."""
    return isinstance(error, WorkerArgumentError | WorkerDataError) or not isinstance(error, ArgumentError | DataError)


class Search:
    """One caller's wait for a worker that can serve it, in rounds that try each worker once.

    Attributes:
        refusals: Those of this round, by address.
        cause: What the wait is best blamed on.
        passing: The errors that are worth another round.
    """

    def __init__(self, url: str, deadline: Deadline, caller: str) -> None:
        self.deadline = deadline
        self.refusals: dict[str, FeedlineError] = {}
        self.cause: FeedlineError | None = None
        self.passing: tuple[type[FeedlineError], ...] = (UnavailableError,)
        self._url, self._caller = url, caller
        self._logged_at = -math.inf
        self._logged: type[FeedlineError] = UnavailableError

    def add(self, address: str, error: FeedlineError) -> None:
        # A copy, since a traceback would hold batches or samples until a garbage collection.
        self.refusals[address] = error = type(error)(*error.args)
        # The last attempt is often cut short by the timeout, which says less than the failure before it.
        self.cause = error if self.deadline.left else self.cause or error

    def after_loss(self, error: FeedlineError | None) -> None:
        """A running loader outlasts a registry that is being filled again, and workers that are being replaced."""
        self.passing = UnavailableError, NotFoundError, OtherCodeError, BusyError
        self.cause = self.cause or error

    def announce(self, message: str, error: FeedlineError) -> None:
        """Log that the wait has begun, or goes on."""
        self._logged_at, self._logged = time.monotonic(), type(error)
        log.warning(message, error)

    def end_round(self, kind: str | None) -> None:
        """Raise if all have refused for lasting reasons, or at the deadline. Otherwise pause before the next round."""
        refusals, self.refusals = self.refusals, {}
        passing = [error for error in refusals.values() if isinstance(error, self.passing)]
        if refusals and not passing:
            address, error = next(iter(refusals.items()))
            others = f" That is the worker at {address}, and all {len(refusals)} refuse." * (len(refusals) > 1)
            raise _PUBLIC.get(type(error), type(error))(f"{error}{others}")
        if passing and self.deadline.left:
            self.cause = passing[0]
        cause = self.cause or _none_is_up(kind)
        waited = self.deadline.seconds - self.deadline.left
        is_news = type(cause) is not self._logged and not isinstance(cause, UnavailableError)
        is_routine = isinstance(cause, BusyError) and waited < timing.LATE_BATCH  # calls that take turns
        if (is_news or time.monotonic() > self._logged_at + timing.LOG_WAIT) and not is_routine:
            self.announce(f"the {self._caller} waits for a worker that can serve it: %s", cause)
        time.sleep(min(POLL_SECONDS, self.deadline.left))
        if not self.deadline.left:
            raise self.timed_out(kind)

    def timed_out(self, kind: str | None = None) -> FeedlineError:
        cause, within = self.cause or _none_is_up(kind), f"within {self.deadline.seconds:g} s"
        if isinstance(cause, NotFoundError | OtherCodeError):
            return type(cause)(*cause.args)
        if isinstance(cause, BusyError):
            return LimitError(f"no worker of {self._url} had room for the {self._caller} {within}: {cause}")
        return UnavailableError(f"no worker of {self._url} answered {within}: {cause}")


def _none_is_up(kind: str | None) -> UnavailableError:
    return UnavailableError(f"no {kind or 'live'} worker is up. Start `feedline worker`.")


class LeftOut:
    """The workers that one caller passes over for now, each for at least `seconds`. Any thread may use it."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._rests: dict[str, tuple[float, float]] = {}  # when each ends, and how long the last fault's was
        self._lock = threading.Lock()

    @property
    def addresses(self) -> Collection[str]:
        with self._lock:
            now = time.monotonic()
            self._rests = {address: rest for address, rest in self._rests.items() if now < rest[0] + _LONGEST_REST}
            return {address for address, (until, _) in self._rests.items() if now < until}

    def add(self, address: str, error: FeedlineError, was_opening: bool = False) -> None:
        """A fault that comes back doubles the rest, and is no longer a warning."""
        is_away = was_opening and isinstance(error, UnavailableError)  # it is soon back, or off the list
        with self._lock:
            until, before = self._rests.get(address, (0.0, 0.0))
            if (now := time.monotonic()) < until:
                return
            # A transport that does not work seldom starts to.
            seconds = _LONGEST_REST if isinstance(error, TransportError) else min(2 * before, _LONGEST_REST)
            seconds = self._seconds if is_away else max(seconds, self._seconds)
            self._rests[address] = now + seconds, before if is_away else seconds
        is_news = not (before or is_away or (was_opening and isinstance(error, TransportError)))
        level = logging.WARNING if is_news else logging.INFO
        log.log(level, "the worker at %s is left out for now: %s", address, error)
