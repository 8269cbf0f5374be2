"""The power of the Fourier transforms of a signal's frames, on the CPU. fourier.cu does the same sums on a GPU.

A transform is Stockham's, with a pass for each factor of its size, so a large prime factor is slow. A real frame
of even size is taken as half as many complex points, whose spectrum is then untangled.
Here each lane of a vector holds another frame, so no step shuffles. A buffer's rows are such vectors: a point's real
part, then its imaginary part.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import float32

from feedline_server.native.primitives import copy_bytes, inner, native, pointer
from feedline_server.native.vectors import Memory, Total, Value, steps, vectorised
from feedline_server.ops.common.borders import fold

_LANES = 8

_Complex = tuple[Value, Value]


@dataclass(frozen=True)
class Transform:
    size: int

    @property
    def points(self) -> int:
        return self.size if self.size % 2 else self.size // 2

    @property
    def bins(self) -> int:
        return self.size // 2 + 1

    @property
    def cpu_bytes(self) -> int:
        """What its tables take, and a thread's buffers."""
        return 8 * self.size + 16 * _LANES * self.points

    @functools.cached_property
    def turns(self) -> np.ndarray:
        """The roots of unity, clockwise, as pairs of float32."""
        return np.exp(-2j * np.pi * np.arange(self.size) / self.size).astype(np.complex64).view(np.float32)

    @functools.cached_property
    def radices(self) -> np.ndarray:
        found, rest = [], self.points
        for radix in (4, *range(2, int(rest**0.5) + 2)):
            while rest % radix == 0:
                found.append(radix)
                rest //= radix
        return np.array(found + [rest] * (rest > 1), np.int64)


def _point(buffer: Memory, index: Value) -> _Complex:
    return buffer.load(index * (2 * _LANES), _LANES), buffer.load(index * (2 * _LANES) + _LANES, _LANES)


def _put(buffer: Memory, index: Value, point: _Complex) -> None:
    buffer.store(index * (2 * _LANES), point[0])
    buffer.store(index * (2 * _LANES) + _LANES, point[1])


def _turned(point: _Complex, turns: Memory, turn: Value) -> _Complex:
    cosine, sine = turns.load(turn * 2), turns.load(turn * 2 + 1)
    return point[0] * cosine - point[1] * sine, point[0] * sine + point[1] * cosine


def _sum_and_difference(one: _Complex, other: _Complex) -> tuple[_Complex, _Complex]:
    return (one[0] + other[0], one[1] + other[1]), (one[0] - other[0], one[1] - other[1])


@vectorised
def _four_points(
    source: Memory, first: Value, apart: Value, target: Memory, place: Value, done: Value, turns: Memory, turn: Value
) -> None:
    b, c, d = (_turned(_point(source, first + apart * i), turns, turn * i) for i in (1, 2, 3))
    (even, even_rest), (odd, odd_rest) = _sum_and_difference(_point(source, first), c), _sum_and_difference(b, d)
    zeroth, second = _sum_and_difference(even, odd)
    one = even_rest[0] + odd_rest[1], even_rest[1] - odd_rest[0]
    third = even_rest[0] - odd_rest[1], even_rest[1] + odd_rest[0]
    for i, point in enumerate((zeroth, one, second, third)):
        _put(target, place + done * i, point)


@vectorised
def _two_points(
    source: Memory, first: Value, apart: Value, target: Memory, place: Value, done: Value, turns: Memory, turn: Value
) -> None:
    other = _turned(_point(source, first + apart), turns, turn)
    for i, point in enumerate(_sum_and_difference(_point(source, first), other)):
        _put(target, place + done * i, point)


@vectorised
def _one_point(
    source: Memory, first: Value, apart: Value, target: Memory, place: Value, radix: Value, turns: Memory, own: Memory
) -> None:
    """`own` holds the turn of each term."""
    totals = Total(first, _LANES), Total(first, _LANES)
    for i in steps(radix):
        for total, term in zip(totals, _turned(_point(source, first + apart * i), turns, own.load(i)), strict=True):
            total.add(term)
    _put(target, place, (totals[0].value, totals[1].value))


