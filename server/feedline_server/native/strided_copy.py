"""Copies strided blocks of memory on the CPU, whatever their type. Steps count bytes, and may be 0 or negative."""

import numpy as np

from feedline_server.native.compiling import jit
from feedline_server.native.primitives import copy_bytes, native

# Below this many items, a loop's set-up outweighs its work.
_SHORT = 16
# Where rows interleave, each is copied this far before the next, while their cache lines are still at hand.
_STRIP = 256


@jit(inline="always")
def _copy_ends(target: int, target_step: int, source: int, source_step: int, count: int, width: int, end: int) -> None:
    """Two moves of a constant size, which may overlap, cover any width up to twice that size."""
    for item in range(count):
        to, start = target + item * target_step, source + item * source_step
        copy_bytes(to, start, end)
        if width > end:
            copy_bytes(to + width - end, start + width - end, end)


@native
def copy_items(target: int, target_step: int, source: int, source_step: int, count: int, width: int) -> None:
    """Copy `count` items of `width` bytes."""
    if source_step == 0 and target_step == width and count > _SHORT:
        copy_bytes(target, source, width)
        done = 1
        while done < count:
            more = min(done, count - done)
            copy_bytes(target + done * width, target, more * width)
            done += more
    elif width > 32:
        for item in range(count):
            copy_bytes(target + item * target_step, source + item * source_step, width)
    elif width >= 16:
        _copy_ends(target, target_step, source, source_step, count, width, 16)
    elif width >= 8:
        _copy_ends(target, target_step, source, source_step, count, width, 8)
    elif width >= 4:
        _copy_ends(target, target_step, source, source_step, count, width, 4)
    elif width >= 2:
        _copy_ends(target, target_step, source, source_step, count, width, 2)
    elif width == 1:
        _copy_ends(target, target_step, source, source_step, count, 1, 1)


@native
def copy_box(
    target: int, target_steps: np.ndarray, source: int, source_steps: np.ndarray, extents: np.ndarray, width: int
) -> None:
    """Copy elements of `width` bytes. Axes that continue one another are taken as one."""
    loops = np.zeros((len(extents) + 2, 3), np.int64)  # count, target step and source step, from the innermost
    rank = 0
    for axis in range(len(extents) - 1, -1, -1):
        count, to, step = extents[axis], target_steps[axis], source_steps[axis]
        if count <= 0:
            return
        inner = loops[max(rank - 1, 0)]
        if count == 1 or (rank == 0 and to == width and step == width):
            width *= count
        elif rank and to == inner[0] * inner[1] and step == inner[0] * inner[2]:
            inner[0] *= count
        else:
            loops[rank, 0], loops[rank, 1], loops[rank, 2] = count, to, step
            rank += 1
    swapped = int(loops[0, 0] < _SHORT and loops[1, 0] > loops[0, 0])
    along, across = loops[swapped], loops[1 - swapped]
    items, planes = max(along[0], 1), 1
    for level in range(2, rank):
        planes *= loops[level, 0]
    strip = _STRIP if 0 < min(abs(across[1]), abs(across[2])) < max(abs(along[1]), abs(along[2])) else items
    for plane in range(planes):
        to, start, rest = target, source, plane
        for level in range(2, rank):
            rest, index = divmod(rest, loops[level, 0])
            to, start = to + index * loops[level, 1], start + index * loops[level, 2]
        for first in range(0, items, strip):
            for row in range(max(across[0], 1)):
                row_target = to + row * across[1] + first * along[1]
                row_source = start + row * across[2] + first * along[2]
                copy_items(row_target, along[1], row_source, along[2], min(strip, items - first), width)
