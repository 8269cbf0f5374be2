"""Makes one loader's batches, within its quota and together with the loaders that want the same."""

import contextlib
import functools
from collections.abc import Iterator

from feedline._core.order import Rows
from feedline.v1 import worker_pb2 as wire
from feedline_server.engine.compile.program import BadSampleError, Computed, Prepared, Program, task_for
from feedline_server.engine.fair_share import LaunchLimit
from feedline_server.engine.prefetch import Job, Prefetcher
from feedline_server.engine.skipping import SkippingBatch, list_bad_samples
from feedline_server.graph.context import Task
from feedline_server.worker.memory.cost import BatchSizes, CostModel, host_bytes, row_bytes
from feedline_server.worker.memory.loader_quota import LoaderQuota
from feedline_server.worker.sharing.shared_batches import Member
from feedline_server.worker.state import WorkerState
from feedline_server.worker.transport.slots import Slot, SlotPool


class Producer:
    def __init__(
        self,
        state: WorkerState,
        program: Program,
        member: Member,
        cost_model: CostModel,
        slots: SlotPool,
        on_error: wire.OnError,
    ) -> None:
        self._on_error = on_error
        self._state = state
        self._program = program
        self._member = member
        self._slots = slots
        self._kernel_lanes = cost_model.depth.gpu_size
        self._row_bytes = row_bytes(program)
        self._workspace = state.engine.workspace()
        self._quota = LoaderQuota((state.memory, state.gpu_memory), cost_model, self._workspace, slots)
        # Not a method, or a cycle would keep the version's listing until a garbage collection.
        acquire = functools.partial(_acquire, slots, state.launch_limit)
        self.queue = Prefetcher(state.engine, cost_model.depth, acquire, gate=self._quota)

    def submit(self, ticket: int, rows: Rows, suspicion: wire.Suspicion) -> None:
        def obtain(task: Task) -> Prepared | Computed:
            prepare = functools.partial(self._prepare, task, suspicion)
            got = self._state.sharing.obtain(self._member, rows, prepare)
            if isinstance(got, Prepared):
                return got
            # In full, so that the loader can go on by itself at any time.
            self._quota.reserve(got.sizes)
            return got.batch

        trial = functools.partial(self._trial, suspicion)
        if self._on_error == wire.ON_ERROR_LIST:
            self.queue.submit(ticket, lambda: list_bad_samples(self._program, self._task(rows), trial))
        elif self._on_error == wire.ON_ERROR_SKIP:
            skipping = SkippingBatch(self._program, lambda: self._task(rows), obtain, trial)
            self.queue.submit(ticket, skipping.prepare, functools.partial(self._replace_bad_sample, skipping))
        else:
            self.queue.submit(ticket, lambda: obtain(self._task(rows)))

    @contextlib.contextmanager
    def next_job(self) -> Iterator[Job[Slot] | None]:
        """As `Prefetcher.take`. The job's batch lasts for the block."""
        job = self.queue.take()
        try:
            yield job
        finally:
            if job:
                job.batch = None
                if job.destination and self._state.launch_limit:
                    self._state.launch_limit.leave(self._slots)
                self._quota.leave(succeeded=not (job.cancelled or job.error))

    def stop(self) -> None:
        """Any thread may call this."""
        self.queue.cancel()
        self.queue.stop()
        self._slots.stop()
        self._quota.stop()

    def close(self) -> None:
        self.stop()
        while True:
            with self.next_job() as job:
                if job is None:
                    break
        self.queue.join()
        self._slots.close()
        self._quota.close()

    def _task(self, rows: Rows) -> Task:
        self._quota.reserve(BatchSizes(host_bytes(0, rows.count + rows.padding, self._row_bytes)))
        return task_for([rows])

    def _replace_bad_sample(self, skipping: SkippingBatch, error: BadSampleError, slot: Slot) -> Prepared | Computed:
        batch = skipping.prepare(error)
        self._slots.fit(slot, batch.nbytes)
        return batch

    def _trial(self, suspicion: wire.Suspicion, task: Task) -> None:
        batch, engine = self._prepare(task, suspicion, True)[0], self._state.engine
        engine.compute(batch, engine.block(max(batch.nbytes, 1)))

    def _prepare(self, task: Task, suspicion: wire.Suspicion, shared: bool) -> tuple[Prepared, BatchSizes]:
        quota, count, each_row, on_host = self._quota, len(task.positions), self._row_bytes, 0

        def reserve(claimed: int) -> None:
            nonlocal on_host
            quota.reserve(BatchSizes(on_host := host_bytes(claimed, count, each_row)))

        reserve(0)
        self._state.check_batch(self._program, task, suspicion)
        batch = self._state.engine.prepare(self._program, task, self._workspace, reserve)
        kernel_lanes = self._kernel_lanes + shared * self.queue.host_threads
        quota.reserve(sizes := BatchSizes(on_host, batch.kernel_bytes, batch.nbytes, kernel_lanes))
        return batch, sizes


def _acquire(slots: SlotPool, launch_limit: LaunchLimit | None, nbytes: int) -> Slot:
    slot = slots.acquire(nbytes)
    if launch_limit:
        launch_limit.enter(slots)
    return slot
