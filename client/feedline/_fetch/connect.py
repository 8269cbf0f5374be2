"""Finds workers for a loader, and opens a pool of streams to them."""

import collections
import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from feedline._arrays.base import Framework
from feedline._core import timing
from feedline._core.deadline import Deadline
from feedline._core.order import Schedule
from feedline._core.sources import round_lengths
from feedline._fetch.crash_suspects import CrashSuspects, named_samples
from feedline._fetch.faults import LeftOut, Search, is_of_the_worker
from feedline._fetch.mismatches import MismatchChecker
from feedline._fetch.options import LoaderOptions
from feedline._fetch.ownership import Ownership
from feedline._fetch.pool import WorkerPool
from feedline._fetch.stats import Reporter
from feedline._fetch.stream import WorkerStream
from feedline._fetch.wakeup import Wakeup
from feedline._fetch.worker_watcher import WorkerWatcher
from feedline._service.readiness import POLL_SECONDS, id_for_workers
from feedline._service.worker_list import Directory
from feedline._service.worker_ranking import MOST_BY_DEFAULT, Preference, Worker, job_number, kind_to_use
from feedline._transport.selection import ON_DEMAND, TransportSelector
from feedline.errors import FeedlineError, UnavailableError
from feedline.v1 import worker_pb2 as wire

# How long a new loader waits for its other workers, once it has the first. They may also join later.
_OTHER_WORKERS_SECONDS = 1.0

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
        self._left_out = LeftOut(timing.RETRY_WORKER)
        self._pauses = purpose != "preview"  # which holds a turn in the control plane
        self._wakeup = Wakeup()

    def search(self, deadline: Deadline | None = None) -> Search:
        """For one wait, which by default may take the loader's timeout."""
        return Search(self._directory.url, deadline or Deadline(self._options.timeout, self._pauses), "loader")

    def connect(self, share: Share, search: Search, failed: WorkerPool | None = None) -> WorkerPool:
        """Try each worker that has not refused yet, in round after round for as long as the search allows.

        In place of a pool that has `failed`, the workers that were last known will do, should the control plane be
        away. Unless that pool is broken, it is returned when its worker's turn comes again.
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
        rounds = [rows / schedule.batch_size for rows in round_lengths(description)]
        deadline, last = search.deadline, failed.nearest.address if failed else None
        if not failed:
            self._directory.refresh(max(deadline.left, POLL_SECONDS))
        elif failed.broken:
            search.after_loss(failed.nearest.ending)
        else:
            self._try_refresh(deadline)
        patience = timing.LATE_FIRST_BATCH
        while True:
            workers = self._directory.workers
            preference = Preference(self._kind or kind_to_use(workers), gpu_uuid, *place)
            ranked = self._in_order(workers, preference, last)
            for worker in ranked:
                if (address := worker["address"]) in search.refusals:
                    continue
                if failed and not failed.broken and address == last:
                    return failed
                # A worker that hangs as it loads the version must not use up the others' time.
                seconds = min(deadline.left, patience) if len(ranked) > 1 else deadline.left
                try:
                    first = open_stream(worker, opening := deadline.part(max(seconds, POLL_SECONDS)))
                except FeedlineError as error:
                    if not is_of_the_worker(error):
                        raise
                    search.add(address, error)
                    patience *= 1 if opening.left else 2
                    if not deadline.left:
                        break
                    continue
                self._kind = preference.kind
                for other, refusal in search.refusals.items():
                    self._left_out.add(other, refusal, was_opening=not failed or failed.broken or other != last)
                watcher = WorkerWatcher(self._directory, preference, open_stream, first, self._left_out)
                mismatches = MismatchChecker(self._directory, request)
                pool = WorkerPool(first, watcher, self._delivered, self._suspects, mismatches, rounds)
                try:
                    watcher.start(workers, 0 if failed else min(_OTHER_WORKERS_SECONDS, deadline.left))
                except BaseException:
                    pool.close()
                    raise
                return pool
            search.end_round(self._kind)
            self._try_refresh(deadline)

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

    def _in_order(self, workers: Sequence[Worker], preference: Preference, last: str | None) -> list[Worker]:
        listed, left_out = {worker["address"]: worker for worker in workers}, self._left_out.addresses
        return [listed[at] for at in sorted(preference.ranked(workers), key=lambda at: (at == last, at in left_out))]

    def _try_refresh(self, deadline: Deadline) -> None:
        with contextlib.suppress(UnavailableError):
            self._directory.refresh(min(max(deadline.left, POLL_SECONDS), timing.WORKER_LIST_TIMEOUT))

    def _open(
        self, request: wire.Open, batch_bytes: float, worker: Worker, deadline: Deadline | None = None
    ) -> WorkerStream:
        """The watcher's threads call this too."""
        endpoint = self._directory.endpoint(worker)
        connection = self._transports.open(endpoint, request, batch_bytes, deadline or self.search().deadline)
        ownership = Ownership(connection.opened.spare_slots, self._framework, self._options.zero_copy)
        return WorkerStream(connection, ownership, self._wakeup, self._reporter, named_samples(request.version))


def _sample_bytes(description: Mapping[str, Any]) -> float:
    """Infinite if a shape depends on the data."""
    outputs = description["outputs"]
    if any(None in output["shape"] for output in outputs):
        return math.inf
    return sum(math.prod(output["shape"]) * np.dtype(output["dtype"]).itemsize for output in outputs)
