"""The threads that read a batch's samples, and how long storage kept them waiting."""

import concurrent.futures
import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

# How many host stages of one consumer may run at once. Only their reads overlap, so more would gain nothing.
MOST_HOST_THREADS = 4
_RUNS_ON_SLOW_STORAGE = 8
_LEAST_ROWS_A_RUN = 8
# Each run costs 0.3 ms under the GIL, which is what limits a GPU worker. So one from the page cache is about this long.
_RUN_SECONDS = 0.002


@dataclass
class ReadHistory:
    """One reader's, since another's storage says nothing of its own."""

    seconds_a_row: float | None = None  # in the last batch, unless storage made that wait


class ReadThreads:
    """They have their own pool, or they would queue behind kernels."""

    def __init__(self, cores: int) -> None:
        # From the page cache, two batches fill the cores. More threads would only take turns, some holding the GIL.
        self._most_when_fast = max(1, cores // 2)
        self._runs_when_slow = max(_RUNS_ON_SLOW_STORAGE, cores // 2)
        self._host_stages: set[object] = set()
        self._pool = concurrent.futures.ThreadPoolExecutor(MOST_HOST_THREADS * self._runs_when_slow, "feedline-read")

    @contextlib.contextmanager
    def host_stage(self) -> Iterator[None]:
        """Around all of one, whether or not it is reading."""
        self._host_stages.add(stage := object())
        try:
            yield
        finally:
            self._host_stages.discard(stage)

    def run(self, read: Callable[[slice], float], rows: int, history: ReadHistory) -> float:
        """Call `read` on slices of the rows. Returns the part of the elapsed seconds that went to storage."""

        def timed(number: int) -> tuple[float, float]:
            began = time.perf_counter()
            waited = reads[0](slice(rows * number // runs, rows * (number + 1) // runs))
            return waited, time.perf_counter() - began

        reads = [read]
        started, runs = time.perf_counter(), max(1, min(self._runs_for(rows, history), rows // _LEAST_ROWS_A_RUN))
        others = {number: self._pool.submit(timed, number) for number in range(1, runs)}
        try:
            own = [timed(0)]
            # Another consumer's slow storage may have all of the pool's threads waiting.
            own += [timed(number) for number, other in others.items() if other.cancel()]
        finally:
            begun = [other for other in others.values() if not other.cancel()]
            if begun:
                concurrent.futures.wait(begun)
            reads.clear()  # or a cancelled call would keep the batch's memory while it is in the pool's queue
        waiting, running = map(sum, zip(*own, *(other.result() for other in begun), strict=True))
        history.seconds_a_row = None if waiting > running / 2 else running / max(rows, 1)
        return (time.perf_counter() - started) * waiting / running

    def _runs_for(self, rows: int, history: ReadHistory) -> int:
        if (each := history.seconds_a_row) is None:
            return self._runs_when_slow
        # Other host stages read meanwhile, and also make each turn at the GIL cost more.
        longest = _RUN_SECONDS * max(len(self._host_stages), 1) ** 1.5
        return min(math.ceil(rows * each / longest), self._most_when_fast)
