"""Resampling by a windowed sinc, on the CPU. sinc.cu is the same on a GPU.

Result `t` lies at `t * step` in the input. Its weights are interpolated between two phases of a table. DALI's table,
which has a Hann window, is the same at every step. A signal whose rate falls gets its own instead: a low-pass filter,
stretched by the step so that it cuts off at half of the new rate.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import carray, float32

from feedline_server.graph.declaration import Arg
from feedline_server.native.compiling import jitable
from feedline_server.native.primitives import inner, native, pointer
from feedline_server.native.vectors import Memory, Total, Value, steps, vectorised

PHASES = 32  # the table's points between two values of the input
LOW_PASS_POINTS = 512  # in each lobe
# A filter that is stretched further changes slowly, and needs fewer phases. This many a lobe keep it in the cache.
LOBE_PHASES = 128
# Longer than any signal, and short enough that no product with it is infinite.
LONGEST_STEP = 2.0**48
_LANES = 16
_TOGETHER = 8
# Results whose places are worked out in one loop, which is vectorised.
_CHUNK = 256

QUALITY = Arg(
    "float", "From 0 to 100. The filter has 3 lobes a side at 0, 16 at 50 and 64 at 100.", 50.0, minimum=0, maximum=100
)
ANTIALIAS = Arg(
    "bool",
    "When the rate falls, remove the frequencies that the new rate cannot hold. Without this they fold into those "
    "that it can, as in DALI.",
    True,
)


class Filters(NamedTuple):
    table: np.ndarray  # for each phase, the taps' weights and then their slopes
    low_pass: np.ndarray  # from its middle outwards, and then a zero
    antialias: bool
    silence: float  # what the low-pass filter finds beyond a signal's ends. For DALI's that is always 0


def filters_for(quality: float, antialias: bool, silence: float = 0.0) -> Filters:
    lobes = int(0.007 * quality**2 - 0.09 * quality + 3.5)
    return Filters(_table(lobes), _low_pass(lobes), antialias, silence)


@functools.cache
def _low_pass(lobes: int) -> np.ndarray:
    """A sinc under a Kaiser window. More lobes go partly to a narrower transition and partly to a deeper stop band."""
    side = lobes * LOW_PASS_POINTS
    weights = np.sinc(np.arange(-side, side + 1) / LOW_PASS_POINTS) * np.kaiser(2 * side + 1, 1.5 * lobes**0.5)
    weights *= LOW_PASS_POINTS / weights.sum()
    return np.append(weights[side:-1], [0, 0]).astype(np.float32)


@functools.cache
def _table(lobes: int) -> np.ndarray:
    """The middle tap is the first not before the result."""
    taps = -(-2 * lobes // _LANES) * _LANES
    points = (np.arange(taps) - taps // 2) * PHASES + np.arange(PHASES + 1)[:, None]
    envelope = 0.5 + 0.5 * np.cos(2 * np.pi * points / (2 * lobes * PHASES + 1))
    # Exact zeros at the sinc's own, so that an unchanged rate changes nothing.
    is_zero = (np.abs(points) > lobes * PHASES) | ((points % PHASES == 0) & (points != 0))
    weights = np.where(is_zero, 0, np.sinc(points / PHASES) * envelope)
    table = _empty_table(PHASES, taps)
    table[:, 0], table[:, 1] = weights[:-1], np.diff(weights, axis=0)
    return table


@jitable()
def _empty_table(phases: int, taps: int) -> Any:
    """Aligned, so that no load takes two lines of the cache."""
    memory = np.empty(2 * phases * taps + _LANES, np.float32)
    first = -np.int64(memory.ctypes.data) // 4 % _LANES
    return memory[first : first + 2 * phases * taps].reshape(phases, 2, taps)


@inner
def _stretched_table(low_pass: Any, step: float, length: int) -> Any:
    """Without the taps that no value of the signal can meet, so that its length bounds the work at any step."""
    end = len(low_pass) - 2
    reach = int(min(np.ceil(end / LOW_PASS_POINTS * step), length + 1))
    phases, taps = int(min(np.ceil(LOBE_PHASES / step), PHASES)), -(-2 * reach // _LANES) * _LANES
    table, pitch, gain = _empty_table(phases, taps), LOW_PASS_POINTS / step, 1 / step
    for phase in range(phases + 1):
        shift = phase / phases - taps // 2
        for tap in range(taps):
            place = min(abs(tap + shift) * pitch, end)
            point = int(place)
            weight = (low_pass[point] + (low_pass[point + 1] - low_pass[point]) * (place - point)) * gain
            if phase < phases:
                table[phase, 0, tap] = weight
            if phase > 0:
                table[phase - 1, 1, tap] = weight - table[phase - 1, 0, tap]
    return table


@vectorised
def _weigh(
    signal: Memory, firsts: Memory, rows: Memory, shares: Memory, table: Memory, taps: Value, out: Memory, t: Value
) -> None:
    """_TOGETHER results from `t` on, which share the shuffles that add up their lanes."""
    totals = [Total(t, _LANES) for _ in range(_TOGETHER)]
    for tap in steps(taps, _LANES):
        for i, total in enumerate(totals):
            row = tap + rows.load(t + i)
            weights = table.load(row, _LANES) + table.load(row + taps, _LANES) * shares.load(t + i)
            total.add(weights * signal.load(tap + firsts.load(t + i), _LANES))
    sums = [total.value for total in totals]
    while len(sums) > 1 or sums[0].lanes > _TOGETHER:
        pairs = zip(sums[::2], sums[1::2], strict=True) if len(sums) > 1 else [(sums[0], None)]
        lanes = sums[0].lanes * min(len(sums), 2)
        sums = [one.pick(range(0, lanes, 2), other) + one.pick(range(1, lanes, 2), other) for one, other in pairs]
    out.store(t, sums[0])


@inner
def resample(source: Any, channels: int, step: float, filters: Filters, target: Any) -> None:
    """Both signals are flat, with their channels interleaved."""
    length, count, step = len(source) // channels, len(target) // channels, min(step, LONGEST_STEP)
    table, silence = filters.table, float32(0)
    if filters.antialias and step > 1:
        table, silence = _stretched_table(filters.low_pass, step, length), float32(filters.silence)
    phases, _, taps = table.shape
    padded = np.empty(length + taps, np.float32)
    middle, values = pointer(padded.ctypes.data + 2 * taps, float32), pointer(source.ctypes.data, float32)
    for i in range(taps // 2):
        padded[i] = middle[length + i] = 0
    firsts, rows = np.empty(_CHUNK, np.int64), np.empty(_CHUNK, np.int64)
    shares, results = np.empty(_CHUNK, np.float32), np.empty(_CHUNK, np.float32)
    for channel in range(channels):
        for i in range(length):
            middle[i] = values[i * channels + channel] - silence
        for start in range(0, count, _CHUNK):
            for t in range(_CHUNK):
                place = min((start + t) * step, length)
                first = np.ceil(place)
                fine = (first - place) * phases
                phase = min(int(fine), phases - 1)
                firsts[t], rows[t], shares[t] = int(first), phase * 2 * taps, fine - phase
            for t in range(0, min(_CHUNK, count - start), _TOGETHER):
                _weigh(padded, firsts, rows, shares, table, taps, results, t)
            out = pointer(target.ctypes.data + 4 * (start * channels + channel), float32)
            for t in range(min(_CHUNK, count - start)):
                out[t * channels] = results[t] + silence


@native
def resample_run(samples: np.ndarray, filters: Filters) -> None:
    for sample in samples:
        if sample.count:
            signal = carray(pointer(sample.source, float32), sample.length * sample.channels)
            target = carray(pointer(sample.target, float32), sample.count)
            resample(signal, sample.channels, sample.step, filters, target)
