"""Spreads a reader's own computing over the threads of the CPU's kernels.

`Batch.in_parallel` is not for that: it would take work that never waits as a sign of fast storage.
"""

import concurrent.futures
import functools
from collections.abc import Callable

from feedline_server.graph.context import Batch

_RUN_BYTES = 1 << 23


def in_runs(batch: Batch, work: Callable[[slice], None], nbytes: int) -> None:
    """Call `work` on slices that cover the rows, for which it writes `nbytes` in all."""
    rows = len(batch)
    count = min(rows, nbytes // _RUN_BYTES)
    if count <= 1:
        work(slice(0, rows))
        return
    runs = [slice(rows * number // count, rows * (number + 1) // count) for number in range(count)]
    futures = [batch.in_background(functools.partial(work, run)) for run in runs]
    concurrent.futures.wait(futures)
    for future in futures:
        future.result()
