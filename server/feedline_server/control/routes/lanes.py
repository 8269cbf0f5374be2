"""Queues in which requests of about one size wait for memory and for a thread. Only the event loop uses them."""

import asyncio
import collections
import contextlib
import gc
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from fastapi.concurrency import run_in_threadpool

from feedline.errors import FeedlineError, UnavailableError
from feedline_server.native.collector import trim_heap

T = TypeVar("T")

# A transfer that others wait behind must move this much in so many seconds.
_LEAST_BYTES = 2 << 20
_PACE_SECONDS = 5


class TooSlowError(UnavailableError):
    """A transfer has lost its place, and may be tried again."""


class Lane:
    """Holds `capacity` bytes at a time, or one request that is larger. Those that wait are served in order."""

    def __init__(self, capacity: int, threads: int = 1, cleans_up: bool = True) -> None:
        self._capacity, self._taken, self._cleans_up = capacity, 0, cleans_up
        self._waiting = collections.deque[tuple[int, asyncio.Future[None]]]()
        self._threads = asyncio.Semaphore(threads)

    async def take(self, size: int, held: contextlib.ExitStack) -> None:
        """Wait for room, which is given back when `held` is closed."""
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append((size, turn))
        held.callback(self._leave, size, turn)
        self._admit()
        await turn

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        async with self._threads:
            return await run_in_threadpool(_leaving_nothing if self._cleans_up else _plainly, work, *arguments)

    @contextlib.asynccontextmanager
    async def pacing(self, moved: Callable[[], int]) -> AsyncIterator[None]:
        """End the block if its transfer is too slow while others wait. Alone, it may take any time."""

        async def watch() -> None:
            before, seconds = moved(), 0
            # Counted one by one, since a pause of the event loop is not the caller's fault.
            while seconds < _PACE_SECONDS:
                await asyncio.sleep(1)
                keeps_up = not self._waiting or moved() - before >= _LEAST_BYTES
                before, seconds = (moved(), 0) if keeps_up else (before, seconds + 1)
            limit.reschedule(0)

        try:
            async with asyncio.timeout(None) as limit:
                watcher = asyncio.create_task(watch())
                try:
                    yield
                finally:
                    watcher.cancel()
        except TimeoutError:
            raise TooSlowError(
                f"less than {_LEAST_BYTES >> 20} MiB of a large request came in {_PACE_SECONDS} s, while others were "
                "waiting behind it. Send it again."
            ) from None

    def _leave(self, size: int, turn: asyncio.Future[None]) -> None:
        if turn.done() and not turn.cancelled():
            self._taken -= size
        turn.cancel()
        self._admit()

    def _admit(self) -> None:
        while self._waiting:
            size, turn = self._waiting[0]
            if not turn.cancelled():
                if self._taken and self._taken + size > self._capacity:
                    return
                self._taken += size
                turn.set_result(None)
            self._waiting.popleft()


def _plainly(work: Callable[..., T], *arguments: Any) -> T:
    return work(*arguments)


def _leaving_nothing(work: Callable[..., T], *arguments: Any) -> T:
    """A parsed graph is many times its text. It lingers in cycles, in a refusal's traceback and in malloc's arenas."""
    try:
        try:
            return work(*arguments)
        except FeedlineError as error:
            refusal = type(error), error.args
        raise refusal[0](*refusal[1])
    finally:
        del work, arguments
        gc.collect()
        trim_heap()
