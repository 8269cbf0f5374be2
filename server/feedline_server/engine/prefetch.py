"""The threads that take one consumer's batches through the stages, as its admission lets them.

host threads -> (threads for shared kernels) -> launch thread -> `take`, which waits for the kernels
"""

import concurrent.futures
import threading
import time
import weakref
from collections.abc import Callable
from typing import Generic

from feedline_server.engine.admission import Admission
from feedline_server.engine.compile.program import Computed, Prepared
from feedline_server.engine.core import Engine
from feedline_server.engine.job import D, Job, Stage, explained

# A user's source may wait for ever.
_EXIT_SECONDS = 2
_running = weakref.WeakKeyDictionary[threading.Thread, weakref.ref[Admission]]()


def _end_threads() -> None:
    """A daemon thread that is still in C++ when Python ends, as in `np.unique` or PyTorch, aborts the process."""
    threads, deadline = dict(_running), time.monotonic() + _EXIT_SECONDS
    for admission in filter(None, (reference() for reference in threads.values())):
        admission.stop()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))


# Not atexit: a finalizer runs after the hooks of the front ends, which may still be reading.
weakref.finalize(_running, _end_threads)


class Prefetcher(Generic[D]):
    """`shared_threads` run the kernels that need no destination, and are started only if there are any."""

    def __init__(self, engine: Engine, admission: Admission[D]) -> None:
        self.admission = admission
        self.shared_threads = concurrent.futures.ThreadPoolExecutor(admission.host_threads, "feedline-shared")
        self._engine = engine
        self._taken: Job[D] | None = None  # a field, so that a KeyboardInterrupt does not lose the batch
        host_threads = admission.host_threads + admission.spare_host_threads
        self._threads = [self._start_thread(Stage.HOST, self._prepare) for _ in range(host_threads)]
        self._threads.append(self._start_thread(Stage.LAUNCH, self._launch))

    def take(self) -> Job[D] | None:
        """The oldest job, once it has ended, until `finish` is called. None after the admission has stopped."""
        while job := self._taken or self._next_in(Stage.TAKEN):
            self._taken = job
            job.wait_for_kernels()
            if not job.needs_stand_in:
                return job
            self._taken = None
            self.admission.retry(job)
        return None

    def finish(self, job: Job[D]) -> None:
        self._taken = None
        self.admission.finish(job)

    def close(self) -> None:
        """Returns when nothing is in flight any more."""
        self.admission.stop()
        self.admission.cancel()
        for thread in self._threads:
            thread.join()
        self.shared_threads.shutdown()
        self._taken = None
        self.admission.close()

    def _start_thread(self, stage: Stage, run: Callable[[Job[D]], None]) -> threading.Thread:
        def loop() -> None:
            while job := self._next_in(stage):
                run(job)
                del job  # or an idle thread would keep the batch's memory

        thread = threading.Thread(target=loop, name=f"feedline-{stage.name.lower()}", daemon=True)
        thread.start()
        _running[thread] = weakref.ref(self.admission)
        return thread

    def _next_in(self, stage: Stage) -> Job[D] | None:
        queue = self.admission.queues[stage]
        job = queue.get()
        if job is None:
            queue.put(None)  # for the next to ask
        return job

    def _prepare(self, job: Job[D]) -> None:
        began = time.perf_counter()
        while not job.cancelled:
            try:
                job.batch, job.error = job.prepare(), None
            except BaseException as error:  # a user's source may raise anything
                job.error = explained(error)
            if not job.needs_stand_in:
                break
        job.host_seconds += time.perf_counter() - began
        if job.compute_shared:
            self.admission.advance(job, Stage.SHARED)
            self.shared_threads.submit(self._compute_shared, job)
        elif isinstance(job.batch, Prepared) and not (job.batch.steps or job.batch.places):
            self.admission.advance(job, Stage.STARTED)  # the host stage has finished it
        else:
            self.admission.advance(job, Stage.PREPARED)

    def _compute_shared(self, job: Job[D]) -> None:
        """Even for a cancelled job, since other consumers wait for it."""
        assert job.compute_shared and isinstance(job.batch, Prepared)
        began = time.perf_counter()
        try:
            job.batch = job.compute_shared(job.batch)
        except Exception as error:
            job.batch, job.error = None, explained(error)
        job.compute_shared, job.kernel_seconds = None, time.perf_counter() - began
        self.admission.advance(job, Stage.PREPARED)

    def _launch(self, job: Job[D]) -> None:
        if job.batch and job.destination and not job.cancelled:
            try:
                target = job.destination.target()
                began = time.perf_counter()
                if isinstance(job.batch, Computed):
                    self._engine.copy(job.batch, target)
                else:
                    job.work = self._engine.start(job.batch, target)
                job.started_at = time.perf_counter()
                job.launch_seconds = job.started_at - began
            except Exception as error:
                job.error = explained(error)
        self.admission.advance(job, Stage.STARTED)
