"""Carries out a Window on the CPU, as copies of boxes."""

import numpy as np

from feedline_server.graph.ragged import Ragged
from feedline_server.native.primitives import copy_bytes, native
from feedline_server.native.strided_copy import copy_box
from feedline_server.ops.common.axes import dense_strides
from feedline_server.ops.common.borders import CONSTANT, fold
from feedline_server.ops.gather.window import Window


def gather_on_cpu(window: Window, source: Ragged, out: Ragged) -> None:
    size, rows, rank = out.dtype.itemsize, *window.extents.shape
    fills = np.ascontiguousarray(np.zeros((rows, 1), out.dtype) if window.fills is None else window.fills)
    fill_steps = (np.arange(rank) == window.fill_axis) * (size if fills.shape[1] > 1 else 0)
    holes = np.empty((rows, 0, 2, rank), np.int64) if window.holes is None else np.ascontiguousarray(window.holes)
    parts = window.extents, window.starts, window.lengths, window.strides * size, dense_strides(window.extents) * size
    fill_addresses = fills.ctypes.data + np.arange(rows) * fills[0].nbytes
    addresses = np.stack([out.addresses, source.addresses + window.offsets * size, fill_addresses], axis=1)
    geometry = np.ascontiguousarray(np.stack(parts, axis=1))
    _gather(addresses, geometry, window.leaves_source, window.border, fill_steps, holes, size)


@native
def _gather(
    addresses: np.ndarray,
    geometry: np.ndarray,
    leaves_source: np.ndarray,
    border: int,
    fill_steps: np.ndarray,
    holes: np.ndarray,
    size: int,
) -> None:
    rank = geometry.shape[2]
    box = np.empty(rank, np.int64)
    for row in range(len(addresses)):
        target, source, fill = addresses[row, 0], addresses[row, 1], addresses[row, 2]
        extents, starts, lengths = geometry[row, 0], geometry[row, 1], geometry[row, 2]
        steps, target_steps = geometry[row, 3], geometry[row, 4]
        if leaves_source[row] and border != CONSTANT:
            _gather_folded(target, source, geometry[row], border, size)
            continue
        if leaves_source[row]:
            copy_box(target, target_steps, fill, fill_steps, extents, size)
        inside = target
        for axis in range(rank):
            skipped = max(-starts[axis], 0)
            box[axis] = min(extents[axis], lengths[axis] - starts[axis]) - skipped
            inside += skipped * target_steps[axis]
            source += (starts[axis] + skipped) * steps[axis]
        copy_box(inside, target_steps, source, steps, box, size)
        for hole in range(holes.shape[1]):
            corner, first_fill = target, fill
            for axis in range(rank):
                start = holes[row, hole, 0, axis]
                box[axis] = holes[row, hole, 1, axis] - start
                corner, first_fill = corner + start * target_steps[axis], first_fill + start * fill_steps[axis]
            copy_box(corner, target_steps, first_fill, fill_steps, box, size)


@native
def _gather_folded(target: int, source: int, geometry: np.ndarray, border: int, width: int) -> None:
    """Line by line, along the last axis that is not taken whole. The source is dense."""
    extents, starts, lengths, steps = geometry[0], geometry[1], geometry[2], geometry[3]
    last = len(extents) - 1
    while starts[last] == 0 and extents[last] == lengths[last]:
        width *= extents[last]
        last -= 1
    lines = 1
    for axis in range(last):
        lines *= extents[axis]
    for line in range(lines):
        start, rest, done = source, line, 0
        for axis in range(last - 1, -1, -1):
            rest, index = divmod(rest, extents[axis])
            start += fold(border, starts[axis] + index, lengths[axis]) * steps[axis]
        while done < extents[last]:
            index = starts[last] + done
            run = min(extents[last] - done, lengths[last] - index) if 0 <= index < lengths[last] else 1
            copy_bytes(target, start + fold(border, index, lengths[last]) * width, run * width)
            target, done = target + run * width, done + run
