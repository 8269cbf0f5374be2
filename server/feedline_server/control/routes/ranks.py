"""/v1/ranks: where a loader asks whether it reads what the other ranks of its job do. It is the client's own."""

import contextlib
from collections.abc import Callable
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
from feedline_server.control.routes.traffic import Traffic

_MAX_BYTES = 2048
_MOST_KNOWN = 10_000


class Reading(Claimant):
    pipeline: str
    version: str = Field(pattern="^[ -~]*$")  # PostgreSQL refuses even to compare a zero
    digest: str | None
    stage: Stage
    settings: dict[str, int | str] = Field(max_length=8)  # they must be equal on all ranks
    is_fixed: bool = True  # the caller or a checkpoint has named the version
    loader: int | None = None  # the number that it was given when it opened
    place: tuple[int, int] | None = None  # where it began to read
    since: tuple[int, int] | None = None  # the place from which it has counted epochs
    finished: int = 0  # how many it has read to their end since


def rank_routes(database: Database, registry: Registry, traffic: Traffic) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    known: dict[str, bool] = {}  # whether a version shuffles

    def settle(reading: Reading) -> dict[str, Any]:
        with database.writing("claims") as db:

            def claim_on(*subject: object) -> Claim:
                return Claim(database, db, reading, subject, reading.rank)

            mine = registry.find(db, reading.pipeline, reading.version, reading.digest)
            # A generated name depends on the seed, so ranks with different seeds would never meet under it.
            subject = (is_generated_name(mine.pipeline) and mine.listing_key) or mine.pipeline
            progress = (reading.loader, reading.since, reading.finished) if reading.loader is not None else ()
            claim = claim_on(reading.stage, subject, *progress)
            own = {"rank": reading.rank, "name": mine.pipeline, "version": mine.id, "settings": reading.settings}
            own |= {"place": reading.place, "subject": subject}
            terms, theirs, earlier = own, mine, claim.earlier
            if reading.stage == "read" and not earlier:
                earlier = _under_another_name(claim_on, own)
            if earlier:
                with contextlib.suppress(NotFoundError):  # a deleted version binds nobody
                    theirs, terms = registry.find(db, earlier["name"], earlier["version"]), earlier
            if not (conflict := _conflict(reading, mine, theirs, terms)):
                claim.grant(terms)
                answer = terms | {"version": theirs.id, "loader": claim.turn}
                if reading.stage == "finish" and (ahead := claim_on("continue", subject, *progress).earlier):
                    answer["ahead"] = ahead["rank"]
                return answer
            claim.refuse()
        raise StateError(
            f"the ranks of this job would not share the epochs of '{mine.pipeline}' exactly: {_described(terms)}, and "
            f"{_described(own)}. {conflict} If they are separate jobs, give each its own FEEDLINE_JOB; a loader that "
            "only one rank opens needs world_size=1."
        )

    async def shuffles(version: str) -> bool:
        """Every rank asks after every epoch, and a large graph takes seconds to open."""

        def find_out() -> None:
            if version not in known:
                known[version] = _shuffles(registry, version)

        if version not in known:
            if len(known) >= _MOST_KNOWN:
                known.clear()
            await traffic.run((await run_in_threadpool(registry.extent, version)).graph, find_out)
        return known.get(version, False)

    @router.post(RANKS_PATH)
    async def agree(request: Request) -> Response:
        reading = await read_message(request, Reading, _MAX_BYTES)
        if reading.finished and not await shuffles(reading.version):
            return Json({})  # a rank has the same samples in every epoch
        return Json(await run_in_threadpool(settle, reading))

    return router


def _shuffles(registry: Registry, version: str) -> bool:
    graph = registry.graph(version)
    readers = graph.row_readers if graph else ()
    return any(reader.is_shuffled for reader in readers)


def _under_another_name(claim_on: Callable[..., Claim], own: dict[str, Any]) -> dict[str, Any] | None:
    """If this rank and another each read a name that no one else has opened, the other's terms."""

    def is_alone(terms: dict[str, Any]) -> bool:
        return claim_on("open", terms["subject"]).count_members() == 1

    if not is_alone(own):
        return None
    claim = claim_on("alone")
    claim.grant(own)
    return claim.earlier if claim.earlier and is_alone(claim.earlier) else None


def _conflict(reading: Reading, mine: Any, theirs: Any, terms: dict[str, Any]) -> str | None:
    """The way out, if the two cannot go together."""
    if reading.stage != "open":
        same_data = mine.id == theirs.id or (mine.digest and mine.digest == theirs.digest)
        if same_data and reading.settings == terms["settings"]:
            return None
        if mine.pipeline != theirs.pipeline:
            return f"The first reads '{theirs.pipeline}'. Open the same names on every rank, in the same order."
        if reading.stage == "finish":
            return "One has left an epoch that the other finished. Call set_epoch before each loop, on every rank."
        return "Load the same state on every rank."
    if reading.settings.get("seed") != terms["settings"].get("seed"):
        return "Give all ranks one seed. Each sample has draws of its own, so ranks need no seeds of their own."
    if reading.settings != terms["settings"]:
        return "Open the loader alike on every rank."
    probes = [row.outcome.get("probe_digest") for row in (mine, theirs)]
    if mine.fingerprint != theirs.fingerprint and all(probes):
        if probes[0] != probes[1]:
            return "Their data sets give other samples. Build it alike on every rank, and seed any random split."
    elif mine.fingerprint != theirs.fingerprint:
        return "Their graphs differ. Register the same pipeline on every rank, or pass one version=."
    return "Pass the same version= on every rank." if reading.is_fixed and mine.id != theirs.id else None


def _described(terms: dict[str, Any]) -> str:
    settings = ", ".join(f"{name} {value!r}" for name, value in terms["settings"].items())
    return f"rank {terms['rank']} has version {terms['version']} with {settings}"
