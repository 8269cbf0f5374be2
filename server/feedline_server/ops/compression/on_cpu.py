"""The encoder's steps in SIMD. The decoder's are those of decoders/jpeg/cpu."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import uint8

from feedline_server.native.primitives import copy_bytes, inner, native, pointer
from feedline_server.native.vectors import Memory, Value, joined, steps, vectorised
from feedline_server.ops.decoders.jpeg.cpu.colour import SLACK, to_rgb, upsample
from feedline_server.ops.decoders.jpeg.cpu.transform import ODD, PLACES, transform

_LANES = 16


@vectorised
def _to_ycbcr(planes: Memory, luma: Value, stride: Value, blue: Value, red: Value, rows: Memory, pitch: Value) -> None:
    """Two rows of pixels, `pitch` bytes apart, become two of Y and one each of Cb and Cr."""
    for x in steps(stride, _LANES):
        chroma = []
        for row in range(2):
            pixels = rows.load(pitch * row + x * 3, 3 * _LANES)
            r, g, b = (pixels.pick(range(c, 3 * _LANES, 3)).to(np.int32) for c in range(3))
            planes.store(luma + stride * row + x, (r * 19595 + g * 38470 + b * 7471 + (1 << 15)) >> 16)
            differences = b * 32768 - r * 11059 - g * 21709, r * 32768 - g * 27439 - b * 5329
            chroma.append([(difference + ((257 << 15) - 1)) >> 16 for difference in differences])
        for to, upper, lower in zip((blue, red), *chroma, strict=True):
            left, right = ((upper + lower).pick(range(side, _LANES, 2)) for side in range(2))
            planes.store(to + (x >> 1), (left + right + [1, 2] * (_LANES // 4)) >> 2)


def _pass(lines: Sequence[Value], shift: int) -> list[Value]:
    """Eight transforms side by side, from eight lines of samples to eight of frequencies."""
    sums, differences = [lines[i] + lines[7 - i] for i in range(4)], [lines[i] - lines[7 - i] for i in range(4)]
    outer, middle, wide, narrow = sums[0] + sums[3], sums[1] + sums[2], sums[0] - sums[3], sums[1] - sums[2]
    even = [(outer + middle) << 13, wide * 10703 + narrow * 4433, (outer - middle) << 13, wide * 4433 - narrow * 10704]
    odd = [differences[0] * a + differences[1] * b + differences[2] * c + differences[3] * d for a, b, c, d in ODD]
    return [(line + (1 << shift - 1)) >> shift for pair in zip(even, odd, strict=True) for line in pair]


def _columns(rows: Sequence[Value]) -> list[Value]:
    block = joined(rows)
    return [block.pick(range(x, 64, 8)).to(np.int32) for x in range(8)]


@vectorised
def _quantize(block: Memory, inverses: Memory, table: Value, plane: Memory, at: Value, stride: Value) -> None:
    """Leaves the coefficients where `transform` looks for them."""
    columns = [column - 128 for column in _columns([plane.load(at + stride * y, 8) for y in range(8)])]
    rows = _columns([line.to(np.int16) for line in _pass(columns, 11)])
    coefficients = joined(_pass(rows, 15))
    # Halves go away from 0. The quarter is more than the product's error, and less than the gap to any other quotient.
    sign = ((coefficients >> 31) | 1).to(np.float32)
    levels = (sign * 0.25 + coefficients) * inverses.load(table, 64) + sign * 0.5
    block.store(0, levels.to(np.int32).to(np.int16).pick(np.argsort(PLACES.ravel()).tolist()))


@inner
def _fill_tables(scales: np.ndarray, inverses: np.ndarray, tables: np.ndarray, percent: int) -> None:
    for table in range(2):
        for y in range(8):
            for x in range(8):
                step = min(max((tables[table, y, x] * percent + 50) // 100, 1), 255)
                # The forward transform leaves a factor of 8.
                scales[table, PLACES[y, x]], inverses[table, 8 * y + x] = step, 1 / (8 * step)


@inner
def _split(planes: np.ndarray, rows: np.ndarray, source: int, height: int, width: int, top: int, ends: Any) -> None:
    """16 rows from `top` on. Beyond the picture, its last pixels and its last row of chroma repeat."""
    stride, blue, red = ends
    first, start = np.int64(rows.ctypes.data), np.int64(planes.ctypes.data)
    for y in range(top, top + 16, 2):
        luma, chroma = y * stride, y // 2 * (stride // 2)
        if y < height:
            for row in range(2):
                to = first + row * 3 * stride
                copy_bytes(to, source + min(y + row, height - 1) * 3 * width, 3 * width)
                line = pointer(to, uint8)
                for i in range(3 * width, 3 * stride):
                    line[i] = line[i - 3]
            _to_ycbcr(planes, luma, stride, blue + chroma, red + chroma, rows, 3 * stride)
            continue
        for to in (luma, luma + stride):
            copy_bytes(start + to, start + to - stride, stride)
        for to in (blue + chroma, red + chroma):
            copy_bytes(start + to, start + to - stride // 2, stride // 2)


@native
def distort(pieces: np.ndarray, tables: np.ndarray, most_room: int, most_width: int) -> None:
    longest = most_width + 2 * SLACK
    # Behind the planes, a row of Cb and one of Cr at full width.
    planes, rows = np.empty(most_room + 2 * longest, np.uint8), np.empty(6 * longest, np.uint8)
    block, sums = np.empty(64, np.int16), np.empty(longest, np.int16)
    scales, inverses = np.empty((2, 64), np.int16), np.empty((2, 64), np.float32)
    for piece in pieces:
        _fill_tables(scales, inverses, tables, piece.percent)
        height, width = piece.height, piece.width
        stride, padded = (width + 15) // 16 * 16, (height + 15) // 16 * 16
        blue, red, half = padded * stride, padded * stride * 5 // 4, stride // 2
        for start in range(0, piece.planes * height * width * 3, height * width * 3):
            for top in range(0, height, 16):
                _split(planes, rows, piece.source + start, height, width, top, (stride, blue, red))
                for band in range(4):  # two of Y, Cb and Cr
                    table, pitch = 64 * (band // 2), stride >> band // 2
                    first = (top + 8 * band) * stride if band < 2 else (blue if band == 2 else red) + top // 2 * half
                    for at in range(first, first + pitch, 8):
                        _quantize(block, inverses, table, planes, at, pitch)
                        transform(block, 0, scales, table, planes, at, pitch)
            for y in range(height):
                near, far = y // 2, min(max(y // 2 + 2 * (y % 2) - 1, 0), (height - 1) // 2)
                for to, at in ((most_room, blue), (most_room + longest, red)):
                    if width > 4:
                        upsample(planes, to, at + near * half, at + far * half, (width + 1) // 2, 2, 2, y % 2, sums)
                    else:  # libjpeg does not smooth so few samples
                        for x in range(width):
                            planes[to + x] = planes[at + near * half + x // 2]
                to_rgb(rows, planes, y * stride, most_room, most_room + longest, width)
                copy_bytes(piece.target + start + y * 3 * width, np.int64(rows.ctypes.data), 3 * width)
