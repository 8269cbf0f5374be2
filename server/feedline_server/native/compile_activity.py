"""Whether this process is compiling. That holds up other pipelines too, which share the compiler and the threads."""

import contextlib
import logging
import math
import mmap
import threading
import time
from collections.abc import Iterator

from numba.core import event

log = logging.getLogger("feedline.worker")

# A pipeline's loops compile one after another, with a little other work between them.
_GAP_SECONDS = 1.0
# If no step has begun or ended for this long, the compiler hangs.
_MOST_SECONDS = 300.0
# A fork may be killed in the middle of a step, and then says nothing more.
_MOST_SECONDS_IN_A_FORK = 15.0
_LOG_SECONDS = 30.0

_lock = threading.Lock()
_steps = 0  # under way, or waiting for the compiler
_changed_at = _logged_at = -math.inf
_forks_until = memoryview(bytearray(8)).cast("d")  # the end of the time in which one counts as compiling
_is_reporting = False


def is_compiling() -> bool:
    with _lock:
        return time.monotonic() < max(_changed_at + (_MOST_SECONDS if _steps else _GAP_SECONDS), _forks_until[0])


def listen_to_forks() -> None:
    """From now on, forks that call `report_to_parent` count as this process."""
    global _forks_until
    _forks_until = memoryview(mmap.mmap(-1, 8)).cast("d")


def report_to_parent() -> None:
    global _is_reporting
    _is_reporting = True


@contextlib.contextmanager
def compiling(what: str) -> Iterator[None]:
    """For other compilers than Numba."""
    _begin(what)
    try:
        yield
    finally:
        _count(-1)


def _begin(what: str | None) -> None:
    global _logged_at
    _count(1)
    if what and (now := time.monotonic()) - _logged_at > _LOG_SECONDS:
        _logged_at = now
        log.info("compiling %s. Batches wait for that, and their timeouts do not run meanwhile", what)


def _count(more: int) -> None:
    global _steps, _changed_at
    with _lock:
        _steps, _changed_at = _steps + more, time.monotonic()
        if _is_reporting:
            _forks_until[0] = _changed_at + (_MOST_SECONDS_IN_A_FORK if _steps else _GAP_SECONDS)


class _NumbaSteps(event.Listener):
    def __init__(self, what: str | None) -> None:
        self._what = what

    def on_start(self, _: event.Event) -> None:
        _begin(self._what)

    def on_end(self, _: event.Event) -> None:
        _count(-1)


# The lock is also taken to load machine code from the cache on disk, which needs no line in the log.
event.register("numba:compiler_lock", _NumbaSteps(None))
event.register("numba:run_pass", _NumbaSteps("CPU loops"))
