"""mel_filter_bank and mfcc"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numba import float32

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, refuse_rows
from feedline_server.graph.declaration import Arg, Input, KernelOperator, Output, Plan, operator
from feedline_server.graph.kernel import Kernel, Stream, grid_for
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec, refuse_oversize
from feedline_server.native.primitives import native, pointer
from feedline_server.ops.common.axes import numbered_axes, require_type
from feedline_server.ops.common.groups import THREADS
from feedline_server.ops.common.pieces import Pieces

_RESULTS_A_JOB = 4 * THREADS
_MOST = 2**31 - 1
# Slaney's scale is linear up to this frequency, which is so many mels, and then has 27 mels for each factor of 6.4.
_KNEE_HZ, _KNEE_MELS, _LOG_A_MEL = 1000.0, 15.0, np.log(6.4) / 27


@dataclass(frozen=True)
class Matrices:
    """One for each extent in a batch, without the zeros at the ends of their rows."""

    extents: list[int]
    first_rows: np.ndarray  # of each matrix
    rows: np.ndarray  # the first column that is kept, how many are, and where their weights start
    weights: np.ndarray

    @staticmethod
    def of(dense: Sequence[np.ndarray]) -> "Matrices":
        spans, weights = [], []
        for matrix in dense:
            used = matrix != 0
            kept = np.logical_or.accumulate(used, axis=1) & np.logical_or.accumulate(used[:, ::-1], axis=1)[:, ::-1]
            spans.append(np.stack([kept.argmax(axis=1), kept.sum(axis=1)], axis=1))
            weights.append(matrix[kept].astype(np.float32))
        firsts, counts = np.concatenate(spans).T
        return Matrices(
            [matrix.shape[1] for matrix in dense],
            np.cumsum([0, *map(len, dense)]),
            np.ascontiguousarray(np.stack([firsts, counts, np.cumsum(counts) - counts], axis=1)),
            np.concatenate(weights),
        )


@dataclass(frozen=True)
class Products(Pieces):
    """Each sample is seen with three axes: `outer`, the one that goes from `before` to `after`, and `inner`."""

    matrices: Matrices


class Projection(KernelOperator):
    """Multiplies one axis by a matrix, which follows from that axis's extent."""

    follows_shapes = True

    _last: Matrices | None = None

    def axis_of(self, ndim: int, layout: str) -> int:
        raise NotImplementedError

    def results_from(self, extents: np.ndarray) -> np.ndarray:
        """The axis's new extents. Refuses those that have no matrix, 0 among them. An extent may be NaN."""
        raise NotImplementedError

    def matrix(self, extent: int) -> np.ndarray:
        """With a row for each result."""
        raise NotImplementedError

    def infer(self, source: Spec) -> Spec:
        require_type(source.dtype, ["float32"])
        if not source.ndim:
            raise ArgumentError("the input is a scalar, but needs an axis of frequencies. Pass a spectrogram.")
        shapes, axis = source.extents(), self.axis_of(source.ndim, source.layout)
        shapes[:, axis] = self.results_from(shapes[:, axis])
        return Spec.from_extents(source.dtype, shapes, source.layout)

    def plan(self, batch: Batch, source: Extents) -> Plan:
        shapes = source.shapes.copy()
        axis = self.axis_of(shapes.shape[1], source.layout)
        before = source.shapes[:, axis]
        shapes[:, axis] = after = self.results_from(before)
        distinct, examples, kinds = np.unique(before, return_index=True, return_inverse=True)
        if (matrices := self._last) is None or matrices.extents != distinct.tolist():
            sizes = np.stack([after[examples], distinct], axis=1)
            refuse_oversize(sizes, np.dtype(np.float64), "its weights")
            batch.claim(32 * int(sizes.prod(axis=1).sum()))  # with NumPy's temporaries
            matrices = self._last = Matrices.of([self.matrix(extent) for extent in distinct.tolist()])
        outer, inner = shapes[:, :axis].prod(axis=1), shapes[:, axis + 1 :].prod(axis=1)
        extents = {"outer": outer, "before": before, "after": after, "inner": inner, "count": outer * after * inner}
        return Plan(shapes, Products.of_samples(matrices, first_row=matrices.first_rows[kinds], **extents))

    def cpu(self, params: Products, inputs: Sequence[Ragged], out: Ragged) -> None:
        _project(params.placed(inputs[0], out), params.matrices.rows, params.matrices.weights)

    def gpu(self, stream: Stream, params: Products, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        samples = params.placed(inputs[0], out)
        count = np.dtype(np.int32 if max(out.counts.max(), inputs[0].counts.max()) < 1 << 30 else np.int64)
        kernel = Kernel.of("audio/projection.cu", "project", Sample=samples.dtype, Count=count)
        tables = [stream.upload(table) for table in (samples, params.matrices.rows, params.matrices.weights)]
        stream.launch(kernel, grid_for(-(-out.counts // _RESULTS_A_JOB)), THREADS, tables)


@native
def _project(samples: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> None:
    for sample in samples:
        outer, before, after, inner = sample.outer, sample.before, sample.after, sample.inner
        for block in range(outer):
            for result in range(after):
                row = sample.first_row + result
                source = pointer(sample.source + 4 * (block * before + rows[row, 0]) * inner, float32)
                target = pointer(sample.target + 4 * (block * after + result) * inner, float32)
                own = pointer(weights.ctypes.data + 4 * rows[row, 2], float32)
                if inner == 1:
                    total = float32(0)
                    for term in range(rows[row, 1]):
                        total += own[term] * source[term]
                    target[0] = total
                    continue
                for i in range(inner):
                    target[i] = 0
                for term in range(rows[row, 1]):
                    weight = own[term]
                    for i in range(inner):
                        target[i] += weight * source[term * inner + i]


@operator("mel_filter_bank")
class MelFilterBank(Projection):
    """Add up a spectrogram's frequencies under triangles whose corners are evenly spaced on the mel scale."""

    data = Input("Spectrograms, as float32. Frequency is the axis 'f' or, without a layout, the last but one.")
    result = Output("The same, with `nfilter` bands in place of the frequencies.")

    nfilter: int = Arg("int", "The number of bands.", 128, minimum=1, maximum=_MOST)
    sample_rate: float = Arg("float", "The rate of the signal, in Hz.", 44100.0, minimum=0)
    freq_low: float = Arg("float", "Where the first triangle starts, in Hz.", 0.0, minimum=0)
    freq_high: float = Arg("float", "Where the last one ends, in Hz. 0 stands for half of `sample_rate`.", 0.0)
    mel_formula: str = Arg(
        "str",
        "`slaney` is linear below 1 kHz and logarithmic above. `htk` is `2595 * log10(1 + f / 700)`.",
        "slaney",
        choices=["slaney", "htk"],
    )
    normalize: bool = Arg("bool", "Give each triangle an area of 1, and not a height of 1.", True)

    def check(self) -> None:
        if not self.freq_low < self._highest <= self.sample_rate / 2:
            raise ArgumentError(
                f"the bands would reach from {self.freq_low:g} to {self._highest:g} Hz, but 'freq_low' must be below "
                f"'freq_high', and that at most half of 'sample_rate', which is {self.sample_rate:g}."
            )

    def axis_of(self, ndim: int, layout: str) -> int:
        if layout and "f" not in layout:
            raise ArgumentError(
                f"the input's layout is {layout!r}, which has no axis 'f'. Name it with fn.reshape(layout=...)."
            )
        return layout.index("f") if layout else max(ndim - 2, 0)

    def results_from(self, extents: np.ndarray) -> np.ndarray:
        refuse_rows(extents < 2, lambda row: f"the input has {extents[row]:.0f} frequencies, and needs at least 2.")
        return np.full_like(extents, self.nfilter)

    def matrix(self, extent: int) -> np.ndarray:
        first, last = self._in_mels(np.array([self.freq_low, self._highest]))
        corners = self._in_hertz(np.linspace(first, last, self.nfilter + 2))
        low, peak, high = corners[:-2, None], corners[1:-1, None], corners[2:, None]
        hertz = np.linspace(0, self.sample_rate / 2, extent)
        with np.errstate(divide="ignore", invalid="ignore"):  # corners may be too close to tell apart
            heights = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak))
            return np.where(heights > 0, heights * (2 / (high - low) if self.normalize else 1), 0)

    @property
    def _highest(self) -> float:
        return self.freq_high if self.freq_high > 0 else self.sample_rate / 2

    def _in_mels(self, hertz: np.ndarray) -> np.ndarray:
        if self.mel_formula == "htk":
            return 2595 * np.log10(1 + hertz / 700)
        return _KNEE_MELS * np.minimum(hertz / _KNEE_HZ, 1) + np.log(np.maximum(hertz / _KNEE_HZ, 1)) / _LOG_A_MEL

    def _in_hertz(self, mels: np.ndarray) -> np.ndarray:
        if self.mel_formula == "htk":
            return 700 * (10 ** (mels / 2595) - 1)
        return _KNEE_HZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) * _LOG_A_MEL))


