"""/v1/ranks: where a loader asks whether it reads what the other ranks of its job do. It is the client's own."""

import contextlib
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from feedline._core.settings import is_generated_name
from feedline._service.job import RANKS_PATH, Stage
from feedline.errors import NotFoundError, StateError
from feedline_server.control.claims import Claim, Claimant
from feedline_server.control.db.database import Database
from feedline_server.control.registry import Registry
from feedline_server.control.routes.limits import read_message
from feedline_server.control.routes.responses import Json

_MAX_BYTES = 2048


class Reading(Claimant):
    pipeline: str
    version: str
    digest: str | None
    is_fixed: bool  # the caller or a checkpoint has named the version
    stage: Stage
    place: tuple[int, int] | None
    settings: dict[str, int | str] = Field(max_length=8)  # they must be equal on all ranks


def rank_routes(database: Database, registry: Registry) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    def settle(reading: Reading) -> dict[str, Any]:
        with database.writing("claims") as db:
            mine = registry.find(db, reading.pipeline, reading.version, reading.digest)
            # A generated name depends on the seed, so ranks with different seeds would never meet under it.
            subject = (is_generated_name(mine.pipeline) and mine.listing_key) or mine.pipeline
            claim = Claim(database, db, reading, [reading.stage, subject], reading.rank)
            own = {"rank": reading.rank, "name": mine.pipeline, "version": mine.id, "settings": reading.settings}
            own["place"] = reading.place
            terms, theirs = own, mine
            if earlier := claim.earlier:
                with contextlib.suppress(NotFoundError):  # a deleted version binds nobody
                    theirs, terms = registry.find(db, earlier["name"], earlier["version"]), earlier
            if not (conflict := _conflict(reading, mine, theirs, terms)):
                claim.grant(terms)
                return terms | {"version": theirs.id}
            claim.refuse()
        raise StateError(
            f"the ranks of this job would not share the epochs of '{mine.pipeline}' exactly: {_described(terms)}, and "
            f"{_described(own)}. {conflict} If they are separate jobs, give each its own FEEDLINE_JOB; a loader that "
            "only one rank opens needs world_size=1."
        )

    @router.post(RANKS_PATH)
    async def agree(request: Request) -> Response:
        return Json(await run_in_threadpool(settle, await read_message(request, Reading, _MAX_BYTES)))

    return router


def _conflict(reading: Reading, mine: Any, theirs: Any, terms: dict[str, Any]) -> str | None:
    """The way out, if the two cannot go together."""
    if reading.stage != "open":
        same_data = mine.id == theirs.id or (mine.digest and mine.digest == theirs.digest)
        return None if same_data and reading.settings == terms["settings"] else "Load the same state on every rank."
    if reading.settings.get("seed") != terms["settings"].get("seed"):
        return "Give all ranks one seed. Each sample has draws of its own, so ranks need no seeds of their own."
    if reading.settings != terms["settings"]:
        return "Open the loader alike on every rank."
    if mine.fingerprint != theirs.fingerprint:
        return "Their graphs differ. Register the same pipeline on every rank, or pass one version=."
    return "Pass the same version= on every rank." if reading.is_fixed and mine.id != theirs.id else None


def _described(terms: dict[str, Any]) -> str:
    settings = ", ".join(f"{name} {value!r}" for name, value in terms["settings"].items())
    return f"rank {terms['rank']} has version {terms['version']} with {settings}"
