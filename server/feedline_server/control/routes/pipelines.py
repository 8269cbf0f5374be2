"""/v1/pipelines"""

import contextlib
import json
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from feedline._core.error_codes import decode_error
from feedline._core.settings import PIPELINE_NAME, check_pipeline_name
from feedline._graph.dali.wire import is_dali_pipeline
from feedline._graph.serialized import load_pipeline_json
from feedline._service.job import JOB_HEADER
from feedline.errors import FeedlineError, LimitError, NotFoundError, UnavailableError
from feedline_server.control.claims import Claimant
from feedline_server.control.fleet import Fleet
from feedline_server.control.refusals import Refusals
from feedline_server.control.registrar import Registrar
from feedline_server.control.registry import Registry
from feedline_server.control.routes.limits import MAX_PIPELINE_BYTES, check_json_extent, parse_message
from feedline_server.control.routes.responses import Changes, Json
from feedline_server.control.routes.spec import (
    Answers,
    Sample,
    VersionDescription,
    VersionSummary,
    VersionWithUse,
    pipeline_body,
    refusals,
)
from feedline_server.control.routes.traffic import Traffic
from feedline_server.control.samples import INDICES, SampleDirectory
from feedline_server.control.submission import Submission
from feedline_server.engine.compile.checked_graph import CheckedGraph

# Parsing can take 60 times a protocol buffer's size, which cannot be measured beforehand as JSON can.
_MAX_DALI_BYTES = 16 << 20

_ANSWERS: Answers = {
    200: {"model": VersionDescription, "description": "The same graph, files and code are already registered."},
    201: {"model": VersionDescription, "description": "A new version is ready."},
    202: {"model": VersionDescription, "description": "The data set is still being listed, or no worker is up."},
    **refusals(404, 413, 422, 507),
}

# Only shown in the spec: check_pipeline_name says more than FastAPI's own refusal would.
Name = Annotated[str, Path(json_schema_extra={"pattern": f"^{PIPELINE_NAME}$"})]
Indices = Annotated[str, Query(description="As in 7,0,12.", json_schema_extra={"pattern": f"^{INDICES}$"})]
Version = Annotated[str | None, Query(description="One version, in place of the newest.")]
Digest = Annotated[str | None, Query(description="The newest version with this digest, unless `version` exists.")]
Use = Annotated[bool, Query(description="Count the version as in use, so that it is not pruned.")]


def _check(body: bytes) -> Submission:
    if not is_dali_pipeline(body):
        check_json_extent(body)
    elif len(body) > _MAX_DALI_BYTES:
        raise LimitError(
            f"the pipeline is larger than the limit of {_MAX_DALI_BYTES >> 20} MiB for DALI's form. "
            "Register feedline.Pipeline.deserialize(data) instead, which sends the JSON form."
        )
    return Submission.of(CheckedGraph(load_pipeline_json(body)))


def pipeline_routes(
    registry: Registry,
    registrar: Registrar,
    fleet: Fleet,
    directory: SampleDirectory,
    refused: Refusals,
    changes: Changes,
    traffic: Traffic,
) -> APIRouter:
    router = APIRouter(prefix="/v1/pipelines", tags=["pipelines"], responses=refusals(401, 403, 503))

    @router.put("/{name}", responses=_ANSWERS, openapi_extra={"requestBody": pipeline_body()})
    async def register(
        name: Name,
        request: Request,
        refresh: Annotated[bool, Query(description="List the data set again, even for the same graph.")] = True,
        wait: Annotated[float, Query(ge=0, le=60, description="Seconds to wait for the listing.")] = 4,
        graph: Annotated[bool, Query(description="Send the graph back.")] = True,
    ) -> Response:
        """Register a pipeline, given in its JSON form or as DALI serialized it."""
        check_pipeline_name(name)
        try:
            found, status = await enter(name, request, refresh, wait)
        except FeedlineError as error:
            if not isinstance(error, UnavailableError):  # the client tries again
                await run_in_threadpool(refused.record, name, error)
            raise
        with contextlib.suppress(UnavailableError):
            await run_in_threadpool(refused.clear, name)
        return await run_in_threadpool(described, found, graph, status)

    async def enter(name: str, request: Request, refresh: bool, wait: float) -> tuple[dict[str, Any], int]:
        who = parse_message(job, Claimant) if (job := request.headers.get(JOB_HEADER)) else None
        version, is_new, source = await traffic.receive(
            request, MAX_PIPELINE_BYTES, "graph", _check, lambda graph: registrar.register(name, graph, refresh, who)
        )
        if source:
            extent = await run_in_threadpool(registry.extent, source)
            await traffic.run(extent.graph + extent.snapshot, registrar.take_listing, version, source)
        changes.announce()
        found = await changes.until(
            lambda: registry.describe(name, version),
            lambda description: description["status"] != "pending",
            wait if await run_in_threadpool(fleet.live_workers) else 0,
        )
        if found["status"] == "failed":
            await run_in_threadpool(registrar.withdraw, version)
            raise decode_error(found["error"], found["reason"])
        await run_in_threadpool(registry.uses.note, [found["version"]])
        status = 202 if found["status"] == "pending" else 201 if is_new and found["version"] == version else 200
        return found, status

    def described(found: dict[str, Any], with_graph: bool, status: int = 200) -> Response:
        """The graph is sent as the text that is stored, since parsing it would take many times the memory."""
        if not with_graph:
            return Json(found, status)
        version, head = found["version"], json.dumps(found).removesuffix("}") + ', "graph": '
        around = {"head": head.encode(), "tail": b"}", "media_type": Json.media_type, "status_code": status}
        size = registry.extent(version).graph
        return traffic.answer(("graph", version), size, lambda: registry.graph_text(version), **around)

    @router.get("", response_model=list[VersionSummary])
    def list_pipelines() -> Response:
        """Each pipeline's newest version, without its graph and classes."""
        return Json(registry.newest_versions())

    @router.get("/{name}", response_model=VersionDescription, responses=refusals(404, 422))
    def describe(
        name: Name, version: Version = None, graph: bool = True, digest: Digest = None, use: Use = False
    ) -> Response:
        """A pipeline's status, version, sample count, classes, inputs, outputs and, unless `graph` is false, graph."""
        found = registry.describe(name, version, digest)
        if use:
            registry.uses.note([found["version"]])
        return described(found, graph)

    @router.get("/{name}/versions", response_model=list[VersionWithUse], responses=refusals(404, 422))
    def list_versions(name: Name) -> Response:
        """All versions of a pipeline, newest first."""
        return Json(registry.versions_of(name))

    @router.get("/{name}/samples", response_model=list[Sample], responses=refusals(404, 422))
    def look_up_samples(name: Name, indices: Indices, version: Version = None) -> Response:
        """The samples that these indices of a batch stand for, as the pipeline's first reader lists them."""
        return Json(directory.look_up(name, version, indices))

    @router.delete("/{name}", status_code=204, responses=refusals(404, 422, 507))
    def delete(name: Name, version: Annotated[str | None, Query(description="Only this version.")] = None) -> None:
        """Delete a pipeline with all its versions. Running loaders go on while their workers do."""
        was_refused = version is None and refused.clear(name)
        with contextlib.suppress(NotFoundError) if was_refused else contextlib.nullcontext():
            registry.delete(name, version)

    return router
