"""Native loops that carry out a Mapping on the CPU, without the GIL.

No fast-math: the order of every sum is fixed, so all CPU workers give the same bytes.
"""

import itertools
import math
from typing import Any

import numpy as np

from feedline_server.native.primitives import inner, native
from feedline_server.native.vectors import Memory, Total, Value, interleaved, joined, steps, vectorised
from feedline_server.ops.image.mapping import (
    CHANNEL,
    CUBIC,
    FRAME,
    GAUSSIAN,
    HEIGHT,
    LANCZOS,
    NEAREST,
    WIDTH,
    support_of,
)

_FILL, _ADDED_CHANNEL = 256, 257
# A band is so many rows, interleaved element by element. They share the weights of the horizontal pass, for which one
# load then gives a tap of all of them in _CHANNELS channels.
_ROWS, _CHANNELS = 4, 4
_LANES = 32
_PIXELS = 4  # summed at once where they are not side by side
_WRITTEN = 16  # the elements of a row that are stored at once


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
    sums: Memory, source: Memory, starts: Memory, weights: Memory, bounds: Memory, count: Value, ahead: Value
) -> None:
    """A band's weighted sums of runs of `count` elements, at least _LANES. The last vector overlaps to stay in them.

    A row's taps lie between two of `bounds`. The next band's source lies `ahead`, and is prefetched, since the CPU does
    not see a stream in short pieces of many rows.
    """
    taps = [bounds.load(row) for row in range(_ROWS + 1)]
    for step in steps(count, _LANES):
        i, totals = step.at_most(count - _LANES), []
        for first, end in itertools.pairwise(taps):
            total = Total(count, _LANES)
            for k in steps(end - first):
                at = starts.load(first + k) + i
                source.prefetch(at + ahead)
                total.add(source.load(at, _LANES).to(np.float32) * weights.load(first + k))
            totals.append(total.value)
        sums.store(i * _ROWS, interleaved(totals))


@vectorised
def _blend_strided(
    sums: Memory,
    source: Memory,
    starts: Memory,
    weights: Memory,
    bounds: Memory,
    strides: Memory,
    width: Value,
    channels: Value,
) -> None:
    """The same sums, for rows whose elements are not side by side."""
    step, channel_step = strides.load(WIDTH), strides.load(CHANNEL)
    for row in steps(width.like(_ROWS)):
        first, end = bounds.load(row), bounds.load(row + 1)
        for c in steps(channels):
            for x in steps(width, _PIXELS):
                # The last pixel stands in for any beyond it.
                columns = [(x + i).at_most(width - 1) for i in range(_PIXELS)]
                total = Total(width, _PIXELS)
                for k in steps(end - first):
                    at, weight = starts.load(first + k) + c * channel_step, weights.load(first + k)
                    values = joined([source.load(at + column * step, 1) for column in columns])
                    total.add(values.to(np.float32) * weight)
                for i, column in enumerate(columns):
                    sums.store((column * channels + c) * _ROWS + row, total.value.pick([i]))


@vectorised
def _blend_columns(
    band: Memory, sums: Memory, firsts: Memory, weights: Memory, taps: Value, width: Value, channels: Value
) -> None:
    """Both bands need room for _CHANNELS more elements than they have."""
    for group in steps(channels, _CHANNELS):
        c = ((channels - 1) & -_CHANNELS) - group  # from the last, which may reach into the next pixel's first
        for x in steps(width):
            first, total = firsts.load(x) + c, Total(width, _ROWS * _CHANNELS)
            for k in steps(taps):
                total.add(sums.load((first + k * channels) * _ROWS, _ROWS * _CHANNELS) * weights.load(x * taps + k))
            band.store((x * channels + c) * _ROWS, total.value)


@vectorised
def _write_rows(target: Memory, to: Value, band: Memory, stride: Value) -> None:
    """Rounds if the target holds bytes. `stride` is a multiple of _WRITTEN."""
    for i in steps(stride, _WRITTEN):
        values = band.load(i * _ROWS, _WRITTEN * _ROWS)
        if target.dtype == np.uint8:
            values = (values + 0.5).clip(0, 255).to(np.int32).to(np.uint8)
        for row in range(_ROWS):
            target.store(to + stride * row + i, values.pick(range(row, values.lanes, _ROWS)))


@native
def resample(source: np.ndarray, samples: np.ndarray, row: int, dtype: Any) -> np.ndarray:
    """The valid part of one sample, which is not empty, as FDH by WC in uint8 or float32. Both axes have a margin.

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
    stride, most_taps = length + -length % _WRITTEN, z_weights.shape[1] * y_weights.shape[1]
    sums = np.zeros(_ROWS * (count + _CHANNELS), np.float32)
    band = np.zeros(_ROWS * (stride + _CHANNELS), np.float32)
    starts, weights = np.empty(_ROWS * most_taps, np.int64), np.empty(_ROWS * most_taps, np.float32)
    bounds, target = np.empty(_ROWS + 1, np.int64), np.empty((rows + -rows % _ROWS, stride), dtype)
    ahead = int(sample.step[1] * _ROWS) * sample.direction[1] * strides[HEIGHT]
    base, z, y = sample.source_offset + left * strides[WIDTH], 0, 0
    for done in range(0, rows, _ROWS):
        taps = bounds[0] = 0
        for i in range(_ROWS):
            for dz in range(z_weights.shape[1] if done + i < rows else 0):
                for dy in range(y_weights.shape[1]):
                    starts[taps] = base + (z_firsts[z] + dz) * strides[1] + (y_firsts[y] + dy) * strides[2]
                    weights[taps] = z_weights[z, dz] * y_weights[y, dy]
                    taps += weights[taps] != 0
            bounds[i + 1] = taps
            y += 1
            if y == height:
                y, z = 0, z + 1
            if z == depth:
                z, base = 0, base + strides[FRAME]
        if dense:
            _blend_rows(sums, source, starts, weights, bounds, count, ahead)
        else:
            _blend_strided(sums, source, starts, weights, bounds, strides, right - left, channels)
        _blend_columns(band, sums, x_firsts, x_weights, x_taps, width, channels)
        _write_rows(target, done * stride, band, stride)
    return target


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
                    if step == 1:  # as a constant it frees the registers that the addresses need
                        _look_up_run(target, at + left, 1, source, start, read_step, lookups, table, right - left)
                    else:
                        _look_up_run(
                            target, at + left * step, step, source, start, read_step, lookups, table, right - left
                        )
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
        count = sample.extents[FRAME] * sample.source_extents[CHANNEL]
        for axis in range(3):
            count *= sample.valid_end[axis] - sample.valid_begin[axis]
        resized = resample(source, samples, row, np.uint8) if count else np.empty((0, 0), np.uint8)
        strides = np.empty(5, np.int64)
        strides[CHANNEL], strides[WIDTH], strides[HEIGHT] = 1, sample.source_extents[CHANNEL], resized.shape[1]
        for axis in (1, 0):
            strides[axis] = strides[axis + 1] * (sample.valid_end[axis] - sample.valid_begin[axis])
        _look_up(resized, np.int64(0), strides, sample, lookups, row, target)
