"""Finds what a pipeline does with an operator's outputs, on which that operator's defaults and checks depend."""

from collections import defaultdict
from collections.abc import Sequence

from feedline_server.graph.declaration import Operator
from feedline_server.ops.conditional import Branching
from feedline_server.ops.views import View


class Consumers:
    def __init__(self, operators: Sequence[Operator], outputs: Sequence[str]) -> None:
        self._direct: dict[str, list[Operator | None]] = defaultdict(list, {value: [None] for value in outputs})
        for op in operators:
            for value in op.node.reads:
                self._direct[value].append(op)

    def of(self, value: str) -> list[Operator | None]:
        """Those that get the value, also through views and branches. None stands for the pipeline's outputs."""
        found: dict[Operator | None, None] = {}
        waiting = [value]
        while waiting:
            for op in self._direct[value := waiting.pop()]:
                if op not in found and isinstance(op, View | Branching) and value in op.node.inputs:
                    waiting += op.node.outputs
                found[op] = None
        return list(found)
