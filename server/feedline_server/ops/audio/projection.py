"""The base of the operators that multiply one axis by a matrix, which follows from that axis's extent."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numba import float32

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import KernelOperator, Plan
from feedline_server.graph.kernel import Kernel, Stream, grid_for
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec, refuse_oversize
from feedline_server.native.primitives import native, pointer
from feedline_server.ops.common.axes import require_type
from feedline_server.ops.common.groups import THREADS
from feedline_server.ops.common.pieces import Pieces

_RESULTS_A_JOB = 4 * THREADS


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
