"""A keyed hash of 128 bits that runs at the speed of memory, for finding again what was noted about some bytes.

A CRC will not do: among a million files some share one, and it is easy to make a file that shares another's. Each half
here adds the key to a chunk's words and sums the products of their pairs, as the NH hash does, and a mixing step chains
the chunks. A key must be random and never leave its process.
"""

import numpy as np
from numba import uint64

from feedline_server.native.primitives import inner
from feedline_server.native.vectors import Memory, Total, Value, steps, vectorised

_STRIPE, _CHUNK = 64, 4096
# The second half uses the same key from one stripe further on.
KEY_WORDS = (_CHUNK + _STRIPE) // 4
_LOW_WORD = (1 << 32) - 1
_ODD = uint64(0x9E3779B97F4A7C15)


@vectorised
def _sum_stripes(sums: Memory, data: Memory, at: Value, count: Value, key: Memory) -> None:
    totals = [Total(count, _STRIPE // 8, np.int64) for _ in range(2)]
    for i in steps(count, _STRIPE):
        words = data.load(at + i, _STRIPE).view(np.uint32)
        for half, total in enumerate(totals):
            pairs = (words + key.load((i >> 2) + half * words.lanes, words.lanes)).view(np.int64)
            total.add((pairs & _LOW_WORD) * (pairs >> 32 & _LOW_WORD))
    for half, total in enumerate(totals):
        lanes = total.value
        while lanes.lanes > 1:
            lanes = lanes.pick(range(0, lanes.lanes, 2)) + lanes.pick(range(1, lanes.lanes, 2))
        sums.store(half, lanes)


@inner
def fingerprint(data: np.ndarray, at: int, size: int, key: np.ndarray, result: np.ndarray) -> None:
    """Of `size` bytes, at least 64, into two uint64."""
    result[0] = result[1] = size
    sums, end = np.empty(2, np.uint64), at + size
    while at < end:
        at = min(at, end - _STRIPE)  # the last stripe overlaps, to stay within the bytes
        count = min(end - at, _CHUNK) & -_STRIPE
        _sum_stripes(sums, data, at, count, key)
        for half in range(2):
            mixed = (result[half] + sums[half]) * _ODD
            result[half] = mixed ^ mixed >> uint64(32)
        at += count
