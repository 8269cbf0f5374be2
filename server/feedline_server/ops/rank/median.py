"""experimental.median_blur

Values are compared as keys: signed integers in the same order, which also give NaN a place. The median of 3x3 follows
from its sorted columns. Any other is found a bit at a time, by counting the keys below a guess.
"""

from collections.abc import Sequence

import numpy as np

from feedline_server.graph.context import PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, operator
from feedline_server.graph.kernel import Kernel, Stream
from feedline_server.graph.ragged import DeviceRagged, Ragged
from feedline_server.native.primitives import copy_bytes, native
from feedline_server.native.vectors import Memory, Total, Value, steps, vectorised
from feedline_server.ops.common.axes import shown
from feedline_server.ops.common.borders import CLAMP, fill_margins
from feedline_server.ops.common.images import THREADS, WALK, grid_over
from feedline_server.ops.common.pieces import Pieces
from feedline_server.ops.rank.base import RankFilter

# So that a row's count fits 7 bits, and a window's 15.
_LONGEST = 127
_VECTOR_BYTES = 128


@operator("experimental.median_blur")
class MedianBlur(RankFilter):
    """Replace each value by the median of its channel in a window around it. Beyond an edge, its pixels repeat."""

    window_size: PerSample = Arg(
        "int", "The width and the height, both odd.", [3, 3], many=True, per_sample=True, minimum=1, maximum=_LONGEST
    )

    def pairs(self) -> list[PerSample]:
        return [self.window_size]

    def reach(self, sides: np.ndarray, *pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size = np.trunc(pairs[0])
        refuse_rows(size % 2 == 0, lambda row: f"'window_size' is {shown(size[row])}, but both sides must be odd.")
        return size // 2, size // 2

    def cpu(self, params: Pieces, inputs: Sequence[Ragged], out: Ragged) -> None:
        _medians(params.placed(inputs[0], out), np.empty(0, _bits(out.dtype)))

    def gpu(self, stream: Stream, params: Pieces, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        if len(table := params.placed(inputs[0], out)):
            kernel = Kernel.of("rank/median.cu", "median", Piece=table.dtype, Bits=_bits(out.dtype), **WALK)
            stream.launch(kernel, grid_over(table, table["width"] * table["channels"]), THREADS, [stream.upload(table)])


def _bits(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"i{dtype.itemsize}")


def _lanes(memory: Memory) -> int:
    return _VECTOR_BYTES // memory.dtype.itemsize


@vectorised
def _swap_keys(row: Memory, count: Value) -> None:
    """From the bits of values to keys, or back. Only float32 has four bytes."""
    for i in steps(count, _lanes(row)):
        bits = row.load(i, _lanes(row))
        if row.dtype.itemsize == 4:
            negative = bits >> 31  # their sizes count downwards
            row.store(i, bits + (negative & (bits.like(0x7FFFFFFF) - (bits << 1))))
        else:
            row.store(i, bits + int(np.iinfo(row.dtype).min))


def _is_below(keys: Value, guess: Value) -> Value:
    """1 or 0. No guess is the least key."""
    return guess - keys.at_most(guess).at_least(guess - 1)


def _sorted(a: Value, b: Value, c: Value) -> tuple[Value, Value, Value]:
    low, high = a.at_most(b), a.at_least(b)
    return low.at_most(c), high.at_most(c).at_least(low), high.at_least(c)


@vectorised
def _of_nine(line: Memory, ring: Memory, pitch: Value, channels: Value, count: Value) -> None:
    for i in steps(count, _lanes(ring)):
        columns = [[ring.load(i + pitch * y + channels * x, _lanes(ring)) for y in range(3)] for x in range(3)]
        lows, middles, highs = (_sorted(*rank) for rank in zip(*(_sorted(*one) for one in columns), strict=True))
        line.store(i, _sorted(lows[2], middles[1], highs[0])[1])


@vectorised
def _of_any(line: Memory, ring: Memory, pitch: Value, channels: Value, count: Value, wide: Value, tall: Value) -> None:
    """The median is the greatest number that at most half of the keys are below."""
    lanes, half, least = _lanes(ring), (wide * tall) >> 1, int(np.iinfo(ring.dtype).min)
    for i in steps(count, lanes):
        found = Total(count, lanes, ring.dtype)  # above the least key
        for turn in steps(count.like(8 * ring.dtype.itemsize)):
            bit = found.value.like(count.like(1 << 8 * ring.dtype.itemsize - 1) >> turn)
            guess, below = found.value + bit + least, Total(count, lanes, np.int16)
            for y in steps(tall):
                in_row = Total(count, lanes, ring.dtype)
                for x in steps(wide):
                    in_row.add(_is_below(ring.load(i + pitch * y + channels * x, lanes), guess))
                below.add(in_row.value)
            found.add(bit & ((below.value - half - 1) >> 15))
        line.store(i, found.value + least)


@native
def _medians(pieces: np.ndarray, element: np.ndarray) -> None:
    """`element` only gives the type of the keys. A window's rows lie in a ring, since their order does not matter."""
    for piece in pieces:
        (left, up), height, channels = piece.before, piece.height, piece.channels
        wide, tall, count = 2 * left + 1, 2 * up + 1, piece.width * channels
        pitch, row_bytes = count + 2 * left * channels + _VECTOR_BYTES, count * element.itemsize
        ring, line = np.zeros((tall, pitch), element.dtype), np.empty(pitch, element.dtype)
        for first in range(0, piece.planes * height, height):
            for y in range(-2 * up, height):
                row, source = ring[y % tall], piece.source + (first + min(max(y + up, 0), height - 1)) * row_bytes
                copy_bytes(np.int64(row.ctypes.data) + left * channels * element.itemsize, source, row_bytes)
                fill_margins(row, CLAMP, left, piece.width, left, channels)
                _swap_keys(row, pitch - _VECTOR_BYTES)
                if y < 0:
                    continue
                if wide == tall == 3:
                    _of_nine(line, ring, pitch, channels, count)
                else:
                    _of_any(line, ring, pitch, channels, count, wide, tall)
                _swap_keys(line, count)
                copy_bytes(piece.target + (first + y) * row_bytes, np.int64(line.ctypes.data), row_bytes)
