"""Warps on the CPU. A row is taken in runs: first their points in the source are found, and then the values there."""

from typing import Any

import numpy as np
from numba import float32, float64, uint64

from feedline_server.graph.ragged import Ragged
from feedline_server.native.primitives import inner, native, round_half_away
from feedline_server.ops.common.borders import CLAMP, CONSTANT, fold
from feedline_server.ops.common.convert import convert
from feedline_server.ops.warp.bytes import suits_vectors, warp_bytes
from feedline_server.ops.warp.parts import FARTHEST, Warp
from feedline_server.ops.warp.points import RUN, trace

# Stays negative, whatever the other two axes add.
_NOWHERE = -(1 << 61)


def warp_on_cpu(warp: Warp, source: Ragged, target: Ragged) -> None:
    parts = warp.with_offsets(source, target)
    is_usual = warp.is_linear and not warp.has_depth and warp.border in (CONSTANT, CLAMP)
    if is_usual and source.dtype == target.dtype == np.uint8 and (suited := suits_vectors(parts)).any():
        warp_bytes(parts[suited], source.data, target.data, warp.border == CONSTANT, warp.fill)
        parts = parts[~suited]
    if not len(parts):
        return
    limits = None
    if target.dtype.kind != "f":
        limits = float(np.iinfo(target.dtype).min), float(np.iinfo(target.dtype).max)
    if warp.is_linear:
        _blend(parts, source.data, target.data, warp.has_depth, warp.border, warp.fill, limits)
    else:
        fill, same_type = convert(warp.fill, target.dtype), source.dtype == target.dtype
        _pick(parts, source.data, target.data, warp.has_depth, warp.border, fill, None if same_type else limits)


@inner
def _converted(value: Any, limits: tuple[float, float] | None) -> Any:
    """Ready to be stored in an integer with these limits, if there are any."""
    if limits is None:
        return value
    return min(max(round_half_away(float64(value)), limits[0]), limits[1]) if value == value else 0.0


@inner
def _limited(point: Any) -> Any:
    point = point if point < float32(FARTHEST) else float32(FARTHEST)  # NaN too
    return point if point > float32(-FARTHEST) else float32(-FARTHEST)


@inner
def _offset(index: int, border: int, length: int, stride: int) -> int:
    """Negative for the fill value."""
    if uint64(index) < uint64(length):
        return index * stride
    return -1 if border == CONSTANT else fold(border, index, length) * stride


@inner
def _place(part: Any, row: int) -> tuple[int, int, int, int]:
    """For a row of the result: its plane, where that starts in the source, z and y."""
    image, y = divmod(row, part.extents[1])
    plane, z = divmod(image, part.extents[0])
    return plane, part.source + plane * part.lengths[0] * part.lengths[1] * part.lengths[2] * part.channels, z, y


@inner
def _find_pixels(offsets: np.ndarray, points: np.ndarray, part: Any, has_depth: bool, border: int, count: int) -> None:
    """Those that hold the points, negative for the fill value. An axis at a time, so that the loops vectorise."""
    offsets[:] = 0
    stride = part.channels
    for axis in range(3 if has_depth else 2):
        length = part.lengths[2 - axis]
        if border == CONSTANT:
            for i in range(uint64(count)):
                index = np.int64(np.int32(np.floor(_limited(points[axis, i]))))
                offsets[i] += index * stride if uint64(index) < uint64(length) else _NOWHERE
        else:
            for i in range(uint64(count)):
                offsets[i] += _offset(np.int64(np.floor(_limited(points[axis, i]))), border, length, stride)
        stride *= length


@native
def _pick(
    parts: np.ndarray,
    source: np.ndarray,
    target: np.ndarray,
    has_depth: bool,
    border: int,
    fill: np.ndarray,
    limits: Any,
) -> None:
    points, offsets = np.empty((3, RUN), np.float32), np.empty(RUN, np.int64)
    for part in parts:
        channels, to = part.channels, part.target
        for row in range(part.planes * part.extents[0] * part.extents[1]):
            plane, start, z, y = _place(part, row)
            first_fill, fill_step = plane * channels % len(fill), np.int64(len(fill) > 1)
            for left in range(0, part.extents[2], RUN):
                count = min(RUN, part.extents[2] - left)
                trace(points, part, has_depth, left, y, z, count)
                _find_pixels(offsets, points, part, has_depth, border, count)
                # With few channels a loop for each is faster than one for each pixel.
                for c in range(channels):
                    outside = fill[first_fill + c * fill_step]
                    for i in range(count):
                        at = offsets[uint64(i)]
                        value = outside if at < 0 else _converted(source[uint64(start + at + c)], limits)
                        target[uint64(to + i * channels + c)] = value
                to += count * channels


@inner
def _neighbours(point: Any, border: int, length: int, stride: int) -> tuple[int, int, Any]:
    """The offsets of the pixels on both sides of a point, and the second's weight."""
    point = _limited(point - float32(0.5))
    whole = np.floor(point)
    first = np.int64(whole)
    return _offset(first, border, length, stride), _offset(first + 1, border, length, stride), point - whole


@native
def _blend(
    parts: np.ndarray,
    source: np.ndarray,
    target: np.ndarray,
    has_depth: bool,
    border: int,
    fill: np.ndarray,
    limits: Any,
) -> None:
    points = np.empty((3, RUN), np.float32)
    for part in parts:
        channels, (depth, height, width), to = part.channels, part.lengths, part.target
        for row in range(part.planes * part.extents[0] * part.extents[1]):
            plane, start, z, y = _place(part, row)
            first_fill, fill_step = plane * channels % len(fill), np.int64(len(fill) > 1)
            for left in range(0, part.extents[2], RUN):
                count = min(RUN, part.extents[2] - left)
                trace(points, part, has_depth, left, y, z, count)
                for i in range(uint64(count)):
                    columns = _neighbours(points[0, i], border, width, channels)
                    rows = _neighbours(points[1, i], border, height, width * channels)
                    z0, z1, deep = 0, 0, float32(0)
                    if has_depth:
                        z0, z1, deep = _neighbours(points[2, i], border, depth, height * width * channels)
                    for c in range(channels):
                        outside = fill[uint64(first_fill + c * fill_step)]
                        value = _blend_four(source, start + c, outside, z0, rows, columns)
                        if has_depth:
                            value += (_blend_four(source, start + c, outside, z1, rows, columns) - value) * deep
                        target[uint64(to + c)] = _converted(value, limits)
                    to += channels


@inner
def _blend_four(source: np.ndarray, start: int, outside: Any, z: int, rows: Any, columns: Any) -> Any:
    (y0, y1, down), (x0, x1, across) = rows, columns
    a = outside if (z | y0 | x0) < 0 else float32(source[uint64(start + z + y0 + x0)])
    b = outside if (z | y0 | x1) < 0 else float32(source[uint64(start + z + y0 + x1)])
    c = outside if (z | y1 | x0) < 0 else float32(source[uint64(start + z + y1 + x0)])
    d = outside if (z | y1 | x1) < 0 else float32(source[uint64(start + z + y1 + x1)])
    top, bottom = a + (b - a) * across, c + (d - c) * across
    return top + (bottom - top) * down
