"""one_hot"""

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, SampleError
from feedline_server.graph.declaration import Arg, Input, Output, operator
from feedline_server.graph.lowering import CompositeOperator, Lowering
from feedline_server.graph.ragged import Ragged, Spec
from feedline_server.ops.common.axes import INTEGERS, layout_with, one_letter, require_type
from feedline_server.ops.common.convert import truncate
from feedline_server.ops.constant import Const
from feedline_server.ops.elementwise.arithmetic import apply
from feedline_server.ops.views import Copy, Reshape


@operator("one_hot")
class OneHot(CompositeOperator):
    """Add an axis of classes, which holds `on_value` at each element's class and `off_value` elsewhere.

    An element that is no class gives only `off_value`, unless `strict`. Without `axis`, samples that the graph shows to
    have one element, as a reader's labels do, count as scalars.
    """

    data = Input("Class numbers. A float drops its fraction.")
    result = Output("The encoded samples.")

    num_classes: int = Arg("int", "The extent of the new axis.", 0, minimum=0, maximum=1 << 24)
    axis: int | None = Arg("int", "Where the new axis is in the result. The default, as -1, is last.", minimum=-1)
    axis_name: str | None = Arg("str", "Its name. Without one the result has no layout.")
    on_value: np.ndarray = Arg("float", "The value at the class.", 1.0, finite=False)
    off_value: np.ndarray = Arg("float", "The value elsewhere.", 0.0, finite=False)
    dtype: np.dtype = Arg("dtype", "The type of the result.", "float32")
    strict: bool | None = Arg(
        "bool",
        "Beyond DALI: whether an element that is no class makes a bad sample. If it is not given, registration warns "
        "of a reader's labels that are none.",
    )

    def check(self) -> None:
        one_letter(self.axis_name)

    def infer(self, labels: Spec) -> Spec:
        require_type(labels.dtype, (*INTEGERS, "float32", "float64"))
        source, axis = self._placed(labels)
        layout = layout_with(source, {axis: self.axis_name}, "axis_name") if self.axis_name else ""
        return Spec(self.dtype, (*source.shape[:axis], self.num_classes, *source.shape[axis:]), layout)

    def lower(self, parts: Lowering, labels: str) -> None:
        source, axis = self._placed(parts.specs[labels])
        labels = parts.add(_RequireClasses, labels, count=self.num_classes) if self.strict else labels
        labels = parts.add(Reshape, labels, src_dims=[*range(axis), -1, *range(axis, source.ndim)], layout="")
        if source.dtype.kind == "f":
            labels = apply(parts, "trunc", labels)
        shape = [self.num_classes, *[1] * (source.ndim - axis)]
        classes = parts.add(Const, numbers=np.arange(self.num_classes, dtype=np.int32), shape=shape)
        values = [parts.add(Const, numbers=truncate(value, self.dtype)) for value in (self.on_value, self.off_value)]
        apply(parts, "select", apply(parts, "eq", labels, classes), *values)

    def _placed(self, source: Spec) -> tuple[Spec, int]:
        if self.axis is None and all(extent == 1 for extent in source.shape):
            source = Spec(source.dtype, ())
        axis = source.ndim if self.axis is None or self.axis < 0 else self.axis
        if axis > source.ndim:
            raise ArgumentError(f"'axis' is {axis}, but the result has only {source.ndim + 1} axes.")
        return source, axis


class _RequireClasses(Copy):
    count: int

    def host_reads(self) -> list[str]:
        return list(self.node.inputs)

    def shapes(self, batch: Batch, labels: Ragged) -> np.ndarray:
        bad = (labels.data < 0) | (labels.data >= self.count) | (labels.data != np.trunc(labels.data))
        if bad.any():
            first = int(bad.argmax())
            raise SampleError(
                int(np.searchsorted(labels.offsets, first, side="right")) - 1,
                f"the label is {labels.data[first]}, but with num_classes={self.count} it must be a whole number from "
                f"0 to {self.count - 1}. Correct 'num_classes' or the label.",
            )
        return labels.shapes
