"""Keeps one consumer's batches in flight, in order, through two bounded queues.

    submit -> host threads -> at most cpu_size prepared -> launch thread -> at most gpu_size started -> take

All that `stop` touches are SimpleQueues, tokens for room included, because it must be safe in a finalizer.
"""

import contextlib
import copy
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Generic, Protocol, TypeVar

import numpy as np

from feedline._core.settings import QueueDepth
from feedline.errors import DeviceError, FeedlineError, LimitError
from feedline_server.engine.compile.program import BadSampleError, Computed, Prepared
from feedline_server.engine.core import Engine, Work
from feedline_server.engine.gpu import GpuWork
from feedline_server.engine.read_threads import MOST_HOST_THREADS

# As CUDA's runtime and its driver name it. Unlike most of their errors, it leaves the context usable.
_OUT_OF_GPU_MEMORY = ("cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY")


class Destination(Protocol):
    @property
    def target(self) -> np.ndarray | int:
        """Host bytes or a device address."""


D = TypeVar("D", bound=Destination)


# Prepares a batch anew without the sample that its kernels failed on, and makes room for it in the destination.
Remake = Callable[[BadSampleError, D], Prepared | Computed]


class Crowded(LimitError):
    """A batch does not fit into memory beside the consumer's other batches, but may on its own."""


class Gate(Protocol):
    """Keeps fewer batches in flight than the queues have room for."""

    def enter(self) -> None:
        """Called for each job in order, before its host stage. It may wait for earlier jobs to be taken."""

    def narrow(self) -> None:
        """Let the next job in alone."""


@dataclass(eq=False)
class Job(Generic[D]):
    """One batch. After `take`, it is cancelled, or has an error, or lies finished in its destination."""

    ticket: int
    prepare: Callable[[], Prepared | Computed]
    remake: "Remake[D] | None" = None
    cancelled: bool = False
    error: BaseException | None = None
    batch: Prepared | Computed | None = None
    destination: D | None = None
    work: Work | None = None
    in_host_stage: threading.Lock = field(default_factory=threading.Lock)
    started_at: float = 0.0
    host_seconds: float = 0.0
    launch_seconds: float = 0.0
    kernel_seconds: float = 0.0


