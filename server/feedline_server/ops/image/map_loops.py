"""Native loops that carry out a Mapping on the CPU, without the GIL.

No fast-math: the order of every sum is fixed, so all CPU workers give the same bytes. Hot loops index
with unsigned integers, which spares Numba's check for negative indices and lets them vectorise.
"""

import math
from typing import Any

import numpy as np
from numba import uint64

from feedline_server.native.primitives import inner, native
from feedline_server.native.vectors import Memory, Total, Value, joined, steps, vectorised
from feedline_server.ops.image.mapping import CHANNEL, CUBIC, FRAME, GAUSSIAN, LANCZOS, NEAREST, WIDTH, support_of

_FILL, _ADDED_CHANNEL = 256, 257
# Rows that the horizontal pass takes together, since they share its weights; and the channels that it takes together.
_ROWS, _CHANNELS = 4, 4
_LANES = 32


@inner
def _weight(kind: int, t: float) -> float:
    t = abs(t)
    if kind == CUBIC:
        return (1.5 * t - 2.5) * t * t + 1 if t < 1 else ((-0.5 * t + 2.5) * t - 4) * t + 2
    if kind == LANCZOS:
        return 3 * math.sin(math.pi * t) * math.sin(math.pi * t / 3) / (math.pi * t) ** 2 if t > 1e-6 else 1.0
    if kind == GAUSSIAN:
        return math.exp(-4 * t * t)
    return 1 - t


@inner
def _taps(sample: Any, axis: np.int64) -> tuple[np.ndarray, np.ndarray]:
    """For each valid output index along D, H or W: the first source index, and the weights from there on.

    Taps beyond an edge are added to the edge's, so the loops that use these need no clamping.
    """
    kind, spread, extent = sample.filter[axis], sample.spread[axis], sample.source_extents[axis + 1]
    support = support_of(kind, spread)
    count = 1 if kind == NEAREST else min(extent, math.ceil(2 * support))
    length = sample.valid_end[axis] - sample.valid_begin[axis]
    firsts, weights, row = np.empty(length, np.int64), np.empty((length, count), np.float32), np.empty(count)
    for j in range(length):
        index = sample.start[axis] + sample.direction[axis] * (sample.valid_begin[axis] + j)
        centre = sample.origin[axis] + index * sample.step[axis]
        if kind == NEAREST:
            firsts[j], weights[j, 0] = min(max(math.floor(centre), 0), extent - 1), 1
            continue
        low = math.floor(centre - 0.5 - support) + 1
        first = firsts[j] = min(max(low, 0), extent - count)
        total = 0.0
        for k in range(count):
            row[k] = 0
        for i in range(low, math.ceil(centre - 0.5 + support)):
            if sample.drops_taps and not 0 <= i < extent:
                continue
            weight = _weight(kind, (i + 0.5 - centre) / spread)
            row[min(max(i - first, 0), count - 1)] += weight
            total += weight
        for k in range(count):
            weights[j, k] = row[k] / total
    return firsts, weights


@vectorised
def _blend_rows(
    sums: Memory, to: Value, source: Memory, starts: Memory, weights: Memory, taps: Value, count: Value
) -> None:
    """The weighted sum of runs of `count` elements, at least _LANES. The last vector overlaps, to stay within them."""
    for step in steps(count, _LANES):
        i, total = step.at_most(count - _LANES), Total(count, _LANES)
        for k in steps(taps):
            total.add(source.load(starts.load(k) + i, _LANES).to(np.float32) * weights.load(k))
        sums.store(to + i, total.value)


@inner
def _blend_strided(
    sums: np.ndarray,
    to: int,
    source: np.ndarray,
    starts: np.ndarray,
    weights: np.ndarray,
    taps: int,
    width: int,
    sample: Any,
) -> None:
    channels, strides = sample.source_extents[CHANNEL], sample.source_strides
    for i in range(width * channels):
        sums[uint64(to + i)] = 0
    for k in range(taps):
        for c in range(channels):
            at, step, weight = starts[k] + c * strides[CHANNEL], strides[WIDTH], weights[k]
            for x in range(width):
                sums[uint64(to + x * channels + c)] += weight * np.float32(source[uint64(at + x * step)])


