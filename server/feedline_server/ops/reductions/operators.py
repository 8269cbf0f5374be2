"""reductions.*"""

import math
from typing import ClassVar

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.declaration import Arg, Input, Output, operator
from feedline_server.graph.lowering import CompositeOperator, Lowering
from feedline_server.graph.ragged import Spec
from feedline_server.ops.cast import as_type
from feedline_server.ops.common.axes import INTEGERS, one_of, require_type
from feedline_server.ops.elementwise.arithmetic import Apply
from feedline_server.ops.reductions.base import Reduce, reduced_axes, reduced_spec, refuse_odd_centres
from feedline_server.ops.reductions.folding import MAX, MIN, SQUARES, SUM


def _widest(source: np.dtype) -> str:
    return "float32" if source.kind == "f" else np.dtype(f"{source.kind}8").name


class Reduction(CompositeOperator):
    role = "measure"

    data = Input("Integers or float32.")
    result = Output("One value for each position on the axes that are left.")

    axes: list[int] | None = Arg("int", "The axes to reduce. The default is all; an empty list is none.", many=True)
    axis_names: str | None = Arg("str", "The axes to reduce, by their names.")
    keep_dims: bool = Arg("bool", "Keep the reduced axes, with the extent 1.", False)

    kind: ClassVar[int]
    dtype: np.dtype | None = None

    def check(self) -> None:
        self.refuse_together("axes", "axis_names")

    def result_types(self, source: np.dtype) -> list[str]:
        """Those that are allowed, with the default first."""
        return [source.name]

    def infer(self, source: Spec, *others: Spec) -> Spec:
        require_type(source.dtype, (*INTEGERS, "float32"))
        allowed = self.result_types(source.dtype)
        if self.dtype is not None and self.dtype.name not in allowed:
            raise ArgumentError(f"for an input of {source.dtype}, 'dtype' must be {one_of(allowed)}, not {self.dtype}.")
        dtype = np.dtype(allowed[0]) if self.dtype is None else self.dtype
        return reduced_spec(source, reduced_axes(self.axes, self.axis_names, source), self.keep_dims, dtype)

    def lower(self, parts: Lowering, *inputs: str) -> None:
        self.reduce(parts, *inputs, dtype=parts.specs[self.node.outputs[0]].dtype)

    def reduce(self, parts: Lowering, *inputs: str, **options: object) -> str:
        axes = reduced_axes(self.axes, self.axis_names, parts.specs[inputs[0]])
        return parts.add(Reduce, *inputs, kind=self.kind, axes=axes, keep_dims=self.keep_dims, **options)


@operator("reductions.sum")
class Sum(Reduction):
    """Add up elements. The sum is kept in 64 bits, and an integer one wraps round when it is cut to its type."""

    dtype: np.dtype | None = Arg(
        "dtype",
        "By default int64 or uint64 for integers. Narrower integers may also give their own type or float32.",
    )

    kind = SUM

    def result_types(self, source: np.dtype) -> list[str]:
        return [_widest(source), source.name, *["float32"] * (source.itemsize < 8)]


@operator("reductions.min")
class Min(Reduction):
    """The least element. A NaN is passed over, and the least of nothing is the type's largest value."""

    kind = MIN


@operator("reductions.max")
class Max(Reduction):
    """The greatest element. A NaN is passed over, and the greatest of nothing is the type's smallest value."""

    kind = MAX


class Average(Reduction):
    dtype: np.dtype | None = Arg("dtype", "float32, the default, or the input's type, which drops the fraction.")

    root: ClassVar[bool] = False

    def result_types(self, source: np.dtype) -> list[str]:
        return ["float32", source.name]

    def lower(self, parts: Lowering, *inputs: str) -> None:
        whole = self.dtype is not None and self.dtype.kind != "f"
        result = self.reduce(parts, *inputs, dtype=np.dtype("f8" if whole else "f4"), ddof=0, root=self.root)
        if whole and self.dtype is not None:
            as_type(parts, parts.add(Apply, result, function="trunc"), self.dtype)


@operator("reductions.mean")
class Mean(Average):
    """The mean of the elements."""

    kind = SUM


@operator("reductions.mean_square")
class MeanSquare(Average):
    """The mean of the elements' squares."""

    dtype: np.dtype | None = Arg("dtype", "float32, the default, or the integer of 64 bits with the input's sign.")

    kind = SQUARES

    def result_types(self, source: np.dtype) -> list[str]:
        return ["float32", _widest(source)]


@operator("reductions.rms")
class Rms(Average):
    """The square root of the mean of the elements' squares."""

    kind = SQUARES
    root = True


@operator("reductions.variance")
class Variance(Reduction):
    """The sum of the squared distances from a given mean, over the number of elements less `ddof`, as float32.

    With no more elements than `ddof` it is what that division gives: infinite, NaN or negative. Over no axes it is 0.
    """

    data = Reduction.data
    mean = Input("One value, or one for each of the result's, as `reductions.mean` gives for the same axes.")

    ddof: int = Arg("int", "1 gives the unbiased estimate.", 0)

    kind = SQUARES
    root: ClassVar[bool] = False

    def result_types(self, source: np.dtype) -> list[str]:
        return ["float32"]

    def infer(self, *inputs: Spec) -> Spec:
        result = super().infer(*inputs)
        refuse_odd_centres(inputs[1].extents(), result.extents())
        return result

    def lower(self, parts: Lowering, *inputs: str) -> None:
        mean = as_type(parts, inputs[1], "float32")
        no_axes = self.axes == [] or self.axis_names == ""
        options = {"ddof": self.ddof, "root": self.root, "zero_up_to": math.inf if no_axes else -math.inf}
        self.reduce(parts, inputs[0], mean, dtype=np.dtype("f4"), centred=True, **options)


@operator("reductions.std_dev")
class StdDev(Variance):
    """The square root of `reductions.variance`."""

    root = True
