"""Finds a mix's sources in the graph, and refuses those that cannot be mixed."""

from collections.abc import Sequence
from dataclasses import dataclass

from feedline.errors import ArgumentError
from feedline_server.graph.declaration import Operator
from feedline_server.ops.readers.base import Reader
from feedline_server.ops.readers.properties import Origin

_ON_THE_MIX = "Give it to fn.readers.mix, which decides the order"
_WHOLE = "A mix goes through each source whole. Make a source of each part that needs a weight of its own"
# `random_shuffle` and `shuffle_after_epoch` are not among them, since a mix does what they ask.
_REFUSED_ARGUMENTS = {
    **dict.fromkeys(("shard_id", "num_shards", "stick_to_shard", "pad_last_batch"), _ON_THE_MIX),
    **dict.fromkeys(("seed", "shuffle_after_epoch_seed", "group_by", "group_size", "leads"), _ON_THE_MIX),
    **dict.fromkeys(("weights", "weight_column", "class_weights", "balance_classes"), _WHOLE),
    "independent": "Only a reader beside the mix can go round on its own",
    **dict.fromkeys(("sample_info", "batch_info", "collate"), "Mix a data set with __len__ and __getitem__"),
}


@dataclass(frozen=True)
class MixSource:
    """One reader, or several that stay in step, as images and their masks do."""

    number: int
    outputs: list[Origin]  # for each of the mix's

    @property
    def readers(self) -> list[Reader]:
        return list(dict.fromkeys(reader for reader, _ in self.outputs))

    @property
    def reader(self) -> Reader:
        """The one that names its samples."""
        return self.outputs[0].reader

    def __str__(self) -> str:
        return f"source {self.number}, {self.reader.node.label}"


def find_sources(mix: Reader, width: int, operators: Sequence[Operator], outputs: Sequence[str]) -> list[MixSource]:
    """`width` is how many outputs each has. `outputs` are the pipeline's."""
    makers = {value: (op, place) for op in operators for place, value in enumerate(op.node.outputs)}
    inputs, owners, sources = mix.node.inputs, dict[Operator, int](), []
    for number in range(len(inputs) // width):
        origins = []
        for op, place in (makers[value] for value in inputs[number * width : (number + 1) * width]):
            reader = _as_source(mix, number, op)
            if owners.setdefault(reader, number) != number:
                raise ArgumentError(
                    f"{op.node.label} is in the sources {owners[op]} and {number}. Give it once, with both weights."
                )
            origins.append(Origin(reader, place))
        sources.append(MixSource(number, origins))
    users = [(op.node.label, op.node.reads) for op in operators if op is not mix]
    for user, values in [*users, ("the pipeline's outputs", outputs)]:
        for op in (makers[value][0] for value in values):
            if op in owners:
                raise ArgumentError(
                    f"source {owners[op]}, {op.node.label}, also goes to {user}, but has a sample only in some rows. "
                    "Pass that output through the mix, and use the mix's."
                )
    for op in reversed(operators):  # so that another mix is named before its sources
        if isinstance(op, Reader) and op is not mix and op not in owners and not op.independent:
            raise ArgumentError(
                f"{op.node.label} is not among its sources, so nothing says which of its samples goes with a row. "
                "Pass all readers through one mix. Those that belong together form one source, as (images, masks). "
                "Or give it independent=True, to go round beside the mix."
            )
    return sources


def _as_source(mix: Reader, number: int, op: Operator) -> Reader:
    if isinstance(op, type(mix)):
        raise ArgumentError(
            f"source {number} is itself a mix, {op.node.label}. Give its sources to one mix, and multiply the weights."
        )
    if not isinstance(op, Reader):
        raise ArgumentError(
            f"source {number} has a result of {op.node.label}, which is no reader. Mix the readers' own outputs, and "
            "process the mix's. With source_ids=True an 'if' can treat each source in its own way."
        )
    for name, way_out in _REFUSED_ARGUMENTS.items():
        if name in op.node.args:
            raise ArgumentError(f"source {number}, {op.node.label}, has '{name}'. {way_out}.")
    return op
