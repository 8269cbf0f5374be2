"""Tells a passing failure of storage from a lasting one, and paces the attempts."""

import errno
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from feedline._core.deadline import Deadline

T = TypeVar("T")

# For a disk or a mount, counted from the first failure.
RETRY_SECONDS = 20.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0

# What network and FUSE mounts answer while their server is away, and what a process meets that is short of something.
_PASSING_NAMES = (
    "EAGAIN EBUSY ECONNABORTED ECONNREFUSED ECONNRESET EHOSTDOWN EHOSTUNREACH EIO EMFILE ENETDOWN ENETRESET "
    "ENETUNREACH ENFILE ENOBUFS ENOLINK ENOMEM ENOTCONN EREMOTEIO ESHUTDOWN ESTALE ETIMEDOUT"
)
_PASSING = {getattr(errno, name) for name in _PASSING_NAMES.split() if hasattr(errno, name)}


class StoreError(OSError):
    """The storage as a whole is down, or refuses the worker. That says nothing of the file that was asked for."""


class PassingError(OSError):
    retry_after = 0.0  # the seconds that the server has asked for


def passing(reason: str, retry_after: float = 0.0) -> OSError:
    error = PassingError(errno.EAGAIN, reason)
    error.retry_after = retry_after
    return error


def is_passing(error: OSError) -> bool:
    return error.errno in _PASSING and not isinstance(error, StoreError)


def pauses() -> Iterator[float]:
    pause = _FIRST_PAUSE
    while True:
        # At random, or all that failed together would come back together.
        yield pause * random.uniform(0.5, 1)
        pause = min(2 * pause, _LONGEST_PAUSE)


def with_retries(attempt: Callable[..., T], *arguments: object) -> T:
    """Repeats it after a passing failure. Raises StoreError once the time is up."""
    deadline = waits = None
    while True:
        try:
            return attempt(*arguments)
        except OSError as error:
            if not is_passing(error):
                raise
            reason = error.strerror
        deadline, waits = deadline or Deadline(RETRY_SECONDS), waits or pauses()
        if not deadline.left:
            raise StoreError(errno.EIO, f"{reason}, and still after {RETRY_SECONDS:g} s of trying again")
        time.sleep(min(deadline.left, next(waits)))
