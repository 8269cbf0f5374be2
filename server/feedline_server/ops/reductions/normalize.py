"""normalize"""

from dataclasses import replace

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, Input, Output, ViewOperator, operator
from feedline_server.graph.lowering import CompositeOperator, Lowering
from feedline_server.graph.ragged import Extents, Spec
from feedline_server.ops.cast import as_type
from feedline_server.ops.common.axes import shown, with_rank
from feedline_server.ops.constant import Const
from feedline_server.ops.elementwise.arithmetic import apply
from feedline_server.ops.reductions.base import BatchSum, Reduce, reduced_axes
from feedline_server.ops.reductions.folding import SQUARES, SUM


@operator("normalize")
class Normalize(CompositeOperator):
    """Give `scale * (x - mean) / sqrt(variance + epsilon) + shift`, computed in float32.

    What is not given is measured over `axes`. No more elements than `ddof` have the variance 0. Where `epsilon` and a
    variance that is measured or given as a tensor are 0, the result is `shift`.
    """

    data = Input("Any tensors.")
    result = Output("The same shapes and layout.")

    axes: list[int] | None = Arg(
        "int",
        "The axes to measure over. The default is those where a given `mean` or `stddev` has the extent 1, else all.",
        many=True,
    )
    axis_names: str | None = Arg("str", "Those axes, by their names.")
    mean: PerSample = Arg(
        "float", "A number, or a tensor with the extent 1 on those axes.", per_sample=True, tensor=True
    )
    stddev: PerSample = Arg("float", "The root of the variance, given as `mean` is.", per_sample=True, tensor=True)
    batch: bool = Arg("bool", "Measure over the whole batch. A result then depends on its other samples.", False)
    ddof: int = Arg("int", "The variance divides by the number of elements less this.", 0, minimum=0)
    epsilon: float = Arg("float", "It is added to the variance.", 0.0, minimum=0)
    scale: float = Arg("float", "The standard deviation of the result.", 1.0)
    shift: float = Arg("float", "The mean of the result.", 0.0)
    dtype: np.dtype = Arg("dtype", "The type to convert to, as `cast` does.", "float32")

    def check(self) -> None:
        self.refuse_together("axes", "axis_names")
        if self.axes == [] or self.axis_names == "":
            raise ArgumentError("it needs at least one axis to measure over.")

    def infer(self, source: Spec) -> Spec:
        axes = self._axes(source)
        for given in (self.mean, self.stddev):
            if given.spec and given.length != 1:
                if self.batch:
                    raise ArgumentError(f"with batch=True, '{given.name}' can only be one number.")
                _aligned(given.name, given.spec.extents(), source.extents(), axes)
        return replace(source, dtype=self.dtype)

    def lower(self, parts: Lowering, source: str) -> None:
        def given(argument: PerSample) -> str | None:
            if argument.ref is None:
                number = argument.constant
                return None if number is None else parts.add(Const, numbers=np.array(number, np.float32))
            value = as_type(parts, argument.ref, "float32")
            return parts.add(_Statistic, value, source, argument=argument.name, axes=axes)

        def measured(*operands: str, **options: object) -> str:
            dtype = np.dtype("f8" if self.batch else "f4")
            operands += (guide,) if guide else ()
            result = parts.add(Reduce, *operands, axes=axes, dtype=dtype, over_batch=self.batch, **options)
            return parts.add(BatchSum, result) if self.batch else result

        axes = self._axes(parts.specs[source])
        if parts.specs[source].dtype.name in ("bool", "float16"):
            source = as_type(parts, source, "float32")
        mean, stddev = given(self.mean), given(self.stddev)
        guide = (mean if self.mean.ref and self.mean.length != 1 else stddev) if axes is None else None
        mean = mean or measured(source, kind=SUM, ddof=0)
        if stddev and not self.epsilon:
            spread = stddev
        else:
            variance = apply(parts, "mul", stddev, stddev) if stddev else None
            variance = variance or measured(source, mean, kind=SQUARES, centred=True, ddof=self.ddof, zero_up_to=0)
            spread = apply(parts, "sqrt", apply(parts, "add", variance, self.epsilon))
        gain = apply(parts, "fdiv", self.scale, spread)
        if self.stddev.constant is None:
            gain = apply(parts, "select", apply(parts, "eq", spread, 0), 0, gain)
        # A view ends an expression, so the gain is worked out once and not for every element.
        gain = parts.add(_Statistic, gain, source, argument="stddev", axes=None)
        scaled = apply(parts, "mul", apply(parts, "sub", as_type(parts, source, "float32"), mean), gain)
        as_type(parts, apply(parts, "add", scaled, self.shift) if self.shift else scaled, self.dtype)

    def _axes(self, source: Spec) -> list[int] | None:
        """None if the shape of a given tensor decides."""
        is_guided = any(given.ref and given.length != 1 for given in (self.mean, self.stddev))
        if is_guided and self.axes is None and self.axis_names is None:
            return None
        return reduced_axes(self.axes, self.axis_names, source)


class _Statistic(ViewOperator):
    """The first input, checked against the second and with as many axes."""

    argument: str
    axes: list[int] | None

    def infer(self, statistic: Spec, source: Spec) -> Spec:
        shapes = _aligned(self.argument, statistic.extents(), source.extents(), self.axes)
        return Spec.from_extents(statistic.dtype, shapes)

    def shapes(self, batch: Batch, *inputs: Extents) -> np.ndarray:
        return _aligned(self.argument, inputs[0].shapes, inputs[1].shapes, self.axes)


def _aligned(argument: str, own: np.ndarray, source: np.ndarray, axes: list[int] | None) -> np.ndarray:
    if (own == 1).all():
        return np.ones_like(source)
    if own.shape[1] > source.shape[1]:
        raise ArgumentError(f"'{argument}' has {own.shape[1]} axes, and the input has {source.shape[1]}.")
    aligned = with_rank(own, source.shape[1])
    wanted = np.where(aligned == 1 if axes is None else np.isin(np.arange(source.shape[1]), axes), 1, source)
    refuse_rows(
        np.abs(aligned - wanted) > 0,
        lambda row: (
            f"'{argument}' has the shape {shown(own[row])}, but for a sample of shape {shown(source[row])} it needs "
            f"{shown(wanted[row])}."
        ),
    )
    return aligned
