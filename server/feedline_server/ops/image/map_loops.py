"""Native loops that carry out a Mapping on the CPU, without the GIL.

No fast-math: the order of every sum is fixed, so all CPU workers give the same bytes. Hot loops index
with unsigned integers, which spares Numba's check for negative indices and lets them vectorise.
"""

import math
from typing import Any

import numpy as np
from numba import njit, uint64

from feedline_server.ops.image.mapping import CHANNEL, CUBIC, FRAME, GAUSSIAN, LANCZOS, NEAREST, WIDTH

_native = njit(cache=True, nogil=True, error_model="numpy")
_FILL, _ADDED_CHANNEL = 256, 257


@_native
def _weight(kind: int, t: float) -> float:
    t = abs(t)
    if kind == CUBIC:
        return (1.5 * t - 2.5) * t * t + 1 if t < 1 else ((-0.5 * t + 2.5) * t - 4) * t + 2
    if kind == LANCZOS:
        return 3 * math.sin(math.pi * t) * math.sin(math.pi * t / 3) / (math.pi * t) ** 2 if t > 1e-6 else 1.0
    if kind == GAUSSIAN:
        return math.exp(-4 * t * t)
    return 1 - t


@_native
def _taps(sample: Any, axis: np.int64) -> tuple[np.ndarray, np.ndarray]:
    """For each valid output index along D, H or W: the first source index, and the weights from there on.

    Taps beyond an edge are added to the edge's, so the loops that use these need no clamping.
    """
    kind, spread, extent = sample.filter[axis], sample.spread[axis], sample.source_extents[axis + 1]
    # A little short, so that rounding does not decide on a tap at the very edge, where the Gaussian is not 0.
    support = spread * (2 if kind == CUBIC else 3 if kind == LANCZOS else 1) - 1e-7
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
            weight = _weight(kind, (i + 0.5 - centre) / spread)
            row[min(max(i - first, 0), count - 1)] += weight
            total += weight
        for k in range(count):
            weights[j, k] = row[k] / total
    return firsts, weights


