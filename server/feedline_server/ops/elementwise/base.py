"""The base of the operators that are a term of an expression, alone or fused with others."""

from collections.abc import Sequence

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, refuse_rows
from feedline_server.graph.declaration import KernelOperator, Plan
from feedline_server.graph.document import Node, blaming
from feedline_server.graph.ragged import Extents, Spec
from feedline_server.ops.common.axes import dense_strides, shown, with_rank
from feedline_server.ops.elementwise.expression import Access, Broadcast, Expression, Term
from feedline_server.ops.elementwise.on_cpu import evaluate_on_cpu
from feedline_server.ops.elementwise.on_gpu import evaluate_on_gpu


class Evaluated(KernelOperator):
    """Runs as one pass of an expression's kernel."""

    follows_shapes = True
    cpu = staticmethod(evaluate_on_cpu)
    gpu = staticmethod(evaluate_on_gpu)


class Elementwise(Evaluated):
    def term(self, operands: tuple[int, ...], dtypes: list[np.dtype]) -> Term:
        """Raise ArgumentError if it cannot work on these types."""
        raise NotImplementedError

    def infer(self, *inputs: Spec) -> Spec:
        dtype = self.term((), [item.dtype for item in inputs]).dtype
        shapes = broadcast([item.extents() for item in inputs])
        layout = max((item.layout for item in inputs), key=len)
        for item in inputs:
            if not layout.endswith(item.layout):
                raise ArgumentError(
                    f"the operands have the layouts {layout!r} and {item.layout!r}, but one must be the end of the "
                    "other. Change one with fn.transpose or fn.reshape."
                )
        return Spec.from_extents(dtype, shapes, layout if len(layout) == shapes.shape[1] else "")

    def plan(self, batch: Batch, *inputs: Extents) -> Plan:
        term = self.term(tuple(range(len(inputs))), [item.dtype for item in inputs])
        return _planned(inputs, [term], broadcast([item.shapes for item in inputs]))


class Fused(Evaluated):
    """Elementwise operators, in running order, whose results but the last feed only one another."""

    def __init__(self, members: Sequence[Elementwise]) -> None:
        self.members = members
        nodes = [member.node for member in members]
        made = {node.outputs[0] for node in nodes}
        inputs = list(dict.fromkeys(value for node in nodes for value in node.inputs if value not in made))
        self.node = Node("+".join(node.op for node in nodes), nodes[-1].label, inputs, {}, nodes[-1].outputs)

    def plan(self, batch: Batch, *inputs: Extents) -> Plan:
        numbers = {value: number for number, value in enumerate(self.node.inputs)}
        dtypes, shapes, terms = [item.dtype for item in inputs], [item.shapes for item in inputs], []
        for member in self.members:
            operands = tuple(numbers[value] for value in member.node.inputs)
            with blaming(member.node.label):
                terms.append(member.term(operands, [dtypes[operand] for operand in operands]))
                shapes.append(broadcast([shapes[operand] for operand in operands]))
            numbers[member.node.outputs[0]] = len(dtypes)
            dtypes.append(terms[-1].dtype)
        return _planned(inputs, terms, shapes[-1])


def broadcast(operands: Sequence[np.ndarray]) -> np.ndarray:
    """NumPy's rule, for each row of shapes. An extent may be NaN."""
    rank = max(shapes.shape[1] for shapes in operands)
    result, *others = (with_rank(shapes, rank) for shapes in operands if shapes.shape[1] or not rank)
    for other in others:
        refuse_rows(
            (np.abs(result - other) > 0) & (result != 1) & (other != 1),
            lambda row: (
                f"the shapes {' and '.join(shown(shapes[row]) for shapes in operands)} do not broadcast: "
                "counted from the last axis, extents must be equal or 1."
            ),
        )
        result = np.where(other == 1, result, np.where(result == 1, other, np.fmax(result, other)))
    return result


def _planned(inputs: Sequence[Extents], terms: Sequence[Term], shapes: np.ndarray) -> Plan:
    own = np.stack([with_rank(item.shapes, shapes.shape[1]) for item in inputs], axis=1)
    spread = own != shapes[:, None]
    single, strided = (own == 1).all(axis=(0, 2)), spread.any(axis=(0, 2))
    access = tuple(map(Access, np.where(single, Access.SINGLE, np.where(strided, Access.STRIDED, Access.ALIKE))))
    expression = Expression(tuple(item.dtype for item in inputs), access, tuple(terms))
    if Access.STRIDED not in access:
        extents = shapes.prod(axis=1, keepdims=True)
        return Plan(shapes, Broadcast(expression, extents, np.zeros((len(shapes), len(inputs), 1), np.int64)))
    long = (shapes != 1).any(axis=0)
    spread = spread[..., long]
    firsts = np.flatnonzero(np.r_[True, (spread[..., 1:] != spread[..., :-1]).any(axis=(0, 1))])
    extents, spread = np.multiply.reduceat(shapes[:, long], firsts, axis=1), spread[..., firsts]
    strides = dense_strides(np.where(spread, 1, extents[:, None])) * ~spread
    return Plan(shapes, Broadcast(expression, np.ascontiguousarray(extents), np.ascontiguousarray(strides)))
