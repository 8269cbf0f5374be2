"""/v1/pipelines"""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from feedline._settings import check_pipeline_name, load_pipeline_json
from feedline._status import decode_error
from feedline_server.control.fleet import Fleet
from feedline_server.control.registry import Registry
from feedline_server.control.web import Changes, Json, read_body
from feedline_server.engine.analysis import CheckedGraph

# Room for `files` with a few million names.
MAX_PIPELINE_BYTES = 256 << 20

_EXAMPLE = {
    "batch_size": 64,
    "outputs": ["small", "labels"],
    "nodes": [
        {"op": "readers.file", "args": {"file_root": "train", "random_shuffle": True}, "outputs": ["jpegs", "labels"]},
        {"op": "decoders.image", "inputs": ["jpegs"], "outputs": ["images"]},
        {"op": "resize", "inputs": ["images"], "args": {"size": [224, 224]}, "outputs": ["small"]},
    ],
}
_BODY = {"required": True, "content": {"application/json": {"schema": {"type": "object"}, "example": _EXAMPLE}}}
_ANSWERS: dict[int | str, dict[str, Any]] = {
    200: {"description": "The same graph is already registered."},
    201: {"description": "A new version is ready."},
    202: {"description": "Accepted. The data set is still being listed, or no worker is up."},
    422: {"description": "Refused, with the node and the cause. The name keeps the version it had."},
}

Version = Annotated[str | None, Query(description="One version, in place of the newest.")]


def _check(body: bytes) -> CheckedGraph:
    graph = CheckedGraph(load_pipeline_json(body))
    graph.require_self_contained()
    return graph


def pipeline_routes(registry: Registry, fleet: Fleet, changes: Changes) -> APIRouter:
    router = APIRouter(prefix="/v1/pipelines", tags=["pipelines"])

    @router.put("/{name}", responses=_ANSWERS, openapi_extra={"requestBody": _BODY})
    async def register(
        name: str,
        request: Request,
        refresh: Annotated[bool, Query(description="List the data set again.")] = False,
        wait: Annotated[float, Query(ge=0, le=60, description="Seconds to wait for the listing.")] = 4,
    ) -> Response:
        """Register a pipeline, given in its JSON form."""
        check_pipeline_name(name)
        graph = await run_in_threadpool(_check, await read_body(request, MAX_PIPELINE_BYTES))
        version, is_new = await run_in_threadpool(registry.register, name, graph, refresh)
        changes.announce()
        found = await changes.until(
            lambda: registry.describe(name, version, with_graph=False),
            lambda description: description["status"] != "pending",
            wait if await run_in_threadpool(fleet.live_workers) else 0,
        )
        if found["status"] == "failed":
            await run_in_threadpool(registry.withdraw, version)
            raise decode_error(found["error"], found["reason"])
        status = 202 if found["status"] == "pending" else 201 if is_new and found["version"] == version else 200
        return await run_in_threadpool(Json, found | {"graph": graph.document.to_json()}, status)

    @router.get("")
    def list_pipelines() -> Response:
        """Each pipeline's newest version, without its graph and classes."""
        return Json(registry.newest_versions())

    @router.get("/{name}")
    def describe(name: str, version: Version = None, graph: bool = True) -> Response:
        """A pipeline's status, version, sample count, classes, outputs and, unless `graph` is false, graph."""
        return Json(registry.describe(name, version, graph))

    @router.get("/{name}/versions")
    def list_versions(name: str) -> Response:
        """All versions of a pipeline, newest first."""
        return Json(registry.versions_of(name))

    @router.delete("/{name}", status_code=204)
    def delete(name: str, version: Annotated[str | None, Query(description="Only this version.")] = None) -> None:
        """Delete a pipeline with all its versions. Running loaders go on."""
        registry.delete(name, version)

    return router
