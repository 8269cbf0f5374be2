"""Filters on the CPU. Each source row is converted to float32 and given its border once, in a ring of rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, int8, int16, types, uint8, uint16
from numba.core import cgutils
from numba.extending import intrinsic

from feedline_server.graph.ragged import Ragged
from feedline_server.native.compiling import jit
from feedline_server.native.floats import SINGLE, converter, move
from feedline_server.native.primitives import copy_bytes, native, pointer, to_half
from feedline_server.ops.common.borders import fold
from feedline_server.ops.filter.parts import TYPES, Parts

# Sums that stay in registers through all of the taps: eight vectors of AVX2.
RUN = 64
_UINT8, _INT8, _UINT16, _INT16, _FLOAT16 = map(TYPES.index, ("uint8", "int8", "uint16", "int16", "float16"))


def filter_on_cpu(plan: Parts, inputs: Sequence[Ragged], out: Ragged) -> None:
    # The types are run-time values, so that one compiled function serves them all.
    source = inputs[0].dtype
    reading, writing = (converter(source, SINGLE), source.itemsize), (TYPES.index(out.dtype.name), out.dtype.itemsize)
    _filter(plan.addressed(inputs, out), plan.border, *reading, *writing)


@intrinsic
def correlate_run(typing: Any, target: Any, taps: Any, weights: Any, count: Any, offset: Any) -> Any:
    """Write RUN sums. `taps` holds an address for each weight, to which `offset` is added. All are addresses."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, taps, weights, count, offset = args
        vector = ir.VectorType(ir.FloatType(), RUN)
        fused = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fma.v{RUN}f32"
        )
        total = cgutils.alloca_once_value(builder, vector(None))
        with cgutils.for_range(builder, count) as loop:
            tap, weight = (
                builder.load(builder.gep(builder.inttoptr(table, item.as_pointer()), [loop.index]))
                for table, item in ((taps, count.type), (weights, ir.FloatType()))
            )
            first = builder.insert_element(vector(None), weight, ir.IntType(32)(0))
            spread = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), RUN)(None))
            values = builder.load(builder.inttoptr(builder.add(tap, offset), vector.as_pointer()), align=4)
            builder.store(builder.call(fused, [spread, values, builder.load(total)]), total)
        builder.store(builder.load(total), builder.inttoptr(target, vector.as_pointer()), align=4)

    return types.void(*[types.int64] * 5), generate


@jit(inline="always")
def _round(target: Any, sums: Any, count: int, least: int, greatest: int) -> None:
    low, high = float32(least), float32(greatest)
    for i in range(count):
        value = sums[i] if sums[i] == sums[i] else float32(0)
        value = low if value < low else value
        target[i] = np.int32(np.rint(high if value > high else value))


@native
def _write(target: int, address: int, kind: int, count: int) -> None:
    sums = pointer(address, float32)
    if kind == _UINT8:
        _round(pointer(target, uint8), sums, count, 0, 255)
    elif kind == _INT8:
        _round(pointer(target, int8), sums, count, -128, 127)
    elif kind == _UINT16:
        _round(pointer(target, uint16), sums, count, 0, 65535)
    elif kind == _INT16:
        _round(pointer(target, int16), sums, count, -32768, 32767)
    elif kind == _FLOAT16:
        halves = pointer(target, uint16)
        for i in range(count):
            halves[i] = to_half(sums[i])
    else:
        copy_bytes(target, address, 4 * count)


@native
def _load_row(row: np.ndarray, part: Any, source: int, read: int, ends: np.ndarray, border: int, fill: float) -> None:
    """Fill `row` with a source row and its border. A `source` of 0 is a row of the constant border."""
    channels, width, left = part.channels, part.lengths[2], part.anchor[2]
    pixels = part.extents[2] + part.taps[2] - 1
    if not source:
        row[: pixels * channels] = fill
        return
    move(read, ends, np.int64(row.ctypes.data) + 4 * left * channels, source, width * channels)
    for outside in range(pixels - width):
        pixel = outside if outside < left else outside + width
        inside = fold(border, pixel - left, width)
        for channel in range(channels):
            row[pixel * channels + channel] = fill if inside < 0 else row[(left + inside) * channels + channel]


@native
def _filter(parts: np.ndarray, border: int, read: int, size: int, result_kind: int, result_size: int) -> None:
    fill, ends = np.empty(1, np.float32), np.empty(2, np.int64)
    for part in parts:
        depth, height, width = part.taps[0], part.taps[1], part.taps[2]
        row_bytes, count = part.lengths[2] * part.channels * size, part.extents[2] * part.channels
        ring = np.zeros((depth, height, count + (width - 1) * part.channels + RUN), np.float32)
        sums, taps = np.empty(count + RUN, np.float32), np.empty(depth * height * width, np.int64)
        sums_at, taps_at, target = np.int64(sums.ctypes.data), np.int64(taps.ctypes.data), part.target
        direct = count - count % RUN if result_size == 4 else 0  # whole runs of float32 need no conversion
        fill[0] = 0
        if part.fill:
            move(read, ends, np.int64(fill.ctypes.data), part.fill, np.int64(1))
        for image in range(part.planes * part.extents[0]):
            plane, z = divmod(image, part.extents[0])
            for y in range(1 - height, part.extents[1]):
                source_y = fold(border, y + height - 1 - part.anchor[1], part.lengths[1])
                for dz in range(depth):
                    source_z = fold(border, z + dz - part.anchor[0], part.lengths[0])
                    source = (
                        part.source + ((plane * part.lengths[0] + source_z) * part.lengths[1] + source_y) * row_bytes
                    )
                    row = ring[dz, (y + height - 1) % height]
                    _load_row(row, part, source if min(source_y, source_z) >= 0 else 0, read, ends, border, fill[0])
                if y < 0:
                    continue
                for dz in range(depth):
                    for dy in range(height):
                        first = np.int64(ring[dz, (y + dy) % height].ctypes.data)
                        for dx in range(width):
                            taps[(dz * height + dy) * width + dx] = first + 4 * dx * part.channels
                for offset in range(0, 4 * count, 4 * RUN):
                    into = target if offset < 4 * direct else sums_at
                    correlate_run(into + offset, taps_at, part.weights, len(taps), offset)
                _write(target + 4 * direct, sums_at + 4 * direct, result_kind, count - direct)
                target += count * result_size
