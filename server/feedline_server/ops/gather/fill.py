"""zeros, ones, full and their _like forms"""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from feedline._core.schema import Ref
from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, Input, Output, Plan, operator
from feedline_server.graph.lowering import CompositeOperator, Lowering
from feedline_server.graph.ragged import Extents, Spec
from feedline_server.ops.cast import as_type
from feedline_server.ops.common.axes import dense_strides, fitting_layout, shapes_from, shown, with_rank
from feedline_server.ops.constant import Const
from feedline_server.ops.gather.base import Gather
from feedline_server.ops.gather.window import Window
from feedline_server.ops.shapes import Shapes


class Spread(Gather):
    """Writes out each sample of a repeated batch."""

    def infer(self, source: Spec) -> Spec:
        return source

    def plan(self, batch: Batch, source: Extents) -> Plan:
        counts = source.counts[:, None]
        return Plan(source.shapes, Window.strided(counts, np.ones_like(counts)))


class Shaped:
    shape: PerSample = Arg("int", "The shape. The default is a scalar.", many=True, per_sample=True, minimum=0)
    layout: str = Arg("str", "The names of the axes.", "")

    def spec_of(self, dtype: np.dtype) -> Spec:
        shapes = shapes_from(self.shape, None)
        return Spec.from_extents(dtype, shapes, fitting_layout(self.layout, shapes.shape[1]))


@operator("full")
class Full(Shaped, Gather):
    """Fill a shape with a value, or with a tensor that broadcasts to it."""

    data = Input("The fill value, which gives the type too.")

    def infer(self, source: Spec) -> Spec:
        result = self.spec_of(source.dtype)
        _aligned(source.extents(), result.extents())
        return result

    def plan(self, batch: Batch, source: Extents) -> Plan:
        shapes = shapes_from(self.shape, batch)
        own = _aligned(source.shapes, shapes)
        return Plan(shapes, Window.strided(shapes, dense_strides(own) * (own != 1)))


def _aligned(own: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """The fill value's shapes, with as many axes as the result's."""
    rank = max(own.shape[1], shapes.shape[1])
    padded = with_rank(own, rank)
    refuse_rows(
        (np.abs(padded - with_rank(shapes, rank)) > 0) & (padded != 1),
        lambda row: f"a fill value of shape {shown(own[row])} does not broadcast to the shape {shown(shapes[row])}.",
    )
    return padded[:, rank - shapes.shape[1] :]


class Filled(Shaped, CompositeOperator):
    result = Output("The new samples.")

    dtype: np.dtype = Arg("dtype", "The type.", "int32")

    number: ClassVar[int]

    def infer(self) -> Spec:
        return self.spec_of(self.dtype)

    def lower(self, parts: Lowering) -> None:
        parts.add(Full, parts.add(Const, numbers=np.array(self.number, self.dtype)), shape=self.node.args.get("shape"))


@operator("zeros")
class Zeros(Filled):
    """Fill a shape with 0."""

    number = 0


@operator("ones")
class Ones(Filled):
    """Fill a shape with 1."""

    number = 1


class FilledLike(CompositeOperator):
    data_like = Input("Gives the shape, the layout and the type.")
    result = Output("The new samples.")

    def fill(self, parts: Lowering, value: str) -> None:
        parts.add(Full, value, shape=Ref(parts.add(Shapes, self.node.inputs[0])))


@operator("full_like")
class FullLike(FilledLike):
    """Fill the shape of an input with a value, or with a tensor that broadcasts to it."""

    data_like = FilledLike.data_like
    fill_value = Input("It is converted to the type of `data_like`, as by `cast`.")

    def infer(self, like: Spec, value: Spec) -> Spec:
        _aligned(value.extents(), like.extents())
        return like

    def lower(self, parts: Lowering, like: str, value: str) -> None:
        self.fill(parts, as_type(parts, value, parts.specs[like].dtype))


class NumberLike(FilledLike):
    dtype: np.dtype | None = Arg("dtype", "The type, in place of the input's.")

    number: ClassVar[int]

    def infer(self, source: Spec) -> Spec:
        return source if self.dtype is None else replace(source, dtype=self.dtype)

    def lower(self, parts: Lowering, source: str) -> None:
        self.fill(parts, parts.add(Const, numbers=np.array(self.number, parts.specs[self.node.outputs[0]].dtype)))


@operator("zeros_like")
class ZerosLike(NumberLike):
    """Fill the shape of an input with 0."""

    number = 0


@operator("ones_like")
class OnesLike(NumberLike):
    """Fill the shape of an input with 1."""

    number = 1
