"""Finds what a pipeline does with an operator's outputs, on which that operator's defaults and checks depend."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from feedline_server.graph.declaration import Operator
from feedline_server.ops.conditional import Branching
from feedline_server.ops.external_source import ExternalSource
from feedline_server.ops.readers.mix.reader import MixReader
from feedline_server.ops.user.dlpack import DlTensorPythonFunction
from feedline_server.ops.views import View


def assign_consumers(operators: Sequence[Operator], outputs: Sequence[str]) -> None:
    direct: dict[str, list[Operator | None]] = defaultdict(list, {value: [None] for value in outputs})
    for op in operators:
        for value in op.node.reads:
            direct[value].append(op)
    for op in operators:
        if op.needs_consumers:
            op.consumers = [_consumers_of(value, direct) for value in op.node.outputs]
    sources = (op for op in operators if isinstance(op, ExternalSource) and op.no_copy)
    lent = {op.node.outputs[0] for op in sources if not (op.repeat_last or op.parallel)}
    for op in operators:
        if isinstance(op, DlTensorPythonFunction):
            op.borrows = all(value in lent and direct[value] == [op] for value in op.node.reads)


def _consumers_of(value: str, direct: Mapping[str, list[Operator | None]]) -> list[Operator | None]:
    """Those that get the value, also through views, branches and a mix."""
    found: dict[Operator | None, None] = {}
    waiting = [value]
    while waiting:
        value = waiting.pop()
        for op in direct[value]:
            if isinstance(op, MixReader):
                waiting += op.outputs_with(value)
                continue
            if op not in found and isinstance(op, View | Branching) and value in op.node.inputs:
                waiting += op.node.outputs
            found[op] = None
    return list(found)
