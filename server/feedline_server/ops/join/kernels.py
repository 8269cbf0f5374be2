"""Carries out a join. `sizes` holds each sample's number of rows, and then the bytes of each of its pieces."""

import numpy as np

from feedline_server.graph.kernel import Kernel, Stream, grid_for, table_of
from feedline_server.native.primitives import copy_bytes, native
from feedline_server.native.strided_copy import copy_items

_THREADS = 256
# Every input adds its pieces to this many bytes of the result while those are in the CPU's first cache.
_CPU_BAND = 1 << 14
# From here on a warp copies a piece well by itself. Shorter pieces would leave most of its threads idle.
_LONG_PIECE = 256
_BYTES_A_WARP = 4096
# Rounds of a thread through short pieces. They repay the search for where its units come from.
_TURNS = 32


@native
def join_on_cpu(targets: np.ndarray, sources: np.ndarray, sizes: np.ndarray) -> None:
    for sample in range(len(targets)):
        rows, width = sizes[sample, 0], sizes[sample, 1:].sum()
        band = max(_CPU_BAND // max(width, 1), 16)
        for first in range(0, rows if width else 0, band):
            target = targets[sample] + first * width
            for place in range(sources.shape[1]):
                piece = sizes[sample, place + 1]
                copy_items(target, width, sources[sample, place] + first * piece, piece, min(band, rows - first), piece)
                target += piece


@native
def copy_on_cpu(targets: np.ndarray, sources: np.ndarray, counts: np.ndarray, itemsize: int) -> None:
    """A join in which each sample is one piece."""
    for sample in range(len(targets)):
        copy_bytes(targets[sample], sources[sample], counts[sample] * itemsize)


def copy_on_gpu(stream: Stream, targets: np.ndarray, sources: np.ndarray, counts: np.ndarray, itemsize: int) -> None:
    join_on_gpu(stream, targets, sources[:, None], np.stack([np.ones_like(counts), counts * itemsize], axis=1))


def join_on_gpu(stream: Stream, targets: np.ndarray, sources: np.ndarray, sizes: np.ndarray) -> None:
    rows, pieces = sizes[:, 0], sizes[:, 1:]
    ends = np.cumsum(pieces, axis=1)
    totals = rows * ends[:, -1]
    if totals.sum() >= _LONG_PIECE * (rows * np.count_nonzero(pieces, axis=1)).sum():
        name, unit, spans = "join_long", 1, np.zeros_like(rows)
        jobs = -(-totals // (_BYTES_A_WARP * _THREADS // 32))
    else:
        # The widest unit that every piece and address is a multiple of.
        bits = int(np.bitwise_or.reduce(np.concatenate([pieces | sources, targets[:, None]], axis=1), axis=None)) | 16
        name, unit = "join_short", bits & -bits
        spans, jobs = _spans(np.maximum(ends[:, -1] // unit, 1), totals // unit, _units_a_thread(unit))
    samples = table_of(target=targets, width=ends[:, -1] // unit, total=totals // unit, span=spans)
    parts = table_of(source=sources.ravel(), size=pieces.ravel() // unit, end=ends.ravel() // unit)
    kernel = Kernel.of(
        "join/join.cu",
        name,
        Sample=samples.dtype,
        Piece=parts.dtype,
        THREADS=_THREADS,
        BYTES_A_WARP=_BYTES_A_WARP,
        TURNS=_TURNS,
        UNIT=unit,
        UNITS=_units_a_thread(unit),
    )
    stream.launch(kernel, grid_for(jobs), _THREADS, [stream.upload(samples), stream.upload(parts), pieces.shape[1]])


def _units_a_thread(unit: int) -> int:
    return min(4, 16 // unit)


def _spans(widths: np.ndarray, totals: np.ndarray, units: int) -> tuple[np.ndarray, np.ndarray]:
    """How far a thread moves between turns, in units, and the jobs of each sample.

    A span is whole rows, so that a thread always meets the same pieces, and whole sectors of memory.
    """
    period, block = np.lcm(widths, 8 * units), _THREADS * units
    spans = period * np.maximum(4 * block // period, 1)
    return spans, -(-spans // block) * -(-(totals + units - 1) // (spans * _TURNS))
