"""Turns a pipeline's JSON form into checked nodes in an order that can run."""

import contextlib
import graphlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from feedline._core.json_formats import PIPELINE_FORMAT, in_lowest_format, with_defaults_of
from feedline._core.schema import DEVICES, OperatorSchema, Ref, brief, check_value, refuse_unknown, suggestion
from feedline._core.settings import QueueDepth, check_batch_size, check_queue_depth, check_seed
from feedline._graph.constants import promoted
from feedline.errors import ArgumentError, FeedlineError, LimitError, UnavailableError
from feedline_server.graph.context import OutageError, SampleError

MAX_NODES = 10_000
MAX_OUTPUTS = 10_000

_KEYS = ("format", "batch_size", "seed", "prefetch_queue_depth", "outputs", "output_names", "nodes")
_NODE_KEYS = ("op", "name", "device", "inputs", "args", "outputs", "source")


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    label: str  # how messages name it
    inputs: list[str]
    args: dict[str, Any]  # those that differ from their defaults; a per-sample one is a Ref
    outputs: list[str]
    name: str | None = None
    device: str | None = None
    source: str | None = None

    @property
    def refs(self) -> dict[str, str]:
        """For each per-sample argument, the value that supplies it."""
        return {key: value.name for key, value in self.args.items() if isinstance(value, Ref)}

    @property
    def reads(self) -> list[str]:
        return [*self.inputs, *self.refs.values()]

    def to_json(self) -> dict[str, Any]:
        args = self.args | {key: {"ref": value} for key, value in self.refs.items()}
        return {key: item for key in _NODE_KEYS if (item := args if key == "args" else getattr(self, key))}


@dataclass(frozen=True)
class Document:
    batch_size: int
    seed: int
    depth: QueueDepth | None  # None leaves it to whoever runs the pipeline
    nodes: list[Node]  # as written
    running_order: list[Node]  # only those that an output depends on, producers first
    outputs: list[str]
    output_names: list[str]

    def to_json(self) -> dict[str, Any]:
        document = {
            "batch_size": self.batch_size,
            "seed": self.seed,
            **({} if self.depth is None else {"prefetch_queue_depth": self.depth._asdict()}),
            "outputs": self.outputs,
            **({} if self.output_names == self.outputs else {"output_names": self.output_names}),
            "nodes": [node.to_json() for node in self.nodes],
        }
        return in_lowest_format(document)

    def without_sources(self) -> dict[str, Any]:
        """The JSON form, equal for the same graph wherever in a source file it was written."""
        document = self.to_json()
        for node in document["nodes"]:
            node.pop("source", None)
        return document

    def fingerprint(self) -> str:
        return hash_json(self.without_sources())


