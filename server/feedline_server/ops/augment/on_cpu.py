"""A round on the CPU. Each image goes straight from the source to the result. augment.cu has the same rules."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import float32, float64, uint8

from feedline_server.graph.ragged import Ragged
from feedline_server.native.compiling import jit
from feedline_server.native.floats import SINGLE, converter
from feedline_server.native.primitives import brief, inner, multiply_add, native, pointer, round_half_away
from feedline_server.ops.augment.operations import Operation, Round
from feedline_server.ops.colour.equalize import LEVELS, PERIOD, count_run, fill_equalizing, look_up_run
from feedline_server.ops.colour.matrix import transform_pixels
from feedline_server.ops.common.borders import REFLECT_101, fold
from feedline_server.ops.warp.on_cpu import warp_on_cpu
from feedline_server.ops.warp.parts import PART, Warp

_BYTE = np.dtype(np.uint8)


def augment_on_cpu(plan: Round, inputs: Sequence[Ragged], out: Ragged) -> None:
    _change_colours(plan.placed(inputs[0], out), converter(_BYTE, SINGLE), converter(SINGLE, _BYTE))
    if len(warped := np.flatnonzero(plan.table["operation"] == Operation.WARP.value)):
        _describe_warps(parts := np.zeros(len(warped), PART), plan.table, warped)
        is_linear, border, fill = plan.sampling
        warp = Warp(plan.samples[warped], parts, is_linear, False, border, np.array([fill], np.float32))
        warp_on_cpu(warp, inputs[0], out)


@brief
def _describe_warps(parts: np.ndarray, pieces: np.ndarray, chosen: np.ndarray) -> None:
    for number in range(len(parts)):
        part, piece = parts[number], pieces[chosen[number]]
        part.source, part.target, part.planes, part.channels = piece.source, piece.target, 1, 3
        for axis, length in enumerate((1, piece.height, piece.width)):
            part.lengths[axis] = part.extents[axis] = length
        for axis in range(2):
            for place, column in enumerate((0, 1, 3)):
                part.matrix[axis, column] = piece.matrix[3 * axis + place]


@native
def _change_colours(pieces: np.ndarray, to_floats: int, to_bytes: int) -> None:
    """All but the warps."""
    counts, tables = np.empty((PERIOD, LEVELS), np.uint32), np.empty((PERIOD, LEVELS), np.uint8)
    for number in range(len(pieces)):
        piece = pieces[number]
        target, source, size = pointer(piece.target, uint8), pointer(piece.source, uint8), 3 * piece.pixels
        if piece.operation == Operation.FILTER:
            _filter(piece)
        elif piece.operation == Operation.COLOUR:
            transform_pixels(pieces[number : number + 1], 3, 3, to_floats, to_bytes, 1, 1)
        elif piece.operation == Operation.BITS:
            _change_bits(piece)
        elif piece.operation != Operation.WARP:
            if piece.operation >= Operation.CONTRAST:
                count_run(source, size, 1, counts)
            _fill_tables(tables, counts, piece)
            look_up_run(target, source, size, 1, tables)


@inner
def _change_bits(piece: Any) -> None:
    target, source = pointer(piece.target, uint8), pointer(piece.source, uint8)
    kept, first, added = uint8(piece.matrix[0]), uint8(min(piece.matrix[1], 255)), uint8(piece.matrix[2])
    inverted = uint8(255 if piece.matrix[1] < LEVELS else 0)
    for i in range(3 * piece.pixels):
        level = source[i]
        flipped = uint8(uint8(level & kept) ^ (inverted if level >= first else uint8(0)))
        target[i] = flipped + (added if level < uint8(128) else uint8(0))


@inner
def _as_level(value: Any) -> Any:
    return uint8(min(max(round_half_away(value), float32(0)), float32(255)))


@inner
def _fill_tables(tables: np.ndarray, counts: np.ndarray, piece: Any) -> None:
    terms, grey = piece.matrix, 0.0
    if piece.operation == Operation.CONTRAST:
        for channel in range(3):
            grey += float64(float32(_summary(counts, channel)[2] / piece.pixels) * terms[1 + channel])
    for channel in range(3):
        if piece.operation == Operation.EQUALIZE:
            fill_equalizing(tables, counts, channel, 3, piece.pixels)
            continue
        # Each of the others is a straight line.
        before, factor, after = float32(grey), terms[0], float32(grey)
        if piece.operation == Operation.SCALE:
            after = terms[1]
        elif piece.operation == Operation.STRETCH:
            least, most, _ = _summary(counts, channel)
            least, most = (0, 255) if least == most else (least, most)
            before, factor = float32(least), float32(255) / float32(most - least)
        for level in range(LEVELS):
            result = _as_level((float32(level) - before) * factor + after)
            for row in range(channel, PERIOD, 3):
                tables[row, level] = result


@inner
def _summary(counts: np.ndarray, channel: int) -> tuple[int, int, int]:
    """A channel's least level, its greatest, and the sum of all."""
    least, most, total = LEVELS, 0, 0
    for row in range(channel, PERIOD, 3):
        for level in range(LEVELS):
            if counts[row, level]:
                least, most, total = min(least, level), max(most, level), total + level * int(counts[row, level])
    return least, most, total


@inner
def _filter(piece: Any) -> None:
    """With the sums and the rounding of `filter`."""
    terms, row = piece.matrix, 3 * piece.width
    weights = (terms[0], terms[1], terms[2]), (terms[3], terms[4], terms[5]), (terms[6], terms[7], terms[8])
    for y in range(piece.height):
        above = pointer(piece.source + fold(REFLECT_101, y - 1, piece.height) * row, uint8)
        below = pointer(piece.source + fold(REFLECT_101, y + 1, piece.height) * row, uint8)
        own, target = pointer(piece.source + y * row, uint8), pointer(piece.target + y * row, uint8)
        for i in range(3, row - 3):
            target[i] = _filtered(weights, above, own, below, (i - 3, i, i + 3))
        for i in range(6):
            x, channel = i // 3 * (piece.width - 1), i % 3
            left, right = fold(REFLECT_101, x - 1, piece.width), fold(REFLECT_101, x + 1, piece.width)
            columns = 3 * left + channel, 3 * x + channel, 3 * right + channel
            target[columns[1]] = _filtered(weights, above, own, below, columns)


@jit(forceinline=True)
def _filtered(weights: Any, above: Any, own: Any, below: Any, columns: tuple[int, int, int]) -> Any:
    total = _with_row(float32(0), weights[0], above, columns)
    total = _with_row(_with_row(total, weights[1], own, columns), weights[2], below, columns)
    total = total if total > float32(0) else float32(0)
    return np.int32(np.rint(total if total < float32(255) else float32(255)))


@jit(forceinline=True)
def _with_row(total: Any, weights: Any, row: Any, columns: tuple[int, int, int]) -> Any:
    total = multiply_add(weights[0], float32(row[columns[0]]), total)
    total = multiply_add(weights[1], float32(row[columns[1]]), total)
    return multiply_add(weights[2], float32(row[columns[2]]), total)
