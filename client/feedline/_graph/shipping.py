"""Makes a pipeline's JSON name the code that travels with it, and uploads that code."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from feedline._code.bundle import Bundle
from feedline._core.deadline import Deadline
from feedline._graph.external_source import Source
from feedline._graph.nodes import Call, Graph
from feedline._graph.python_function import FUNCTION_OPERATORS
from feedline._graph.served_source import ServedSource, served
from feedline._graph.user_code import is_importable
from feedline._service.readiness import POLL_SECONDS
from feedline._service.rest import ControlPlane

# For one call that makes a whole batch, or that may first have to go through the earlier epochs.
_LONG_CALL_SECONDS = 600

_Node = dict[str, Any]


def with_code(
    name: str, graph: Graph, document: dict[str, Any], control: ControlPlane, may_wait: bool
) -> dict[str, Any]:
    """`document` is the graph's. With `may_wait`, this waits for a worker if what is sent depends on its flags."""
    nodes = dict(zip(graph.calls, document["nodes"], strict=True))
    bundles = dict(_sources(nodes, document["batch_size"]))
    needs_sending = _sending_rule(list(nodes), control, may_wait)
    for call in nodes:
        if call.code is not None and needs_sending(call):
            what = f"the code of fn.{call.op} ({call.source})"
            bundles[call] = call.code if isinstance(call.code, Bundle) else Bundle(call.code, what)
    for call, bundle in bundles.items():
        bundle.upload(control, name)
        nodes[call] = nodes[call] | {"args": nodes[call]["args"] | {"code": bundle.pieces}}
    return document | {"nodes": list(nodes.values())}


def _sending_rule(calls: list[Call], control: ControlPlane, may_wait: bool) -> Callable[[Call], bool]:
    """A function that workers could import is sent only if they take code and do not allow its package."""
    functions = [call for call in calls if call.op in FUNCTION_OPERATORS and call.code is not None]
    has_choice = any(is_importable(_path(call)) for call in functions)
    workers, deadline = [], Deadline(control.timeout if may_wait else 0)
    while has_choice and not (workers := control.json("GET", "/v1/workers")) and deadline.left:
        time.sleep(POLL_SECONDS)

    def needs_sending(call: Call) -> bool:
        if call.op not in FUNCTION_OPERATORS:
            return call.op == "readers.dataset"
        module = _path(call).partition(":")[0]
        lacking = [w for w in workers if not any(f"{module}.".startswith(f"{p}.") for p in w["allowed_packages"])]
        return not is_importable(_path(call)) or any(worker.get("allows_code") for worker in lacking)

    return needs_sending


def _path(call: Call) -> str:
    return call.args["function"]


def _sources(nodes: dict[Call, _Node], batch_size: int) -> Iterator[tuple[Call, Bundle]]:
    """Put one node in place of those of each callback. It is a reader, if the callback's epochs end."""
    fed: dict[Source, list[Call]] = {}
    for call in nodes:
        if call.feed:
            fed.setdefault(call.feed[0], []).append(call)
    for source, calls in fed.items():
        form = served(source, batch_size)
        used = {call.feed[1]: nodes[call] for call in calls}
        for call in calls:
            del nodes[call]
        # It comes last, so that the random operators keep the places, and so the draws, that they have in-process.
        nodes[calls[0]] = _node_for(source, form, used, batch_size)
        yield calls[0], form.bundle


def _node_for(source: Source, form: ServedSource, used: dict[int, _Node], batch_size: int) -> _Node:
    first, places = next(iter(used.values())), range(source.num_outputs or 1)
    declared = [used.get(place, {}).get("args", {}) for place in places]
    args: dict[str, Any] = {"batch_info" if source.batch else "sample_info": batch_size}
    args["output_layouts"] = [one.get("layout", "") for one in declared]
    if source.batch or form.is_by_epochs:
        args["timeout"] = _LONG_CALL_SECONDS
    for key in ("dtype", "ndim"):
        if all(key in one for one in declared):
            args[f"output_{key}s"] = [one[key] for one in declared]
    if source.num_outputs:
        args["keys"] = list(map(str, places))
    outputs = [used[place]["outputs"][0] if place in used else f"{first['outputs'][0]}_{place}" for place in places]
    node = first | {"outputs": outputs}
    if form.samples is None:
        args |= {"function": form.path, "num_outputs": len(places)}
        return node | {"op": "python_function", "args": args}
    return node | {"op": "readers.dataset", "args": args | {"dataset": form.path, "samples": form.samples}}
