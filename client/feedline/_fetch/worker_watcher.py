"""Watches the list of workers for one loader, and opens streams to those that it should be using.

All of that happens on threads of its own, so the loader never waits for the control plane or for a worker to answer.
They hold no reference to the Loader.
"""

import collections
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence

from feedline._core import timing
from feedline._core.deadline import Deadline
from feedline._fetch.faults import LeftOut
from feedline._fetch.stream import WorkerStream
from feedline._service.worker_list import Directory
from feedline._service.worker_ranking import Preference, Worker
from feedline.errors import FeedlineError

_THREAD = "feedline-watch-workers"
# A large job asks less often, so that the control plane gets at most this many requests a second from it.
_REFRESHES_A_SECOND = 20

# httpx logs each request at INFO, which would fill a trainer's log.
logging.getLogger("httpx").addFilter(lambda record: record.threadName != _THREAD)


class WorkerWatcher:
    """`first` is the stream that the loader already has.

    Attributes:
        found: New streams, for the loader to take.
        chosen: The addresses that the loader should be reading from.
    """

    def __init__(
        self,
        directory: Directory,
        preference: Preference,
        open_stream: Callable[[Worker], WorkerStream],
        first: WorkerStream,
        left_out: LeftOut,
    ) -> None:
        self.found = collections.deque[WorkerStream]()
        self.chosen = [first.address]
        self._directory = directory
        self._preference = preference
        self._open_stream = open_stream
        self._streams: dict[str, WorkerStream | None] = {first.address: first}  # None while it is being opened
        self._left_out = left_out
        self._lacking_since: float | None = None
        self._stopped = False
        self._wake = queue.SimpleQueue[None]()

    def start(self, workers: Sequence[Worker], patience: float) -> None:
        """Begin with this list, and wait a little for the streams that it leads to."""
        deadline = time.monotonic() + patience
        for opening in self._follow(workers):
            opening.join(max(0, deadline - time.monotonic()))
        threading.Thread(target=self._watch, name=_THREAD, daemon=True).start()

    def refresh_now(self) -> None:
        """A worker has failed or is leaving. Look for another now."""
        self._wake.put(None)

    def leave_out(self, address: str, error: FeedlineError, was_opening: bool = False) -> None:
        """Look for another in its place, and try it again later."""
        self._left_out.add(address, error, was_opening)
        self.refresh_now()

    def stop(self) -> None:
        """Safe in a finalizer."""
        self._stopped = True
        self._wake.put(None)
        for stream in self.found.copy():
            stream.connection.hang_up()

    def _watch(self) -> None:
        while True:
            next_refresh = Deadline(max(timing.WORKER_LIST_INTERVAL, self._preference.world_size / _REFRESHES_A_SECOND))
            with contextlib.suppress(queue.Empty):
                while next_refresh.left:
                    self._wake.get(timeout=next_refresh.left)
                    if self._stopped:
                        return
                    self._follow(self._directory.workers)
            with contextlib.suppress(FeedlineError):
                self._directory.refresh(timing.WORKER_LIST_TIMEOUT)
            self._follow(self._directory.workers)

    def _follow(self, workers: Sequence[Worker]) -> list[threading.Thread]:
        now, listed = time.monotonic(), {worker["address"]: worker for worker in workers}
        streams = {address: stream for address, stream in self._streams.copy().items() if stream}
        failing = {address for address, s in streams.items() if s.ending or s.leaving or s.latency.stalled}
        for address in failing:
            if streams[address].ending:
                del self._streams[address]
        self._lacking_since = (self._lacking_since or now) if streams.keys() - listed.keys() else None
        if self._lacking_since and now < self._lacking_since + timing.WORKER_LIST_CATCH_UP and not failing:
            return []  # the list lacks a worker that is up
        excluded = failing.union(self._left_out.addresses)
        self.chosen = self._preference.chosen([worker for worker in workers if worker["address"] not in excluded])
        openings = []
        for address in self.chosen:
            if address not in self._streams and not self._stopped:
                self._streams[address] = None
                openings.append(threading.Thread(target=self._open, args=[listed[address]], name=_THREAD, daemon=True))
                openings[-1].start()
        return openings

    def _open(self, worker: Worker) -> None:
        address = worker["address"]
        try:
            stream = self._streams[address] = self._open_stream(worker)
        except FeedlineError as error:
            self.leave_out(address, error, was_opening=True)
            del self._streams[address]
            return
        self.found.append(stream)
        stream.wakeup.set()
        if self._stopped:
            stream.connection.hang_up()
