"""The operators that reductions are lowered to."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feedline_server.graph.context import Batch, refuse_rows
from feedline_server.graph.declaration import KernelOperator, Plan
from feedline_server.graph.kernel import Stream
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec
from feedline_server.ops.common.axes import named_axes, numbered_axes, shown
from feedline_server.ops.reductions.folding import SQUARES, SUM, Folding, alternating
from feedline_server.ops.reductions.on_cpu import reduce_on_cpu
from feedline_server.ops.reductions.on_gpu import reduce_on_gpu

_FLOAT64 = np.dtype(np.float64)


def reduced_axes(axes: list[int] | None, names: str | None, source: Spec) -> list[int]:
    if names is not None:
        return named_axes(names, source.layout)
    return list(range(source.ndim)) if axes is None else numbered_axes(axes, source.ndim)


def reduced_spec(source: Spec, axes: Sequence[int], keep_dims: bool, dtype: np.dtype) -> Spec:
    left = [axis for axis in range(source.ndim) if keep_dims or axis not in axes]
    shape = tuple(1 if axis in axes else source.shape[axis] for axis in left)
    return Spec(dtype, shape, "".join(source.layout[axis] for axis in left) if source.layout else "")


def refuse_odd_centres(centres: np.ndarray, results: np.ndarray) -> None:
    """Given the shapes of both."""
    count = centres.prod(axis=1)
    refuse_rows(
        (np.abs(count - results.prod(axis=1)) > 0) & (count != 1),
        lambda row: f"the mean has the shape {shown(centres[row])}, but needs one value or {shown(results[row])}.",
    )


class Reduce(KernelOperator):
    """The inputs are the data, float32 centres if `centred`, and last a guide if `axes` is None."""

    kind: int
    dtype: np.dtype  # float32, float64, or an integer type to which the total is cut
    axes: list[int] | None  # None for those on which the guide has the extent 1
    keep_dims = True
    centred = False
    ddof: int | None = None  # divide by the number of terms less this
    zero_up_to: float = -math.inf  # the result is 0 if that divisor is no greater
    over_batch = False  # count the terms of all samples
    root = False

    follows_shapes = True

    def infer(self, *inputs: Spec) -> Spec:
        if self.axes is None:
            return Spec(self.dtype, (None,) * inputs[0].ndim, inputs[0].layout)
        return reduced_spec(inputs[0], self.axes, self.keep_dims, self.dtype)

    def plan(self, batch: Batch, *inputs: Extents) -> Plan:
        shapes = inputs[0].shapes
        axes = _marked_axes(inputs[-1].shapes, shapes) if self.axes is None else self.axes
        marked = np.isin(np.arange(shapes.shape[1]), axes)
        results = np.where(marked, 1, shapes) if self.keep_dims else shapes[:, ~marked]
        if self.centred:
            refuse_odd_centres(inputs[1].shapes, results)
        divisors = None
        if self.ddof is not None:
            terms = shapes[:, marked].prod(axis=1, dtype=np.float64)
            divisors = np.full(len(terms), terms.sum() if self.over_batch else terms) - self.ddof
            divisors[divisors <= self.zero_up_to] = np.inf
        folding = Folding(self.kind, self._total(inputs[0].dtype), alternating(shapes, axes), divisors, self.root)
        return Plan(results, folding)

    def _total(self, source: np.dtype) -> np.dtype:
        # A sum of 64-bit integers wraps round, which a float result must not show.
        if source.kind == "f" or self.kind == SQUARES or (source.itemsize == 8 and self.dtype.kind == "f"):
            return _FLOAT64
        return np.dtype(f"{source.kind}8")

    def cpu(self, params: Folding, inputs: Sequence[Ragged], out: Ragged) -> None:
        reduce_on_cpu(params, inputs[0], inputs[1] if self.centred else None, out)

    def gpu(self, stream: Stream, params: Folding, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        reduce_on_gpu(stream, params, inputs[0], inputs[1] if self.centred else None, out)


def _marked_axes(guide: np.ndarray, shapes: np.ndarray) -> list[int]:
    marked = (guide == 1).all(axis=0)
    refuse_rows(
        (guide != shapes) & ~marked,
        lambda row: (
            f"a statistic of shape {shown(guide[row])} does not suit a sample of shape {shown(shapes[row])}: along "
            "each axis, its extent must be the sample's, or 1 for every sample."
        ),
    )
    return np.flatnonzero(marked).tolist()


class BatchSum(KernelOperator):
    """Adds up the samples of a batch, which a kernel has stored one after another, as float32."""

    across_batch = True

    def infer(self, source: Spec) -> Spec:
        return replace(source, dtype=np.dtype(np.float32))

    def plan(self, batch: Batch, source: Extents) -> Plan:
        shapes = source.shapes
        refuse_rows(
            shapes != shapes[0],
            lambda row: (
                f"its statistics have the shape {shown(shapes[row])} and the first sample's have {shown(shapes[0])}. "
                "With batch=True, samples may differ only along the reduced axes."
            ),
        )
        return Plan(shapes)

    def cpu(self, params: None, inputs: Sequence[Ragged], out: Ragged) -> None:
        reduce_on_cpu(_as_one_sample(inputs[0]), inputs[0].part(slice(0, 1)), None, out.part(slice(0, 1)))

    def gpu(self, stream: Stream, params: None, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        first, result = (item.part(slice(0, 1)).on_device(item.pointer) for item in (inputs[0], out))
        reduce_on_gpu(stream, _as_one_sample(inputs[0]), first, None, result)


def _as_one_sample(source: Extents) -> Folding:
    return Folding(SUM, _FLOAT64, np.array([[1, len(source), source.counts[0]]]), None, False)
