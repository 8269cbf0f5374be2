"""Where workers pool the samples that have killed a process or hung a decoder. Each lasts as long as its version."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Annotated

import sqlalchemy as sa
from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from feedline._core.settings import MAX_SUSPECTS
from feedline_server.control.db.database import Database, DiskFullError
from feedline_server.control.routes.limits import read_message
from feedline_server.control.routes.responses import Json
from feedline_server.control.routes.workers import Count

_MAX_MESSAGE_BYTES = 1 << 20


class Known(BaseModel):
    versions: dict[Annotated[str, Field(pattern=r"^[A-Za-z0-9]{1,80}$")], set[Count]]


def suspect_routes(database: Database) -> APIRouter:
    router = APIRouter(prefix="/internal/v1", include_in_schema=False)
    table, versions = database.suspects, database.versions

    def stored(db: sa.Connection, wanted: Collection[str]) -> dict[str, set[int]]:
        found = {
            version: set[int]() for version in db.scalars(sa.select(versions.c.id).where(versions.c.id.in_(wanted)))
        }
        for version, sample in db.execute(table.select().where(table.c.version.in_(found))):
            found[version].add(sample)
        return found

    def news(known: Mapping[str, set[int]], found: Mapping[str, set[int]]) -> list[dict[str, object]]:
        return [
            {"version": version, "sample": sample}
            for version, samples in found.items()
            for sample in sorted(known[version] - samples)[: MAX_SUSPECTS - len(samples)]
        ]

    def merge(known: Mapping[str, set[int]]) -> dict[str, list[int]]:
        with database.reading() as db:
            found = stored(db, known)
        if news(known, found):
            with contextlib.suppress(DiskFullError), database.writing() as db:
                if rows := news(known, stored(db, known)):
                    db.execute(table.insert(), rows)
            with database.reading() as db:
                found = stored(db, known)
        return {version: sorted(samples) for version, samples in found.items()}

    @router.put("/suspects")
    async def exchange(request: Request) -> Response:
        """Takes those that a worker knows of in its versions, and answers with all that are stored for them."""
        known = await read_message(request, Known, _MAX_MESSAGE_BYTES)
        return Json(await run_in_threadpool(merge, known.versions))

    return router
