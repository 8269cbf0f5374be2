"""Where each output pixel of a batch comes from, and what happens to its value on the way.

A Mapping has this fixed form, and operators may only edit it in this order:

    view of the source -> resampling -> window, mirrored or padded -> normalisation -> cast

Every sample is seen as five axes, FDHWC, with extent 1 where its layout has no such axis. Strides and
offsets count elements.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from feedline_server.graph.kernel import copied
from feedline_server.graph.ragged import Extents
from feedline_server.native.primitives import brief, inner
from feedline_server.ops.common.convert import convert

AXES = "FDHWC"
FRAME, DEPTH, HEIGHT, WIDTH, CHANNEL = range(5)
SPATIAL = slice(DEPTH, CHANNEL)

NEAREST, TRIANGLE, CUBIC, LANCZOS, GAUSSIAN = range(5)
ONE = 1 << 32

# What the kernels read of one sample. Fields of three are for D, H and W.
SAMPLE = np.dtype(
    [
        ("source_offset", np.int64),  # from the start of the batch
        ("target_offset", np.int64),
        ("source_strides", np.int64, 5),
        ("target_strides", np.int64, 5),
        ("source_extents", np.int64, 5),
        ("extents", np.int64, 5),
        # Output index j shows index start + direction * j of the (resampled) source...
        ("start", np.int64, 3),
        ("direction", np.int64, 3),
        # ...if j is in this range, and otherwise the fill value.
        ("valid_begin", np.int64, 3),
        ("valid_end", np.int64, 3),
        # Resampled index k is centred on origin + k * step, with a filter stretched by spread.
        ("origin", np.float64, 3),
        ("step", np.float64, 3),
        ("spread", np.float64, 3),
        ("filter", np.int64, 3),
        ("drops_taps", np.int64),  # those beyond an edge, which otherwise read the edge's pixel
        # The same for a GPU, in units of 1 / ONE, since most GPUs are 32 to 64 times slower at float64 than at float32.
        ("fixed_origin", np.int64, 3),
        ("fixed_step", np.int64, 3),
        ("fixed_step_rest", np.int64, 3),  # in units of 1 / ONE**2, or its rounding would add up along a long axis
        ("fixed_support", np.int64, 3),
        ("tap_spacing", np.float32, 4),  # 1 / spread. The fourth only fills the struct.
    ]
)


@dataclass
class Tone:
    """What happens to a value. Each conversion is one that the unfused operators would make."""

    sampled: np.dtype
    finished: np.dtype
    cast: np.dtype
    fill: np.ndarray  # for each channel, or one for all
    # float32, with a row for each sample or one for all, and a column for each channel or one for all.
    mean: np.ndarray | None = None
    gain: np.ndarray | None = None
    shift: np.float32 = np.float32(0)  # noqa: RUF009

    def apply(self, values: np.ndarray, rows: int | slice) -> np.ndarray:
        """Finish `values`, whose last axis is the channels."""
        return self.converted(self.normalised(values, rows))

    def normalised(self, values: np.ndarray, rows: int | slice) -> np.ndarray:
        if self.mean is None or self.gain is None:
            return values
        mean, gain = (array[rows if len(array) > 1 else 0] for array in (self.mean, self.gain))
        with np.errstate(over="ignore", invalid="ignore"):
            return (values.astype(np.float32) - mean) * gain + self.shift

    @property
    def added_channel(self) -> np.ndarray:
        """The one value of channels that the source lacks."""
        return self.fill if len(self.fill) == 1 else np.zeros(1, np.float32)

    def converted(self, values: np.ndarray) -> np.ndarray:
        return convert(convert(values, self.finished), self.cast)

    @functools.cached_property
    def lookup(self) -> np.ndarray:
        """The result's bits by [sample or 0, channel or 0]: for each 8-bit value, the fill, an added channel."""
        results = self.apply(np.arange(256, dtype=np.uint8)[:, None, None], slice(None))
        _, rows, channels = np.broadcast_shapes(results.shape, self.fill.shape)
        table = np.empty((rows, channels, 258), self.cast)
        table[..., :256] = results.transpose(1, 2, 0)
        table[..., 256], table[..., 257] = self.converted(self.fill), self.converted(self.added_channel)
        return table.view(f"u{table.itemsize}")


@dataclass(frozen=True)
class MapParams:
    """A finished Mapping of a run of samples."""

    samples: np.ndarray  # of SAMPLE
    resamples: bool
    tone: Tone
    first_row: int = 0  # in the whole batch, which `tone` covers

    def __getitem__(self, rows: slice) -> "MapParams":
        return MapParams(self.samples[rows], self.resamples, self.tone, self.first_row + rows.start)

    def placed(self, source: Extents, target: Extents) -> np.ndarray:
        """`samples`, with offsets that hold for these two batches."""
        samples = copied(self.samples)
        samples["source_offset"] += source.starts
        samples["target_offset"] = target.offsets[:-1]
        return samples


