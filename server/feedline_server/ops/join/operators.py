"""cat and stack"""

from collections.abc import Sequence

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, refuse_rows
from feedline_server.graph.declaration import Arg, Input, KernelOperator, Output, Plan, operator
from feedline_server.graph.kernel import Stream
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec
from feedline_server.ops.common.axes import layout_with, named_axes, numbered_axes, one_letter, shown
from feedline_server.ops.join.kernels import join_on_cpu, join_on_gpu


class Join(KernelOperator):
    """The params are the rows of each sample, followed by the bytes of each input's piece."""

    inputs = Input("From 1 to 999, of one type and one number of axes.", most=999)
    joined = Output("The joined samples.")

    axis_name: str | None

    follows_shapes = True

    def check(self) -> None:
        one_letter(self.axis_name)

    def axis_of(self, ndim: int, layout: str) -> int:
        raise NotImplementedError

    def layout_of(self, first: Spec, axis: int) -> str:
        return first.layout

    def shapes_of(self, shapes: np.ndarray, axis: int) -> np.ndarray:
        """`shapes` is indexed by sample, input and axis."""
        raise NotImplementedError

    def infer(self, *inputs: Spec) -> Spec:
        first = inputs[0]
        for place, other in enumerate(inputs):
            if other.dtype != first.dtype:
                raise ArgumentError(f"input 0 is {first.dtype} and input {place} is {other.dtype}. Use fn.cast on one.")
            if other.ndim != first.ndim:
                raise ArgumentError(f"input 0 has {first.ndim} axes and input {place} has {other.ndim}.")
        axis = self.axis_of(first.ndim, first.layout)
        shapes = self.shapes_of(np.stack([item.extents() for item in inputs], axis=1), axis)
        return Spec.from_extents(first.dtype, shapes, self.layout_of(first, axis))

    def plan(self, batch: Batch, *inputs: Extents) -> Plan:
        shapes = np.stack([item.shapes for item in inputs], axis=1)
        axis = self.axis_of(shapes.shape[2], inputs[0].layout)
        rows, pieces = shapes[:, :1, :axis].prod(axis=2), shapes[:, :, axis:].prod(axis=2) * inputs[0].dtype.itemsize
        return Plan(self.shapes_of(shapes, axis), np.concatenate([rows, pieces], axis=1))

    def cpu(self, params: np.ndarray, inputs: Sequence[Ragged], out: Ragged) -> None:
        join_on_cpu(out.addresses, np.stack([item.addresses for item in inputs], axis=1), params)

    def gpu(self, stream: Stream, params: np.ndarray, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        join_on_gpu(stream, out.addresses, np.stack([item.addresses for item in inputs], axis=1), params)


def _common(shapes: np.ndarray, free_axis: int | None = None) -> np.ndarray:
    """The extents that all inputs must share."""
    common = np.fmax.reduce(shapes, axis=1)
    short = (shapes < common[:, None]) & (np.arange(shapes.shape[2]) != free_axis)

    def explain(row: int) -> str:
        place, axis = np.argwhere(short[row])[0]
        one, other = sorted([place, np.nanargmax(shapes[row, :, axis])])
        rule = "must be equal" if free_axis is None else f"may differ only along axis {free_axis}"
        both = f"{shown(shapes[row, one])} and {shown(shapes[row, other])}"
        return f"inputs {one} and {other} have the shapes {both}, which {rule}."

    refuse_rows(short, explain)
    return common


@operator("cat")
class Cat(Join):
    """Join samples along an axis that they have. The result has the layout of the first input."""

    axis: int | None = Arg("int", "The axis, counted from the end if negative. The default is 0.")
    axis_name: str | None = Arg("str", "The axis, by its name in the first input's layout.")

    def check(self) -> None:
        super().check()
        self.refuse_together("axis", "axis_name")

    def axis_of(self, ndim: int, layout: str) -> int:
        if not ndim:
            raise ArgumentError("scalars have no axis to be joined along. Use fn.stack.")
        if self.axis_name:
            return named_axes(self.axis_name, layout, "axis_name")[0]
        return numbered_axes([self.axis or 0], ndim, "axis")[0]

    def shapes_of(self, shapes: np.ndarray, axis: int) -> np.ndarray:
        result = _common(shapes, axis)
        result[:, axis] = shapes[:, :, axis].sum(axis=1)
        return result


@operator("stack")
class Stack(Join):
    """Join samples of one shape along a new axis. With `axis=-1` their elements are interleaved."""

    axis: int = Arg("int", "Where the new axis is in the result, counted from the end if negative.", 0)
    axis_name: str | None = Arg("str", "Its name. Without one the result has no layout.")

    def axis_of(self, ndim: int, layout: str) -> int:
        return numbered_axes([self.axis], ndim + 1, "axis")[0]

    def layout_of(self, first: Spec, axis: int) -> str:
        return layout_with(first, {axis: self.axis_name}, "axis_name") if self.axis_name else ""

    def shapes_of(self, shapes: np.ndarray, axis: int) -> np.ndarray:
        return np.insert(_common(shapes), axis, shapes.shape[1], axis=1)
