"""Wakes the trainer's thread."""

import contextlib
import queue


class Wakeup:
    """For one waiter. Ctrl-C can leave a `threading.Event` locked for good, since its locking is Python code."""

    def __init__(self) -> None:
        self._signals = queue.SimpleQueue[None]()

    def set(self) -> None:
        self._signals.put(None)

    def clear(self) -> None:
        while not self._signals.empty():
            self._signals.get()

    def wait(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._signals.get(timeout=seconds)
