"""The formats of a pipeline's JSON. They differ in one default: in format 1, sound is resampled with antialias=False.

A graph is written in the lowest format whose default it has. So one that format 1 could express keeps its JSON, and
with it the hashes by which registries and checkpoints know it.
"""

from collections.abc import Mapping
from typing import Any

PIPELINE_FORMAT = 2
UNFILTERED_FORMAT = 1

_RESAMPLERS = ("audio_resample", "decoders.audio")


def with_defaults_of(version: int, op: str, args: Mapping[str, Any]) -> Mapping[str, Any]:
    """A node's arguments as the newest format has them."""
    if version == UNFILTERED_FORMAT and _resamples(op, args) and args.get("antialias") is None:
        return {**args, "antialias": False}
    return args


def in_lowest_format(document: dict[str, Any]) -> dict[str, Any]:
    """One that states its format stays as it is. The rest is unchecked, and left for the server to refuse."""
    if "format" in document:
        return {"format": document["format"], **document}  # first, so that a loaded pipeline is saved as it was
    nodes = document.get("nodes")
    if not isinstance(nodes, list) or not all(isinstance(n, dict) and isinstance(_args(n), dict) for n in nodes):
        return {"format": PIPELINE_FORMAT, **document}
    if any(_resamples(node.get("op"), _args(node)) and _args(node).get("antialias") is not False for node in nodes):
        return {"format": PIPELINE_FORMAT, **document}
    return {"format": UNFILTERED_FORMAT, **document, "nodes": list(map(_without_antialias, nodes))}


def _args(node: dict[str, Any]) -> Any:
    return node.get("args", {})


def _resamples(op: Any, args: Mapping[str, Any]) -> bool:
    return op == "audio_resample" or (op == "decoders.audio" and bool(args.get("sample_rate")))


def _without_antialias(node: dict[str, Any]) -> dict[str, Any]:
    if node.get("op") not in _RESAMPLERS or _args(node).get("antialias") is not False:
        return node
    args = {key: value for key, value in node["args"].items() if key != "antialias"}
    return {key: args if key == "args" else value for key, value in node.items() if key != "args" or args}
