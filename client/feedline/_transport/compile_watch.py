"""Tells a worker that is compiling from one that has stalled, by asking it once a wait has grown long.

The question has a call of its own, so it costs a normal batch nothing, and suits every kind of wait.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

from feedline._core import timing
from feedline._core.deadline import Deadline
from feedline._transport.link import OnActivity

log = logging.getLogger("feedline")


class CompileWatch:
    """For one wait on one worker, which must `look` at least every `interval`.

    Attributes:
        seconds: How much of the wait the worker has spent compiling.
    """

    def __init__(self, address: str, ask: Callable[[OnActivity], None], deadline: Deadline) -> None:
        self.deadline = deadline
        self.interval = min(timing.LATE_BATCH, deadline.seconds) / 4
        self.seconds = 0.0
        self._address, self._ask = address, ask
        self._is_compiling = self._is_asking = False
        self._looked_at = self._asked_at = time.monotonic()
        self._log_after = timing.LATE_BATCH
        self._waited = deadline.seconds - deadline.left

    @property
    def is_long(self) -> bool:
        """Whether it is still compiling, and worth turning to another worker."""
        return self._is_compiling and self.seconds >= timing.LATE_BATCH

    def look(self) -> float:
        """The seconds since the last look, if the worker's latest answer is that it compiles. It never waits."""
        now = time.monotonic()
        seconds, self._looked_at = (now - self._looked_at) * self._is_compiling, now
        self.seconds += seconds
        if self.seconds >= self._log_after:
            self._log_after = self.seconds + timing.LOG_WAIT
            log.warning("the worker at %s is compiling. The timeout does not run meanwhile", self._address)
        if not self._is_asking and now >= self._asked_at + self.interval:
            self._is_asking, self._asked_at = True, now
            self._ask(self._on_answer)
        return seconds

    def log_silence(self, usual: float = 0.0) -> None:
        """Now and then, once the wait has lasted longer than `usual` without any compiling."""
        before, self._waited = self._waited, max(self._waited, self.deadline.seconds - self.deadline.left)
        since, every = max(usual, timing.LOG_SILENCE), timing.LOG_WAIT
        if self._waited >= since and (self._waited - since) // every > (before - since) // every:
            log.warning("waiting up to %.0f s more for the worker at %s", self.deadline.left, self._address)

    def _on_answer(self, is_compiling: bool) -> None:
        self._is_compiling, self._is_asking = is_compiling, False


class Timekeeper:
    """Keeps the deadlines of calls that block. One thread serves all, and runs only while there are any."""

    def __init__(self) -> None:
        self._waits: dict[CompileWatch, Callable[[], None]] = {}
        self._lock = threading.Lock()
        self._is_running = False

    @contextlib.contextmanager
    def keeping(self, watch: CompileWatch, check: Callable[[], None]) -> Iterator[None]:
        """`check` is called after each look, and at the deadline. It ends the call if it sees fit."""
        try:
            with self._lock:
                self._waits[watch] = check
                if not self._is_running:
                    threading.Thread(target=self._run, name="feedline-timeouts", daemon=True).start()
                    self._is_running = True
            yield
        finally:
            with self._lock:
                self._waits.pop(watch, None)

    def _run(self) -> None:
        while pause := self._look_at_all():
            time.sleep(pause)

    def _look_at_all(self) -> float:
        """The seconds until the next look, or 0 if there is no wait left."""
        with self._lock:
            waits = self._waits.copy()
            self._is_running = bool(waits)
        for watch, check in waits.items():
            watch.deadline.pause(watch.look())
            watch.log_silence()
            check()
        return min((max(min(watch.interval, watch.deadline.left), 0.01) for watch in waits), default=0.0)
