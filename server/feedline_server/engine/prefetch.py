"""Keeps one consumer's batches in flight, in order, through two bounded queues.

    submit -> host thread -> at most cpu_size prepared -> launch thread -> at most gpu_size started -> take

Every hand-over is a SimpleQueue, tokens for room included, because `stop` must be safe in a finalizer.
"""

import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Generic, Protocol, TypeVar

import numpy as np

from feedline._settings import QueueDepth
from feedline.errors import FeedlineError, LimitError
from feedline_server.engine.core import Engine, Work
from feedline_server.engine.program import Prepared


class Destination(Protocol):
    @property
    def target(self) -> np.ndarray | int:
        """Host bytes or a device address."""


D = TypeVar("D", bound=Destination)


@dataclass(eq=False)
class Job(Generic[D]):
    """One batch. After `take`, it is cancelled, or has an error, or lies finished in its destination."""

    ticket: int
    prepare: Callable[[], Prepared]
    cancelled: bool = False
    error: BaseException | None = None
    batch: Prepared | None = None
    destination: D | None = None
    work: Work | None = None


class Prefetcher(Generic[D]):
    """`acquire` supplies a destination of a given size. It may wait for one, and the consumer disposes of it."""

    def __init__(self, engine: Engine, depth: QueueDepth, acquire: Callable[[int], D]) -> None:
        self._engine = engine
        self._acquire = acquire
        self._stopped = False
        self._unfinished: set[Job[D]] = set()
        self._taking: Job[D] | None = None
        self._submitted, self._prepared, self._started = (SimpleQueue[Job[D] | None]() for _ in range(3))
        self._host_room, self._output_room = (_tokens(count) for count in depth)
        for name, loop in (("host", self._host_loop), ("launch", self._launch_loop)):
            threading.Thread(target=loop, name=f"feedline-{name}", daemon=True).start()

    @property
    def wanted(self) -> int:
        """How many jobs are neither cancelled nor taken."""
        return sum(not job.cancelled for job in self._unfinished.copy())

    def submit(self, ticket: int, prepare: Callable[[], Prepared]) -> None:
        """Queue a batch. `prepare` is called on the host thread."""
        job = Job[D](ticket, prepare)
        self._unfinished.add(job)
        self._submitted.put(job)

    def take(self) -> Job[D] | None:
        """The oldest job, once it has ended; None after `stop`, when nothing is in flight any more."""
        # Kept in a field, so that a KeyboardInterrupt while waiting does not lose the batch.
        job = self._taking = self._taking or self._started.get()
        if job is None:
            self._started.put(None)
            return None
        if job.work and job.batch:
            try:
                with job.batch.program.naming_samples(job.batch.task):
                    job.work.wait()
            except Exception as error:
                job.error = _explained(error)
        self._taking = job.work = None
        self._unfinished.discard(job)
        self._output_room.put(None)
        return job

    def cancel(self) -> None:
        """Give up on every job so far. They still come out of `take`."""
        for job in self._unfinished.copy():
            job.cancelled = True
            if work := job.work:
                work.cancel()

    def stop(self) -> None:
        """Let the threads end, without waiting for them."""
        self._stopped = True
        for waiting in (self._submitted, self._host_room, self._output_room):
            waiting.put(None)

    def _host_loop(self) -> None:
        while (job := self._submitted.get()) and self._enter(self._host_room):
            if not job.cancelled:
                try:
                    job.batch = job.prepare()
                except BaseException as error:  # a user's source may raise anything
                    job.error = _explained(error)
            self._prepared.put(job)
            del job  # or an idle thread would keep the batch's memory
        self._prepared.put(None)

    def _launch_loop(self) -> None:
        while (job := self._prepared.get()) and self._enter(self._output_room):
            if job.batch and not job.cancelled:
                try:
                    job.destination = self._acquire(job.batch.nbytes)
                    if not job.cancelled:
                        job.work = self._engine.start(job.batch, job.destination.target)
                except Exception as error:
                    job.error = _explained(error)
            self._host_room.put(None)
            self._started.put(job)
            del job
        self._started.put(None)

    def _enter(self, room: SimpleQueue[None]) -> bool:
        room.get()
        return not self._stopped


def _tokens(count: int) -> SimpleQueue[None]:
    tokens = SimpleQueue[None]()
    for _ in range(count):
        tokens.put(None)
    return tokens


def _explained(error: BaseException) -> BaseException:
    """Feedline's own errors lose their tracebacks, whose cycles would hold batches until a garbage collection."""
    if isinstance(error, MemoryError):
        bare: FeedlineError = LimitError(f"there is not enough memory ({error}). Use a smaller batch or queue depth.")
    elif isinstance(error, FeedlineError):
        bare = type(error)(*error.args)
    else:
        return error
    link: BaseException | None = error
    while link:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    return bare
