"""transpose"""

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg, Plan, operator
from feedline_server.graph.ragged import Extents, Spec
from feedline_server.ops.common.axes import dense_strides, fitting_layout
from feedline_server.ops.gather.base import Gather
from feedline_server.ops.gather.window import Window


@operator("transpose")
class Transpose(Gather):
    """Put the axes in another order."""

    perm: list[int] | None = Arg("int", "For each new axis, the old one. The default reverses them.", many=True)
    transpose_layout: bool = Arg("bool", "Whether the names in the layout move with their axes.", True)
    output_layout: str = Arg("str", "The layout of the result, in place of the input's.", "")

    def infer(self, source: Spec) -> Spec:
        order = self._order(source.ndim)
        if sorted(order) != list(range(source.ndim)):
            raise ArgumentError(f"'perm' is {order}, but must hold each of the {source.ndim} axes once, from 0.")
        moved = "".join(source.layout[axis] for axis in order) if source.layout else ""
        layout = self.output_layout or (moved if self.transpose_layout else source.layout)
        shape = tuple(source.shape[axis] for axis in order)
        return Spec(source.dtype, shape, fitting_layout(layout, source.ndim, "output_layout"))

    def plan(self, batch: Batch, source: Extents) -> Plan:
        shapes = source.shapes
        order = self._order(shapes.shape[1])
        return Plan(shapes[:, order], Window.strided(shapes[:, order], dense_strides(shapes)[:, order]))

    def _order(self, ndim: int) -> list[int]:
        return list(reversed(range(ndim))) if self.perm is None else self.perm
