"""Makes a pipeline's JSON name the code that travels with it, and uploads that code."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from feedline._code.bundle import Bundle
from feedline._core.deadline import Deadline
from feedline._graph.external_source import SampleInfo, Source
from feedline._graph.nodes import Call, Graph
from feedline._graph.user_code import is_importable, path_of
from feedline._service.readiness import POLL_SECONDS
from feedline._service.rest import ControlPlane
from feedline.errors import ArgumentError

# A source that has not stopped by then never does.
_ENDLESS = 1 << 32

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
    functions = [call for call in calls if call.op == "python_function" and call.code is not None]
    has_choice = any(is_importable(_path(call)) for call in functions)
    workers, deadline = [], Deadline(control.timeout if may_wait else 0)
    while has_choice and not (workers := control.json("GET", "/v1/workers")) and deadline.left:
        time.sleep(POLL_SECONDS)

    def needs_sending(call: Call) -> bool:
        if call.op != "python_function":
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
        if source.iterated or source.batch or not source.takes_argument:
            raise ArgumentError(
                f"{source.label}: any worker may be asked for any sample, so a source cannot keep a place of its own. "
                "Pass batch=False and a callable that takes a SampleInfo, or use fn.readers.dataset. Or replace "
                "'source' with a 'name' and send the samples with client.runner, or run it in-process with pipe.run()."
            )
        bundle = Bundle(source.data, f"the source of {source.label}")  # first, since a call may open files
        used = {call.feed[1]: nodes[call] for call in calls}
        for call in calls:
            del nodes[call]
        # It comes last, so that the random operators keep the places, and so the draws, that they have in-process.
        nodes[calls[0]] = _node_for(source, used, batch_size)
        yield calls[0], bundle


def _node_for(source: Source, used: dict[int, _Node], batch_size: int) -> _Node:
    first, places = next(iter(used.values())), range(source.num_outputs or 1)
    declared = [used.get(place, {}).get("args", {}) for place in places]
    args = {"sample_info": batch_size, "output_layouts": [one.get("layout", "") for one in declared]}
    for key in ("dtype", "ndim"):
        if all(key in one for one in declared):
            args[f"output_{key}s"] = [one[key] for one in declared]
    if source.num_outputs:
        args["keys"] = list(map(str, places))
    outputs = [used[place]["outputs"][0] if place in used else f"{first['outputs'][0]}_{place}" for place in places]
    node = first | {"outputs": outputs}
    if (samples := _epoch_length(source, batch_size)) is None:
        args |= {"function": path_of(source.data), "num_outputs": len(places)}
        return node | {"op": "python_function", "args": args}
    return node | {"op": "readers.dataset", "args": args | {"dataset": path_of(source.data), "samples": samples}}


def _epoch_length(source: Source, batch_size: int) -> int | None:
    """The first position at which it raises StopIteration, found by bisection."""

    def has_ended(position: int, epoch: int = 0) -> bool:
        try:
            source.data(SampleInfo.at(position, epoch, batch_size))
        except Exception as error:  # any other is that sample's own, or comes of files that only workers have
            return isinstance(error, StopIteration)
        return False

    low, high = -1, 0
    while not has_ended(high):
        if high > _ENDLESS:
            return None
        low, high = high, 2 * high + 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if has_ended(middle) else (middle, high)
    if not high:
        raise ArgumentError(f"{source.label}: it raises StopIteration for its first sample.")
    if has_ended(high - 1, epoch=1) or not has_ended(high, epoch=1):
        raise ArgumentError(f"{source.label}: its second epoch is not {high:,} samples long, as the first is.")
    return high
