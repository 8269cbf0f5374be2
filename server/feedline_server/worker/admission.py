"""When a loader's batch may start, and what is set aside for it.

A batch is in flight from the start of its host stage to its delivery. Each counts as the loader's largest so far.

- Its host stage starts when fewer than the limit are in flight. The limit is 1 for the first batch, which shows the
  size. After each batch it becomes what the loader's fair share of the budgets pays for, up to the queue's depth.
- Its kernels start when a slot is free and fewer than `gpu_size` batches have one. On a GPU that others use, that
  number is the launch limit's.
- A batch that outgrows what can be paid for pauses until enough older ones have been delivered. If it is the oldest, it
  sends later ones back to the queue instead, and fails only if it does not fit alone.

Nothing deadlocks, since the oldest batch waits only for work that is running, or for the trainer to release a slot.
"""

import bisect
import operator
import threading
from dataclasses import replace

from feedline._core.settings import QueueDepth
from feedline.errors import LimitError, UnavailableError
from feedline_server.engine.admission import Admission
from feedline_server.engine.job import Job, Stage
from feedline_server.engine.read_threads import MOST_HOST_THREADS
from feedline_server.worker.memory.budget import mebibytes
from feedline_server.worker.memory.cost import BatchSizes, Cost, CostModel
from feedline_server.worker.memory.reservation import Reservation
from feedline_server.worker.state import WorkerState
from feedline_server.worker.transport.base import Transport
from feedline_server.worker.transport.slots import Slot, SlotPool

# A `for` loop still holds one batch while it asks for the next.
SPARE_SLOTS = 2
# A loader that keeps more slots than it was offered is served after this long, instead of never.
_MOST_SECONDS_FOR_A_BURST = 1


