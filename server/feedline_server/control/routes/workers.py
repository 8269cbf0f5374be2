"""/internal/v1: what workers call. It is not for users, and may change between releases."""

import functools
from typing import Annotated, Literal

from fastapi import APIRouter, Path, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from feedline_server.control.fleet import Fleet
from feedline_server.control.leases import Failure, Leases
from feedline_server.control.loaders import Trainer
from feedline_server.control.registrar import Registrar
from feedline_server.control.registry import Registry
from feedline_server.control.routes.limits import read_message
from feedline_server.control.routes.responses import Changes, Json
from feedline_server.control.routes.traffic import Traffic

_HOLD_SECONDS = 1
# Under SQLite's and PostgreSQL's limits on one value.
_MAX_SNAPSHOT_BYTES = 900 << 20
_MAX_MESSAGE_BYTES = 1 << 20
_ID = r"^[A-Za-z0-9_.-]{1,128}$"

Id = Annotated[str, Path(pattern=_ID)]
Count = Annotated[int, Field(ge=0, lt=2**63)]


class WorkerStatus(BaseModel):
    address: str
    tls_name: str | None = None
    host: str
    device: Literal["cpu", "gpu"]
    device_reason: str
    gpu_uuid: str | None
    threads: int
    loaders: int
    usage: dict[str, int] = {}
    allowed_packages: list[str] = []
    allows_code: bool = False


class Worker(WorkerStatus):
    id: str


class ListingProgress(BaseModel):
    listed: Count
    summed: tuple[Count, Count] = (0, 0)
    worked: Count = 0  # seconds, up to its last progress
    stalled: Count = 0  # seconds since then
    outage: str | None = None  # of a store that it waits for


class Heartbeat(WorkerStatus):
    trainers: list[Trainer] = []
    versions: list[Annotated[str, Field(pattern=_ID)]] = []  # that loaders and runners are using
    listing: dict[Annotated[str, Field(pattern=_ID)], ListingProgress]


class ListingFailure(BaseModel):
    worker: str
    host: str
    error: str
    reason: str
    is_lost: bool


def worker_routes(
    registry: Registry, registrar: Registrar, fleet: Fleet, leases: Leases, changes: Changes, traffic: Traffic
) -> APIRouter:
    router = APIRouter(prefix="/internal/v1", include_in_schema=False)

    @router.put("/workers/{worker}")
    async def heartbeat(worker: Id, request: Request) -> Response:
        status = (await read_message(request, Heartbeat, _MAX_MESSAGE_BYTES)).model_dump()
        listing, in_use = status.pop("listing"), status.pop("versions")
        is_stored = await run_in_threadpool(fleet.heard_from, worker, status)
        if is_stored and await run_in_threadpool(leases.renew, worker, status["host"], listing):
            changes.announce()
        await run_in_threadpool(registry.uses.note, [*in_use, *listing], is_heartbeat=True)
        jobs = await changes.until(lambda: leases.assign(worker, listing), bool, _HOLD_SECONDS)
        return Json({"list": jobs, "stop": await run_in_threadpool(leases.unwanted, worker, listing)})

    @router.delete("/workers/{worker}", status_code=204)
    def leave(worker: Id) -> None:
        if fleet.heard_from(worker, None):
            leases.give_up(worker)

    @router.put("/versions/{version}/snapshot", status_code=204)
    async def store_snapshot(version: Id, request: Request) -> None:
        complete = functools.partial(registrar.complete, version)
        graph_bytes = (await run_in_threadpool(registry.extent, version)).graph
        await traffic.receive(request, _MAX_SNAPSHOT_BYTES, ("snapshot", version), complete, other_bytes=graph_bytes)
        changes.announce()

    @router.put("/versions/{version}/failure", status_code=204)
    async def store_failure(version: Id, request: Request) -> None:
        failure = await read_message(request, ListingFailure, _MAX_MESSAGE_BYTES)
        await run_in_threadpool(leases.fail, version, Failure(**failure.model_dump()))
        changes.announce()

    @router.get("/versions/{version}/snapshot")
    def snapshot(version: Id) -> Response:
        extent = registry.extent(version)
        key = "snapshot", version, extent.snapshot_digest
        return traffic.answer(key, extent.snapshot, lambda: registry.snapshot(version))

    @router.get("/versions/{version}/earlier-snapshot")
    def earlier_snapshot(version: Id) -> Response:
        return snapshot(registrar.predecessor(version))

    return router
