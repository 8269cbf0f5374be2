"""Shears, shifts and rotations of bytes on the CPU.

Pillow fills a pixel whose centre lands outside the image, and repeats the edge for the others. torch blends the edge
with black, and then with the fill if there is one.
"""

from typing import Any

import numpy as np
from numba import float32, uint8

from feedline_server.native.compiling import jit
from feedline_server.native.primitives import native, pointer

_inlined = jit(forceinline=True, error_model="numpy")


@_inlined
def _linear(before: Any, after: Any, share: Any) -> Any:
    return before + (after - before) * share


@_inlined
def _cubic(first: Any, before: Any, after: Any, last: Any, share: Any) -> Any:
    """Keys' spline with a = -1, written so that it is exact on equal values."""
    rise, slope_before, slope_after = after - before, after - first, last - before
    bend = (slope_before - rise) * (float32(1) - share) - (slope_after - rise) * share
    return before + (rise + bend * (float32(1) - share)) * share


@_inlined
def _along_row(channel: Any, piece: Any, y: int, x: int, share: Any, taps: int, as_pillow: bool) -> Any:
    start, last = min(max(y, 0), piece.height - 1) * piece.width, piece.width - 1
    before = float32(channel[3 * (start + min(max(x, 0), last))])
    after = float32(channel[3 * (start + min(max(x + 1, 0), last))])
    if not as_pillow:
        has_row = 0 <= y < piece.height
        before *= float32(has_row and 0 <= x <= last)
        after *= float32(has_row and -1 <= x < last)
    if taps == 2:
        return _linear(before, after, share)
    first = float32(channel[3 * (start + max(x - 1, 0))])
    return _cubic(first, before, after, float32(channel[3 * (start + min(x + 2, last))]), share)


@_inlined
def _blended(channel: Any, piece: Any, u: Any, v: Any, taps: int, as_pillow: bool) -> Any:
    left, top = np.floor(u - float32(0.5)), np.floor(v - float32(0.5))
    x, y, across, down = np.int64(left), np.int64(top), u - float32(0.5) - left, v - float32(0.5) - top
    before = _along_row(channel, piece, y, x, across, taps, as_pillow)
    after = _along_row(channel, piece, y + 1, x, across, taps, as_pillow)
    if taps == 2:
        return _linear(before, after, down)
    first = _along_row(channel, piece, y - 1, x, across, taps, as_pillow)
    return _cubic(first, before, after, _along_row(channel, piece, y + 2, x, across, taps, as_pillow), down)


@_inlined
def _covered(point: Any, length: int) -> Any:
    """The share of a linear filter's weight that lies on the image."""
    return min(max(min(point, float32(length) - point) + float32(0.5), float32(0)), float32(1))


@native
def warp(pieces: np.ndarray, taps: int, as_pillow: bool, has_fill: bool) -> None:
    half = float32(0.5)
    for piece in pieces:
        source, target, matrix = pointer(piece.source, uint8), pointer(piece.target, uint8), piece.matrix
        height, width, step_u, step_v = piece.height, piece.width, float32(matrix[0]), float32(matrix[3])
        for y in range(height):
            row_u = float32(matrix[1]) * (float32(y) + half) + float32(matrix[2])
            row_v = float32(matrix[4]) * (float32(y) + half) + float32(matrix[5])
            for x in range(width):
                u, v = step_u * (float32(x) + half) + row_u, step_v * (float32(x) + half) + row_v
                to, is_inside = 3 * (y * width + x), 0 <= u < width and 0 <= v < height
                if taps == 1 and is_inside:
                    at = 3 * (np.int64(v) * width + np.int64(u))
                    for c in range(3):
                        target[to + c] = source[at + c]
                elif not is_inside and (taps == 1 or as_pillow):
                    for c in range(3):
                        target[to + c] = piece.fill[c]
                else:
                    for c in range(3):
                        value = _blended(pointer(piece.source + c, uint8), piece, u, v, taps, as_pillow)
                        if has_fill and not as_pillow:
                            value = _linear(float32(piece.fill[c]), value, _covered(u, width) * _covered(v, height))
                        target[to + c] = min(max(value if as_pillow else value + half, float32(0)), float32(255))
