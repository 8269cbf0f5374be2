"""Which branch of which `if` each value belongs to.

A value in a branch has only that branch's rows, in the batch's order. A split moves nothing by itself: one Regroup
fetches a value however deep the branch that reads it, and one more ends any number of nested branches.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from feedline._core.schema import Ref
from feedline.errors import ArgumentError, LimitError
from feedline_server.graph.declaration import Operator
from feedline_server.graph.document import Node, blaming
from feedline_server.graph.ragged import DeviceRagged, Ragged
from feedline_server.ops.conditional import Branching, Merge, Split
from feedline_server.ops.rows import RowCopy

_DEEPEST = 256


class Condition(NamedTuple):
    predicate: str
    equals: int | None
    holds: bool


# From the outermost `if` inwards. The whole batch is the empty one.
Scope = tuple[Condition, ...]


class Piece(NamedTuple):
    """The rows of `scope`, taken from a value that has at least those."""

    value: str
    scope: Scope


class Regroup(RowCopy):
    """Its pieces together cover its rows. The params are an input and a row of it, for each row."""

    def __init__(self, label: str, pieces: Sequence[Piece], output: str) -> None:
        self.pieces = pieces
        predicates = {condition.predicate: Ref(condition.predicate) for _, scope in pieces for condition in scope}
        self.node = Node("regroup", label, [value for value, _ in pieces], predicates, [output])

    def params_for_run(self, params: np.ndarray, rows_of: Callable[[str], slice]) -> np.ndarray:
        own = params[rows_of(self.node.outputs[0])].copy()
        own[:, 1] -= np.array([rows_of(value).start for value in self.node.inputs])[own[:, 0]]
        return own

    def sources(self, params: np.ndarray, inputs: Sequence[Ragged | DeviceRagged]) -> np.ndarray:
        addresses = np.empty(len(params), np.int64)
        for place in set(params[:, 0].tolist()):
            chosen = params[:, 0] == place
            addresses[chosen] = inputs[place].addresses[params[chosen, 1]]
        return addresses


class Scopes:
    """Raises ArgumentError if values of different branches meet without a merge."""

    def __init__(self, operators: Iterable[Operator], outputs: Iterable[str]) -> None:
        self._scopes: dict[str, Scope] = {}
        self._origins: dict[str, str] = {}  # what a split's result is part of
        for op in operators:
            with blaming(op.node.label):
                self._place(op)
        for value in outputs:
            if self.of(value):
                raise ArgumentError(f"the output '{value}' exists only in one branch. Merge it with the other's first.")

    def of(self, value: str) -> Scope:
        # A zero leads the suffix of a value between an operator's parts, which are all in its own branch.
        return self._scopes.get(value.partition("\0")[0], ()) if self._scopes else ()

    def regrouped(self, operators: Sequence[Operator], outputs: Sequence[str]) -> list[Operator]:
        """With Regroups in place of splits and merges."""
        readers = Counter([*outputs, *(value for op in operators for value in op.node.reads)])
        merged = {value for op in operators if isinstance(op, Merge) for value in op.node.inputs}
        needed = {value for op in operators if not isinstance(op, Branching) for value in op.node.reads}
        inner: dict[str, list[Piece]] = {}
        result: list[Operator] = []
        for op in operators:
            label, name = op.node.label, op.node.outputs[0]
            if isinstance(op, Split):
                wanted = (value for value in op.node.outputs if value in needed)
                result += [Regroup(label, [Piece(self.origin(value), self.of(value))], value) for value in wanted]
            elif isinstance(op, Merge):
                pieces = self._pieces(op, inner)
                if readers[name] == 1 and name in merged:
                    inner[name] = pieces
                else:
                    result.append(Regroup(label, pieces, name))
            else:
                result.append(op)
        return result

    def _pieces(self, op: Merge, inner: Mapping[str, list[Piece]]) -> list[Piece]:
        pieces = []
        for value, condition in zip(op.node.inputs, self.conditions(op), strict=True):
            scope = (*self.of(op.node.outputs[0]), condition)
            if value in inner:
                # If that merge was outside this branch, its pieces reach beyond it.
                pieces += [Piece(part, (*scope, *own[len(self.of(value)) :])) for part, own in inner[value]]
            else:
                pieces.append(Piece(self.origin(value), scope))
        return pieces

    def _place(self, op: Operator) -> None:
        node = op.node
        scopes = [self.of(value) for value in node.reads]
        if isinstance(op, Split):
            if len(outer := _innermost(scopes)) == _DEEPEST:
                raise LimitError(f"branches may be nested {_DEEPEST} deep, and this is one more.")
            for value, condition in zip(node.outputs, self.conditions(op), strict=True):
                self._scopes[value], self._origins[value] = (*outer, condition), self.origin(node.inputs[0])
            return
        if isinstance(op, Merge):
            for place, condition in enumerate(self.conditions(op)):
                if scopes[place][-1:] == (condition,):
                    scopes[place] = scopes[place][:-1]
        elif len(set(scopes)) > 1:
            raise _apart()
        if scope := _innermost(scopes):
            self._scopes |= dict.fromkeys(node.outputs, scope)

    def origin(self, value: str) -> str:
        """The value that splits have taken it from, or itself."""
        return self._origins.get(value, value)

    def conditions(self, op: Branching) -> list[Condition]:
        """That of the true branch, and of the false one."""
        return [Condition(self.origin(op.node.refs["predicate"]), op.equals, holds) for holds in (True, False)]


def _innermost(scopes: Sequence[Scope]) -> Scope:
    deepest = max(scopes, key=len, default=())
    if any(scope != deepest[: len(scope)] for scope in scopes):
        raise _apart()
    return deepest


def _apart() -> ArgumentError:
    return ArgumentError(
        "it reads values from different branches, which have different samples. Pass each value from outside a "
        "branch through conditional.split, constants too, and bring results out with conditional.merge."
    )
