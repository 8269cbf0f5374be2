"""Finds workers for a loader, and opens a pool of streams to them."""

import collections
import contextlib
import functools
import logging
import math
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from feedline._arrays.base import Framework
from feedline._core import timing
from feedline._core.deadline import Deadline
from feedline._core.error_codes import OtherCodeError
from feedline._core.order import Schedule
from feedline._fetch.crash_suspects import CrashSuspects
from feedline._fetch.mismatches import MismatchChecker
from feedline._fetch.options import LoaderOptions
from feedline._fetch.ownership import Ownership
from feedline._fetch.pool import WorkerPool
from feedline._fetch.stats import Reporter
from feedline._fetch.stream import WorkerStream
from feedline._fetch.worker_watcher import LEFT_OUT, WorkerWatcher
from feedline._service.readiness import POLL_SECONDS, id_for_workers
from feedline._service.worker_list import Directory
from feedline._service.worker_ranking import MOST_BY_DEFAULT, Preference, Worker, job_number, kind_to_use
from feedline._transport.selection import ON_DEMAND, TransportSelector
from feedline.errors import AccessError, FeedlineError, LimitError, NotFoundError, TransportError, UnavailableError
from feedline.v1 import worker_pb2 as wire

log = logging.getLogger("feedline")

# How long a new loader waits for its other workers, once it has the first. They may also join later.
_OTHER_WORKERS_SECONDS = 1.0
# Another worker may not fail so. One that has the version loaded still serves it after it is deleted.
_OF_ONE_WORKER = UnavailableError, TransportError, LimitError, AccessError, NotFoundError, OtherCodeError

Purpose = Literal["train", "check", "preview"]


@dataclass(frozen=True)
class Share:
    """What one rank reads: a version, the seed of its order, and the rank's part of each epoch."""

    description: Mapping[str, Any]
    seed: int
    schedule: Schedule


class Connector:
    def __init__(
        self, directory: Directory, options: LoaderOptions, purpose: Purpose, framework: Framework, reporter: Reporter
    ) -> None:
        self._reporter = reporter
        self._directory = directory
        self._framework = framework
        self._options = options
        transport = ON_DEMAND if purpose == "preview" else options.transport
        self._transports = TransportSelector(transport, options.helper, framework, options.timeout)
        on_error = wire.ON_ERROR_SKIP if options.on_error == "skip" else wire.ON_ERROR_UNSPECIFIED
        self._on_error = wire.ON_ERROR_LIST if purpose == "check" else on_error
        self._kind: str | None = None
        self._delivered = collections.Counter[str]()
        self._suspects = CrashSuspects()
        self._wakeup = threading.Event()

    def connect(self, share: Share, deadline: Deadline, lost: WorkerStream | None = None) -> WorkerPool:
        """Try each worker in turn, again and again until the deadline while none can be reached.

        After a stream was `lost`, the workers that were last known will do, should the control plane be away.
        """
        self._transports.follow_trainer()
        description, schedule = share.description, share.schedule
        gpu_uuid, version = self._transports.gpu_uuid, description["version"]
        place = schedule.rank, schedule.world_size, self._options.workers, job_number(version, share.seed)
        request = wire.Open(
            pipeline=description["name"],
            version=id_for_workers(description),
            digest=description["digest"],
            on_error=self._on_error,
        )
        open_stream = functools.partial(self._open, request, _sample_bytes(description) * schedule.batch_size)
        why = lost.ending if lost else None
        workers = self._directory.workers if lost else self._directory.refresh(max(deadline.left, POLL_SECONDS))
        while True:
            failures: dict[str, FeedlineError] = {}
            preference = Preference(self._kind or kind_to_use(workers), gpu_uuid, *place)
            listed = {worker["address"]: worker for worker in workers}
            for address in sorted(preference.ranked(workers), key=lambda at: lost is not None and at == lost.address):
                try:
                    first = open_stream(listed[address], max(deadline.left, POLL_SECONDS))
                except _OF_ONE_WORKER as error:
                    failures[address] = error
                    if not deadline.left:
                        break
                    continue
                self._kind = preference.kind
                for other, refusal in failures.items():
                    if isinstance(refusal, OtherCodeError):
                        log.warning(LEFT_OUT, other, refusal)
                watcher = WorkerWatcher(self._directory, preference, open_stream, first, list(failures))
                mismatches = MismatchChecker(self._directory, request)
                pool = WorkerPool(first, watcher, self._delivered, self._suspects, mismatches)
                try:
                    watcher.start(workers, 0 if lost else min(_OTHER_WORKERS_SECONDS, deadline.left))
                except BaseException:
                    pool.close()
                    raise
                return pool
            failure = next(iter(failures.values()), None)
            # A running loader outlasts a registry that is being filled again, and workers that are being replaced.
            passing = (UnavailableError, NotFoundError, OtherCodeError) if lost else UnavailableError
            if failure and not any(isinstance(other, passing) for other in failures.values()):
                raise failure
            if failure and not isinstance(failure, UnavailableError) and type(failure) is not type(why):
                log.warning("the loader waits for a worker that can serve it: %s", failure)
            why = failure or why
            time.sleep(min(POLL_SECONDS, deadline.left))
            if not deadline.left:
                if isinstance(why, NotFoundError | OtherCodeError):
                    raise why
                timeout = self._options.timeout
                cause = why or f"no {self._kind or 'live'} worker is up. Start `feedline worker`."
                raise UnavailableError(f"no worker of {self._directory.url} answered within {timeout:g} s: {cause}")
            with contextlib.suppress(UnavailableError):
                workers = self._directory.refresh(min(max(deadline.left, POLL_SECONDS), timing.WORKER_LIST_TIMEOUT))

    def outdated(self, pool: WorkerPool) -> bool:
        """Whether the pool has broken, or uploads go to a GPU that is no longer the trainer's current one."""
        uploaders = filter(None, (stream.connection.uploader for stream in pool.streams))
        return pool.broken or any(uploader.gpu.ordinal != self._framework.gpu_ordinal() for uploader in uploaders)

    def has_all_workers(self, pool: WorkerPool) -> bool:
        """Whether a larger fleet would not give the pool more. Beside a worker on its own GPU, it uses no others."""
        on_own_gpu = pool.nearest.connection.opened.gpu_uuid == self._transports.gpu_uuid
        return on_own_gpu or len(pool.streams) >= (self._options.workers or MOST_BY_DEFAULT)

    def describe(self, pool: WorkerPool) -> dict[str, Any]:
        """The part of `Loader.stats` that says where batches come from, and how."""
        workers = {stream.address: 0 for stream in pool.streams} | self._delivered
        return {"worker": pool.nearest.address, "workers": workers} | self._transports.describe(pool.nearest.connection)

    def _open(self, request: wire.Open, batch_bytes: float, worker: Worker, seconds: float = 0.0) -> WorkerStream:
        """The watcher's threads call this too."""
        endpoint = self._directory.endpoint(worker)
        connection = self._transports.open(endpoint, request, batch_bytes, seconds or self._options.timeout)
        ownership = Ownership(connection.opened.spare_slots, self._framework, self._options.zero_copy)
        return WorkerStream(connection, ownership, self._wakeup, self._reporter)


def _sample_bytes(description: Mapping[str, Any]) -> float:
    """Infinite if a shape depends on the data."""
    outputs = description["outputs"]
    if any(None in output["shape"] for output in outputs):
        return math.inf
    return sum(math.prod(output["shape"]) * np.dtype(output["dtype"]).itemsize for output in outputs)