@operator("mfcc")
class Mfcc(Projection):
    """Give the first coefficients of a cosine transform. Of mel bands in decibels, those are the mel cepstrum.

    The transform is half of SciPy's `dct` or, with `normalize`, its orthonormal form.
    """

    data = Input("Mel spectrograms, as float32.")
    result = Output("The same, with the coefficients in place of the bands.")

    n_mfcc: int = Arg("int", "How many to keep. There are never more than bands.", 20, minimum=1, maximum=_MOST)
    dct_type: int = Arg("int", "The type of the transform.", 2, minimum=1, maximum=4)
    normalize: bool = Arg("bool", "Make the transform orthonormal. Not for type 1.", False)
    axis: int = Arg("int", "The axis of the bands.", 0)
    lifter: float = Arg(
        "float", "Unless it is 0, coefficient `k` is multiplied by `1 + lifter / 2 * sin(pi * (k + 1) / lifter)`.", 0.0
    )

    def check(self) -> None:
        if self.normalize and self.dct_type == 1:
            raise ArgumentError("a transform of type 1 cannot be normalised. Leave out 'normalize' or 'dct_type'.")

    def axis_of(self, ndim: int, layout: str) -> int:
        return numbered_axes([self.axis], ndim, "axis")[0]

    def results_from(self, extents: np.ndarray) -> np.ndarray:
        least = 2 if self.dct_type == 1 else 1
        refuse_rows(extents < least, lambda row: f"the input has {extents[row]:.0f} bands, and needs at least {least}.")
        return np.minimum(extents, self.n_mfcc)

    def matrix(self, extent: int) -> np.ndarray:
        kind, bands, results = self.dct_type, np.arange(extent), np.arange(min(extent, self.n_mfcc))[:, None]
        angles = np.pi * (bands + 0.5 * (kind in (2, 4))) * (results + 0.5 * (kind in (3, 4)))
        weights = np.cos(angles / (extent - (kind == 1)))
        share = np.sqrt(0.5) if self.normalize else 0.5
        if kind == 1:
            weights[:, [0, -1]] *= share
        elif kind == 3:
            weights[:, 0] *= share
        elif kind == 2 and self.normalize:
            weights[0] *= share
        if self.normalize:
            weights *= np.sqrt(2 / extent)
        if lifter := float(np.float32(self.lifter)):
            weights *= 1 + lifter / 2 * np.sin(np.pi * (results + 1) / lifter)
        return weights
