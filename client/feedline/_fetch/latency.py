"""How long a worker takes for a batch, as one loader sees it: computing, other loaders' turns and the transfer."""

import time

from feedline._core import timing

# The weight of the latest batch.
_WEIGHT = 0.3
# A worker that gets no steps is tried again after this long, or after so many of its batch times.
_REST_SECONDS = 1.0
_REST_BATCHES = 4
# A batch is not late before so many batch times have passed.
_LATE_BATCHES = 4


class Latency:
    """A batch is timed from its fetch or from the answer before it, whichever came later.

    A worker whose slots may be full of batches that wait for the trainer is `hindered`. Its time then says only how
    slow it is at worst.
    """

    def __init__(self) -> None:
        self.seconds: float | None = None
        self.stalled = False  # it was late, and has not answered since
        self.compiling = False  # it has said so, and has not answered since
        self._timed = 0
        self._since = self._rests_until = 0.0
        self._hindered = False

    @property
    def patience(self) -> float:
        """How long the trainer may wait for a batch before it counts as late."""
        return timing.LATE_FIRST_BATCH if self.seconds is None else max(timing.LATE_BATCH, _LATE_BATCHES * self.seconds)

    def start(self, hindered: bool, afresh: bool) -> None:
        """An idle worker is asked for a batch. With `afresh`, its time will replace what is known."""
        self._since, self._hindered = time.monotonic(), hindered
        if afresh:
            self._timed = min(self._timed, 1)

    def note_compiling(self) -> None:
        """The time of this batch says nothing of the next one's, which therefore replaces it."""
        self.compiling = self._hindered = True
        self._timed, self._rests_until = 0, 0.0

    def answered(self, hindered: bool, failed: bool) -> None:
        now = time.monotonic()
        took = now - self._since
        if not failed:
            if self.seconds is None:
                self.seconds = took
            elif not self._hindered or took < self.seconds:
                # The first batch includes the worker's warming up, so the second replaces it.
                self.seconds += (_WEIGHT if self._timed > 1 else 1) * (took - self.seconds)
            self._timed += 1
        if failed or self._timed > 1:
            self._rests_until = now + max(_REST_SECONDS, _REST_BATCHES * took)
        self._since, self._hindered, self.stalled, self.compiling = now, hindered, False, False

    def needs_trial(self) -> bool:
        return time.monotonic() >= self._rests_until

    def forecast(self, now: float, pending: int) -> tuple[float, float]:
        """The seconds until it has given its `pending` answers, and the seconds for each batch after that."""
        each = self.seconds or 0.0
        if not pending:
            return 0.0, each
        running = 0.0 if self._hindered else now - self._since
        each = max(each, running)
        return pending * each - running, each
