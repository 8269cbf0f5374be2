"""erase"""

from dataclasses import replace

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, Plan, operator
from feedline_server.graph.ragged import Extents, Spec
from feedline_server.ops.common.axes import dense_strides, named_axes, numbered_axes
from feedline_server.ops.common.convert import truncate
from feedline_server.ops.gather.base import Gather
from feedline_server.ops.gather.window import Window, fill_axis


@operator("erase")
class Erase(Gather):
    """Fill boxes of each sample. Coordinates drop their fractions, and what lies outside the sample is ignored.

    `anchor` and `shape` list one box after another, and samples may differ in how many they have.
    """

    anchor: PerSample = Arg("float", "Where each box starts.", [], many=True, per_sample=True)
    shape: PerSample = Arg("float", "The extents of each box.", [], many=True, per_sample=True)
    axes: list[int] | None = Arg("int", "The axes that the coordinates are for. The default is all but C.", many=True)
    axis_names: str | None = Arg("str", "Those axes by name. It wins over `axes`.")
    fill_value: PerSample = Arg(
        "float", "What to fill with: one, or one a channel.", [0.0], many=True, per_sample=True, finite=False
    )
    centered_anchor: bool = Arg("bool", "Whether an anchor is the centre of its box.", False)
    normalized: bool | None = Arg("bool", "Sets both of the next two.")
    normalized_anchor: bool | None = Arg("bool", "Whether anchors are fractions of the extents. By default not.")
    normalized_shape: bool | None = Arg("bool", "Whether shapes are fractions of the extents. By default not.")

    def check(self) -> None:
        self.refuse_together("normalized", "normalized_anchor normalized_shape")

    def infer(self, source: Spec) -> Spec:
        axes = self._axes(source.ndim, source.layout)
        lengths = [part.length if part.ref else len(part.constant) for part in (self.anchor, self.shape)]
        if None not in lengths:
            _refuse_odd_lengths(np.array(lengths[:1]), np.array(lengths[1:]), len(axes))
        if self.fill_value.ref is None or self.fill_value.length is not None:
            fill_axis(self.fill_value.values(None).shape[1], source.extents(), source.layout)
        return source

    def plan(self, batch: Batch, source: Extents) -> Plan:
        shapes, fills = source.shapes, self.fill_value.values(batch)
        axis = fill_axis(fills.shape[1], shapes, source.layout)
        holes = self._holes(batch, shapes, self._axes(shapes.shape[1], source.layout))
        window = Window.strided(shapes, dense_strides(shapes))
        return Plan(shapes, replace(window, fills=truncate(fills, source.dtype), fill_axis=axis, holes=holes))

    def _axes(self, ndim: int, layout: str) -> list[int]:
        if self.axis_names:
            return named_axes(self.axis_names, layout)
        axes = numbered_axes(self.axes or [axis for axis in range(ndim) if layout[axis : axis + 1] != "C"], ndim)
        if not axes:
            raise ArgumentError("the input has no axis to erase along.")
        return axes

    def _holes(self, batch: Batch, shapes: np.ndarray, axes: list[int]) -> np.ndarray:
        anchors, sizes = self.anchor.ragged(batch), self.shape.ragged(batch)
        _refuse_odd_lengths(anchors.counts, sizes.counts, len(axes))
        counts = anchors.counts // len(axes)
        present = np.arange(counts.max()) < counts[:, None]
        # In single precision, as DALI has them: 0.7 of 10 is 7 there, and just under 7 in double precision.
        lengths = np.repeat(shapes[:, axes], counts, axis=0).astype(np.float32)
        start, size = (part.data.astype(np.float32).reshape(-1, len(axes)) for part in (anchors, sizes))
        with np.errstate(over="ignore", invalid="ignore"):
            start = start * lengths if self.normalized or self.normalized_anchor else start
            size = size * lengths if self.normalized or self.normalized_shape else size
            start = start - size * np.float32(0.5) if self.centered_anchor else start
            ends = np.nan_to_num(np.stack([start, start + size], axis=1))
        boxes = np.repeat(np.stack([np.zeros_like(shapes), shapes], axis=1), counts, axis=0)
        boxes[..., axes] = np.clip(ends, 0, boxes[:, 1:, axes])
        holes = np.zeros((*present.shape, 2, shapes.shape[1]), np.int64)
        holes[present] = boxes
        return holes


def _refuse_odd_lengths(anchors: np.ndarray, sizes: np.ndarray, axes: int) -> None:
    refuse_rows(
        (anchors != sizes) | (anchors % axes != 0),
        lambda row: f"'anchor' has {anchors[row]} values and 'shape' has {sizes[row]}. Each needs {axes} for each box.",
    )
