"""Decides when each of a consumer's batches enters a stage. Nothing else limits how many are in flight."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic

from feedline._core.settings import QueueDepth
from feedline_server.engine.job import D, Job, Stage
from feedline_server.engine.read_threads import MOST_HOST_THREADS


class Admission(Generic[D]):
    """Holds the jobs in order. Whichever thread changes something also queues the jobs that may go on.

    `new_destination` is given a batch's size. It must not wait, and returns None if there is no room now.

    Attributes:
        queues: The jobs that have been admitted to a stage, for its threads. None tells those to end.
    """

    spare_host_threads = 0

    def __init__(
        self, depth: QueueDepth, new_destination: Callable[[int], D | None], most_host_stages: int = MOST_HOST_THREADS
    ) -> None:
        self.depth = depth
        self.host_threads = min(depth.cpu_size, most_host_stages)
        self.queues = {stage: SimpleQueue[Job[D] | None]() for stage in (Stage.HOST, Stage.LAUNCH, Stage.TAKEN)}
        self._new_destination = new_destination
        self._limit = depth.total  # of batches in flight
        self._jobs: list[Job[D]] = []
        self.is_stopped = False
        self._changed = threading.Condition()

    @property
    def unanswered(self) -> int:
        with self._changed:
            return sum(not job.cancelled for job in self._jobs)

    def add(self, job: Job[D]) -> None:
        with self._changed:
            if not self.is_stopped:
                self._jobs.append(job)
                self._dispatch()

    def advance(self, job: Job[D], stage: Stage) -> None:
        with self._changed:
            job.stage = stage
            self._dispatch()

    def retry(self, job: Job[D]) -> None:
        """Send the job that was taken back to the host stage. It keeps its place."""
        with self._changed:
            self._free(job)
            self._send(job, Stage.HOST)

    def finish(self, job: Job[D]) -> None:
        """Forget the job that was taken."""
        with self._changed:
            self._free(job)
            self._jobs.remove(job)
            self._dispatch()

    def cancel(self) -> None:
        """Give up on every job so far. Those that have begun must still be taken."""
        with self._changed:
            self._jobs = [job for job in self._jobs if job.stage != Stage.QUEUED]
            for job in self._jobs:
                job.cancelled = True
                if work := job.work:
                    work.cancel()
            self._dispatch()

    def stop(self) -> None:
        """Admit nothing more, and let the threads end. It takes no lock, so a finalizer may call it."""
        self.is_stopped = True
        for queue in self.queues.values():
            queue.put(None)

    def close(self) -> None:
        """Once the threads have ended: wait for the kernels, and drop every job."""
        with self._changed:
            while self._jobs:
                self._free(self._jobs.pop())
            self.queues = {stage: SimpleQueue() for stage in self.queues}
            self.stop()

    def _dispatch(self) -> None:
        self._changed.notify_all()
        if self.is_stopped:
            return
        earliest = Stage.TAKEN  # the stage of whichever older job is furthest behind
        for job in self._jobs:
            if job.stage == Stage.QUEUED and earliest >= Stage.HOST and self._may_prepare(job):
                self._send(job, Stage.HOST)
            elif job.stage == Stage.PREPARED and earliest >= Stage.LAUNCH and self._may_launch(job):
                self._send(job, Stage.LAUNCH)
            elif job.stage == Stage.STARTED and job is self._jobs[0]:
                self._send(job, Stage.TAKEN)
            earliest = min(earliest, job.stage)

    def _may_prepare(self, job: Job[D]) -> bool:
        # The oldest job has the spare thread, if later ones are paused on all the others.
        has_thread = job is self._jobs[0] or len(self._between(Stage.PAUSED, Stage.HOST)) < self.host_threads
        return has_thread and len(self._between(Stage.HOST)) < self._limit

    def _may_launch(self, job: Job[D]) -> bool:
        if job.cancelled or not job.batch:
            return True  # it runs no kernels
        # An older job whose shared kernels met a bad sample has no destination yet. Later ones must leave it one.
        owed = sum(older.needs_stand_in and older.destination is None for older in self._jobs[: self._jobs.index(job)])
        if owed + sum(other.destination is not None for other in self._jobs) < self.depth.gpu_size:
            job.destination = self._destination_for(job, job.batch.nbytes)
        return job.destination is not None

    def _destination_for(self, job: Job[D], nbytes: int) -> D | None:
        return self._new_destination(nbytes)

    def _free(self, job: Job[D]) -> None:
        """Let go of the memory of a job that no stage's thread has."""
        if job.work:
            job.work.cancel()
            job.wait_for_kernels()
        job.batch = job.destination = None

    def _between(self, first: Stage, last: Stage = Stage.TAKEN) -> list[Job[D]]:
        return [job for job in self._jobs if first <= job.stage <= last]

    def _send(self, job: Job[D], stage: Stage) -> None:
        job.stage = stage
        self.queues[stage].put(job)
