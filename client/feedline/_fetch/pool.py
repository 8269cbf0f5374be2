"""A loader's streams, as workers come, stall and go. It gives their batches back in order.

A batch that is late is hedged: another worker is asked too. The late one goes on, since it may only be slow, and the
first answer counts. The time in which a worker compiles counts neither as lateness nor towards the timeout.
"""

import collections
import contextlib
import logging
import math
import time
from collections.abc import Sequence
from typing import NoReturn

from feedline._core.deadline import Deadline
from feedline._core.order import Rows
from feedline._fetch.crash_suspects import CrashSuspects
from feedline._fetch.faults import is_of_the_worker
from feedline._fetch.mismatches import MismatchChecker
from feedline._fetch.ownership import Ownership
from feedline._fetch.scheduler import assign
from feedline._fetch.stream import Fetch, WorkerStream
from feedline._fetch.worker_watcher import WorkerWatcher
from feedline._transport.compile_watch import CompileWatch
from feedline._transport.connection import Arrival
from feedline._transport.helper_link import HelperError
from feedline.errors import FeedlineError, UnavailableError
from feedline.v1 import worker_pb2 as wire

log = logging.getLogger("feedline")

# A batch that is slow everywhere should not occupy the whole fleet.
_MOST_HEDGES = 2


class RefusedError(Exception):
    """One worker could not make the batch that is due. Its stream is gone, unless it was the last."""

    def __init__(self, address: str, fault: FeedlineError) -> None:
        self.address, self.fault = address, fault


