"""The name under which a front end registers a Pipeline that came without one."""

import hashlib
import json

from feedline.pipeline import Pipeline


def stable_name(pipeline: Pipeline) -> str:
    """The same for the same graph, wherever it was written, so that ranks and later runs share one listing."""
    # Checkpoints hold the name, so what goes into it must never change.
    document = {"prefetch_queue_depth": {"cpu_size": 2, "gpu_size": 2}} | pipeline.to_dict()
    nodes = document.get("nodes")
    if isinstance(nodes, list) and all(isinstance(node, dict) for node in nodes):  # or else the service objects
        document["nodes"] = [{key: value for key, value in node.items() if key != "source"} for node in nodes]
    return "pipeline-" + hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()[:16]
