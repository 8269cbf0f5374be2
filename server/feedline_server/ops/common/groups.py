"""Lays out the launches of the kernels that are built on groups.cuh."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feedline_server.graph.kernel import Kernel, grid_for

THREADS = 256
# Several, so that reading the sample's row of the table is a small part of a thread's work.
_GROUPS_A_THREAD = 4
# Positions below this, and a job beyond them, fit 32 bits, whose arithmetic is several times faster.
_NARROW = 1 << 30


def group_width(dtypes: Sequence[np.dtype]) -> int:
    """16 bytes of the narrowest of the types that a kernel streams, but no more than 32 of the widest."""
    sizes = [dtype.itemsize for dtype in dtypes]
    return min(16 // min(sizes), 32 // max(sizes))


def by_groups(kernel: Kernel, width: int, counts: np.ndarray, reach: int = 0) -> tuple[Kernel, tuple[int, int]]:
    """The variant and the grid. `reach` is the largest position that it works out, if that can exceed the counts."""
    count_type = np.dtype(np.int32 if max(int(counts.max()), reach) < _NARROW else np.int64)
    layout = ("THREADS", THREADS), ("GROUPS_A_THREAD", _GROUPS_A_THREAD), ("WIDTH", width), ("Count", count_type)
    jobs = -(-(counts + width - 1) // (THREADS * _GROUPS_A_THREAD * width))
    return replace(kernel, constants=(*kernel.constants, *layout)), grid_for(jobs)