def hash_json(value: object) -> str:
    """Registries and checkpoints store these, so it never changes."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@contextlib.contextmanager
def blaming(label: str) -> Iterator[None]:
    """Put the name of a node in front of any error raised inside. The innermost name wins."""
    try:
        yield
    except SampleError as error:
        error.label = error.label or label
        raise
    except (FeedlineError, OutageError) as error:
        if hasattr(error, "blamed"):
            raise
        named = (UnavailableError if isinstance(error, OutageError) else type(error))(f"{label}: {error}")
        vars(named)["blamed"] = True
        raise named from None


def parse_document(data: Mapping[str, Any], schemas: Mapping[str, OperatorSchema]) -> Document:
    version = check_value("format", data.get("format", PIPELINE_FORMAT), "int", minimum=1)
    if version > PIPELINE_FORMAT:
        raise ArgumentError(f"the pipeline has format {version}; this release reads up to {PIPELINE_FORMAT}. Upgrade.")
    refuse_unknown("key", data, _KEYS)
    batch_size = check_batch_size(data.get("batch_size"))
    items = data.get("nodes")
    if not isinstance(items, list) or not items:
        raise ArgumentError(f"'nodes' must be a list of one or more operators, not {brief(items)}.")
    if len(items) > MAX_NODES:
        raise LimitError(f"the pipeline has {len(items):,} nodes, and the limit is {MAX_NODES:,}.")
    nodes: list[Node] = []
    for position, item in enumerate(items):
        # Counted as they come, since one item can make a thousand constants.
        nodes += _parse_node(position, item, schemas, version)
        if len(nodes) > MAX_NODES:
            raise LimitError(f"with its constants the pipeline has more than the limit of {MAX_NODES:,} nodes.")
    outputs = data.get("outputs") or None
    if isinstance(outputs, list) and len(outputs) > MAX_OUTPUTS:
        raise LimitError(f"the pipeline has {len(outputs):,} outputs, and the limit is {MAX_OUTPUTS:,}.")
    outputs = check_value("outputs", outputs, "str", many=True)
    names = outputs
    if data.get("output_names") is not None:
        names = check_value("output_names", data["output_names"], "str", many=True)
        if len(set(names)) != len(outputs) or len(names) != len(outputs):
            raise ArgumentError(f"'output_names' must hold {len(outputs)} different names, not {brief(names)}.")
    depth = check_queue_depth(data.get("prefetch_queue_depth"))
    return Document(batch_size, check_seed(data.get("seed")), depth, nodes, _order(nodes, outputs), outputs, names)


def _parse_node(position: int, item: Any, schemas: Mapping[str, OperatorSchema], version: int) -> list[Node]:
    """The node, after a constant for each number or list among its inputs."""
    with blaming(f"nodes[{position}]"):
        if not isinstance(item, dict):
            raise ArgumentError(f"a node is an object with 'op' and 'outputs', not {brief(item)}.")
        refuse_unknown("key", item, _NODE_KEYS)
        op = check_value("op", item.get("op"), "str")
        refuse_unknown("operator", [op], schemas)
        name, source = ((item.get(k) and check_value(k, item[k], "str")) or None for k in ("name", "source"))
    label = f"{schemas[op].spelled}{f' {name!r}' if name else ''} ({source or f'nodes[{position}]'})"
    with blaming(label):
        schema = schemas[op]
        device = item.get("device") and check_value("device", item["device"], "str", choices=list(DEVICES))
        written = item.get("inputs", [])
        written = list(written) if isinstance(written, list) else [written]
        schema.check_input_count(len(written))
        constants = []
        for place, value in enumerate(written):
            if isinstance(value, int | float | list):
                written[place] = f"nodes[{position}].inputs[{place}]"
                args = schemas["constant"].check_args(promoted(value))
                constants.append(Node("constant", label, [], args, [written[place]], source=source))
        inputs = check_value("inputs", written, "str", many=True)
        given: Any = item.get("args", {})
        if not isinstance(given, dict):
            raise ArgumentError(f"'args' must be an object, not {brief(given)}.")
        given = with_defaults_of(version, op, given)
        args = schema.check_args({key: _parse_argument(schema, key, value) for key, value in given.items()})
        outputs = check_value("outputs", item.get("outputs", []), "str", many=True)
        declared = [output.name for output in schema.outputs_for(args, len(inputs))]
        if len(outputs) != len(declared):
            raise ArgumentError(f"'outputs' needs one name for each of {declared}, not {brief(outputs)}.")
    return [*constants, Node(op, label, inputs, args, outputs, name, device or None, source)]


def _parse_argument(schema: OperatorSchema, key: str, value: Any) -> Any:
    if not isinstance(value, dict) or key == schema.keyed_by:
        return value
    if list(value) != ["ref"] or not isinstance(value["ref"], str):
        raise ArgumentError(f'\'{key}\' must be a constant or {{"ref": "NAME"}}, not {brief(value)}.')
    return Ref(value["ref"])


def _order(nodes: list[Node], outputs: list[str]) -> list[Node]:
    producers: dict[str, Node] = {}
    named: dict[str, Node] = {}
    for node in nodes:
        for value in node.outputs:
            if value in producers:
                raise ArgumentError(f"{node.label}: '{value}' is already an output of {producers[value].label}.")
            producers[value] = node
        if node.name and named.setdefault(node.name, node) is not node:
            raise ArgumentError(f"{node.label}: {named[node.name].label} has the same name. Rename one.")
    for label, values in [*((node.label, node.reads) for node in nodes), ("'outputs'", outputs)]:
        for value in values:
            if value not in producers:
                raise ArgumentError(f"{label}: no node produces {brief(value)}. {suggestion(value, producers)}")
    needs = {node: [producers[value] for value in node.reads] for node in nodes}
    try:
        order = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(node.label for node in error.args[1])
        raise ArgumentError(f"the graph has a cycle: {cycle}. No node may depend on its own result.") from None
    used = {producers[value] for value in outputs}
    for node in reversed(order):
        if node in used:
            used.update(needs[node])
    return [node for node in order if node in used]