class Prefetcher(Generic[D]):
    """`acquire` supplies a destination of a given size. It may wait for one, and the consumer disposes of it.

    Host stages overlap, unless `serial` puts them all on one thread. With a `gate`, a job that raises Crowded
    comes out cancelled, as do those behind it, and all of them are submitted again.
    """

    def __init__(
        self,
        engine: Engine,
        depth: QueueDepth,
        acquire: Callable[[int], D],
        serial: bool = False,
        gate: Gate | None = None,
    ) -> None:
        self.host_threads = 1 if serial else min(depth.cpu_size, MOST_HOST_THREADS)
        self._engine = engine
        self._acquire = acquire
        self._gate = gate
        self._stopped = False
        self._unfinished: dict[Job[D], None] = {}  # in order
        self._reordering = threading.RLock()
        self._taking: Job[D] | None = None
        self._submitted, self._prepared, self._started = (SimpleQueue[Job[D] | None]() for _ in range(3))
        self._host_room, self._output_room = (_tokens(count) for count in depth)
        self._admitting = threading.Lock()
        loops = [("host", self._host_loop)] * self.host_threads + [("launch", self._launch_loop)]
        self._threads = [threading.Thread(target=loop, name=f"feedline-{name}", daemon=True) for name, loop in loops]
        for thread in self._threads:
            thread.start()

    @property
    def wanted(self) -> int:
        """How many jobs are neither cancelled nor taken."""
        with self._reordering:
            return sum(not job.cancelled for job in self._unfinished.copy())

    def submit(self, ticket: int, prepare: Callable[[], Prepared | Computed], remake: Remake[D] | None = None) -> None:
        """Queue a batch. `prepare` is called on a host thread, and `remake` by `take`."""
        job = Job[D](ticket, prepare, remake)
        with self._reordering:
            self._unfinished[job] = None
            self._submitted.put(job)

    def take(self) -> Job[D] | None:
        """The oldest job, once it has ended; None after `stop`, when nothing is in flight any more."""
        # Kept in a field, so that a KeyboardInterrupt while waiting does not lose the batch.
        job = self._taking = self._taking or self._started.get()
        if job is None:
            self._started.put(None)
            return None
        _wait_for_kernels(job)
        while isinstance(fault := job.error, BadSampleError) and job.remake and job.destination and not job.cancelled:
            job.error = job.batch = job.work = None
            try:
                job.batch = job.remake(fault, job.destination)
                self._launch(job)
            except Exception as error:
                job.error = explained(error)
            _wait_for_kernels(job)
        self._taking = job.work = None
        if self._gate and isinstance(job.error, Crowded):
            self._start_over(job, self._gate)
        self._unfinished.pop(job, None)
        self._output_room.put(None)
        return job

    def cancel(self) -> None:
        """Give up on every job so far. Those that have begun still come out of `take`."""
        with self._reordering:
            for job in self._unfinished.copy():
                job.cancelled = True
                if work := job.work:
                    work.cancel()
            # Or a stalled consumer could pile up cancelled jobs without end.
            with contextlib.suppress(Empty):
                while waiting := self._submitted.get_nowait():
                    del self._unfinished[waiting]
                self._submitted.put(None)

    def stop(self) -> None:
        """Let the threads end, without waiting for them."""
        self._stopped = True
        for waiting in (self._submitted, self._host_room, self._output_room):
            waiting.put(None)

    def join(self) -> None:
        """After `stop` and the last `take`, wait for the host stages and drop the batches that never started."""
        for thread in self._threads:
            thread.join()
        self._unfinished.clear()
        self._submitted, self._prepared = SimpleQueue(), SimpleQueue()

    def _start_over(self, crowded: Job[D], gate: Gate) -> None:
        with self._reordering:
            if not crowded.cancelled:
                wanted = [job for job in self._unfinished.copy() if not job.cancelled]
                self.cancel()
                gate.narrow()
                for job in wanted:
                    self.submit(job.ticket, job.prepare, job.remake)

    def _admit(self) -> Job[D] | None:
        """The next job for a host thread. It takes its place among the prepared now, which keeps the order."""
        with self._admitting:
            if self._stopped or not (job := self._submitted.get()) or not self._enter(self._host_room):
                self._prepared.put(None)
                return None
            if self._gate:
                self._gate.enter()
            job.in_host_stage.acquire()
            self._prepared.put(job)
            return job

    def _host_loop(self) -> None:
        while job := self._admit():
            began = time.perf_counter()
            if not job.cancelled:
                try:
                    job.batch = job.prepare()
                except BaseException as error:  # a user's source may raise anything
                    job.error = explained(error)
            job.host_seconds = time.perf_counter() - began
            job.in_host_stage.release()
            del job  # or an idle thread would keep the batch's memory

    def _launch_loop(self) -> None:
        while (job := self._prepared.get()) and job.in_host_stage.acquire() and self._enter(self._output_room):
            if job.batch and not job.cancelled:
                try:
                    job.destination = self._acquire(job.batch.nbytes)
                    self._launch(job)
                except Exception as error:
                    job.error = explained(error)
            self._host_room.put(None)
            self._started.put(job)
            del job
        self._started.put(None)

    def _launch(self, job: Job[D]) -> None:
        assert job.batch and job.destination
        began = time.perf_counter()
        if isinstance(job.batch, Computed):
            self._engine.copy(job.batch, job.destination.target)
        elif not job.cancelled:
            job.work = self._engine.start(job.batch, job.destination.target)
        job.started_at = time.perf_counter()
        job.launch_seconds = job.started_at - began

    def _enter(self, room: SimpleQueue[None]) -> bool:
        room.get()
        return not self._stopped


def _wait_for_kernels(job: Job[D]) -> None:
    if job.work and job.batch:
        try:
            with job.batch.program.naming_samples(job.batch.task):
                job.work.wait()
        except Exception as error:
            job.error = explained(error)
        on_cpu = time.perf_counter() - job.started_at
        job.kernel_seconds = job.work.seconds if isinstance(job.work, GpuWork) else on_cpu


def _tokens(count: int) -> SimpleQueue[None]:
    tokens = SimpleQueue[None]()
    for _ in range(count):
        tokens.put(None)
    return tokens


def explained(error: BaseException) -> BaseException:
    """Feedline's own errors lose their tracebacks, whose cycles would hold batches until a garbage collection."""
    if isinstance(error, MemoryError):
        bare: FeedlineError = LimitError(f"there is not enough memory ({error}). Use a smaller batch or queue depth.")
    elif isinstance(error, DeviceError) and any(name in str(error) for name in _OUT_OF_GPU_MEMORY):
        bare = LimitError(f"the GPU is full ({error}). Use a smaller batch or queue depth, or leave it more memory.")
    elif isinstance(error, FeedlineError):
        bare = copy.copy(error)
    else:
        return error
    link: BaseException | None = error
    while link:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    return bare