@vectorised
def _untangled_power(source: Memory, index: Value, mirror: Value, turns: Memory, target: Memory, bin: Value) -> None:
    a, b = _point(source, index), _point(source, mirror)
    odd = _turned((a[1] + b[1], b[0] - a[0]), turns, bin)
    real, imaginary = (a[0] + b[0] + odd[0]) * 0.5, (a[1] - b[1] + odd[1]) * 0.5
    target.store(bin * _LANES, real * real + imaginary * imaginary)


@vectorised
def _power(source: Memory, target: Memory, bin: Value) -> None:
    real, imaginary = _point(source, bin)
    target.store(bin * _LANES, real * real + imaginary * imaginary)


@inner
def _one_pass(source: Any, target: Any, points: int, radix: int, done: int, turns: Any, own: Any) -> None:
    """From transforms of `done` points to those of `radix` times as many."""
    size, apart = len(turns) // 2, points // radix
    unit, groups = size // (done * radix), apart // done
    if radix == 4:
        for k in range(done):
            for group in range(groups):
                _four_points(source, group * done + k, apart, target, group * done * 4 + k, done, turns, k * unit)
    elif radix == 2:
        for k in range(done):
            for group in range(groups):
                _two_points(source, group * done + k, apart, target, group * done * 2 + k, done, turns, k * unit)
    else:
        for k in range(done * radix):
            turn, first = 0, k % done
            for i in range(radix):
                own[i] = turn
                turn += k * unit
                turn -= size if turn >= size else 0
            for group in range(groups):
                _one_point(source, group * done + first, apart, target, group * done * radix + k, radix, turns, own)


@inner
def _load_frame(address: int, length: int, start: int, border: int, window: Any, lane: int, pitch: int) -> None:
    signal, weights, target = pointer(address, float32), pointer(window.ctypes.data, float32), pointer(lane, float32)
    if start >= 0 and start + len(window) <= length:
        for i in range(len(window)):
            target[i * pitch] = signal[start + i] * weights[i]
    else:
        for i in range(len(window)):
            place = fold(border, start + i, length)
            target[i * pitch] = float32(0) if place < 0 else signal[place] * weights[i]


@native
def transform_frames(
    samples: np.ndarray, window: np.ndarray, framing: tuple[int, ...], root: bool, tables: tuple[np.ndarray, ...]
) -> None:
    """`samples` is the table that the GPU's kernel takes too. A frame starts `lead` before a multiple of `step`."""
    step, lead, border = framing
    turns, radices = tables
    size = len(turns) // 2
    points, pitch, bins = size if size % 2 else size // 2, (1 + size % 2) * _LANES, size // 2 + 1
    here, there = np.empty(2 * points * _LANES, np.float32), np.empty(2 * points * _LANES, np.float32)
    own = np.empty(radices[-1] if len(radices) else 0, np.int64)
    for row in range(len(samples)):
        sample = samples[row]
        for first in range(0, sample.frames, _LANES):
            lanes = min(_LANES, sample.frames - first)
            for i in range(len(here)):
                here[i] = 0
            for lane in range(lanes):
                start = (first + lane) * step - lead
                _load_frame(sample.source, sample.length, start, border, window, here.ctypes.data + 4 * lane, pitch)
            done = 1
            for radix in radices:
                _one_pass(here, there, points, radix, done, turns, own)
                here, there, done = there, here, done * radix
            for bin in range(bins):
                if size % 2:
                    _power(here, there, bin)
                else:
                    _untangled_power(here, bin if bin < points else 0, points - bin if bin else 0, turns, there, bin)
            if root:
                for i in range(bins * _LANES):
                    there[i] = np.sqrt(there[i])
            address = sample.target + 4 * first * sample.frame_stride
            if lanes == _LANES and sample.frame_stride == 1:
                powers = there.ctypes.data
                for bin in range(bins):
                    copy_bytes(address + 4 * bin * sample.bin_stride, powers + 4 * _LANES * bin, 4 * _LANES)
                continue
            target = pointer(address, float32)
            for lane in range(lanes):
                for bin in range(bins):
                    target[lane * sample.frame_stride + bin * sample.bin_stride] = there[bin * _LANES + lane]
