"""pad"""

from dataclasses import replace

import numpy as np

from feedline_server.graph.context import Batch, PerSample
from feedline_server.graph.declaration import Arg, Plan, operator
from feedline_server.graph.ragged import Extents, Spec
from feedline_server.ops.common.axes import axes_or_all
from feedline_server.ops.common.convert import truncate
from feedline_server.ops.gather.base import Gather
from feedline_server.ops.gather.window import Window


@operator("pad")
class Pad(Gather):
    """Pad each sample at its end: up to `shape`, or to the largest in the batch, and then to a multiple of `align`.

    Padding to the largest looks across the batch, so a result then depends on the batch size and the ranks.
    """

    axes: PerSample = Arg("int", "The axes to pad. The default is all.", many=True, per_sample=True)
    axis_names: str | None = Arg("str", "The axes to pad, by their names.")
    shape: PerSample = Arg(
        "int",
        "The least extent on each of those axes, or -1 for the largest in the batch. A longer sample is not cut.",
        many=True,
        per_sample=True,
    )
    align: PerSample = Arg("int", "What those extents are to be multiples of.", many=True, per_sample=True, minimum=1)
    fill_value: PerSample = Arg("float", "What to pad with.", 0.0, per_sample=True, finite=False)

    def check(self) -> None:
        self.refuse_together("axes", "axis_names")

    def infer(self, source: Spec) -> Spec:
        return Spec.from_extents(source.dtype, self._padded(None, source.extents(), source.layout), source.layout)

    def plan(self, batch: Batch, source: Extents) -> Plan:
        shapes = self._padded(batch, source.shapes.astype(np.float64), source.layout)
        fills = truncate(self.fill_value.values(batch), source.dtype)[:, None]
        return Plan(shapes, replace(Window.cut(source.shapes, np.zeros_like(shapes), shapes), fills=fills))

    def _padded(self, batch: Batch | None, source: np.ndarray, layout: str) -> np.ndarray:
        if (chosen := axes_or_all(self.axes, self.axis_names, batch, source.shape[1], layout)) is None:
            return np.full_like(source, np.nan)
        axes, for_axes = chosen
        least = source.max(axis=0)[axes]
        if self.shape.given and self.shape.constant != []:
            asked = for_axes(self.shape)
            least = np.where(asked <= 0, least, asked)
        extents = np.maximum(np.take_along_axis(source, axes, 1), least)
        if self.align.given and self.align.constant != []:
            multiples = for_axes(self.align)
            extents = np.ceil(extents / multiples) * multiples
        padded = source.copy()
        np.put_along_axis(padded, axes, extents, 1)
        return padded