@_native
def _add_row(sums: np.ndarray, source: np.ndarray, at: int, weight: np.float32, sample: Any) -> None:
    """Add a weighted run of a source row to `sums`, which is interleaved."""
    channels = sample.source_extents[CHANNEL]
    pixel_stride, channel_stride = sample.source_strides[WIDTH], sample.source_strides[CHANNEL]
    if pixel_stride == channels and (channel_stride == 1 or channels == 1):
        run = source[at : at + len(sums)]
        for i in range(uint64(len(sums))):
            sums[i] += weight * np.float32(run[i])
    else:
        for c in range(channels):
            for x in range(len(sums) // channels):
                value = source[uint64(at + x * pixel_stride + c * channel_stride)]
                sums[uint64(x * channels + c)] += weight * np.float32(value)


@_native
def _filter_row(line: np.ndarray, sums: np.ndarray, firsts: np.ndarray, weights: np.ndarray, channels: int) -> None:
    zero, taps = np.float32(0), uint64(weights.shape[1])
    if channels == 3:
        for x in range(uint64(len(firsts))):
            at, red, green, blue = uint64(firsts[x] * 3), zero, zero, zero
            for k in range(taps):
                weight = weights[x, k]
                red += weight * sums[at]
                green += weight * sums[at + uint64(1)]
                blue += weight * sums[at + uint64(2)]
                at += uint64(3)
            at = x * uint64(3)
            line[at], line[at + uint64(1)], line[at + uint64(2)] = red, green, blue
        return
    for x in range(len(firsts)):
        for c in range(channels):
            total = zero
            for k in range(weights.shape[1]):
                total += weights[x, k] * sums[uint64((firsts[x] + k) * channels + c)]
            line[uint64(x * channels + c)] = total


@_native
def resample(source: np.ndarray, samples: np.ndarray, row: int, target: np.ndarray, to_bytes: bool) -> None:
    """Fill `target` (FDHWC, flat, not empty) with the valid part of one sample.

    The vertical pass comes first: it runs along whole rows, so it vectorises, and when shrinking it
    leaves fewer rows for the horizontal pass, which does not.
    """
    sample = samples[row]
    # np.int64, because Numba would compile _taps once more for each literal.
    z_firsts, z_weights = _taps(sample, np.int64(0))
    y_firsts, y_weights = _taps(sample, np.int64(1))
    x_firsts, x_weights = _taps(sample, np.int64(2))
    strides, channels = sample.source_strides, sample.source_extents[CHANNEL]
    left, right = min(x_firsts[0], x_firsts[-1]), max(x_firsts[0], x_firsts[-1]) + x_weights.shape[1]
    for x in range(len(x_firsts)):
        x_firsts[x] -= left
    sums, line = np.empty((right - left) * channels, np.float32), np.empty(len(x_firsts) * channels, np.float32)
    done = 0
    for frame in range(sample.extents[FRAME]):
        base = sample.source_offset + frame * strides[FRAME] + left * strides[WIDTH]
        for z in range(len(z_firsts)):
            for y in range(len(y_firsts)):
                sums.fill(0)
                for dz in range(z_weights.shape[1]):
                    for dy in range(y_weights.shape[1]):
                        weight = z_weights[z, dz] * y_weights[y, dy]
                        if weight != 0:
                            at = base + (z_firsts[z] + dz) * strides[1] + (y_firsts[y] + dy) * strides[2]
                            _add_row(sums, source, at, weight, sample)
                _filter_row(line, sums, x_firsts, x_weights, channels)
                out = target[done : done + len(line)]
                done += len(line)
                if to_bytes:
                    for i in range(uint64(len(line))):
                        out[i] = np.int32(min(max(line[i] + np.float32(0.5), np.float32(0)), np.float32(255)))
                else:
                    for i in range(uint64(len(line))):
                        out[i] = line[i]


@_native
def _look_up(
    source: np.ndarray, base: np.int64, strides: Any, sample: Any, lookup: np.ndarray, target: np.ndarray
) -> None:
    """Write one sample. `base` and `strides` locate its valid part in `source`."""
    extents, to, begin, end = sample.extents, sample.target_strides, sample.valid_begin, sample.valid_end
    for frame in range(extents[FRAME]):
        for z in range(extents[1]):
            for y in range(extents[2]):
                valid = begin[0] <= z < end[0] and begin[1] <= y < end[1]
                left, right = (begin[2], end[2]) if valid else (0, 0)
                row = base + frame * strides[FRAME] + (z - begin[0]) * strides[1] + (y - begin[1]) * strides[2]
                for c in range(extents[CHANNEL]):
                    at = sample.target_offset + frame * to[FRAME] + z * to[1] + y * to[2] + c * to[CHANNEL]
                    step, table = to[WIDTH], lookup[min(c, len(lookup) - 1)]
                    if c >= sample.source_extents[CHANNEL]:
                        for x in range(extents[WIDTH]):
                            target[uint64(at + x * step)] = table[_ADDED_CHANNEL]
                        continue
                    for x in range(left):
                        target[uint64(at + x * step)] = table[_FILL]
                    read, read_step = row + c * strides[CHANNEL], strides[WIDTH]
                    for x in range(left, right):
                        target[uint64(at + x * step)] = table[source[uint64(read)]]
                        read += read_step
                    for x in range(right, extents[WIDTH]):
                        target[uint64(at + x * step)] = table[_FILL]


@_native
def gather_bytes(source: np.ndarray, samples: np.ndarray, lookups: np.ndarray, target: np.ndarray) -> None:
    for row in range(len(samples)):
        sample = samples[row]
        base, strides = sample.source_offset, np.empty(5, np.int64)
        for axis in range(5):
            strides[axis] = sample.source_strides[axis]
        for axis in range(3):
            base += (sample.start[axis] + sample.direction[axis] * sample.valid_begin[axis]) * strides[axis + 1]
            strides[axis + 1] *= sample.direction[axis]
        _look_up(source, base, strides, sample, lookups[min(row, len(lookups) - 1)], target)


@_native
def resample_bytes(source: np.ndarray, samples: np.ndarray, lookups: np.ndarray, target: np.ndarray) -> None:
    for row in range(len(samples)):
        sample = samples[row]
        strides = np.empty(5, np.int64)
        strides[CHANNEL], strides[WIDTH] = 1, sample.source_extents[CHANNEL]
        for axis in (2, 1, 0):
            strides[axis] = strides[axis + 1] * (sample.valid_end[axis] - sample.valid_begin[axis])
        resized = np.empty(strides[FRAME] * sample.extents[FRAME], np.uint8)
        if len(resized):
            resample(source, samples, row, resized, True)
        _look_up(resized, np.int64(0), strides, sample, lookups[min(row, len(lookups) - 1)], target)
