"""What the resizing operators share: the choice of filter, and the map from a region to the output."""

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, Ignored
from feedline_server.ops.image.base import ImageOperator, MappedOperator, Stage
from feedline_server.ops.image.mapping import CUBIC, GAUSSIAN, LANCZOS, NEAREST, SPATIAL, TRIANGLE, Mapping

_INPUT_TYPES = ("uint8", "int16", "uint16", "float32")
_INPUT_DTYPES = frozenset(map(np.dtype, _INPUT_TYPES))
# Indexed by DALIInterpType. With antialiasing, LINEAR and TRIANGULAR are one filter.
_FILTERS = np.array([NEAREST, TRIANGLE, CUBIC, LANCZOS, TRIANGLE, GAUSSIAN])
# The work for a pixel grows with the region, even where that lies outside the image.
_MAX_OVERHANG = 16


class Resampling(MappedOperator):
    interp_type: PerSample = Arg("interp", "The filter.", "linear", per_sample=True)
    min_filter: PerSample = Arg("interp", "The filter along axes that shrink, if not `interp_type`.", per_sample=True)
    mag_filter: PerSample = Arg("interp", "The filter along axes that grow, if not `interp_type`.", per_sample=True)
    antialias: bool = Arg("bool", "Widen the filter when shrinking. Nearest-neighbour is never widened.", True)
    dtype: np.dtype | None = Arg("dtype", "The type of the result: the input's, which is the default, or float32.")

    minibatch_size = Ignored("int", 32)
    temp_buffer_hint = Ignored("int", 0)

    def result_type(self, dtype: np.dtype) -> np.dtype:
        if dtype not in _INPUT_DTYPES:
            raise ArgumentError(f"cannot resample {dtype}. Cast to one of {', '.join(_INPUT_TYPES)} first.")
        if self.dtype is not None and self.dtype not in (dtype, np.float32):
            raise ArgumentError(f"'dtype' must be the input's ({dtype}) or float32, not {self.dtype}. Cast afterwards.")
        return dtype if self.dtype is None else self.dtype

    def resample(self, batch: Batch, mapping: Mapping, low: np.ndarray, high: np.ndarray, size: np.ndarray) -> None:
        """Spread the region from `low` to `high` over `size` pixels. All have columns for D, H and W."""
        extents = mapping.extents[:, SPATIAL]
        refuse_rows(
            np.maximum(np.abs(low), np.abs(high)) > _MAX_OVERHANG * np.maximum(extents, 64),
            lambda row: "the region lies far outside the image. Check 'roi_start', 'roi_end' and 'roi_relative'.",
        )
        filters = np.array([self._filter(batch, own) for own in (self.min_filter, self.mag_filter)])
        mapping.resample(low, high, size, filters, self.antialias)
        tone = mapping.tone
        tone.sampled = tone.finished = tone.cast = self.result_type(tone.sampled)

    def _filter(self, batch: Batch, own: PerSample) -> np.ndarray:
        chosen = own if own.ref or own.constant is not None else self.interp_type
        return _FILTERS[chosen.values(batch).astype(np.int64)]


class Resampler(Resampling, ImageOperator):
    stage = Stage.RESAMPLE
