"""The workers that one runner can call, with a connection to each that it has used. Any thread may use it."""

import contextlib
import math
import os
import secrets
import threading
import time
from collections.abc import Collection

from feedline._core import timing
from feedline._fetch.faults import LeftOut
from feedline._service.endpoint import Endpoint
from feedline._service.readiness import POLL_SECONDS
from feedline._service.rest import ControlPlane
from feedline._service.worker_list import Directory
from feedline._service.worker_ranking import Preference, Worker, kind_to_use
from feedline._transport.link import liveness_options
from feedline.errors import FeedlineError, StateError

# A worker that has failed comes last for this long, by when the control plane has dropped it if it is gone.
_FAILED_SECONDS = 30.0


class RunConnection:
    """Closing one would cancel its calls, so one that is retired is closed by the last of them."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        # Twice a loader's timeout, since these pings share their connection with the data.
        self.channel = endpoint.channel(liveness_options(2 * timing.PING_TIMEOUT))
        self.calls = 0


class Connections:
    """`kind` is None until the runner has had an answer, and from then on that of the only workers it uses."""

    def __init__(self, control: ControlPlane) -> None:
        self.kind: str | None = None
        self._directory = Directory(control.url, control.credentials)
        # Of many processes that each make one call at a time, each starts at its own worker.
        self._place = secrets.randbits(16)
        self._open: dict[str, RunConnection] = {}
        self._left_out = LeftOut(_FAILED_SECONDS)
        self._answered: set[str] = set()  # the ids of those that have, and so are compiled
        self._closed = False
        self.pid = os.getpid()
        self._lock = threading.Lock()
        self._refreshing = threading.Lock()
        self._refreshed_at = -math.inf

    def refresh(self, seconds: float) -> None:
        """Fetch the list of workers, unless another thread has just done so."""
        if not self._refreshing.acquire(timeout=seconds):
            return
        try:
            if time.monotonic() - self._refreshed_at >= POLL_SECONDS:
                try:
                    self._directory.refresh(seconds)
                finally:
                    self._refreshed_at = time.monotonic()
        finally:
            self._refreshing.release()

    def try_refresh(self, seconds: float = math.inf) -> None:
        """Should the control plane be away, the workers that were last known will do."""
        with contextlib.suppress(FeedlineError):
            self.refresh(min(seconds, timing.WORKER_LIST_TIMEOUT))

    def acquire(self, tried: Collection[str]) -> tuple[RunConnection, Worker] | None:
        """The least busy worker whose address is not among these, if there is one. The caller must `release` it."""
        is_stale = time.monotonic() - self._refreshed_at > timing.WORKER_LIST_INTERVAL
        if is_stale and not self._refreshing.locked():
            threading.Thread(target=self.try_refresh, name="feedline-list-workers", daemon=True).start()
        with self._lock:
            if self._closed:
                raise StateError("the runner is closed.")
            if not (worker := self._choose(tried)):
                return None
            if not (connection := self._open.get(worker["address"])):
                connection = self._open[worker["address"]] = RunConnection(self._directory.endpoint(worker))
            connection.calls += 1
            return connection, worker

    def release(self, connection: RunConnection) -> None:
        with self._lock:
            connection.calls -= 1
            if not connection.calls and self._open.get(connection.endpoint.address) is not connection:
                connection.channel.close()

    def mark_answered(self, worker: Worker) -> None:
        self.kind = self.kind or worker["device"]
        self._answered.add(worker["id"])

    def has_a_readier_one(self, than: Worker, tried: Collection[str]) -> bool:
        """Whether this worker has yet to answer a call, and the next in line has done so."""
        with self._lock:
            other = self._choose([*tried, than["address"]])
        return than["id"] not in self._answered and other is not None and other["id"] in self._answered

    def mark_failed(self, connection: RunConnection, error: FeedlineError, is_away: bool) -> None:
        """Prefer other workers for a while. The next call there connects anew, without gRPC's growing pauses."""
        self._left_out.add(address := connection.endpoint.address, error, is_away)
        with self._lock:
            if self._open.get(address) is connection:
                self._retire(address)

    def close(self) -> None:
        if os.getpid() != self.pid:
            return
        with self._lock:
            self._closed = True
            for address in list(self._open):
                self._retire(address)

    def _choose(self, tried: Collection[str]) -> Worker | None:
        workers, left_out = self._directory.workers, self._left_out.addresses
        listed = {worker["address"]: worker for worker in workers}
        for address in self._open.keys() - listed.keys():
            self._retire(address)
        ranked = Preference(self.kind or kind_to_use(workers), None, self._place, 1, 1).ranked(workers)

        def load(address: str) -> tuple[bool, int, int]:
            compiling = listed[address].get("usage", {}).get("compiling", 0)
            return address in left_out, compiling, self._open[address].calls if address in self._open else 0

        untried = [address for address in ranked if address not in tried]
        return listed[min(untried, key=load)] if untried else None

    def _retire(self, address: str) -> None:
        if not (connection := self._open.pop(address)).calls:
            connection.channel.close()
