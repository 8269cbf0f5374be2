"""Which parts of a pipeline decide its listing, and which its samples."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from feedline_server.graph.document import Document


def listing_key(document: Document) -> str:
    """Equal for the graphs that the ranks of a job register, each with its own shard and seeds."""
    graph = _graph_of(document)
    for node in graph["nodes"]:
        node["args"] = {key: value for key, value in node.get("args", {}).items() if key not in ("seed", "shard_id")}
    return _hashed(graph)


def version_digest(document: Document, contents: str, code: Mapping[str, str]) -> str:
    """Equal for versions that give the same samples for one seed. Checkpoints store it, so it never changes."""
    return _hashed([_graph_of(document), contents, code])[:32]


def _graph_of(document: Document) -> dict[str, Any]:
    """Without what a loader may set for itself, and without the places in the source."""
    written = document.to_json()
    nodes = [{key: value for key, value in node.items() if key != "source"} for node in written["nodes"]]
    return {"format": written["format"], "nodes": nodes, "outputs": written["outputs"]}


def _hashed(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
