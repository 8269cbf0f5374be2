"""Carries out a Folding on the CPU. Results are worked out a block at a time, as totals of 64 bits.

Only the innermost loop is compiled for each type. The driver around it takes seconds to compile, and serves them all.
"""

from typing import Any

import numba
import numpy as np
from numba import float32, float64, int64, uint8, uint16, uint32, uint64

from feedline_server.graph.ragged import Ragged
from feedline_server.native.compiling import cfunc, jit, jitable
from feedline_server.native.primitives import LOOP, call_loop, compiled_once, native, pointer
from feedline_server.ops.reductions.folding import MAX, MIN, SQUARES, SUM, Folding

_BLOCK = 1024
# Separate totals for neighbouring elements, which lets the compiler add many at once in a fixed order.
_LANES = 512
# Fewer neighbouring elements than this do not repay setting up the lanes.
_SHORT = 64
_ZERO = np.zeros(1, np.float32)
# What a loop is told: the kind, then addresses. Without places, the elements are neighbours.
_KIND, _TOTALS, _SOURCE, _CENTRES, _PLACES = range(5)


def reduce_on_cpu(folding: Folding, source: Ragged, centres: Ragged | None, out: Ragged) -> None:
    rows = len(out)
    if centres is None:
        centre_addresses, centre_steps = np.full(rows, _ZERO.ctypes.data), np.zeros(rows, np.int64)
    else:
        centre_addresses, centre_steps = centres.addresses, centres.counts != 1
    samples = np.stack([source.addresses, out.addresses, centre_addresses, centre_steps], axis=1)
    divisors = np.ones(rows) if folding.divisors is None else folding.divisors
    loops = tuple(_loop(dtype.name, folding.total.name) for dtype in (source.dtype, folding.total))
    identity = int(folding.identity(source.dtype).view(np.int64)[0])
    result = (
        out.dtype.itemsize,
        out.dtype.kind == "f",
        folding.total.kind == "f",
        folding.total.kind == "u",
        folding.root,
    )
    _reduce(loops, source.dtype.itemsize, folding.kind, identity, samples, folding.extents, divisors, result)


@jitable()
def _included(kind: int, total: Any, value: Any, centre: Any) -> Any:
    if kind == SUM:
        return total + value
    if kind == SQUARES:
        return total + (value - centre) * (value - centre)
    return value if (value < total if kind == MIN else value > total) else total


@compiled_once
def _loop(element_name: str, total_name: str) -> Any:
    """Includes one element in each of `count` totals."""
    element, total = getattr(numba, element_name), getattr(numba, total_name)

    def loop(told: Any, count: int) -> None:
        kind, source, places = told[_KIND], pointer(told[_SOURCE], element), pointer(told[_PLACES], int64)
        totals, centres = pointer(told[_TOTALS], total), pointer(told[_CENTRES], total)
        if told[_PLACES]:
            for i in range(count):
                totals[i] = _included(kind, totals[i], total(source[places[i]]), centres[i])
        # Only a loop for one kind vectorises.
        elif kind == SUM:
            for i in range(count):
                totals[i] = _included(SUM, totals[i], total(source[i]), total(0))
        elif kind == SQUARES:
            for i in range(count):
                totals[i] = _included(SQUARES, totals[i], total(source[i]), centres[i])
        elif kind == MIN:
            for i in range(count):
                totals[i] = _included(MIN, totals[i], total(source[i]), total(0))
        else:
            for i in range(count):
                totals[i] = _included(MAX, totals[i], total(source[i]), total(0))

    # Numba names the machine code and its file in the cache after this.
    loop.__qualname__ = f"include_{element_name}_in_{total_name}"
    return cfunc(loop, LOOP)


@native
def _offset(extents: np.ndarray, index: int, last: int) -> int:
    """Where the `index`-th position lies on every other axis, up to `last`."""
    offset, stride = 0, 1
    for axis in range(len(extents) - 1, -1, -1):
        if axis <= last and (last - axis) % 2 == 0 and index:
            index, position = divmod(index, extents[axis])
            offset += position * stride
        stride *= extents[axis]
    return offset


