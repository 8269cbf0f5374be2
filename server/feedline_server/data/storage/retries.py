"""Tells a passing failure of storage from a lasting one, and paces the attempts."""

import errno
import random
import time
from collections.abc import Callable
from typing import TypeVar

from feedline._core.deadline import Deadline

T = TypeVar("T")

# Counted from the first failure. With a stalled request at either end, it stays well under a loader's timeout of 60 s.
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


def passing(reason: str) -> OSError:
    return OSError(errno.EAGAIN, reason)


def is_passing(error: OSError) -> bool:
    return error.errno in _PASSING and not isinstance(error, StoreError)


def with_retries(attempt: Callable[..., T], *arguments: object) -> T:
    """Repeats it after a passing failure. Raises StoreError once the time is up."""
    deadline, pause = None, _FIRST_PAUSE
    while True:
        try:
            return attempt(*arguments)
        except OSError as error:
            if not is_passing(error):
                raise
            reason = error.strerror
        deadline = deadline or Deadline(RETRY_SECONDS)
        if not deadline.left:
            raise StoreError(errno.EIO, f"{reason}, and still after {RETRY_SECONDS:g} s of trying again")
        # At random, or all that failed together would come back together.
        time.sleep(min(deadline.left, pause * random.uniform(0.5, 1)))
        pause = min(2 * pause, _LONGEST_PAUSE)