class LoaderAdmission(Admission[Slot]):
    spare_host_threads = 1

    def __init__(self, state: WorkerState, depth: QueueDepth, transport: Transport, processes: int = 0) -> None:
        """`processes` is how many there are that each make a whole batch."""
        self.workspace = state.engine.workspace()
        self._model = CostModel(state.engine.gpu is not None, transport, depth.gpu_size, SPARE_SLOTS)
        self._memory = Reservation(state.budgets, self._model, "without any prefetch, this loader")
        self._budgets = state.budgets
        self._models = [replace(self._model, transport=each) for each in state.transports.usable]
        self._slots = SlotPool(self._model.slots(depth.total), transport, state.burst)
        super().__init__(depth, self._slots.acquire, max(MOST_HOST_THREADS, processes))
        self._limit = self._paid = 1  # more than the limit are paid for while they are still in flight
        self._slots.allowed = self._model.slots(1)
        self._launches = state.launch_limit
        self._paused_bytes: dict[Job[Slot], int] = {}
        self._has_paused = False  # if so, the workspace may have more idle blocks than are paid for
        self._delivered_sizes: BatchSizes | None = None  # the largest, as of the last batch that succeeded
        self._burst_timer: threading.Timer | None = None

    def try_reserve(self, sizes: BatchSizes) -> bool:
        """For a job in the host stage, before it allocates. If this fails, call `wait_for_room`."""
        if self._memory.covers(sizes):
            return True
        with self._changed:
            return self._pay(sizes, self._paid) or self._pay(sizes, len(self._between(Stage.HOST)))

    def wait_for_room(self, job: Job[Slot], sizes: BatchSizes, has_allocated: bool) -> None:
        """Raises LimitError if the batch does not fit alone."""
        with self._changed:
            held = self._memory.sizes.host_stage if has_allocated else self._memory.sizes.tables
            self._changed.notify_all()  # the oldest job may be waiting for this one to pause
            while not (job.cancelled or self._make_room(job, sizes)):
                job.stage, self._paused_bytes[job] = Stage.PAUSED, held
                self._changed.wait()
                job.stage = Stage.HOST
                del self._paused_bytes[job]
            if job.cancelled:
                raise UnavailableError("the fetch has been withdrawn.")
            self._dispatch()

    def require_possible(self, sizes: BatchSizes) -> None:
        """Raise LimitError unless an idle worker could make such a batch for any loader, whatever its transport."""
        for budget, *needs in zip(self._budgets, *(model.cost(sizes) for model in self._models), strict=True):
            if max(needs) > budget.limit:
                raise LimitError(
                    f"it needs at least {mebibytes(max(needs))}, and the worker's {budget.flag} allows "
                    f"{mebibytes(budget.limit)}."
                )

    def forget_attempt(self) -> None:
        """For a job in the host stage that holds no memory, and starts again without an outsize sample."""
        with self._changed:
            if len(self._between(Stage.HOST)) == 1 and not self._paused_bytes and self._pay(self._memory.sizes, 1):
                self._forget_failed_batch()

    def release(self, slot_number: int) -> None:
        with self._changed:
            self._slots.release(slot_number)
            self._dispatch()

    def finish(self, job: Job[Slot]) -> None:
        with self._changed:
            self._free(job)
            if job.delivered:
                self._delivered_sizes = self._memory.sizes
                self._choose_limit()
            others = len(self._between(Stage.HOST)) - 1
            if max(self._limit, others) < self._paid:
                self._pay(self._memory.sizes, max(self._limit, others))
            if job.error and self._paid == 1 and not (others or self._paused_bytes):
                self._forget_failed_batch()
            super().finish(job)

    def close(self) -> None:
        super().close()
        self._slots.close()
        self.workspace.trim()
        self._memory.close()

    def _destination_for(self, job: Job[Slot], nbytes: int) -> Slot | None:
        # The oldest job is exempt: if it is being made again, the launches that it would wait for are behind it.
        if self._launches and job is not self._jobs[0] and not self._launches.allows(self):
            return None
        if self._waits_for_burst():
            return None
        slot = super()._destination_for(job, nbytes)
        if slot and self._launches:
            self._launches.add(self)
        return slot

    def _free(self, job: Job[Slot]) -> None:
        slot = job.destination
        super()._free(job)
        if slot:
            self._slots.hand_on(slot, job.delivered)
            if self._launches:
                self._launches.remove(self)

    def _waits_for_burst(self) -> bool:
        waits = self._slots.is_short_of_a_burst
        if waits and not self._burst_timer:
            self._burst_timer = threading.Timer(_MOST_SECONDS_FOR_A_BURST, self._give_up_on_burst)
            self._burst_timer.start()
        elif self._burst_timer and not waits:
            self._burst_timer.cancel()
            self._burst_timer = None
        return waits

    def _give_up_on_burst(self) -> None:
        with self._changed:
            self._slots.ran_out, self._burst_timer = False, None
            self._dispatch()

    def _make_room(self, job: Job[Slot], sizes: BatchSizes) -> bool:
        """Whether the job may go on now. It never overtakes an older one that is waiting."""
        if any(older.stage < Stage.HOST for older in self._jobs[: self._jobs.index(job)]):
            return False
        self._has_paused = True
        while not self._pay(sizes, len(in_flight := self._between(Stage.HOST))):
            newest = in_flight[-1]
            if job is not self._jobs[0]:
                return False
            if newest is job:
                self._pay(self._memory.sizes, 1)
                self._memory.require(sizes, newcomer=not self._delivered_sizes)
                break
            if newest.stage not in (Stage.PREPARED, Stage.STARTED):
                return False
            self._free(newest)
            newest.stage, newest.error = Stage.QUEUED, None
        return True

    def _choose_limit(self) -> None:
        most, sizes = self.depth.total, self._memory.sizes
        if self._limit == most and not self._memory.shares_may_have_changed:
            return
        fair = self._memory.fair_share(self._cost(sizes, most))

        def is_too_many(batches: int) -> bool:
            return any(map(operator.gt, self._cost(sizes, batches), fair))

        limit = 1 + bisect.bisect_left(range(2, most + 1), True, key=is_too_many)
        self._limit = limit if limit <= self._paid or self._pay(sizes, limit) else self._paid

    def _forget_failed_batch(self) -> None:
        """Or a loader that was refused would keep what it got until then."""
        before, sizes = self._delivered_sizes or BatchSizes(), self._memory.sizes
        if sizes.host_stage > before.host_stage:
            self.workspace.trim()
            self.workspace.host.largest = 0
            sizes = sizes._replace(host=before.host, tables=before.tables)
            self._memory.try_set(sizes, self._cost(sizes, 1), newcomer=False)

    def _pay(self, sizes: BatchSizes, batches: int) -> bool:
        """Set aside the memory for that many batches in flight, if it is free. Batches never count as smaller."""
        if batches < self._paid or self._has_paused:
            self.workspace.trim()
        sizes = self._memory.sizes.covering(sizes)
        if not self._memory.try_set(sizes, self._cost(sizes, batches), newcomer=not self._delivered_sizes):
            return False
        self._paid, self._limit = batches, min(self._limit, batches)
        self._has_paused = bool(self._paused_bytes)
        self._slots.allowed = self._model.slots(batches)
        return True

    def _cost(self, sizes: BatchSizes, batches: int) -> Cost:
        # A loader keeps its mapping of a slot that is no longer used, so each counts until the stream ends.
        idle_slots = self._slots.sizes_from(self._model.slots(batches))
        host, gpu = self._model.cost(sizes, batches, idle_slots)
        return Cost(host + sum(self._paused_bytes.values()), gpu)
