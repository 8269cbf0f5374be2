"""A loader's stream to one worker, with the only record of what that worker has been asked for.

A receiver thread takes in the answers ahead of the trainer. It holds no reference to the Loader, so a loader that is
dropped without `close` still ends its stream.
"""

import collections
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from feedline._core.error_codes import decode_error
from feedline._core.order import Rows
from feedline._core.settings import MAX_SUSPECTS
from feedline._fetch.latency import Latency
from feedline._fetch.ownership import Ownership
from feedline._fetch.stats import Reporter
from feedline._fetch.switch_interval import SWITCH_INTERVAL
from feedline._fetch.wakeup import Wakeup
from feedline._transport.connection import Arrival, Connection
from feedline._transport.link import ending_of
from feedline.errors import FeedlineError, UnavailableError
from feedline.v1 import worker_pb2 as wire

# Withdrawn fetches may get no answer, so only a later answer clears them away.
_MOST_WITHDRAWN = 256


@dataclass(eq=False)
class Fetch:
    """It is on record until the trainer takes its answer, or until the worker is past it and nobody wants it."""

    ticket: int
    step: int  # how many batches the trainer takes before this one
    rows: Rows
    suspicion: wire.Suspicion
    trial: bool  # it only times the worker, and its batch is thrown away
    sent: bool  # False if the stream had ended already
    asked_at: float
    hedged: bool = False  # the worker is late, so its steps are asked of others too
    withdrawn: bool = False
    answer: Arrival | wire.Failure | None = None

    @property
    def error(self) -> FeedlineError | None:
        return _error_of(self.answer)

    @property
    def mismatches(self) -> Sequence[int]:
        """The samples of the answer whose files the worker does not have as they were listed."""
        message = self.answer.batch if isinstance(self.answer, Arrival) else self.answer
        return () if message is None else message.mismatches


