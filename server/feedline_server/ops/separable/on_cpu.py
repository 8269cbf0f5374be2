"""Separable filters on the CPU. Each term keeps a ring of rows, in float32 and already filtered along the depth."""

from collections.abc import Sequence

import numpy as np
from numba import float32

from feedline_server.graph.ragged import Ragged
from feedline_server.native.floats import SINGLE, converter, move
from feedline_server.native.primitives import inner, native, pointer
from feedline_server.ops.common.borders import REFLECT_101, fold
from feedline_server.ops.filter.on_cpu import RUN, correlate_run
from feedline_server.ops.separable.plan import Separable


def filter_on_cpu(plan: Separable, inputs: Sequence[Ragged], out: Ragged) -> None:
    (source,) = inputs
    loops = converter(source.dtype, SINGLE), converter(SINGLE, out.dtype)
    sizes = source.dtype.itemsize, out.dtype.itemsize
    _filter(plan.placed(source, out), plan.weights.ctypes.data, plan.terms, *loops, *sizes)


def working_bytes(plan: Separable) -> int:
    """About the most that `_filter` allocates for one piece."""
    table = plan.table
    windows, lengths = 2 * table["radii"].max(axis=1) + 1, table["lengths"]
    rows = np.minimum(windows, lengths)[:, :2].sum(axis=1) + 3
    return int((rows * ((lengths[:, 2] + windows[:, 2]) * table["channels"] + RUN)).max(initial=0)) * 4 * plan.terms


@inner
def _correlate(target: int, taps: np.ndarray, weights: int, count: int, length: int) -> None:
    """`taps` holds the addresses of `count` rows. Reads and writes up to RUN floats beyond `length`."""
    for offset in range(0, 4 * length, 4 * RUN):
        correlate_run(target + offset, np.int64(taps.ctypes.data), weights, count, offset)


@inner
def _point_at_rows(taps: np.ndarray, ring: int, pitch: int, slots: int, first: int, count: int, length: int) -> None:
    """A row's slot in a ring is its position modulo `slots`."""
    for tap in range(count):
        taps[tap] = ring + fold(REFLECT_101, first + tap, length) % slots * pitch


@inner
def _point_along_row(taps: np.ndarray, address: int, width: int, channels: int, radius: int) -> None:
    """Also gives the row its border."""
    row = pointer(address, float32)
    for tap in range(2 * radius + 1):
        taps[tap] = address + 4 * (tap - radius) * channels
    for outside in range(-radius, radius):
        pixel = outside if outside < 0 else width + outside
        inside = fold(REFLECT_101, pixel, width)
        for channel in range(channels):
            row[pixel * channels + channel] = row[inside * channels + channel]


@native
def _filter(pieces: np.ndarray, weights: int, terms: int, read: int, write: int, size: int, result_size: int) -> None:
    ends, scales = np.empty(2, np.int64), np.empty(3, np.float32)
    for piece in pieces:
        depth, height, width, channels = piece.lengths[0], piece.lengths[1], piece.lengths[2], piece.channels
        radii, starts = piece.radii, piece.starts
        reach_z = reach_y = reach_x = np.int64(0)
        for term in range(terms):
            reach_z, reach_y = max(reach_z, radii[term, 0]), max(reach_y, radii[term, 1])
            reach_x, scales[term] = max(reach_x, radii[term, 2]), piece.scales[term]
        layers, slots = min(2 * reach_z + 1, depth), min(2 * reach_y + 1, height)
        taps, count = np.empty(2 * (reach_z + reach_y + reach_x) + terms, np.int64), width * channels

        # Rows start on lines of the cache.
        pitch = 4 * ((count + 2 * reach_x * channels) // RUN + 2) * RUN
        memory = np.zeros((1 + layers + terms * (1 + slots)) * pitch // 4 + RUN, np.float32)
        sums = (np.int64(memory.ctypes.data) + 63) // 64 * 64  # a row for each term
        stack = sums + terms * pitch  # a source row from each of the layers under the filter
        rings = stack + layers * pitch
        line = rings + terms * slots * pitch + 4 * reach_x * channels  # a row with room for its border

        is_flat = reach_z == 0 and terms == 1  # the window along the depth is [1]
        for image in range(piece.planes * depth):
            z, loaded = image % depth, np.int64(0)
            for y in range(height):
                while loaded < min(y + reach_y + 1, height):
                    slot = rings + loaded % slots * pitch
                    for layer in range(max(z - reach_z, 0), min(z + reach_z + 1, depth)):
                        source = piece.source + ((image - z + layer) * height + loaded) * count * size
                        move(read, ends, slot if is_flat else stack + layer % layers * pitch, source, count)
                    for term in range(0 if is_flat else terms):
                        window = 2 * radii[term, 0] + 1
                        _point_at_rows(taps, stack, pitch, layers, z - window // 2, window, depth)
                        _correlate(slot + term * slots * pitch, taps, weights + 4 * starts[term, 0], window, count)
                    loaded += 1
                for term in range(terms):
                    window = 2 * radii[term, 1] + 1
                    _point_at_rows(taps, rings + term * slots * pitch, pitch, slots, y - window // 2, window, height)
                    _correlate(line, taps, weights + 4 * starts[term, 1], window, count)
                    _point_along_row(taps, line, width, channels, radii[term, 2])
                    _correlate(sums + term * pitch, taps, weights + 4 * starts[term, 2], 2 * radii[term, 2] + 1, count)
                if terms > 1 or scales[0] != 1:
                    for term in range(terms):
                        taps[term] = sums + term * pitch
                    _correlate(sums, taps, np.int64(scales.ctypes.data), terms, count)
                move(write, ends, piece.target + (image * height + y) * count * result_size, sums, count)
