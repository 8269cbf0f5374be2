"""Rewrites an operator as simpler ones, so that many operators share a few kernels."""

from collections.abc import MutableMapping
from dataclasses import replace
from typing import Any

from feedline_server.graph.declaration import Operator
from feedline_server.graph.document import Node, blaming
from feedline_server.graph.ragged import Spec


class CompositeOperator(Operator):
    """Has one output, which simpler operators compute."""

    def lower(self, parts: "Lowering", *inputs: Any, **_: Any) -> None:
        raise NotImplementedError


class Lowering:
    """The operators that stand in for one node. They carry its label, so that errors name what the user wrote."""

    def __init__(self, node: Node, specs: MutableMapping[str, Spec]) -> None:
        self.specs = specs
        self.operators: list[Operator] = []
        self._node = node

    def add(self, cls: type[Operator], /, *inputs: str, **args: Any) -> str:
        """Append an operator and return the name of its result. The last one gives the node's own result."""
        # No name from a user holds a zero.
        name = f"{self._node.outputs[0]}\0{len(self.operators)}"
        op = cls(Node(self._node.op, self._node.label, list(inputs), args, [name]))
        (self.specs[name],) = op.describe_outputs(self.specs)
        self.operators += lowered(op, self.specs)
        return name


def lowered(op: Operator, specs: MutableMapping[str, Spec]) -> list[Operator]:
    """`op`, or what stands in for it. `specs` gains the values between them."""
    if not isinstance(op, CompositeOperator):
        for part in (split := list(op.split())):
            if part is not op and part.node.outputs[0] not in specs:
                specs.update(zip(part.node.outputs, part.describe_outputs(specs), strict=True))
        return split
    parts = Lowering(op.node, specs)
    with blaming(op.node.label):
        op.lower(parts, *op.node.inputs)
    last = parts.operators[-1]
    last.node = replace(last.node, outputs=op.node.outputs)
    return parts.operators