@vectorised
def _blend_columns(
    lines: Memory,
    line_stride: Value,
    sums: Memory,
    stride: Value,
    firsts: Memory,
    weights: Memory,
    taps: Value,
    width: Value,
    channels: Value,
) -> None:
    """Filters _ROWS rows, which need room for _CHANNELS more elements than they have."""
    for group in steps(channels, _CHANNELS):
        c = ((channels - 1) & -_CHANNELS) - group  # from the last, which may reach into the next pixel's first
        for x in steps(width):
            first, total = firsts.load(x) + c, Total(width, _ROWS * _CHANNELS)
            for k in steps(taps):
                rows = [sums.load(first + k * channels + stride * row, _CHANNELS) for row in range(_ROWS)]
                total.add(joined(rows) * weights.load(x * taps + k))
            for row in range(_ROWS):
                lanes = range(row * _CHANNELS, (row + 1) * _CHANNELS)
                lines.store(line_stride * row + x * channels + c, total.value.pick(lanes))


@vectorised
def _write_line(target: Memory, to: Value, lines: Memory, at: Value, count: Value) -> None:
    """Rounds if the target holds bytes. Writes up to _LANES - 1 elements too many."""
    for i in steps(count, _LANES):
        values = lines.load(at + i, _LANES)
        if target.dtype == np.uint8:
            values = (values + 0.5).clip(0, 255).to(np.int32)
        target.store(to + i, values)


@native
def resample(source: np.ndarray, samples: np.ndarray, row: int, dtype: Any) -> np.ndarray:
    """The valid part of one sample, which is not empty, as flat FDHWC in uint8 or float32.

    The vertical pass comes first: it runs along whole rows, and when shrinking it leaves fewer for the slower one.
    """
    sample = samples[row]
    # np.int64, because Numba would compile _taps once more for each literal.
    z_firsts, z_weights = _taps(sample, np.int64(0))
    y_firsts, y_weights = _taps(sample, np.int64(1))
    x_firsts, x_weights = _taps(sample, np.int64(2))
    strides, channels = sample.source_strides, sample.source_extents[CHANNEL]
    depth, height, width, x_taps = len(z_firsts), len(y_firsts), len(x_firsts), x_weights.shape[1]
    left, right = min(x_firsts[0], x_firsts[-1]), max(x_firsts[0], x_firsts[-1]) + x_taps
    for x in range(width):
        x_firsts[x] = (x_firsts[x] - left) * channels
    count, length, rows = (right - left) * channels, width * channels, sample.extents[FRAME] * depth * height
    dense = strides[WIDTH] == channels and (strides[CHANNEL] == 1 or channels == 1) and count >= _LANES
    stride, line_stride, most_taps = count + _CHANNELS, length + _LANES, z_weights.shape[1] * y_weights.shape[1]
    sums, lines = np.zeros(_ROWS * stride, np.float32), np.zeros(_ROWS * line_stride, np.float32)
    starts, weights = np.empty(most_taps, np.int64), np.empty(most_taps, np.float32)
    target = np.empty(rows * length + _LANES, dtype)
    base, z, y = sample.source_offset + left * strides[WIDTH], 0, 0
    for done in range(0, rows, _ROWS):
        together = min(_ROWS, rows - done)
        for i in range(together):
            taps = np.int64(0)
            for dz in range(z_weights.shape[1]):
                for dy in range(y_weights.shape[1]):
                    starts[taps] = base + (z_firsts[z] + dz) * strides[1] + (y_firsts[y] + dy) * strides[2]
                    weights[taps] = z_weights[z, dz] * y_weights[y, dy]
                    taps += weights[taps] != 0
            if dense:
                _blend_rows(sums, i * stride, source, starts, weights, taps, count)
            else:
                _blend_strided(sums, i * stride, source, starts, weights, taps, right - left, sample)
            y += 1
            if y == height:
                y, z = 0, z + 1
            if z == depth:
                z, base = 0, base + strides[FRAME]
        _blend_columns(lines, line_stride, sums, stride, x_firsts, x_weights, x_taps, width, channels)
        for i in range(together):
            _write_line(target, (done + i) * length, lines, i * line_stride, length)
    return target[: rows * length]


