"""Finds workers for a loader, and the best way to each."""

import collections
import contextlib
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedline._arrays.base import Framework
from feedline._arrays.cuda_driver import CudaDevice, cuda_device
from feedline._core import timing
from feedline._core.deadline import Deadline
from feedline._core.error_codes import OtherCodeError
from feedline._core.order import Schedule
from feedline._fetch.crash_suspects import CrashSuspects
from feedline._fetch.mismatches import MismatchChecker
from feedline._fetch.options import LoaderOptions
from feedline._fetch.ownership import Ownership
from feedline._fetch.pool import WorkerPool
from feedline._fetch.reporter import Reporter
from feedline._fetch.stream import StreamConfig, WorkerStream
from feedline._fetch.worker_watcher import LEFT_OUT, WorkerWatcher
from feedline._service.readiness import POLL_SECONDS
from feedline._service.rest import ControlPlane
from feedline._service.worker_list import Directory
from feedline._service.worker_ranking import MOST_BY_DEFAULT, Preference, Worker, job_number, kind_to_use
from feedline._transport.helper_link import HelperError
from feedline._transport.receivers import NEAR_BUT_UNSHARED, TRANSPORTS
from feedline.errors import (
    AccessError,
    DeviceError,
    FeedlineError,
    LimitError,
    NotFoundError,
    TransportError,
    UnavailableError,
)
from feedline.v1 import worker_pb2 as wire

log = logging.getLogger("feedline")

# A smaller batch crosses in a few milliseconds, which is not worth a process.
_LEAST_BYTES_FOR_A_HELPER = 1 << 22
# How long a new loader waits for its other workers, once it has the first. They may also join later.
_OTHER_WORKERS_SECONDS = 1.0
# Another worker may not fail so. One that has the version loaded still serves it after it is deleted.
_OF_ONE_WORKER = UnavailableError, TransportError, LimitError, AccessError, NotFoundError, OtherCodeError


