"""Where a pipeline's outputs come from. No graph says what they mean, but the operators behind them tell much."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from feedline._graph.python_function import FUNCTION_OPERATORS
from feedline_server.engine.compile.checked_graph import CheckedGraph

# A tile has no room for more.
_MOST_OUTPUTS = 16
# These make a value of all their inputs. The others' further inputs only steer them.
_JOINS = ("arithmetic", "conditional.merge", "cat", "stack", *FUNCTION_OPERATORS, "custom_operator")
# For an operator whose outputs differ in kind, the input that each is a form of.
_SOURCES = {
    "random_bbox_crop": {2: 0, 3: 1},
    "ssd_random_crop": {0: 0, 1: 1, 2: 2},
    "bbox_rotate": {0: 0, 1: 1},
    "box_encoder": {0: 0, 1: 1},
    "segmentation.select_masks": {0: 1, 1: 2},
    "decoders.audio": {0: 0},
}
_RENUMBERING = ("arithmetic", "lookup_table", *FUNCTION_OPERATORS, "custom_operator")


class Producer(NamedTuple):
    op: Any  # an Operator, with its arguments as attributes
    output: int

    @property
    def name(self) -> str:
        return self.op.node.op


@dataclass(frozen=True, eq=False)
class Output:
    position: int
    name: str
    dtype: np.dtype
    layout: str
    extents: Sequence[int | None]  # None for one that differs between samples
    lineage: Sequence[Producer]  # the operators that its data has been through, the last first
    classes: Sequence[str]  # what its numbers stand for, if that is known

    def nearest(self, *kinds: str) -> Producer | None:
        """The last operator that has one of these names or roles."""
        return _nearest(self.lineage, kinds)


def trace_outputs(graph: CheckedGraph, description: Mapping[str, Any]) -> list[Output]:
    producers = {value: Producer(op, place) for op in graph.operators for place, value in enumerate(op.node.outputs)}
    if mix := graph.mix:  # its sources' outputs are alike, so the first tells what they are
        producers |= {value: Producer(*own) for value, own in zip(mix.node.outputs, mix.parts[0].outputs, strict=False)}
    outputs = []
    for position, told in enumerate(description["outputs"][:_MOST_OUTPUTS]):
        lineage = _lineage_of(graph.document.outputs[position], producers)
        classes = _classes(lineage, producers, graph, description)
        dtype = np.dtype(told["dtype"])
        outputs.append(Output(position, told["name"], dtype, told["layout"], told["shape"], lineage, classes))
    return outputs


def _nearest(lineage: Sequence[Producer], kinds: tuple[str, ...]) -> Producer | None:
    return next((producer for producer in lineage if producer.name in kinds or producer.op.schema.role in kinds), None)


def _lineage_of(value: str, producers: Mapping[str, Producer]) -> list[Producer]:
    lineage: dict[str, Producer] = {}
    waiting = collections.deque([value])
    while waiting:
        if (value := waiting.popleft()) not in lineage:
            lineage[value] = producers[value]
            waiting += _sources(lineage[value])
    return list(lineage.values())


def _sources(producer: Producer) -> list[str]:
    inputs = producer.op.node.inputs
    if producer.name in _SOURCES:
        return [inputs[_SOURCES[producer.name][producer.output]]] if producer.output in _SOURCES[producer.name] else []
    if producer.op.schema.role in ("measure", "reader"):
        return []
    return inputs if producer.name in _JOINS else inputs[:1]


def _classes(
    lineage: Sequence[Producer], producers: Mapping[str, Producer], graph: CheckedGraph, description: Mapping[str, Any]
) -> Sequence[str]:
    # Arithmetic on one-hot labels mixes them. On the numbers themselves it makes other numbers, as in `labels - 1`.
    if one_hot := _nearest(lineage, ("one_hot",)):
        lineage = _lineage_of(one_hot.op.node.inputs[0], producers)
    if not (reader := _nearest(lineage, ("reader",))) or _nearest(lineage, _RENUMBERING):
        return []
    if reader.name == "readers.table":
        return description["column_classes"].get(reader.op.label_column(reader.output), [])
    given = reader.op.schema.outputs_for(reader.op.node.args)[reader.output].name
    is_label = given in ("label", "labels", "mask")
    leads = reader.op is graph.row_readers[0] or reader.op not in graph.every_row_reader
    return description["classes"] if is_label and leads else []