class WorkerStream:
    """Answers come in the order of asking. Only the trainer's thread asks, withdraws and takes.

    Attributes:
        wakeup: It is set when this stream, or another of the loader's, has news.
        ending: Why the stream has ended, once it has. Batches that came before that can still be taken.
        leaving: Whether the worker has said that it will stop soon.
        trial_error: Why the latest trial failed, if it did. Its batch had been made before, so the worker is at fault.
    """

    def __init__(
        self, connection: Connection, ownership: Ownership, wakeup: Wakeup, reporter: Reporter, suspects: set[int]
    ) -> None:
        """`suspects` are the samples that have done harm. All streams of a version add to them, and pass them on."""
        self.connection = connection
        self.ownership = ownership
        self.wakeup = wakeup
        self.address = connection.address
        self.credits = connection.opened.credits
        self.latency = Latency()
        self.ending: FeedlineError | None = None
        self.leaving = False
        self.trial_error: FeedlineError | None = None
        self._reporter = reporter
        self._suspects = suspects
        self._reported: wire.Report | None = None
        self._lock = threading.Lock()  # for changes to the record. The list is replaced, so reading needs none
        self._fetches: list[Fetch] = []
        self._tickets = 0
        self._thread = threading.Thread(target=self._receive_loop, name="feedline-receive", daemon=True)
        self._thread.start()

    @property
    def is_compiled(self) -> bool:
        """Whether the worker has made a batch of this version."""
        return self.connection.opened.ready or self.latency.seconds is not None

    @property
    def wanted(self) -> list[Fetch]:
        """The fetches that the trainer has yet to take, in the order of their steps."""
        return [fetch for fetch in self._fetches if not (fetch.withdrawn or fetch.trial)]

    @property
    def pending(self) -> int:
        """How many answers the worker owes."""
        return len([fetch for fetch in self._fetches if fetch.answer is None and not fetch.withdrawn])

    @property
    def ready(self) -> int:
        """How many answers wait for the trainer."""
        return len([fetch for fetch in self._fetches if fetch.answer is not None])

    @property
    def free_credits(self) -> int:
        return self.credits - len([fetch for fetch in self._fetches if not fetch.withdrawn])

    @property
    def unanswered(self) -> list[tuple[Rows, wire.Suspicion]]:
        """What the worker may be making, or was making when the stream ended. Withdrawn batches count too."""
        return [(fetch.rows, fetch.suspicion) for fetch in self._fetches if fetch.sent and fetch.answer is None]

    def ask(self, step: int, rows: Rows, suspicion: wire.Suspicion, trial: bool = False) -> None:
        report = self._reporter.latest
        news, self._reported = None if report is self._reported else report, report
        with self._lock:
            self._tickets += 1
            fetch = Fetch(self._tickets, step, rows, suspicion, trial, not self.ending, time.monotonic())
            if not self.pending:
                self.latency.start(hindered=self.ready > 1, afresh=trial)
            self._fetches = [*self._fetches, fetch]
        suspects = self._suspects.copy()
        fields: dict[str, Any] = vars(rows) | {"rest": [run._asdict() for run in rows.rest]}
        self.connection.send(
            fetch=wire.Fetch(ticket=fetch.ticket, suspicion=suspicion, suspects=suspects, report=news, **fields)
        )

    def hurry(self) -> None:
        """The trainer has to wait. Until the worker owes nothing, other threads give up the GIL sooner."""
        with self._lock:
            if self.pending and not self.ending:
                SWITCH_INTERVAL.shorten(self)

    def withdraw(self) -> None:
        """Give up all that was asked for. That frees every credit, and every slot that the trainer does not hold."""
        with self._lock:
            for fetch in self._fetches:
                fetch.withdrawn = True
            SWITCH_INTERVAL.restore(self)
        self.connection.send(cancel=wire.Cancel())
        for fetch in self._fetches:
            if fetch.answer is not None:
                _discard(self._pop_answer(fetch))
        with self._lock:
            self._fetches = self._fetches[-_MOST_WITHDRAWN:]

    def take(self, fetch: Fetch) -> Arrival:
        """Its answer, once it has one. A failure is raised."""
        answer = self._pop_answer(fetch)
        if isinstance(answer, wire.Failure):
            raise decode_error(answer.type, answer.message)
        return answer

    def close(self) -> None:
        """Unlike `connection.abort`, this waits for the thread, which a frozen worker can hold up for seconds."""
        self.connection.abort()
        self._thread.join()
        self._fetches = []  # prefetched batches would keep their memory

    def _pop_answer(self, fetch: Fetch) -> Arrival | wire.Failure:
        with self._lock:
            self._fetches = [each for each in self._fetches if each is not fetch]
        answer, fetch.answer = fetch.answer, None  # or a traceback that holds the fetch would keep the slot
        assert answer is not None
        return answer

    def _receive_loop(self) -> None:
        ending = ending_of(self.address, None)
        try:
            for response, seconds in self.connection.responses:
                if response.HasField("batch"):
                    self._note(response.batch.suspects)
                    self._receive(response.batch, seconds)
                elif response.HasField("failure"):
                    self._note(response.failure.suspects)
                    self._record(response.failure.ticket, response.failure)
        except Exception as error:
            ending = ending_of(self.address, error)
        with self._lock:
            self.ending = ending
            SWITCH_INTERVAL.restore(self)
        self.wakeup.set()
        self.connection.close()

    def _note(self, suspects: Sequence[int]) -> None:
        if len(self._suspects) < MAX_SUSPECTS:
            self._suspects.update(suspects)

    def _receive(self, batch: wire.Batch, earlier_seconds: float) -> None:
        self.leaving = batch.leaving
        try:
            if fetch := self._awaiting(batch.ticket):
                self._record(batch.ticket, self.connection.receive(batch, earlier_seconds, upload=not fetch.trial))
            else:
                self._record(batch.ticket, None)
                self.connection.skip(batch)
        except UnavailableError:
            # The stream's own error, if it ends with one, says why the batch has gone.
            self.connection.hang_up()
            collections.deque(self.connection.responses, maxlen=0)
            raise

    def _record(self, ticket: int, answer: Arrival | wire.Failure | None) -> None:
        with self._lock:
            fetch = self._awaiting(ticket)  # once more, since it may have been withdrawn during the transfer
            if fetch:
                self.latency.answered(hindered=self.ready > 0, failed=isinstance(answer, wire.Failure))
                self.trial_error = _error_of(answer) if fetch.trial else None
            if fetch and not fetch.trial:
                fetch.answer = answer
            else:
                _discard(answer)
            self._fetches = [each for each in self._fetches if each.answer is not None or each.ticket > ticket]
            if not self.pending:
                SWITCH_INTERVAL.restore(self)
        self.wakeup.set()

    def _awaiting(self, ticket: int) -> Fetch | None:
        return next((fetch for fetch in self._fetches if fetch.ticket == ticket and not fetch.withdrawn), None)


def _error_of(answer: object) -> FeedlineError | None:
    return decode_error(answer.type, answer.message) if isinstance(answer, wire.Failure) else None


def _discard(answer: object) -> None:
    if isinstance(answer, Arrival):
        answer.release()
