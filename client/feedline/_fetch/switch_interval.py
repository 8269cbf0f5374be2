"""Lets the threads that receive batches have the GIL soon, while a stream is behind its trainer.

A thread that wants the GIL from running Python code waits for the switch interval, 5 ms by default. grpcio needs it
about eight times for each batch, so one busy thread in the trainer would hold a loader to 25 batches a second.
"""

import os
import sys
import threading

# Linux lets a timer run this late anyway, so less gains little.
_SHORT_SECONDS = 50e-6


class SwitchInterval:
    """It is short for as long as anyone asks for that. Any thread may call these, also twice."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._askers: set[object] = set()
        self._usual = self._short = 0.0

    def shorten(self, asker: object) -> None:
        with self._lock:
            if not self._askers:
                self._usual = sys.getswitchinterval()
                _set(min(self._usual, _SHORT_SECONDS))
                self._short = sys.getswitchinterval()
            self._askers.add(asker)

    def restore(self, asker: object) -> None:
        with self._lock:
            if self._askers == {asker}:
                self._set_usual()
            self._askers.discard(asker)

    def after_fork(self) -> None:
        if self._askers:
            self._set_usual()
        self._lock, self._askers = threading.Lock(), set()

    def _set_usual(self) -> None:
        if sys.getswitchinterval() == self._short:  # or the program has chosen another meanwhile
            _set(self._usual)


def _set(seconds: float) -> None:
    sys.setswitchinterval(seconds + 1e-7)  # it is cut to whole microseconds, and would otherwise lose one now and then


SWITCH_INTERVAL = SwitchInterval()
os.register_at_fork(after_in_child=SWITCH_INTERVAL.after_fork)
