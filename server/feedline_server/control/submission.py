"""What the registry keeps of a checked graph. It is far smaller than the graph, and equal requests share it."""

import json
from dataclasses import dataclass, field
from typing import Any, Self

from feedline_server.control.digests import data_key, listing_key
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.ops.external_source import describe_inputs


@dataclass(frozen=True)
class Submission:
    text: str = field(repr=False)  # the JSON form
    fingerprint: str
    listing_key: str
    data_key: str
    summary: dict[str, Any]
    code: set[str]  # the pieces that were uploaded for it
    can_change: bool  # whether it has data or code that another listing may find changed

    @classmethod
    def of(cls, graph: CheckedGraph) -> Self:
        graph.require_importable_code()
        document = graph.document
        summary = {
            "batch_size": document.batch_size,
            "seed": document.seed,
            "sharding": graph.sharding._asdict(),
            "inputs": describe_inputs(graph.external_sources.values()),
            "outputs": graph.describe_outputs(),
        }
        keys = document.fingerprint(), listing_key(document), data_key(document)
        code = {piece for op in graph.python_calls for piece in op.code or ()}
        return cls(
            json.dumps(document.to_json()),
            *keys,
            summary,
            code,
            bool(graph.readers or graph.tokenizers or graph.may_read_unlisted or graph.typed_by_trial),
        )