class Mapping:
    """Starts as the identity. Arguments have a row for each sample and a column for each of D, H and W."""

    def __init__(self, source: Extents, layout: str) -> None:
        self.layout = layout
        self.tone = Tone(source.dtype, source.dtype, source.dtype, np.zeros(1, np.float32))
        self._resamples = False
        self._table = np.empty(len(source), SAMPLE)
        _start(self._table, source.shapes, axes_of(layout))

    @property
    def extents(self) -> np.ndarray:
        """The output's five extents so far."""
        return self._table["extents"]

    def crop(self, corner: np.ndarray, size: np.ndarray) -> None:
        """Keep a window. What lies outside the image will show the fill value."""
        table = self._table
        table["start"] += table["direction"] * corner
        for bound in ("valid_begin", "valid_end"):
            table[bound] = np.clip(table[bound] - corner, 0, size)
        self.extents[:, SPATIAL] = size

    def flip(self, flipped: np.ndarray) -> None:
        _flip(self._table, np.ascontiguousarray(flipped))

    def resample(self, low: np.ndarray, high: np.ndarray, size: np.ndarray, filters: np.ndarray, widen: bool) -> None:
        """Spread the region from `low` to `high` over `size` pixels. `filters` are for shrinking and for growing."""
        _resample(self._table, low, high, size, filters, widen, "D" in self.layout)
        self._resamples = True

    def drop_taps_outside(self) -> None:
        """Resample as Pillow does: near an edge, the taps that lie on the image share all the weight."""
        self._table["drops_taps"] = 1

    def finish(self) -> tuple[np.ndarray, MapParams]:
        """The output's shapes, and what the kernels need."""
        shapes = np.empty((len(self._table), len(self.layout)), np.int64)
        _finish(self._table, shapes, axes_of(self.layout))
        return shapes, MapParams(self._table, self._resamples, self.tone)


def to_five_axes(shapes: np.ndarray, layout: str) -> np.ndarray:
    extents = np.ones((len(shapes), len(AXES)), shapes.dtype)
    extents[:, axes_of(layout)] = shapes
    return extents


@functools.cache
def axes_of(layout: str) -> np.ndarray:
    return np.array([AXES.index(axis) for axis in layout], np.int64)


# These edits are loops, since a GPU's rate leaves no time for NumPy's dozens of calls on small, strided columns.
@brief
def _start(table: np.ndarray, shapes: np.ndarray, axes: np.ndarray) -> None:
    for row in range(len(table)):
        sample, stride = table[row], 1
        sample.source_offset = sample.target_offset = sample.drops_taps = 0
        for axis in range(CHANNEL + 1):
            sample.extents[axis] = sample.source_extents[axis] = 1
            sample.source_strides[axis] = sample.target_strides[axis] = 0
        for place in range(len(axes) - 1, -1, -1):
            sample.extents[axes[place]] = sample.source_extents[axes[place]] = shapes[row, place]
            sample.source_strides[axes[place]] = stride
            stride *= shapes[row, place]
        for axis in range(3):
            sample.start[axis], sample.direction[axis] = 0, 1
            sample.valid_begin[axis], sample.valid_end[axis] = 0, sample.extents[DEPTH + axis]
            sample.origin[axis] = sample.step[axis] = sample.spread[axis] = sample.filter[axis] = 0


@inner
def support_of(kind: int, spread: float) -> float:
    """How far from its centre a filter has taps."""
    # A little short, so that rounding does not decide on a tap at the very edge, where the Gaussian is not 0.
    return spread * (2 if kind == CUBIC else 3 if kind == LANCZOS else 1) - 1e-7


@brief
def _flip(table: np.ndarray, flipped: np.ndarray) -> None:
    for row in range(len(table)):
        sample = table[row]
        for axis in range(3):
            if flipped[row, axis]:
                extent, begin, end = sample.extents[DEPTH + axis], sample.valid_begin[axis], sample.valid_end[axis]
                sample.start[axis] += sample.direction[axis] * (extent - 1)
                sample.direction[axis] *= -1
                sample.valid_begin[axis], sample.valid_end[axis] = extent - end, extent - begin


@brief
def _resample(
    table: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    size: np.ndarray,
    filters: np.ndarray,
    widen: bool,
    has_depth: bool,
) -> None:
    for row in range(len(table)):
        sample = table[row]
        for axis in range(3):
            # The window so far becomes the source, so that the filter clamps at its edges.
            sample.source_offset += sample.start[axis] * sample.source_strides[DEPTH + axis]
            sample.source_strides[DEPTH + axis] *= sample.direction[axis]
            sample.source_extents[DEPTH + axis] = sample.extents[DEPTH + axis]
            sample.start[axis], sample.direction[axis], sample.valid_begin[axis] = 0, 1, 0
            sample.extents[DEPTH + axis] = sample.valid_end[axis] = int(size[row, axis])

            step = (high[row, axis] - low[row, axis]) / max(size[row, axis], 1.0)
            # At a pixel's centre the triangle has one tap, of weight 1.
            kind = filters[0 if abs(step) > 1 + 1e-6 else 1, row] if axis or has_depth else TRIANGLE
            sample.step[axis], sample.spread[axis], sample.filter[axis] = step, max(abs(step) * widen, 1.0), kind
            # A centre that falls on a pixel's edge belongs to that pixel, whichever way the arithmetic rounds.
            sample.origin[axis] = low[row, axis] + step / 2 + 1e-8 * (kind == NEAREST)

            sample.fixed_origin[axis] = round(sample.origin[axis] * ONE)
            sample.fixed_step[axis] = math.floor(step * ONE)
            sample.fixed_step_rest[axis] = (step * ONE - sample.fixed_step[axis]) * ONE
            sample.fixed_support[axis] = round(support_of(kind, sample.spread[axis]) * ONE)
            sample.tap_spacing[axis] = 1 / sample.spread[axis]


@brief
def _finish(table: np.ndarray, shapes: np.ndarray, axes: np.ndarray) -> None:
    for row in range(len(table)):
        sample, stride = table[row], 1
        for place in range(len(axes) - 1, -1, -1):
            shapes[row, place], sample.target_strides[axes[place]] = sample.extents[axes[place]], stride
            stride *= shapes[row, place]
