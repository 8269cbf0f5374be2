"""Fair shares between consumers: equal time on the CPU's threads, and equally many batches on a GPU."""

import collections
import concurrent.futures
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from feedline_server.graph.hangs import thread_time

Future = concurrent.futures.Future[None]


class FairPool:
    """A thread that is free serves the queue that has had the least time, however much the others have waiting."""

    def __init__(self, threads: int, name: str) -> None:
        self._threads = concurrent.futures.ThreadPoolExecutor(threads, name)
        self._queues = weakref.WeakSet["FairQueue"]()
        self._waiting: dict[FairQueue, collections.deque[tuple[Future, Callable[[], None]]]] = {}
        self._clock = 0.0  # the seconds of the queue that was served last
        self._lock = threading.Lock()

    def queue(self) -> "FairQueue":
        self._queues.add(queue := FairQueue(self))
        return queue

    def _submit(self, queue: "FairQueue", work: Callable[[], None]) -> Future:
        if len(self._queues) == 1:
            return self._threads.submit(work)
        future = Future()
        with self._lock:
            queue.seconds = max(queue.seconds, self._clock)  # a pause earns no credit
            self._waiting.setdefault(queue, collections.deque()).append((future, work))
        self._threads.submit(self._serve_one)
        return future

    def _serve_one(self) -> None:
        with self._lock:
            queue = min(self._waiting, key=lambda each: each.seconds)
            future, work = self._waiting[queue].popleft()
            if not self._waiting[queue]:
                del self._waiting[queue]
            self._clock = max(self._clock, queue.seconds)
        if not future.set_running_or_notify_cancel():
            return
        began, error = thread_time(), None
        try:
            work()
        except BaseException as raised:
            error = raised
        del work  # its batch's memory must be free when the future is done
        with self._lock:
            queue.seconds += thread_time() - began
        future.set_exception(error) if error else future.set_result(None)
        del future, error  # the error's traceback holds this frame


class FairQueue:
    """One consumer's work, which starts in order."""

    def __init__(self, pool: FairPool) -> None:
        self._pool = pool
        self.seconds = 0.0

    def submit(self, work: Callable[..., None], *args: Any) -> Future:
        return self._pool._submit(self, functools.partial(work, *args))


class LaunchLimit:
    """While others have batches on the GPU, a consumer has at most `most` there. It waits only for its own."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._launched = collections.Counter[object]()
        self._changed = threading.Condition()

    def allows(self, consumer: object) -> bool:
        return self._launched[consumer] < self._most or len(self._launched) == 1

    def add(self, consumer: object, wait: bool = False) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not wait or self.allows(consumer))
            self._launched[consumer] += 1

    def remove(self, consumer: object) -> None:
        with self._changed:
            self._launched[consumer] -= 1
            if not self._launched[consumer]:
                del self._launched[consumer]
            self._changed.notify_all()
