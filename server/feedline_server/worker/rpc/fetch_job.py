"""The host stage of one batch that a loader has asked for."""

import functools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

from feedline._core.error_codes import BusyError
from feedline._core.order import Rows
from feedline.errors import LimitError
from feedline.v1 import worker_pb2 as wire
from feedline_server.engine.bad_samples.outsize import refuse_outsize
from feedline_server.engine.bad_samples.skipping import StandIns, list_bad_samples
from feedline_server.engine.compile.program import BadSampleError, Computed, Prepared, Program, task_for
from feedline_server.engine.job import Job, explained
from feedline_server.engine.prefetch import Prefetcher
from feedline_server.graph.context import Task
from feedline_server.worker.admission import LoaderAdmission
from feedline_server.worker.memory.cost import BatchSizes
from feedline_server.worker.sharing.batch_cache import Entry
from feedline_server.worker.sharing.shared_batches import Lead, Member
from feedline_server.worker.state import WorkerState
from feedline_server.worker.transport.slots import Slot

_Result = TypeVar("_Result")


class Stream(NamedTuple):
    """What all of one loader's batches use."""

    state: WorkerState
    program: Program
    row_bytes: int
    on_error: wire.OnError
    member: Member
    admission: LoaderAdmission
    prefetcher: Prefetcher[Slot]


class FetchJob(Job[Slot]):
    def __init__(self, stream: Stream, ticket: int, rows: Rows, suspicion: wire.Suspicion) -> None:
        super().__init__(ticket, skips_bad_samples=stream.on_error == wire.ON_ERROR_SKIP)
        self._stream = stream
        self._rows = rows
        self._suspicion = suspicion
        self._tables = rows.size * stream.row_bytes
        self._claimed = 0
        self._stand_ins: StandIns | None = None
        self._lead: Lead | None = None

    def prepare(self) -> Prepared | Computed:
        stream, sharing = self._stream, self._stream.state.sharing
        self._claimed = 0
        self._reserve(BatchSizes(tables=self._tables))
        if stream.on_error == wire.ON_ERROR_LIST:
            return list_bad_samples(stream.program, task_for([self._rows]), self._try)
        self._stand_ins = self._stand_ins or StandIns(stream.program, task_for([self._rows]))
        if isinstance(self.error, BadSampleError):
            self._stand_ins.add(self.error, self._try)
        began = time.perf_counter()
        found = sharing.find(stream.member, self._rows)
        if isinstance(found, Entry):
            # Part of the wait for another loader was for its kernels.
            self.kernel_seconds = min(time.perf_counter() - began, found.batch.kernel_seconds)
            self.host_seconds -= self.kernel_seconds
            self._reserve(found.sizes)  # in full, so that the loader can go on by itself at any time
            return found.batch
        self._lead = found
        try:
            return self._naming_outsize(self._plan, self._stand_ins.task())
        finally:
            self._give_up_lead()

    def _plan(self, task: Task) -> Prepared:
        sharing, shared = self._stream.state.sharing, bool(self._lead)
        batch = self._run_host_stage(task, self._claim)
        sizes = self._sizes_of(batch)._replace(shared=shared)
        self._reserve(sizes)
        sharing.count_computed()
        if self._lead:
            self.compute_shared, self._lead = functools.partial(sharing.compute, self._lead, sizes), None
        return batch

    def _try(self, task: Task) -> None:
        """Compute these rows and throw them away."""
        sizes = self._naming_outsize(self._compute, replace(task, is_trial=True))
        try:
            self._stream.admission.require_possible(sizes)
        except LimitError:  # a trial needs no slots, so it has room for a sample that a loader has none for
            self._refuse_outsize(task)

    def _compute(self, task: Task) -> BatchSizes:
        engine, batch = self._stream.state.engine, self._run_host_stage(task, self._claim)
        self._reserve(BatchSizes(kernels=batch.kernel_bytes + batch.nbytes, shared=True))
        kernels = self._stream.prefetcher.shared_threads.submit(engine.compute, batch, engine.block(batch.nbytes or 1))
        if error := kernels.exception():
            raise explained(error)
        return self._sizes_of(batch)

    def _naming_outsize(self, make: Callable[[Task], _Result], task: Task) -> _Result:
        try:
            return make(task)
        except BusyError:
            raise
        except LimitError as error:
            refusal = explained(error)
        self._give_up_lead()
        largest = self._refuse_outsize(task)
        raise LimitError(f"{refusal}{largest}")

    def _refuse_outsize(self, task: Task) -> str:
        try:
            return refuse_outsize(self._stream.program, task, self._measure)
        finally:
            self._claimed = 0
            self._stream.admission.forget_attempt()

    def _measure(self, task: Task) -> int:
        admission, unpaid = self._stream.admission, 0

        def claim(nbytes: int) -> None:
            nonlocal unpaid
            admission.require_possible(BatchSizes(host=nbytes))
            unpaid = nbytes
            self._claim(nbytes)
            unpaid = 0

        try:
            sizes = self._sizes_of(self._run_host_stage(task, claim))
        except LimitError as error:
            if isinstance(error, BusyError) or not unpaid:
                raise
            return unpaid  # or more, but this loader's slots are in the way of finding out
        admission.require_possible(sizes)
        return sizes.host + sizes.kernels + sizes.outputs

    def _sizes_of(self, batch: Prepared) -> BatchSizes:
        tables = len(batch.task.positions) * self._stream.row_bytes
        return BatchSizes(0, tables, self._claimed, batch.kernel_bytes, batch.nbytes)

    def _run_host_stage(self, task: Task, claim: Callable[[int], None]) -> Prepared:
        stream, self._claimed = self._stream, 0
        stream.state.check_batch(stream.program, task, self._suspicion)
        return stream.state.engine.prepare(stream.program, task, stream.admission.workspace, claim)

    def _claim(self, nbytes: int) -> None:
        self._reserve(BatchSizes(host=nbytes))
        self._claimed = nbytes

    def _reserve(self, sizes: BatchSizes) -> None:
        if not self._stream.admission.try_reserve(sizes):
            self._give_up_lead()  # or other loaders would wait for this one's trainer
            began = time.perf_counter()
            self._stream.admission.wait_for_room(self, sizes, has_allocated=self._claimed > 0)
            self.host_seconds -= time.perf_counter() - began

    def _give_up_lead(self) -> None:
        lead, self._lead = self._lead, None
        if lead:
            self._stream.state.sharing.end(lead)
