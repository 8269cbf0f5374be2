"""Tells which samples the indices of a batch stand for."""

import functools
import re
import threading
from typing import Any

from feedline._core.schema import brief
from feedline._core.sources import index_count
from feedline._service.sample_names import MOST_SAMPLES_A_REQUEST
from feedline.errors import ArgumentError, NotFoundError
from feedline_server.control.registry import Registry
from feedline_server.data.listing.snapshot import load_snapshot
from feedline_server.engine.compile.checked_graph import CheckedGraph

INDICES = rf"[0-9]{{1,18}}(,[0-9]{{1,18}}){{0,{MOST_SAMPLES_A_REQUEST - 1}}}"
# A job asks about its training set and its validation set in turn, and a large snapshot takes a second to open.
_KEPT_LISTINGS = 4


class SampleDirectory:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._graph = functools.lru_cache(_KEPT_LISTINGS)(self._load)
        self._loading = threading.Lock()  # ranks ask together, and each would open its own copy

    def look_up(self, name: str, version: str | None, written: str) -> list[dict[str, Any]]:
        if not re.fullmatch(INDICES, written):
            raise ArgumentError(
                f"'indices' must be up to {MOST_SAMPLES_A_REQUEST:,} numbers from 0, with commas between them, "
                f"not {brief(written)}."
            )
        found = self._registry.describe(name, version)
        if found["samples"] is None:
            why = "it has no reader" if found["status"] == "ready" else f"it is {found['status']}: {found['reason']}"
            raise NotFoundError(f"pipeline '{name}' has no samples to name, since {why.rstrip('.')}.")
        indices = list(map(int, written.split(",")))
        if max(indices) >= (count := index_count(found)):
            raise NotFoundError(f"pipeline '{name}' has {count:,} samples, and so no index {max(indices)}.")
        with self._loading:
            graph = self._graph(found["version"])
        return [
            reader.describe_sample(own) | {"index": reader.first_entry + own}
            for reader, own in map(graph.locate, indices)
        ]

    def _load(self, version: str) -> CheckedGraph:
        graph, listings = self._registry.graph(version), load_snapshot(self._registry.snapshot(version))
        assert graph is not None  # or there would have been no snapshot
        graph.learn(listings)
        return graph
