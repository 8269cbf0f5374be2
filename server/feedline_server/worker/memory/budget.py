"""Divides one kind of a worker's memory. Memory is set aside here before it is allocated.

An account has a floor, which its owner cannot work without, and an extra for prefetch. Floors come first. Extras get
half of what the floors leave, so loaders that are paused with full queues never hold all that a newcomer could use.
What remains is lent to caches, which give it back on demand. Every wait has a deadline, so none can be a deadlock.
"""

import collections
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from feedline.errors import LimitError
from feedline_server.engine.memory.arenas import Block

# Time for others to shrink their prefetch, and for a loader that has just closed to be cleaned up.
_PATIENCE_SECONDS = 2.0
# Cache memory comes back in finalizers, which cannot take a lock to notify anybody.
_POLL_SECONDS = 0.02
# A newcomer leaves this share of the other floors free, for batches that are larger than those before them.
_HEADROOM = 1 / 8


def default_budget(memory: int) -> int:
    """Leaves room for code, a CUDA context and other processes."""
    return max(memory // 4, memory - max(memory // 4, 512 << 20))


def mebibytes(nbytes: float) -> str:
    return f"{nbytes / 2**20:,.1f} MiB"


@dataclass(eq=False)
class Account:
    floor: int = 0
    extra: int = 0
    wish: int = 0  # the extra that it could use
    awaited: int = 0  # by how much its floor is waiting to rise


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
        self._floors = self._extras = self._lent = 0
        self._returned = collections.deque[int]()
        self._lock = threading.Lock()

    @property
    def used(self) -> int:
        with self._lock:
            return self.limit - self._free()

    def require(self, account: Account, floor: int, what: str, newcomer: bool = False) -> None:
        """Raise the account's floor, or raise LimitError. `what` is the subject of its message."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        try:
            while floor + account.extra <= self.limit:
                with self._lock:
                    headroom = int((self._floors - account.floor) * _HEADROOM) if newcomer else 0
                    if floor <= account.floor or floor - account.floor + headroom <= self._free():
                        return self._set(account, floor, account.extra)
                    account.awaited = floor - account.floor
                    self._set(account, account.floor, account.extra)
                if not self._reclaim():
                    if time.monotonic() > deadline:
                        break
                    time.sleep(_POLL_SECONDS)
        finally:
            account.awaited = 0
        taken = self.used - account.floor
        if floor > self.limit:
            problem = f"is {mebibytes(self.limit)}. Use a smaller batch"
        else:
            problem = f"of {mebibytes(self.limit)} has {mebibytes(taken)} in use. Close loaders, add a worker"
        raise LimitError(
            f"{what} needs at least {mebibytes(floor)}, and the worker's budget {problem}, or raise {self.flag}."
        )

    def hold(self, account: Account, floor: int, extra: int) -> bool:
        """Change the account if that is possible without waiting, as it always is when both parts shrink."""
        while True:
            with self._lock:
                more_floor, more_extra = floor - account.floor, extra - account.extra
                if more_extra > 0 and self._extras + more_extra > self._for_extras(more_floor):
                    return False
                if more_floor + more_extra <= self._free():
                    self._set(account, floor, extra)
                    return True
            if not self._reclaim():
                return False

    def fair_extra(self, account: Account, wish: int) -> int:
        """The most extra that the account should have now. Modest wishes are met, and the rest share equally."""
        with self._lock:
            if wish != account.wish:
                account.wish = wish
                self.revision += 1
            left = pool = self._for_extras()
            wishes = sorted((each.wish for each in self._accounts | {account}), reverse=True)
            while wishes and wishes[-1] * len(wishes) <= left:
                left -= wishes.pop()
            fair = min(wish, left // len(wishes)) if wishes else wish
            return min(fair, account.extra + max(0, pool - self._extras))

    def close(self, account: Account) -> None:
        with self._lock:
            self._set(account, 0, 0)
            self._accounts.discard(account)

    def lend(self, nbytes: int, allocate: Callable[[int], Block]) -> Block | None:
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

    def _set(self, account: Account, floor: int, extra: int) -> None:
        self._accounts.add(account)
        self._floors += floor - account.floor
        self._extras += extra - account.extra
        account.floor, account.extra = floor, extra
        self.revision += 1

    def _free(self) -> int:
        while self._returned:
            self._lent -= self._returned.pop()
        return self.limit - self._floors - self._extras - self._lent

    def _for_extras(self, more_floor: int = 0) -> int:
        awaited = sum(account.awaited for account in self._accounts)
        return max(0, self.limit - self._floors - more_floor - awaited) // 2

    def _reclaim(self) -> bool:
        return any(reclaim() for reclaim in self.reclaimers)
