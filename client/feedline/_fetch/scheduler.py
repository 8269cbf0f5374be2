"""Which worker makes which of a loader's coming steps.

Each step goes to the worker that would finish it first, so a slow one gets few steps, and those far ahead.

A worker is always asked in the order of the steps. So the step that is due is the first on its stream, and can never
wait for a credit or a slot that later batches hold. To give a worker an earlier step, as when another is lost, its
later ones are withdrawn first.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from feedline._core.order import Rows
from feedline._fetch.crash_suspects import CrashSuspects
from feedline._fetch.stream import WorkerStream


@dataclass(eq=False)
class ScheduledBatch:
    rows: Rows
    stream: WorkerStream | None = None  # the one that has been asked for it
    asked_at: float = 0.0


class Scheduler:
    def __init__(self, suspects: CrashSuspects) -> None:
        self.steps: list[ScheduledBatch] = []  # the one that is due comes first
        self.in_doubt = False  # a failed batch or Ctrl-C has left the steps and the streams out of step
        self._suspects = suspects

    def fits(self, window: Sequence[Rows]) -> bool:
        return not self.in_doubt and all(step.rows == rows for step, rows in zip(self.steps, window, strict=False))

    def extend(self, window: Sequence[Rows], streams: Sequence[WorkerStream]) -> None:
        """Plan all of `window`, and ask `streams` for what their credits allow."""
        self.steps += map(ScheduledBatch, window[len(self.steps) :])
        while not self._assign(streams):
            pass

    def unassign(self, stream: WorkerStream) -> None:
        """Plan its steps anew, without telling it."""
        for step in self.steps:
            if step.stream is stream:
                step.stream = None

    def withdraw(self, stream: WorkerStream) -> None:
        was_in_doubt, self.in_doubt = self.in_doubt, True
        self.unassign(stream)
        stream.withdraw()
        self.in_doubt = was_in_doubt

    def _assign(self, streams: Sequence[WorkerStream]) -> bool:
        """False if steps had to be withdrawn, and planning must start over."""
        now = time.monotonic()
        # Until one has been timed, each takes a single step.
        blind = len(streams) > 1 and all(stream.latency.seconds is None for stream in streams)
        forecasts = {stream: stream.latency.forecast(now) for stream in streams}
        busy = {stream: float(stream.asked) if blind else wait for stream, (wait, _) in forecasts.items()}
        each = {stream: 1.0 if blind else seconds for stream, (_, seconds) in forecasts.items()}
        last = {step.stream: place for place, step in enumerate(self.steps)}
        askable = {stream for stream in busy if (not stream.asked if blind else stream.has_credit)}
        for place, step in enumerate(self.steps):
            if step.stream:
                continue
            in_order = [stream for stream in busy if last.get(stream, -1) < place]
            stream = min(in_order or busy, key=lambda stream: busy[stream] + each[stream])
            if not in_order:
                self.withdraw(stream)
                return False
            busy[stream] += each[stream]
            if stream in askable:
                self.in_doubt = True
                stream.ask(step.rows, self._suspects.level(step.rows))
                step.stream, step.asked_at, self.in_doubt = stream, now, False
                if blind or not stream.has_credit:
                    askable.remove(stream)
            if not askable:
                break
        return True