@vectorised
def _look_up_run(
    target: Memory,
    to: Value,
    step: Value,
    source: Memory,
    at: Value,
    source_step: Value,
    lookups: Memory,
    table: Value,
    count: Value,
) -> None:
    """Unrolled, since an element takes no more instructions than a loop's own counting."""
    whole = count & -8
    for x in steps(whole, 8):
        values = [lookups.load(table + source.load(at + (x + i) * source_step)) for i in range(8)]
        for i, value in enumerate(values):
            target.store(to + (x + i) * step, value)
    for x in steps(count & 7):
        target.store(to + (whole + x) * step, lookups.load(table + source.load(at + (whole + x) * source_step)))


@vectorised
def _fill_run(target: Memory, to: Value, step: Value, lookups: Memory, entry: Value, count: Value) -> None:
    for x in steps(count):
        target.store(to + x * step, lookups.load(entry))


@inner
def _look_up(
    source: np.ndarray, base: np.int64, strides: Any, sample: Any, lookups: np.ndarray, row: int, target: np.ndarray
) -> None:
    """Write one sample. `base` and `strides` locate its valid part in `source`."""
    extents, to, begin, end = sample.extents, sample.target_strides, sample.valid_begin, sample.valid_end
    width, step, read_step = extents[WIDTH], to[WIDTH], strides[WIDTH]
    samples, channels, entries = lookups.shape
    for frame in range(extents[FRAME]):
        for z in range(extents[1]):
            for y in range(extents[2]):
                valid = begin[0] <= z < end[0] and begin[1] <= y < end[1]
                left, right = (begin[2], end[2]) if valid else (0, 0)
                read = base + frame * strides[FRAME] + (z - begin[0]) * strides[1] + (y - begin[1]) * strides[2]
                for c in range(extents[CHANNEL]):
                    at = sample.target_offset + frame * to[FRAME] + z * to[1] + y * to[2] + c * to[CHANNEL]
                    table = (min(row, samples - 1) * channels + min(c, channels - 1)) * entries
                    if c >= sample.source_extents[CHANNEL]:
                        _fill_run(target, at, step, lookups, table + _ADDED_CHANNEL, width)
                        continue
                    _fill_run(target, at, step, lookups, table + _FILL, left)
                    start = read + c * strides[CHANNEL]
                    _look_up_run(target, at + left * step, step, source, start, read_step, lookups, table, right - left)
                    _fill_run(target, at + right * step, step, lookups, table + _FILL, width - right)


@native
def gather_bytes(source: np.ndarray, samples: np.ndarray, lookups: np.ndarray, target: np.ndarray) -> None:
    for row in range(len(samples)):
        sample = samples[row]
        base, strides = sample.source_offset, np.empty(5, np.int64)
        for axis in range(5):
            strides[axis] = sample.source_strides[axis]
        for axis in range(3):
            base += (sample.start[axis] + sample.direction[axis] * sample.valid_begin[axis]) * strides[axis + 1]
            strides[axis + 1] *= sample.direction[axis]
        _look_up(source, base, strides, sample, lookups, row, target)


@native
def resample_bytes(source: np.ndarray, samples: np.ndarray, lookups: np.ndarray, target: np.ndarray) -> None:
    for row in range(len(samples)):
        sample = samples[row]
        strides = np.empty(5, np.int64)
        strides[CHANNEL], strides[WIDTH] = 1, sample.source_extents[CHANNEL]
        for axis in (2, 1, 0):
            strides[axis] = strides[axis + 1] * (sample.valid_end[axis] - sample.valid_begin[axis])
        is_empty = strides[FRAME] * sample.extents[FRAME] == 0
        resized = np.empty(0, np.uint8) if is_empty else resample(source, samples, row, np.uint8)
        _look_up(resized, np.int64(0), strides, sample, lookups, row, target)
