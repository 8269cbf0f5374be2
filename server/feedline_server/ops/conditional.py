"""What `if`, `and`, `or` and `not` on a node turn into. engine/compile/scopes.py gives each branch its own rows."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from feedline._core.schema import Ref
from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample
from feedline_server.graph.declaration import Arg, Input, Operator, Output, ViewOperator, operator
from feedline_server.graph.lowering import CompositeOperator, Lowering
from feedline_server.graph.ragged import Extents, Spec
from feedline_server.ops.constant import Const
from feedline_server.ops.elementwise.arithmetic import apply


def _require_scalar(spec: Spec, what: str) -> None:
    if any(extent not in (1, None) for extent in spec.shape):
        raise ArgumentError(f"{what} must be one number for each sample, not the shape {list(spec.shape)}. Reduce it.")


class Branching(Operator):
    role = "conditional"

    predicate: PerSample = Arg(
        "float",
        "A node with one number for each sample. All but 0 is true.",
        required=True,
        per_sample=True,
        finite=False,
    )
    equals: int | None = Arg("int", "If given, only this value of `predicate` is true.")

    def check(self) -> None:
        if not isinstance(self.node.args["predicate"], Ref):
            raise ArgumentError("'predicate' must be a node.")


@operator("conditional.split", syntax="if predicate:")
class Split(Branching):
    """Send each sample into one of two branches. Operators there see only that branch's samples, perhaps none."""

    data = Input("Any tensors.")
    true = Output("The samples whose predicate is true.")
    false = Output("The rest.")

    def infer(self, source: Spec) -> tuple[Spec, Spec]:
        return source, source

    def describe_outputs(self, specs: Mapping[str, Spec]) -> tuple[Spec, ...]:
        """A constant stays one in a branch."""
        super().describe_outputs(specs)
        return self.infer(specs[self.node.inputs[0]])


@operator("conditional.merge", syntax="the end of an if")
class Merge(Branching):
    """Put the samples of two branches back in their order."""

    true = Input("From the branch where the predicate is true.")
    false = Input("From the other. It must have the same type and number of axes, and the same layout or none.")
    merged = Output("All the samples.")

    def infer(self, true: Spec, false: Spec) -> Spec:
        if true.dtype != false.dtype:
            raise ArgumentError(f"one branch gives {true.dtype} and the other {false.dtype}. Use fn.cast in one.")
        if true.ndim != false.ndim:
            raise ArgumentError(f"one branch gives {true.ndim} axes and the other {false.ndim}.")
        if true.layout and false.layout and true.layout != false.layout:
            raise ArgumentError(f"one branch gives the layout {true.layout!r} and the other {false.layout!r}.")
        shape = tuple(one if one == other else None for one, other in zip(true.shape, false.shape, strict=True))
        return Spec(true.dtype, shape, true.layout or false.layout)


@operator("conditional.not", syntax="not a")
class Not(CompositeOperator):
    """True where a sample's one number is 0."""

    role = "conditional"

    data = Input("One number for each sample.")
    result = Output("A bool.")

    def infer(self, source: Spec) -> Spec:
        _require_scalar(source, "the operand of 'not'")
        return replace(source, dtype=np.dtype(bool))

    def lower(self, parts: Lowering, source: str) -> None:
        apply(parts, "eq", source, parts.add(Const, numbers=np.zeros((), np.int32)))


@operator("conditional.operand", syntax="a and b, a or b")
class Operand(ViewOperator):
    """Check an operand of `and` or `or`, and hand it on."""

    role = "conditional"

    data = Input("One bool for each sample.")
    result = Output("The same.")

    expression_name: str = Arg("str", "For messages.", "and", choices=["and", "or"])
    expression_side: str = Arg("str", "For messages.", "left", choices=["left", "right"])

    def infer(self, source: Spec) -> Spec:
        what = f"the {self.expression_side} operand of '{self.expression_name}'"
        _require_scalar(source, what)
        if source.dtype != bool:
            raise ArgumentError(f"{what} must be bool, not {source.dtype}. Compare it, as in x != 0.")
        return source

    def shapes(self, batch: Batch, source: Extents) -> np.ndarray:
        return source.shapes