class Connector:
    """The arguments are the loader's."""

    def __init__(
        self,
        control: ControlPlane,
        options: LoaderOptions,
        framework: Framework,
        on_error: wire.OnError,
        reporter: Reporter,
    ) -> None:
        self._reporter = reporter
        self._control = control
        self._directory = Directory(control)
        self._framework = framework
        self._asked = options.transport
        self._zero_copy = options.zero_copy
        self._most = options.workers
        self._helper = options.helper
        self._timeout = options.timeout
        self._on_error = on_error
        self._kind: str | None = None
        self._delivered = collections.Counter[str]()
        self._suspects = CrashSuspects()
        self._skipped: dict[str, str] = {}  # why transports were not tried
        self._upload: str | None = None  # how batches get from host memory to a GPU, if they do
        self._helper_fault: str | None = None
        self._warned_of_socket = False

    def connect(
        self,
        description: Mapping[str, Any],
        seed: int,
        schedule: Schedule,
        deadline: Deadline,
        lost: WorkerStream | None = None,
    ) -> WorkerPool:
        """Try each worker in turn, again and again until the deadline while none can be reached.

        After a stream was `lost`, the workers that were last known will do, should the control plane be away.
        """
        batch_size, rank, world_size = schedule.batch_size, schedule.rank, schedule.world_size
        transports, self._skipped, ordinal = self._candidates()
        upload_to, self._upload = self._upload_target()
        gpu_uuid = None
        if ordinal is not None:
            with contextlib.suppress(DeviceError):
                gpu_uuid = cuda_device(ordinal).uuid
        name, version = description["name"], description["version"]
        job, report = job_number(version, seed), functools.partial(getattr, self._reporter, "latest")
        digest = description["digest"]
        config = StreamConfig(
            name, version, digest, transports, ordinal, upload_to, self._timeout, self._on_error, report
        )
        open_stream = functools.partial(self._open, config, _may_be_large(description, batch_size))
        why = lost.ending if lost else None
        workers = self._directory.workers if lost else self._directory.refresh(max(deadline.left, POLL_SECONDS))
        while True:
            failures: dict[str, FeedlineError] = {}
            preference = Preference(self._kind or kind_to_use(workers), gpu_uuid, rank, world_size, self._most, job)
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
                mismatches, seconds = (
                    MismatchChecker(self._directory, config),
                    0 if lost else min(_OTHER_WORKERS_SECONDS, deadline.left),
                )
                return self._start_pool(first, watcher, mismatches, workers, seconds)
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
                cause = why or f"no {self._kind or 'live'} worker is up. Start `feedline worker`."
                raise UnavailableError(f"no worker of {self._control.url} answered within {self._timeout:g} s: {cause}")
            with contextlib.suppress(UnavailableError):
                workers = self._directory.refresh(min(max(deadline.left, POLL_SECONDS), timing.WORKER_LIST_TIMEOUT))

    def outdated(self, pool: WorkerPool) -> bool:
        """Whether the pool has broken, or uploads go to a GPU that is no longer the trainer's current one."""
        targets = {stream.uploader.gpu.ordinal for stream in pool.streams if stream.uploader}
        return pool.broken or any(target != self._framework.gpu_ordinal() for target in targets)

    def has_all_workers(self, pool: WorkerPool) -> bool:
        """Whether a larger fleet would not give the pool more."""
        return pool.nearest.transport == "cuda" or len(pool.streams) >= (self._most or MOST_BY_DEFAULT)

    def describe(self, pool: WorkerPool) -> dict[str, Any]:
        """The part of `Loader.stats` that says where batches come from, and how."""
        stream = pool.nearest
        receiver = f"this process, because {self._helper_fault}" if self._helper_fault else "this process"
        return {
            "worker": stream.address,
            "workers": {each.address: 0 for each in pool.streams} | self._delivered,
            "transport": stream.transport,
            "transport_reason": self._reason(stream),
            "receiver": "a helper process" if stream.in_helper else receiver,
            "upload": None if stream.transport == "cuda" else self._upload,
        }

    def _start_pool(
        self,
        first: WorkerStream,
        watcher: WorkerWatcher,
        mismatches: MismatchChecker,
        workers: Sequence[Worker],
        seconds: float,
    ) -> WorkerPool:
        pool = WorkerPool(first, watcher, self._ownership_for, self._delivered, self._suspects, mismatches)
        try:
            watcher.start(workers, seconds)
        except BaseException:
            pool.close()
            raise
        return pool

    def _open(self, config: StreamConfig, large: bool, worker: Worker, seconds: float | None = None) -> WorkerStream:
        """The watcher's threads call this too."""
        endpoint, seconds = self._directory.endpoint(worker), seconds or self._timeout
        stream = WorkerStream(endpoint, config, seconds)  # only this can tell the transport, and so if a helper is due
        if self._helper or (self._helper is None and large and stream.transport == "grpc" and not self._helper_fault):
            stream.close()
            refusals, config = stream.refusals, dataclasses.replace(config, transports=[stream.transport])
            try:
                stream = WorkerStream(endpoint, config, seconds, in_helper=True)
            except HelperError as error:
                if self._helper:
                    raise TransportError(f"helper=True does not work here: {error}") from None
                log.warning("batches will be received in the trainer's process: %s", error)
                stream, self._helper_fault = WorkerStream(endpoint, config, seconds), str(error)
            stream.refusals = refusals
        level, reason = logging.INFO, self._reason(stream)
        if NEAR_BUT_UNSHARED in reason and not self._warned_of_socket:
            level, self._warned_of_socket = logging.WARNING, True
        log.log(level, "'%s' comes from %s over %s. %s", config.name, stream.address, stream.transport, reason)
        return stream

    def _ownership_for(self, stream: WorkerStream) -> Ownership:
        return Ownership(stream.spare_slots, self._framework, self._zero_copy)

    def _reason(self, stream: WorkerStream) -> str:
        refusals = " ".join(f"Not {other}: {why}" for other, why in (self._skipped | stream.refusals).items())
        return "It was asked for." if self._asked != "auto" else refusals or "It is the best."

    def _upload_target(self) -> tuple[CudaDevice | None, str | None]:
        if not self._framework.uploads:
            return None, None
        try:
            return cuda_device(self._framework.gpu_ordinal() or 0), "ahead of the trainer"
        except DeviceError as error:
            return None, f"by the framework, when a batch is asked for, because {error}"

    def _candidates(self) -> tuple[list[str], dict[str, str], int | None]:
        """The transports to try, why others are not, and the GPU that a cuda transport must be on."""
        if self._asked in ("shm", "grpc"):
            return [self._asked], {}, None
        try:
            if self._asked == "auto" and not self._framework.holds_gpu_arrays:
                raise DeviceError("the batches are wanted in host memory.")
            ordinal = self._framework.gpu_ordinal()
        except DeviceError as error:
            if self._asked == "cuda":
                raise TransportError(f"transport 'cuda' does not work here: {error}") from None
            return ["shm", "grpc"], {"cuda": str(error)}, None
        return list(TRANSPORTS) if self._asked == "auto" else ["cuda"], {}, ordinal


def _may_be_large(description: Mapping[str, Any], batch_size: int) -> bool:
    outputs = description["outputs"]
    if any(None in output["shape"] for output in outputs):
        return True
    sample = sum(math.prod(output["shape"]) * np.dtype(output["dtype"]).itemsize for output in outputs)
    return sample * batch_size >= _LEAST_BYTES_FOR_A_HELPER
