"""Lets the threads that receive batches have the GIL soon, while the trainer waits for one.

A thread that wants the GIL from running Python code waits for the switch interval, 5 ms by default. grpcio needs it
about eight times for each batch, so one busy thread in the trainer would hold a loader to 25 batches a second.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

# Linux lets a timer run 50 µs late, so less would gain little.
_SHORT_SECONDS = 2e-5


class _Waiters:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._count = 0
        self._usual = self._short = 0.0

    def enter(self) -> None:
        with self._lock:
            if not self._count:
                self._usual = sys.getswitchinterval()
                _set(min(self._usual, _SHORT_SECONDS))
                self._short = sys.getswitchinterval()
            self._count += 1

    def leave(self) -> None:
        with self._lock:
            self._count = max(0, self._count - 1)
            if not self._count:
                self._restore()

    def after_fork(self) -> None:
        if self._count:
            self._restore()
        self._lock, self._count = threading.Lock(), 0

    def _restore(self) -> None:
        if sys.getswitchinterval() == self._short:  # or the program has chosen another meanwhile
            _set(self._usual)


def _set(seconds: float) -> None:
    sys.setswitchinterval(seconds + 1e-7)  # it is cut to whole microseconds, and would otherwise lose one now and then


_waiters = _Waiters()
os.register_at_fork(after_in_child=_waiters.after_fork)


@contextlib.contextmanager
def short_switch_interval() -> Iterator[None]:
    _waiters.enter()
    try:
        yield
    finally:
        _waiters.leave()
