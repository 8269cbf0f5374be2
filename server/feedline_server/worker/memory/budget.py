"""Divides one kind of a worker's memory. Memory is set aside here before it is allocated.

An account has a minimum, which its owner cannot work without, and an extra for prefetch. Minimums come first. Extras
get half of what the minimums leave, so loaders that are paused with full queues never hold all that a newcomer could
use. What remains is lent to caches, which give it back on demand. Every wait has a deadline, so none can be a deadlock.
"""

import collections
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from feedline._core.error_codes import BusyError
from feedline.errors import LimitError

_Lent = TypeVar("_Lent")

# Time for others to shrink their prefetch, and for a loader that has just closed to be cleaned up.
_WAIT_SECONDS = 2.0
# Cache memory comes back in finalizers, which cannot take a lock to notify anybody.
_POLL_SECONDS = 0.02
# A newcomer leaves this share of the other minimums free, for batches that are larger than those before them.
_HEADROOM = 1 / 8


def default_budget(memory: int) -> int:
    """Leaves room for code, a CUDA context and other processes."""
    return max(memory // 4, memory - max(memory // 4, 512 << 20))


def mebibytes(nbytes: float) -> str:
    return f"{nbytes / 2**20:,.1f} MiB"


@dataclass(eq=False)
class Account:
    minimum: int = 0
    extra: int = 0
    wanted: int = 0  # the extra that it could use
    awaited: int = 0  # by how much its minimum is waiting to rise

    @property
    def total(self) -> int:
        return self.minimum + self.extra


class Budget:
    """`flag` is what a user sets the limit with.

    Attributes:
        reclaimers: Each frees one thing that nobody needs, or returns False. They are called without the lock.
        revision: Changes whenever the fair extras may have.
    """

    def __init__(self, limit: int, flag: str) -> None:
        self.limit = limit
        self.reclaimers: list[Callable[[], bool]] = []
        self.revision = 0
        self.flag = flag
        self._accounts: set[Account] = set()
        self._minimums = self._extras = self._lent = 0
        self._returned = collections.deque[int]()
        self._lock = threading.RLock()

    @property
    def used(self) -> int:
        with self._lock:
            return self.limit - self._free()

    def require(self, account: Account, minimum: int, what: str, newcomer: bool = False) -> None:
        """Raise the account's minimum, or raise LimitError: a BusyError if others are in the way.

        `what` is the subject of its message.
        """
        deadline = time.monotonic() + _WAIT_SECONDS
        try:
            while not self.hold(account, minimum, account.extra, newcomer):
                if minimum + account.extra > self.limit or time.monotonic() > deadline:
                    kind = LimitError if minimum > self.limit else BusyError
                    raise kind(f"{what} needs at least {mebibytes(minimum)}, {self._why_not(account, minimum)}.")
                account.awaited = minimum - account.minimum
                self.assign(account, account.minimum, account.extra)  # so that others work out their shares again
                time.sleep(_POLL_SECONDS)
        finally:
            account.awaited = 0

    def hold(self, account: Account, minimum: int, extra: int, newcomer: bool = False) -> bool:
        """Change the account if that is possible without waiting, as it always is when both parts shrink."""
        while minimum + extra <= self.limit:
            with self._lock:
                more_minimum, more_extra = minimum - account.minimum, extra - account.extra
                if more_extra > 0 and self._extras + more_extra > self._for_extras(more_minimum):
                    break
                headroom = int((self._minimums - account.minimum) * _HEADROOM) if newcomer and more_minimum > 0 else 0
                if more_minimum + more_extra + headroom <= self._free():
                    self.assign(account, minimum, extra)
                    return True
            if not any(reclaim() for reclaim in self.reclaimers):
                break
        return False

    def assign(self, account: Account, minimum: int, extra: int) -> None:
        """Without any check, so the account's total must not grow."""
        with self._lock:
            self._accounts.add(account)
            self._minimums += minimum - account.minimum
            self._extras += extra - account.extra
            account.minimum, account.extra = minimum, extra
            self.revision += 1

    def fair_extra(self, account: Account, wanted: int) -> int:
        """The most extra that the account should have now. Modest demands are met, and the rest share equally."""
        with self._lock:
            if wanted != account.wanted:
                account.wanted = wanted
                self.revision += 1
            left = pool = self._for_extras()
            demands = sorted((each.wanted for each in self._accounts | {account}), reverse=True)
            while demands and demands[-1] * len(demands) <= left:
                left -= demands.pop()
            fair = min(wanted, left // len(demands)) if demands else wanted
            return min(fair, account.extra + max(0, pool - self._extras))

    def close(self, account: Account) -> None:
        with self._lock:
            self.assign(account, 0, 0)
            self._accounts.discard(account)

    def lend(self, nbytes: int, allocate: Callable[[int], _Lent]) -> _Lent | None:
        """What `allocate` makes, which counts for as long as it lives; or None if the bytes are not free."""
        with self._lock:
            if nbytes + sum(account.awaited for account in self._accounts) > self._free():
                return None
            self._lent += nbytes
        try:
            made = allocate(nbytes)
        except BaseException:
            self._returned.append(nbytes)
            raise
        weakref.finalize(made, self._returned.append, nbytes).atexit = False
        return made

    def _free(self) -> int:
        while self._returned:
            self._lent -= self._returned.pop()
        return self.limit - self._minimums - self._extras - self._lent

    def _for_extras(self, more_minimum: int = 0) -> int:
        awaited = sum(account.awaited for account in self._accounts)
        return max(0, self.limit - self._minimums - more_minimum - awaited) // 2

    def _why_not(self, account: Account, minimum: int) -> str:
        limit, taken = mebibytes(self.limit), mebibytes(self.used - account.minimum)
        if minimum > self.limit:
            problem = f"is {limit}. Use a smaller batch"
        else:
            problem = f"of {limit} has {taken} in use. Close loaders, add a worker"
        return f"and the worker's budget {problem}, or raise {self.flag}"
