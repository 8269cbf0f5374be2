"""equalize"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numba import uint8

from feedline_server.graph.context import Batch, refuse_rows
from feedline_server.graph.declaration import Input, KernelOperator, Output, Plan, operator
from feedline_server.graph.kernel import Kernel, Stream, grid_for
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec
from feedline_server.native.compiling import jit
from feedline_server.native.primitives import inner, native, pointer
from feedline_server.ops.common.axes import require_type
from feedline_server.ops.common.images import image_layout
from feedline_server.ops.common.pieces import PieceCutter, Pieces

LEVELS = 256
_MOST_PIXELS = 2**31 - 1
# Neighbouring elements that the CPU counts in histograms of their own, so that equal ones do not wait for each other.
# It is a whole number of pixels of 1, 2, 3 or 4 channels.
PERIOD = 12
# What a block takes at a time.
_PIXELS_A_JOB, _CHANNELS_A_JOB = 8192, 4


@operator("equalize")
class Equalize(KernelOperator):
    """Spread the values of each channel of each frame evenly from 0 to 255, by OpenCV's rule.

    A value becomes 255 times the share of the pixels that are no brighter, leaving out those of the darkest value.
    A channel with only one value stays as it is.
    """

    images = Input("uint8, with the layout HW, HWC or CHW, or one of these after F.")
    result = Output("The equalized images.")

    follows_shapes = True

    def infer(self, source: Spec) -> Spec:
        require_type(source.dtype, ["uint8"])
        return replace(source, layout=image_layout(source.layout, source.ndim))

    def plan(self, batch: Batch, source: Extents) -> Plan:
        shapes, cutter = source.shapes, PieceCutter(batch, source)
        first = image_layout(source.layout, shapes.shape[1]).index("H")
        planes, pixels, channels = (part.prod(axis=1) for part in np.split(shapes, [first, first + 2], axis=1))
        refuse_uncountable(pixels)
        planes, pixels, channels = planes[cutter.samples], pixels[cutter.samples], channels[cutter.samples]
        histograms = np.cumsum(planes * channels) - planes * channels
        return Plan(shapes, cutter.pieces(planes=planes, pixels=pixels, channels=channels, histogram=histograms))

    def cpu(self, params: Pieces, inputs: Sequence[Ragged], out: Ragged) -> None:
        _equalize(params.placed(inputs[0], out))

    def plan_for_gpu(self, batch: Batch, params: Pieces, inputs: Sequence[Any], result: Extents) -> tuple[Pieces, int]:
        return params, _histogram_bytes(params.table)

    def gpu(self, stream: Stream, params: Pieces, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        if not len(table := params.placed(inputs[0], out)):
            return
        arguments = count_on_gpu(stream, table)
        stream.launch(_kernel("spread_levels", table.dtype), _grid(table), LEVELS, arguments)


def refuse_uncountable(pixels: np.ndarray) -> None:
    refuse_rows(
        pixels > _MOST_PIXELS, lambda row: f"the image has {pixels[row]:,} pixels; the limit is {_MOST_PIXELS:,}."
    )


def count_on_gpu(stream: Stream, table: np.ndarray) -> tuple[int, int]:
    """For a table as Equalize's. Returns its address, and that of the histograms, each of LEVELS int32."""
    nbytes = _histogram_bytes(table)
    arguments = stream.upload(table), stream.allocate(nbytes)
    stream.clear(arguments[1], nbytes)
    stream.launch(_kernel("count_levels", table.dtype), _grid(table), LEVELS, arguments)
    return arguments


@functools.cache
def _kernel(name: str, piece: np.dtype) -> Kernel:
    sizes = {"LEVELS": LEVELS, "PIXELS": _PIXELS_A_JOB, "CHANNELS": _CHANNELS_A_JOB}
    return Kernel.of("colour/equalize.cu", name, Piece=piece, **sizes)


def _grid(table: np.ndarray) -> tuple[int, int]:
    return grid_for(table["planes"] * -(-table["pixels"] // _PIXELS_A_JOB) * -(-table["channels"] // _CHANNELS_A_JOB))


def _histogram_bytes(table: np.ndarray) -> int:
    return int((table["planes"] * table["channels"]).sum()) * LEVELS * 4


@inner
def fill_equalizing(tables: np.ndarray, counts: np.ndarray, first: int, step: int, pixels: int) -> None:
    """For the channel that has every `step`th row from `first` on."""
    darkest, brighter, scale = 0, 0, np.float32(0)
    for level in range(LEVELS):
        count = 0
        for row in range(first, PERIOD, step):
            count += counts[row, level]
        if darkest:
            brighter += count
        elif count:
            darkest, scale = count, np.float32(255) / np.float32(pixels - count)
        value = level if darkest == pixels else np.int64(np.rint(np.float32(brighter) * scale))
        for row in range(first, PERIOD, step):
            tables[row, level] = value


@jit(inline="always")
def count_run(source: Any, count: int, stride: int, counts: np.ndarray) -> None:
    """`count` elements that lie `stride` apart take turns among the PERIOD rows of `counts`."""
    whole = count - count % PERIOD
    counts.fill(0)
    for first in range(0, whole, PERIOD):
        for row in range(PERIOD):
            counts[row, source[(first + row) * stride]] += 1
    for row in range(count - whole):
        counts[row, source[(whole + row) * stride]] += 1


@jit(inline="always")
def look_up_run(target: Any, source: Any, count: int, stride: int, tables: np.ndarray) -> None:
    """They take turns among the rows of `tables` in the same way."""
    whole = count - count % PERIOD
    for first in range(0, whole, PERIOD):
        for row in range(PERIOD):
            target[(first + row) * stride] = tables[row, source[(first + row) * stride]]
    for row in range(count - whole):
        target[(whole + row) * stride] = tables[row, source[(whole + row) * stride]]


@jit(inline="always")
def _equalize_run(
    target: Any, source: Any, count: int, stride: int, channels: int, counts: np.ndarray, tables: np.ndarray
) -> None:
    """The elements are of `channels` that take turns."""
    count_run(source, count, stride, counts)
    for channel in range(channels):
        fill_equalizing(tables, counts, channel, channels, count // channels)
    look_up_run(target, source, count, stride, tables)


@native
def _equalize(pieces: np.ndarray) -> None:
    counts, tables = np.empty((PERIOD, LEVELS), np.uint32), np.empty((PERIOD, LEVELS), np.uint8)
    for piece in pieces:
        channels, size = piece.channels, piece.pixels * piece.channels
        for start in range(0, piece.planes * size, size):
            target, source = piece.target + start, piece.source + start
            if PERIOD % channels == 0:
                _equalize_run(pointer(target, uint8), pointer(source, uint8), size, 1, channels, counts, tables)
                continue
            for channel in range(channels):
                results, values = pointer(target + channel, uint8), pointer(source + channel, uint8)
                _equalize_run(results, values, piece.pixels, channels, 1, counts, tables)
