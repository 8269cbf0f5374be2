"""The graph that `fn.*` calls build, and its JSON form."""

import functools
import inspect
import itertools
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any, NoReturn

from feedline._schema import DEVICES, OperatorSchema, Ref, brief, check_value, suggestion
from feedline.errors import ArgumentError

_PACKAGE_FOLDER = os.path.dirname(__file__) + os.sep
_creation_order = itertools.count()


@dataclass(eq=False)
class Call:
    """One use of an operator."""

    op: str
    inputs: list["DataNode"]
    args: dict[str, Any]  # constants in their JSON spelling, or DataNodes
    outputs: list[str]
    device: str | None
    name: str | None
    source: str
    feed: Any = None  # for an external source, where its data comes from
    order: int = field(default_factory=lambda: next(_creation_order))

    def reads(self) -> list["DataNode"]:
        return [*self.inputs, *(value for value in self.args.values() if isinstance(value, DataNode))]


class DataNode:
    """An operator's result: it stands for one tensor for each sample, computed when the pipeline runs."""

    def __init__(self, call: Call, index: int, device: str) -> None:
        self._call = call
        self._index = index
        self.device = device

    def gpu(self) -> "DataNode":
        """Hint that what follows should run on a GPU."""
        return DataNode(self._call, self._index, "gpu")

    def cpu(self) -> "DataNode":
        """Hint that what follows should run on the CPU."""
        return DataNode(self._call, self._index, "cpu")

    def __bool__(self) -> NoReturn:
        raise ArgumentError(f"{self!r} has no value while the graph is being defined, so it cannot be a condition.")

    def __repr__(self) -> str:
        return f"<output {self._index} of fn.{self._call.op} ({self._call.source})>"


@functools.cache
def catalogue() -> dict[str, OperatorSchema]:
    listing = json.loads(resources.files("feedline").joinpath("_catalogue.json").read_bytes())
    return {item["name"]: OperatorSchema.from_json(item) for item in listing}


def call_operator(op: str, parameters: Mapping[str, Any]) -> Any:
    """The body of every generated `fn` function, given its parameters by name."""
    args = dict(parameters)
    inputs = [*(args.pop(item.name) for item in catalogue()[op].inputs), *args.pop("extra_inputs")]
    unknown = args.pop("unknown")
    return add_node(op, inputs, args | unknown)


class _MissingOperator(ArgumentError, AttributeError):
    """Also an AttributeError, so that `hasattr(fn, name)` works."""


def missing_operator(group: str) -> Callable[[str], NoReturn]:
    """The `__getattr__` of a module of `fn`."""

    def refuse(name: str) -> NoReturn:
        op = f"{group}.{name}".lstrip(".")
        raise _MissingOperator(f"{caller_location()}: unknown operator 'fn.{op}'. {suggestion(op, catalogue())}")

    return refuse


def add_node(op: str, inputs: Sequence[Any], given: Mapping[str, Any], feed: Any = None) -> Any:
    """Check one call of an operator, and return its DataNode or a list of them."""
    schema, source = catalogue()[op], caller_location()
    args = dict(given)
    device, name = args.pop("device", None), args.pop("name", None)
    nodes = [item for item in inputs if item is not None]
    try:
        schema.check_input_count(len(nodes))
        for item, declared in zip(nodes, schema.inputs, strict=False):
            if not isinstance(item, DataNode):
                hint = " Unpack the operator's outputs and pass one." if isinstance(item, list | tuple) else ""
                raise ArgumentError(f"'{declared.name}' must be the result of an operator, not {brief(item)}.{hint}")
        if device is not None:
            check_value("device", device, "str", choices=list(DEVICES))
        if name is not None:
            check_value("name", name, "str")
        checked = schema.check_args({k: Ref(k) if isinstance(v, DataNode) else v for k, v in args.items()})
    except ArgumentError as error:
        raise ArgumentError(f"fn.{op} ({source}): {error}") from None
    if device is None and any(item.device == "gpu" for item in nodes):
        device = "gpu"
    outputs = [item.name for item in schema.outputs_for(checked)]
    checked = {key: args[key] if isinstance(value, Ref) else value for key, value in checked.items()}
    call = Call(op, nodes, checked, outputs, device, name, source, feed)
    results = [DataNode(call, index, "cpu" if device in (None, "cpu") else "gpu") for index in range(len(outputs))]
    return results[0] if len(results) == 1 else results


def caller_location() -> str:
    """The file and line of the nearest frame outside this package."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else "unknown line"


class Graph:
    """The calls that `outputs` depend on, in the order they were written."""

    def __init__(self, outputs: Iterable[DataNode]) -> None:
        self.outputs = list(outputs)
        found: set[Call] = set()
        pending = list(self.outputs)
        while pending:
            if (call := pending.pop()._call) not in found:
                found.add(call)
                pending += call.reads()
        self.calls = {call: number for number, call in enumerate(sorted(found, key=lambda call: call.order))}

    def value_name(self, call: Call, index: int = 0) -> str:
        return f"{call.outputs[index]}_{self.calls[call]}"

    def to_json(self) -> dict[str, Any]:
        return {"outputs": [self._name(node) for node in self.outputs], "nodes": list(map(self._node, self.calls))}

    def _name(self, node: DataNode) -> str:
        return self.value_name(node._call, node._index)

    def _node(self, call: Call) -> dict[str, Any]:
        node = {
            "op": call.op,
            "name": call.name,
            "device": call.device,
            "inputs": [self._name(item) for item in call.inputs],
            "args": {k: {"ref": self._name(v)} if isinstance(v, DataNode) else v for k, v in call.args.items()},
            "outputs": [self.value_name(call, index) for index in range(len(call.outputs))],
            "source": call.source,
        }
        return {key: value for key, value in node.items() if value}
