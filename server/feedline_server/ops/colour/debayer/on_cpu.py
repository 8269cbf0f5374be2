"""A lane takes two neighbours: a pixel of the row's own colour, and the green one after it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from feedline_server.native.primitives import copy_bytes, native
from feedline_server.native.vectors import Memory, Value, interleaved, steps, vectorised
from feedline_server.ops.common.borders import REFLECT_101, fold

BILINEAR, EDGE_AWARE, GRAY, CORRELATED = range(4)
# The ring holds this many rows, each with a margin on both sides. Results depend on only _REACH pixels of that.
_ROWS, _MARGIN, _REACH = 8, 4, 2
_VECTOR_BYTES = 64


def _where(mask: Value, chosen: Value, other: Value) -> Value:
    """`mask` is -1 or 0 in each lane."""
    return (chosen & mask) | (other & (mask.like(-1) - mask))


def _is_less(one: Value, other: Value) -> Value:
    return (one - other) >> (8 * one.dtype.itemsize - 1)


def _distance(one: Value, other: Value) -> Value:
    return one.at_least(other) - one.at_most(other)


def _colours(method: int, at: Callable[[int, int], Value]) -> list[list[Value]]:
    """Four times the own colour, green and the opposite one, of each of the two pixels."""
    beside, above = at(0, -1) + at(0, 1), at(-1, 0) + at(1, 0)
    green = beside + above
    if method == EDGE_AWARE:
        green = _where(_is_less(_distance(at(-1, 0), at(1, 0)), _distance(at(0, -1), at(0, 1))), above, beside) << 1
    elif method == CORRELATED:
        along_x, along_y = (_distance(at(0, 0), (at(-i, -j) + at(i, j)) >> 1) for i, j in ((0, 2), (2, 0)))
        green = _where(_is_less(along_x, along_y), beside << 1, _where(_is_less(along_y, along_x), above << 1, green))
    between = at(-1, 1) + at(1, 1)
    return [
        [at(0, 0) << 2, green, at(-1, -1) + at(1, -1) + between],
        [(at(0, 0) + at(0, 2)) << 1, at(0, 1) << 2, between << 1],
    ]


def _interpolator(method: int) -> Any:
    def interpolate(
        line: Memory, ring: Memory, pitch: Value, y: Value, start: Value, end: Value, blue: Value, soon: Memory
    ) -> None:
        """`start` is where the first pair lies in a row of the ring. `blue` is 1 if that is the row's own colour.

        `soon` has the places of the next rows to be read and written, counted from the ring's start.
        """
        channels = 1 if method == GRAY else 3
        size = ring.dtype.itemsize
        bits, count, wide = 8 * size, _VECTOR_BYTES // size, np.dtype(f"i{2 * size}")
        for x in steps(end, count):

            def at(down: int, across: int, x: Value = x) -> Value:
                second = (across + 1) % 2
                pairs = ring.load(((y + down) & (_ROWS - 1)) * pitch + start + x + (across - second), count).view(wide)
                return (pairs >> bits * second) & ((1 << bits) - 1)

            # Their memory arrives during the arithmetic, so that the copies do not wait for it.
            ring.prefetch(soon.load(0) + x)
            for part in range(channels):
                ring.prefetch(soon.load(1) + x * channels + part * count)
            pixels = _colours(method, at)
            if method == GRAY:
                weights = blue * (1868 - 4899) + 4899, 9617, blue * (4899 - 1868) + 1868
                terms = [[c.to(np.int32) * weight for c, weight in zip(one, weights, strict=True)] for one in pixels]
                grays = [((a + b + c + (1 << 15)) >> 16).to(wide) & ((1 << bits) - 1) for a, b, c in terms]
                line.store(x, (grays[0] | grays[1] << bits).view(ring.dtype))
                continue
            half = 0 if method == CORRELATED else 2
            own, green, opposite = ((a + half) >> 2 | (b + half) >> 2 << bits for a, b in zip(*pixels, strict=True))
            swap = (opposite - own) & (blue * -1)
            line.store(x * 3, interleaved([colour.view(ring.dtype) for colour in (own + swap, green, opposite - swap)]))

    return vectorised(interpolate)


_bilinear, _edge_aware, _gray, _correlated = map(_interpolator, range(4))


@native
def demosaic(pieces: np.ndarray, method: int, element: np.ndarray) -> None:
    """`element` only gives the type."""
    channels, size = 1 if method == GRAY else 3, element.itemsize
    soon = np.empty(2, np.int64)
    for piece in pieces:
        height, width = piece.height, piece.width
        pitch, target = width + 2 * _MARGIN + _VECTOR_BYTES, piece.target
        ring, line = np.zeros(_ROWS * pitch, element.dtype), np.empty(3 * pitch, element.dtype)
        start = np.int64(ring.ctypes.data)
        # OpenCV's outermost pixels are copies of their neighbours.
        rim = int(method != CORRELATED and min(height, width) > 2)
        for first in range(0, piece.planes * height, height):
            loaded = -_REACH
            for result_y in range(height):
                y = min(max(result_y, rim), height - 1 - rim)
                while loaded <= y + _REACH:
                    row, source = loaded % _ROWS * pitch + _MARGIN, first + fold(REFLECT_101, loaded, height)
                    copy_bytes(start + row * size, piece.source + source * width * size, width * size)
                    for step in range(1, _REACH + 1):  # in a row of two, the second step reads what the first wrote
                        ring[row - step], ring[row + width - 1 + step] = ring[row + step], ring[row + width - 1 - step]
                    loaded += 1
                blue = (y + piece.blue[0]) % 2
                early = (blue + piece.blue[1]) % 2  # a row that starts with green has a pair that starts before it
                soon[0], soon[1] = (piece.source - start) // size + (first + loaded) * width, (target - start) // size
                if method == BILINEAR:
                    _bilinear(line, ring, pitch, y, _MARGIN - early, width + early, blue, soon)
                elif method == EDGE_AWARE:
                    _edge_aware(line, ring, pitch, y, _MARGIN - early, width + early, blue, soon)
                elif method == GRAY:
                    _gray(line, ring, pitch, y, _MARGIN - early, width + early, blue, soon)
                else:
                    _correlated(line, ring, pitch, y, _MARGIN - early, width + early, blue, soon)
                left, right = early * channels, (early + width - 1) * channels
                for c in range(channels * rim):
                    line[left + c], line[right + c] = line[left + channels + c], line[right - channels + c]
                copy_bytes(target, np.int64(line.ctypes.data) + left * size, width * channels * size)
                target += width * channels * size
