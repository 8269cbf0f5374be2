"""A loader's streams, as workers come, stall and go. It gives their batches back in order.

A batch that is late is asked of another worker too. The late one stays in the race as a rival, since it may only be
slow, and the first answer counts.
"""

import collections
import contextlib
import logging
import math
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from feedline._core.deadline import Deadline
from feedline._core.order import Rows
from feedline._fetch.crash_suspects import CrashSuspects
from feedline._fetch.mismatches import MismatchChecker
from feedline._fetch.ownership import Ownership
from feedline._fetch.scheduler import ScheduledBatch, Scheduler
from feedline._fetch.stream import Arrival, WorkerStream
from feedline._fetch.worker_watcher import WorkerWatcher
from feedline.errors import FeedlineError, UnavailableError
from feedline.v1 import worker_pb2 as wire

log = logging.getLogger("feedline")

# A batch that is slow everywhere should not occupy the whole fleet.
_MOST_HEDGES = 2


class WorkerPool:
    """For the trainer's thread, but for `hang_up`. It counts the batches from each address in `delivered`.

    Attributes:
        nearest: The stream that stands for all in `stats`. It is the last one, after all are lost.
        broken: Whether no batch will come: the last stream is lost, a worker is left out, or the deadline has passed.
    """

    def __init__(
        self,
        first: WorkerStream,
        watcher: WorkerWatcher,
        own: Callable[[WorkerStream], Ownership],
        delivered: collections.Counter[str],
        suspects: CrashSuspects,
        mismatches: MismatchChecker,
    ) -> None:
        self.nearest = first
        self.broken = False
        self._wakeup = first.wakeup
        self._delivered = delivered
        self._suspects = suspects
        self._mismatches = mismatches
        self._watcher = watcher
        self._ownership_for = own
        self._streams = {first: own(first)}
        self._scheduler = Scheduler(suspects)
        self._late: list[WorkerStream] = []
        self._retiring: list[WorkerStream] = []  # they finish their steps, and get no more
        self._trial_rows: Rows | None = None  # what trials ask for: a batch that is new could kill two workers at once

    @property
    def streams(self) -> list[WorkerStream]:
        return [*self._streams, *self._watcher.found.copy()]

    @property
    def horizon(self) -> int:
        """How many steps to plan. Beyond the credits lies the room for a slow worker to start early."""
        credits = [stream.credits for stream in self.streams]
        return sum(credits) * (2 if len(credits) > 1 else 1)

    @property
    def fill(self) -> float:
        """The share of the credits whose batches have arrived."""
        return sum(stream.ready for stream in self._streams) / sum(stream.credits for stream in self._streams)

    def receive(self, window: Sequence[Rows], deadline: Deadline) -> tuple[Arrival, Ownership]:
        """The first batch of `window`, with the others on their way, and whose slot it lies in."""
        began = time.monotonic()
        while True:
            self._wakeup.clear()
            self._update_streams()
            self.prefetch(window)
            for ownership in self._streams.values():
                ownership.settle()
            step = self._scheduler.steps[0]
            assert step.stream is not None
            ending = step.stream.ending  # read first, since batches come before it
            for stream in (step.stream, *self._late):
                if stream.ready:
                    if (samples := stream.mismatches) and self._mismatches.leave_out(stream.address, samples, deadline):
                        self.broken = True
                        raise UnavailableError(f"the worker at {stream.address} has other files.")
                    return self._take(step, stream), self._streams[stream]
            if ending and len(self._streams) == 1:
                self._give_up(step.stream, ending)
            if not deadline.left:
                silence = f"the worker at {step.stream.address} sent nothing for {deadline.seconds:g} s."
                advice = "If a batch can take that long, pass a larger timeout."
                self._give_up(step.stream, UnavailableError(f"{silence} {advice}"))
            self._wakeup.wait(min(deadline.left, self._hedge_if_late(step, began)))

    def prefetch(self, window: Sequence[Rows]) -> None:
        """Make sure that the first batches of `window` are the ones on their way."""
        if not self._scheduler.fits(window):
            self._scheduler.in_doubt = True
            for stream in self._streams:
                stream.withdraw()
            self._late, self._scheduler = [], Scheduler(self._suspects)
        self._scheduler.extend(window[: self.horizon], self._best_streams())
        if window and self._trial_rows and len(self._streams) > 1:
            now = time.monotonic()
            for stream in self._streams:
                if not stream.asked and stream not in self._retiring and stream.latency.needs_trial(now):
                    stream.ask(self._trial_rows, trial=True)

    def hang_up(self) -> None:
        """End everything without waiting. Safe in a finalizer."""
        self._watcher.stop()
        for stream in self.streams:
            stream.hang_up()

    def close(self) -> None:
        self._watcher.stop()
        with contextlib.ExitStack() as stack:
            for stream in self.streams:
                stack.callback(stream.close)
            for ownership in self._streams.values():
                ownership.close()

    def _best_streams(self) -> list[WorkerStream]:
        """Those that get steps. While one has been timed, a newcomer first gets a trial."""
        if len(self._late) == len(self._streams):
            self._end_hedging()
        defects = {
            stream: (stream.latency.stalled, stream.latency.seconds is None, stream in self._retiring)
            for stream in self._streams
            if stream not in self._late
        }
        least = min(defects.values())
        return [stream for stream in defects if defects[stream] == least]

    def _take(self, step: ScheduledBatch, stream: WorkerStream) -> Arrival:
        self._scheduler.in_doubt = True
        arrival = stream.receive()
        del self._scheduler.steps[0]
        if step.stream and step.stream is not stream:
            self._scheduler.withdraw(step.stream)
        self._end_hedging()
        self._scheduler.in_doubt = False
        self._delivered[stream.address] += 1
        self._suspects.clear(step.rows)
        self._trial_rows = step.rows
        return arrival

    def _hedge_if_late(self, step: ScheduledBatch, began: float) -> float:
        """Act if the step is late. Returns how long there is nothing to do but wait."""
        late = step.stream
        assert late is not None
        patience = late.latency.patience * 2 ** len(self._late)
        if (left := max(began, step.asked_at) + patience - time.monotonic()) > 0:
            return left
        if not late.latency.stalled:
            late.latency.stalled = True
            self._watcher.refresh_now()
        others = [stream for stream in self._streams if not (stream.latency.stalled or stream in (late, *self._late))]
        if not others or len(self._late) >= _MOST_HEDGES:
            return math.inf
        log.warning("the worker at %s is %.1f s late with a batch, so another is asked too", late.address, patience)
        if late.latency.seconds is not None:
            self._suspects.add(step.rows, wire.SUSPICION_HOST)  # it may be eating that worker's memory
        self._scheduler.in_doubt = True
        self._late.append(late)
        self._scheduler.unassign(late)
        self._scheduler.in_doubt = False
        return 0.0

    def _end_hedging(self) -> None:
        while self._late:
            self._late[-1].withdraw()
            self._late.pop()

    def _give_up(self, stream: WorkerStream, error: FeedlineError) -> NoReturn:
        self.broken = True
        self._suspects.mark_lost(stream.unanswered, error)
        self._watcher.stop()
        raise type(error)(*error.args)  # a traceback on a stream's ending would keep the loader alive

    def _update_streams(self) -> None:
        """Take in the watcher's streams, and let go of those that have ended or been replaced."""
        while self._watcher.found:
            stream = self._watcher.found.popleft()
            self._streams[stream] = self._ownership_for(stream)
        for stream in list(self._streams):
            if stream.ending and len(self._streams) > 1:
                log.warning("a worker is lost, and the others take over its batches: %s", stream.ending)
                self._suspects.mark_lost(stream.unanswered, stream.ending)
                self._drop(stream)
                self._watcher.refresh_now()
        leaving = [stream for stream in self._streams if stream.leaving]
        if any(stream not in self._retiring for stream in leaving):
            self._watcher.refresh_now()
        sound = {
            s.address for s in self._streams if s.latency.seconds is not None and not (s.latency.stalled or s.leaving)
        }
        chosen = self._watcher.chosen
        replaced = bool(chosen) and sound.issuperset(chosen)
        self._retiring = [s for s in self._streams if s in leaving or (replaced and s.address not in chosen)]
        for stream in self._retiring:
            if sound and not stream.asked and len(self._streams) > 1:
                self._drop(stream)

    def _drop(self, stream: WorkerStream) -> None:
        self._scheduler.withdraw(stream)
        if stream in self._late:
            self._late.remove(stream)
        ownership = self._streams.pop(stream)
        self.nearest = next(iter(self._streams))
        try:
            ownership.close()
        finally:
            stream.abandon()
