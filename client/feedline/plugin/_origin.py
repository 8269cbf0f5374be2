"""Where a front end's batches come from: a Pipeline in this process, or a version on a service."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from feedline._client import Client, client_for
from feedline._core.schema import brief, check_value
from feedline._loader.rank import Rank
from feedline._service.readiness import Wanted
from feedline.errors import ArgumentError
from feedline.pipeline import Pipeline


@dataclass(frozen=True)
class Registered:
    client: Client
    name: str
    wanted: Wanted
    graph: Mapping[str, Any]

    def rank(self, **options: Any) -> Rank:
        return self.client._rank(self.name, self.wanted, **options)


def find_origin(pipeline: Pipeline | str, service: Any, version: Any, refresh: Any) -> Pipeline | Registered:
    """With a service, a name is looked up there and a Pipeline is registered."""
    if not isinstance(service, Client | str | None):
        raise ArgumentError(f"'service' must be a URL or a Client, not {brief(service)}.")
    client = client_for(service) if isinstance(service, str) else service
    refresh = None if refresh is None else check_value("refresh", refresh, "bool")
    if isinstance(pipeline, str):
        if client is None:
            raise ArgumentError(
                f"{brief(pipeline)} is a name, which only a service knows. Pass service=URL, or the Pipeline."
            )
        if refresh:
            raise ArgumentError(f"'refresh' needs the Pipeline. Or register {brief(pipeline)} again.")
        found = client._described(pipeline, version)
    elif version is not None:
        raise ArgumentError("'version' chooses among the versions of a registered name. Leave it out, or pass a name.")
    elif client is None:
        return pipeline
    else:
        found = client.register(stable_name(pipeline), pipeline, refresh=refresh is not False)
    return Registered(client, found["name"], Wanted.of(found, is_fixed=version is not None), found["graph"])


def stable_name(pipeline: Pipeline) -> str:
    """The same for the same graph, wherever it was written, so that ranks and later runs share one listing."""
    # Checkpoints hold the name, so what goes into it must never change.
    document = {"prefetch_queue_depth": {"cpu_size": 2, "gpu_size": 2}} | pipeline.to_dict()
    nodes = document.get("nodes")
    if isinstance(nodes, list) and all(isinstance(node, dict) for node in nodes):  # or else the service objects
        document["nodes"] = [{key: value for key, value in node.items() if key != "source"} for node in nodes]
    return "pipeline-" + hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()[:16]
