"""Which parts of a pipeline decide its listing, and which its samples."""

from collections.abc import Mapping
from typing import Any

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


def _graph_of(document: Document) -> dict[str, Any]:
    """Without what a loader may set for itself."""
    written = document.without_sources()
    return {key: written[key] for key in ("format", "nodes", "outputs")}