class WorkerPool:
    """For the trainer's thread, but for `hang_up`. It counts the batches from each address in `delivered`.

    `rounds` has the steps after which each of the version's parts repeats its samples.

    Attributes:
        broken: Whether no batch will come: the last stream is lost, or the deadline has passed.
    """

    def __init__(
        self,
        first: WorkerStream,
        watcher: WorkerWatcher,
        delivered: collections.Counter[str],
        suspects: CrashSuspects,
        mismatches: MismatchChecker,
        rounds: Sequence[float] = (),
    ) -> None:
        self.broken = False
        self._wakeup = first.wakeup
        self._delivered = delivered
        self._suspects = suspects
        self._mismatches = mismatches
        self._rounds = rounds
        self._watcher = watcher
        self._streams = [first]
        self._step = 0  # the one that is due
        self._retiring: list[WorkerStream] = []  # they finish their steps, and get no more
        self._trial_rows: Rows | None = None  # a batch that has arrived, since a new one could kill two workers at once

    @property
    def nearest(self) -> WorkerStream:
        """The stream that stands for all in `stats`. It is the last one, after all are lost."""
        return self._streams[0]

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
        watches: dict[WorkerStream, CompileWatch] = {}
        while True:
            self._wakeup.clear()
            self._update_streams()
            self.prefetch(window)
            for stream in self._streams:
                stream.ownership.settle()
            due = {stream: fetch for stream in self._streams for fetch in stream.wanted if fetch.step == self._step}
            owner, *late = sorted(due, key=lambda stream: due[stream].hedged)
            ending = owner.ending  # read first, since batches come before it
            for stream in (owner, *late):
                if due[stream].answer is not None:
                    return self._take(stream, due[stream], deadline), stream.ownership
            if ending and len(self._streams) == 1:
                self._give_up(owner, ending)
            self._watch_compiling(watches, (owner, *late), deadline)
            if not deadline.left:
                silence = f"the worker at {owner.address} sent nothing for {deadline.seconds:g} s."
                advice = "If a batch can take that long, pass a larger timeout."
                self._give_up(owner, UnavailableError(f"{silence} {advice}"))
            owner.hurry()
            watch = watches[owner]
            watch.log_silence(owner.latency.patience if owner.latency.seconds else 0.0)
            idle = self._hedge_if_late(owner, due[owner], late, began, watch)
            self._wakeup.wait(min(deadline.left, idle, watch.interval))

    def prefetch(self, window: Sequence[Rows]) -> None:
        """Make sure that the first batches of `window` are the ones on their way."""
        try:
            self._schedule(dict(enumerate(window[: self.horizon], self._step)))
            if self._trial_rows and window and len(self._streams) > 1:
                for stream in self._streams:
                    is_idle = stream.free_credits == stream.credits
                    if is_idle and stream.latency.needs_trial() and stream not in self._retiring:
                        stream.ask(self._step, self._trial_rows, wire.SUSPICION_UNSPECIFIED, trial=True)
        except BaseException:  # Ctrl-C may have come between an entry in a record and its message to the worker
            for stream in self._streams:
                stream.withdraw()
            raise

    def hang_up(self) -> None:
        """End everything without waiting. Safe in a finalizer."""
        self._watcher.stop()
        for stream in self.streams:
            stream.connection.hang_up()

    def close(self) -> None:
        self._watcher.stop()
        with contextlib.ExitStack() as stack:
            for stream in self.streams:
                stack.callback(stream.close)
            for stream in self._streams:
                stream.ownership.close()

    def _schedule(self, steps: dict[int, Rows]) -> None:
        for stream in self._streams:
            if any(self._is_stale(fetch, steps) for fetch in stream.wanted):
                stream.withdraw()
        on_time = [stream for stream in self._streams if not any(fetch.hedged for fetch in stream.wanted)]
        if not on_time:  # the worker that took over is lost
            on_time = self._streams
            for stream in on_time:
                stream.withdraw()
        least = self._suspects.level_beside(steps.values())
        # Steps that are on their way together would share samples that nobody has tried, so one could kill all workers.
        most_workers = 1 if any(self._step < length < len(steps) for length in self._rounds) else None
        while True:
            asked = {fetch.step for stream in on_time for fetch in stream.wanted}
            unasked = {step: rows for step, rows in steps.items() if step not in asked}
            if not unasked:
                return
            best = self._best_of(on_time)[:most_workers]
            if assign(unasked, best, lambda rows: max(least, self._suspects.level(rows))):
                return

    def _is_stale(self, fetch: Fetch, steps: dict[int, Rows]) -> bool:
        """Whether another stream has answered first, or the order has changed."""
        return fetch.step < self._step or steps.get(fetch.step, fetch.rows) != fetch.rows

    def _best_of(self, streams: Sequence[WorkerStream]) -> list[WorkerStream]:
        """Those that get steps. While one is compiled or has been timed, a newcomer first gets a trial."""
        defects = {
            s: (
                s.latency.stalled,
                not s.is_compiled,
                s.latency.compiling,
                s.latency.seconds is None,
                s in self._retiring,
            )
            for s in streams
        }
        least = min(defects.values())
        return [stream for stream in streams if defects[stream] == least]

    def _take(self, stream: WorkerStream, fetch: Fetch, deadline: Deadline) -> Arrival:
        if fault := self._fault_in(stream, fetch, deadline):
            self._leave_out(stream, fault)
            raise RefusedError(stream.address, fault)
        # Also for a failure. When its batch is asked for again, those behind it are then stale and are made anew.
        self._step += 1
        arrival = stream.take(fetch)
        self._delivered[stream.address] += 1
        self._suspects.clear(fetch.rows)
        self._trial_rows = fetch.rows
        return arrival

    def _fault_in(self, stream: WorkerStream, fetch: Fetch, deadline: Deadline) -> FeedlineError | None:
        """What is wrong with the answer, if another worker's may be better."""
        if (error := fetch.error) and is_of_the_worker(error):
            return error
        if fetch.mismatches:
            return self._mismatches.fault_of(stream.address, fetch.mismatches, error is not None, deadline)
        return None

    def _leave_out(self, stream: WorkerStream, fault: FeedlineError) -> None:
        """The last stream stays, and with it the memory that its worker has set aside, until there is a better one."""
        if len(self._streams) > 1:
            self._watcher.leave_out(stream.address, fault)
            self._drop(stream)
        else:
            stream.withdraw()

    def _watch_compiling(
        self, watches: dict[WorkerStream, CompileWatch], awaited: Sequence[WorkerStream], deadline: Deadline
    ) -> None:
        paused = 0.0
        for stream in self._streams:
            if not (stream.pending or stream in awaited):
                watches.pop(stream, None)
                continue
            if stream not in watches:
                watches[stream] = stream.connection.compile_watch(deadline)
            if seconds := watches[stream].look():
                stream.latency.note_compiling()
                paused = max(paused, seconds * (stream in awaited))
        deadline.pause(paused)

    def _hedge_if_late(
        self, owner: WorkerStream, fetch: Fetch, late: Sequence[WorkerStream], began: float, watch: CompileWatch
    ) -> float:
        """`late` are those that were asked before the owner. Returns how long there is nothing to do but wait."""
        others = [stream for stream in self._streams if not (stream.latency.stalled or stream in (owner, *late))]
        if (
            watch.is_long
            and len(late) < _MOST_HEDGES
            and any(s.is_compiled and not s.latency.compiling for s in others)
        ):
            log.info("another worker takes the steps of the one at %s, which is compiling", owner.address)
            if not owner.is_compiled:
                # It still goes on to these rows, which nobody has tried, so a sample could kill both workers.
                for each in owner.wanted:
                    self._suspects.add(each.rows, wire.SUSPICION_HOST)
            fetch.hedged = True
            return 0.0
        patience = owner.latency.patience * 2 ** len(late)
        if (left := max(began, fetch.asked_at) + watch.seconds + patience - time.monotonic()) > 0:
            return left
        if not owner.latency.stalled:
            owner.latency.stalled = True
            self._watcher.refresh_now()
        if not others or len(late) >= _MOST_HEDGES:
            return math.inf
        log.warning("the worker at %s is %.1f s late with a batch, so another is asked too", owner.address, patience)
        if owner.latency.seconds is not None:
            self._suspects.add(fetch.rows, wire.SUSPICION_HOST)  # it may be eating that worker's memory
        fetch.hedged = True
        return 0.0

    def _give_up(self, stream: WorkerStream, error: FeedlineError) -> NoReturn:
        self.broken = True
        self._suspects.mark_lost(stream.unanswered, error)
        self._watcher.stop()
        raise type(error)(*error.args)  # a traceback on a stream's ending would keep the loader alive

    def _update_streams(self) -> None:
        """Take in the watcher's streams, and let go of those that have ended or been replaced."""
        while self._watcher.found:
            self._streams.append(self._watcher.found.popleft())
        for stream in list(self._streams):
            if stream.ending and len(self._streams) > 1:
                log.warning("a worker is lost, and the others take over its batches: %s", stream.ending)
                self._suspects.mark_lost(stream.unanswered, stream.ending)
                if not isinstance(stream.ending, UnavailableError | HelperError):
                    self._watcher.leave_out(stream.address, stream.ending)
                self._drop(stream)
                self._watcher.refresh_now()
        for stream in list(self._streams):
            if stream.trial_error and len(self._streams) > 1:
                self._leave_out(stream, stream.trial_error)
        leaving = [stream for stream in self._streams if stream.leaving]
        if any(stream not in self._retiring for stream in leaving):
            self._watcher.refresh_now()
        timed = [stream for stream in self._streams if stream.latency.seconds is not None]
        sound = {stream.address for stream in timed if not (stream.latency.stalled or stream.leaving)}
        chosen = self._watcher.chosen
        replaced = bool(chosen) and sound.issuperset(chosen)
        self._retiring = [s for s in self._streams if s in leaving or (replaced and s.address not in chosen)]
        for stream in self._retiring:
            if sound and not stream.wanted and len(self._streams) > 1:
                self._drop(stream)

    def _drop(self, stream: WorkerStream) -> None:
        self._streams.remove(stream)
        try:
            stream.withdraw()
            stream.ownership.close()
        finally:
            stream.connection.abort()
