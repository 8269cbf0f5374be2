"""Linear interpolation of 8-bit images in SIMD, with a filled or a clamped border and no branches.

A point always reads a square of four pixels inside the image: the nearest, if it lies outside. A pixel's weight falls
to 0 at a distance of 1, and the fill value gets the weight that is left. Eight bytes hold two neighbours, so a square
takes two loads.
"""

from typing import Any

import numpy as np

from feedline_server.native.primitives import copy_bytes, native
from feedline_server.native.vectors import Memory, Value, joined, steps, vectorised
from feedline_server.ops.warp.points import RUN, trace

_LANES, _LOAD = 16, 8


def suits_vectors(parts: np.ndarray) -> np.ndarray:
    """A load must fit into a row, and an offset into 32 bits."""
    channels, (_, height, width) = parts["channels"], parts["lengths"].T
    fits = (height > 1) & (width >= _LOAD) & (height * width * channels < 1 << 31)
    return fits & (channels <= 4) & (channels != 2)


@vectorised
def _find_squares(
    offsets: Memory, points: Memory, height: Value, width: Value, channels: Value, margin: Value, count: Value
) -> None:
    """Also makes each point relative to the centre of its square's first pixel. Beyond `margin`, nothing changes."""
    for i in steps(count, _LANES):
        firsts = []
        for at, length in ((i, width), (i + RUN, height)):
            point = points.load(at, _LANES) - 0.5
            # With the limit on the left, NaN becomes the limit.
            point = point.like(length - 1 + margin).at_most(point).at_least(margin * -1)
            first = point.to(np.int32).at_least(0).at_most(length - 2)
            points.store(at, point - first)
            firsts.append(first)
        offsets.store(i, (firsts[1] * width + firsts[0]) * channels)


def _weights(place: Value) -> tuple[Value, Value]:
    """Of the pixels at 0 and at 1."""
    first, second = (place + 1).at_most(place.like(1) - place), place.at_most(place.like(2) - place)
    return first.at_least(0), second.at_least(0)


def _pairs(source: Memory, starts: list[Value], skipped: int, channels: int) -> list[Value]:
    """The channels of two neighbours, which lie `skipped` bytes after each start."""
    words = joined([source.load(start, _LOAD).view(np.int32) for start in starts])
    halves = [words.pick(range(half, 2 * _LANES, 2)) for half in range(2)]
    return [(halves[k // 4] >> 8 * (k % 4) & 255).to(np.float32) for k in range(skipped, skipped + 2 * channels)]


def _blender(channels: int) -> Any:
    def blend(
        line: Memory,
        source: Memory,
        start: Value,
        row: Value,
        offsets: Memory,
        points: Memory,
        fills: Memory,
        count: Value,
    ) -> None:
        # The upper load goes on past its pixels, and the lower one starts early, so both stay within the image.
        early = _LOAD - 2 * channels
        for i in steps(count, _LANES):
            (left, right), (up, down) = (_weights(points.load(at, _LANES)) for at in (i, i + RUN))
            rest = left.like(1) - (left + right) * (up + down)
            starts = [start + offsets.load(i + lane) for lane in range(_LANES)]
            upper = _pairs(source, starts, 0, channels)
            lower = _pairs(source, [at + (row - early) for at in starts], early, channels)
            pixels = left.to(np.int32).like(0)
            for c in range(channels):
                top, bottom = (pair[c] * left + pair[channels + c] * right for pair in (upper, lower))
                pixels |= (top * up + bottom * down + (rest * fills.load(c) + 0.5)).to(np.int32) << 8 * c
            line.store(i * channels, pixels.view(np.uint8).pick(k for k in range(4 * _LANES) if k % 4 < channels))

    return vectorised(blend)


_blend_one, _blend_three, _blend_four = map(_blender, (1, 3, 4))


@native
def warp_bytes(parts: np.ndarray, source: np.ndarray, target: np.ndarray, is_filled: bool, fill: np.ndarray) -> None:
    # Whole vectors go through these, so the end of a run works on what an earlier one left.
    points, offsets = np.zeros((3, RUN), np.float32), np.zeros(RUN, np.int32)
    line, fills = np.empty(4 * RUN, np.uint8), np.empty(4, np.float32)
    for part in parts:
        channels, height, width = part.channels, part.lengths[1], part.lengths[2]
        to, row = np.int64(target.ctypes.data) + part.target, width * channels
        for plane in range(part.planes):
            start = part.source + plane * height * row
            for c in range(channels):
                fills[c] = fill[(plane * channels + c) % len(fill)]
            for y in range(part.extents[1]):
                for left in range(0, part.extents[2], RUN):
                    count = min(RUN, part.extents[2] - left)
                    trace(points, part, False, left, y, 0, count)
                    _find_squares(offsets, points, height, width, channels, np.int64(is_filled), count)
                    if channels == 1:
                        _blend_one(line, source, start, row, offsets, points, fills, count)
                    elif channels == 3:
                        _blend_three(line, source, start, row, offsets, points, fills, count)
                    else:
                        _blend_four(line, source, start, row, offsets, points, fills, count)
                    copy_bytes(to, np.int64(line.ctypes.data), count * channels)
                    to += count * channels
