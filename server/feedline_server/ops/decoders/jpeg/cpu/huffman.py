"""Lookup tables for Huffman codes (annex C), indexed by the next bits of the stream.

A table's `place` is that in the header's `huffman`: odd for AC, and from 2 on for chroma.
"""

import numpy as np
from numba import int64, uint64

from feedline_server.native.primitives import inner

LOOKUP_BITS = 11
# A step holds the bits that a symbol takes with its value in its low byte, and the symbol in its high byte.
# A leap covers several AC symbols: their bits, in the high byte the coefficients that they pass, and perhaps this flag.
ENDS_BLOCK = 1 << 7
NO_LEAP = 255 << 8
NO_CODE = -1
# Only 8-bit pictures come here (tables F.1 and F.2).
_MOST_DC_BITS, _MOST_AC_BITS = 11, 10
_SIXTEEN_ZEROS = 0xF0


@inner
def _step(symbol: int, length: int, place: int) -> int:
    """0 for a symbol that the standard does not define."""
    size = symbol & 15
    defined = symbol <= _MOST_DC_BITS
    if place % 2:
        defined = (size <= _MOST_AC_BITS) & ((size > 0) | (symbol == 0) | (symbol == _SIXTEEN_ZEROS))
    return (length + size | symbol << 8) * defined


@inner
def fill_steps(steps: np.ndarray, place: int, file: np.ndarray, table: int) -> None:
    """Longer codes get 0. The header's parser has checked that the table at this offset is whole and its codes fit."""
    index, at = 0, table + 17
    for length in range(1, LOOKUP_BITS + 1):
        for _ in range(file[table + length]):
            step, count = _step(file[at], length, place), 1 << LOOKUP_BITS - length
            for i in range(index, index + count):
                steps[place, uint64(i)] = step
            index, at = index + count, at + 1
    for i in range(index, 1 << LOOKUP_BITS):
        steps[place, i] = 0


@inner
def long_step(bits: int, file: np.ndarray, table: int, place: int) -> int:
    """The step for a code of any length at the start of these 16 bits, or NO_CODE."""
    first, at = 0, table + 17
    for length in range(1, 17):
        count, rank = file[table + length], (bits >> 16 - length) - first
        if rank < count:
            return _step(file[at + rank], length, place)
        first, at = 2 * (first + count), at + count
    return NO_CODE


@inner
def fill_leaps(leaps: np.ndarray, steps: np.ndarray, place: int) -> None:
    """A leap takes every symbol whose code lies within the index. The last one's value may reach beyond it."""
    for index in range(1 << LOOKUP_BITS):
        used = passed = flag = 0
        while used < LOOKUP_BITS and not flag:
            step = int64(steps[place, uint64(index << used & (1 << LOOKUP_BITS) - 1)])
            if not step or used + (step & 255) - (step >> 8 & 15) > LOOKUP_BITS:
                break
            used, passed, flag = used + (step & 255), passed + (step >> 12) + 1, ENDS_BLOCK * (step < 256)
        leaps[place >> 1, index] = used | flag | passed << 8 if used else NO_LEAP