@native
def _reduce(
    loops: tuple[int, int],
    size: int,
    kind: int,
    identity: int,
    samples: np.ndarray,
    all_extents: np.ndarray,
    divisors: np.ndarray,
    result: tuple[int, bool, bool, bool, bool],
) -> None:
    """`loops` include elements of the source, and other totals. Totals are held as their bits."""
    totals, lanes, places = np.empty(_BLOCK, np.int64), np.empty(_BLOCK, np.int64), np.empty(_BLOCK, np.int64)
    centres, told, rank = np.zeros(_BLOCK), np.empty(5, np.int64), all_extents.shape[1]
    told[_CENTRES] = centres.ctypes.data
    for row in range(len(samples)):
        extents, source = all_extents[row], samples[row, 0]
        given, centre_step = pointer(samples[row, 2], float32), samples[row, 3]
        depth, width = extents[rank - 2], extents[rank - 1]
        outer = spans = 1
        for axis in range(0, rank - 2, 2):
            outer *= extents[axis]
            spans *= extents[axis - 1] if axis else 1
        span, group = depth * width, max(_BLOCK // max(width, 1), 1)
        for first in range(0, outer, group):
            for left in range(0, width, _BLOCK):
                lines, columns, done = min(group, outer - first), min(_BLOCK, width - left), first * width + left
                totals[: lines * columns] = identity
                if span < _SHORT:
                    # All of the block's results take their first term, then their second, and so on.
                    for column in range(columns if depth else 0):
                        for line in range(lines):
                            base = (first + line) * span if rank == 3 else _offset(extents, first + line, rank - 3)
                            places[uint64(line * columns + column)] = base + column
                    for i in range(lines * columns if kind == SQUARES else 0):
                        centres[i] = given[(done + i) * centre_step]
                    told[_KIND], told[_TOTALS], told[_PLACES] = kind, totals.ctypes.data, places.ctypes.data
                    for term in range(spans * depth):
                        told[_SOURCE] = source + _offset(extents, term, rank - 2) * size
                        call_loop(loops[0], told, lines * columns)
                for line in range(0 if span < _SHORT else lines):
                    # Few copies where a span is short, since each must be added to the totals in the end.
                    copies = max(min(_LANES // width, int(np.sqrt(4.0 * depth * spans)), depth), 1)
                    lanes[: copies * columns] = identity
                    for lane in range(copies * columns if kind == SQUARES else 0):
                        centres[lane] = given[(done + line * columns + lane % columns) * centre_step]
                    told[_KIND], told[_TOTALS], told[_PLACES] = kind, lanes.ctypes.data, 0
                    for number in range(spans):
                        base = _offset(extents, first + line, rank - 3) + _offset(extents, number, rank - 4) + left
                        for start in range(0, span, copies * width):
                            told[_SOURCE] = source + (base + start) * size
                            call_loop(loops[0], told, min(copies * columns, span - start - left))
                    told[_KIND] = SUM if kind == SQUARES else kind
                    while copies > 1:
                        told[_SOURCE] = told[_TOTALS] + (copies + 1) // 2 * columns * 8
                        call_loop(loops[1], told, copies // 2 * columns)
                        copies = (copies + 1) // 2
                    for column in range(columns):
                        totals[line * columns + column] = lanes[column]
                _write(samples[row, 1] + done * result[0], totals[: lines * columns], divisors[row], result)


@jit(inline="always")
def _store(target: Any, values: Any, count: int) -> None:
    for i in range(count):
        target[i] = values[i]


@native
def _write(address: int, totals: np.ndarray, divisor: float, result: tuple[int, bool, bool, bool, bool]) -> None:
    size, is_float, total_is_float, total_is_unsigned, root = result
    count, start = len(totals), np.int64(totals.ctypes.data)
    reals = pointer(start, float64)
    if is_float and not total_is_float:
        for i in range(count):
            reals[i] = float64(uint64(totals[i])) if total_is_unsigned else float64(totals[i])
    for i in range(count if divisor != 1 else 0):
        reals[i] /= divisor
    for i in range(count if root else 0):
        reals[i] = np.sqrt(reals[i])
    if size == 8:
        _store(pointer(address, int64), totals, count)
    elif is_float:
        _store(pointer(address, float32), reals, count)
    elif size == 4:
        _store(pointer(address, uint32), totals, count)
    elif size == 2:
        _store(pointer(address, uint16), totals, count)
    else:
        _store(pointer(address, uint8), totals, count)
