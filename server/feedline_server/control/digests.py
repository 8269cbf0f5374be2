"""Which parts of a pipeline decide its listing, and which its samples."""

from collections.abc import Mapping
from typing import Any

from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.graph.document import Document, hash_json
from feedline_server.ops import operators


def listing_key(document: Document) -> str:
    """Equal for the graphs that the ranks of a job register, each with its own shard and seeds."""
    graph = _graph_of(document)
    for node in graph["nodes"]:
        node["args"] = {key: value for key, value in node.get("args", {}).items() if key not in ("seed", "shard_id")}
    return hash_json(graph)


def data_key(document: Document) -> str:
    """Equal for graphs whose readers name the same files, so that one can reuse the checksums of another."""
    readers = [node.args for node in document.running_order if operators()[node.op].role == "reader"]
    return hash_json(
        [{key: args[key] for key in args if key == "checksums" or _is_text(args[key])} for args in readers]
    )


def _is_text(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list) and value else value, str)


def version_digest(document: Document, contents: str, code: Mapping[str, str]) -> str:
    """Equal for versions that give the same samples for one seed. Checkpoints store it, so it never changes."""
    return hash_json([_graph_of(document), contents, code])[:32]


def probe_digest(graph: CheckedGraph, contents: str, code: Mapping[str, str]) -> str | None:
    """Equal for Python data sets that were pickled differently, as with a rank in them, and gave the same samples.

    None unless all of the uploaded code is that of data sets, whose listings hold the hash of a few samples.
    """
    uploaded = [op for op in graph.python_calls if op.code]
    if not uploaded or any(op.role != "reader" for op in uploaded):
        return None
    written = _graph_of(graph.document)
    for node in written["nodes"]:
        node["args"] = {key: value for key, value in node.get("args", {}).items() if key != "code"}
    return hash_json([written, contents, code])[:32]


def _graph_of(document: Document) -> dict[str, Any]:
    """Without what a loader may set for itself."""
    written = document.without_sources()
    return {key: written[key] for key in ("format", "nodes", "outputs")}
