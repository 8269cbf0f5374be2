"""The threads that read a batch's samples, and how long storage kept them waiting."""

import concurrent.futures
import time
from collections.abc import Callable

# How many host stages of one consumer may run at once. Only their reads overlap, so more would gain nothing.
MOST_HOST_THREADS = 4
_RUNS_ON_SLOW_STORAGE = 8
_LEAST_ROWS_A_RUN = 8


class ReadThreads:
    """They have their own pool, or they would queue behind kernels."""

    def __init__(self, cores: int) -> None:
        # From the page cache, two batches fill the cores. More threads would only take turns, some holding the GIL.
        self._runs_when_fast = max(1, cores // 2)
        self._runs = self._runs_when_slow = max(_RUNS_ON_SLOW_STORAGE, cores // 2)
        self._pool = concurrent.futures.ThreadPoolExecutor(MOST_HOST_THREADS * self._runs, "feedline-read")

    def run(self, read: Callable[[slice], float], rows: int) -> float:
        """Call `read` on slices of the rows. Returns the part of the elapsed seconds that went to storage."""

        def timed(number: int) -> tuple[float, float]:
            began = time.perf_counter()
            waited = reads[0](slice(rows * number // runs, rows * (number + 1) // runs))
            return waited, time.perf_counter() - began

        reads = [read]
        started, runs = time.perf_counter(), max(1, min(self._runs, rows // _LEAST_ROWS_A_RUN))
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
        self._runs = self._runs_when_slow if waiting > running / 2 else self._runs_when_fast
        return (time.perf_counter() - started) * waiting / running
