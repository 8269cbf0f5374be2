"""/v1/prune"""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from feedline_server.control.db.database import Database
from feedline_server.control.pruning import Rules, prune
from feedline_server.control.registry import Registry
from feedline_server.control.routes.responses import Json
from feedline_server.control.routes.spec import refusals


class OldVersion(BaseModel, extra="forbid"):
    name: str
    version: str
    last_used: str = Field(json_schema_extra={"format": "date-time"})


class Pruned(BaseModel, extra="forbid"):
    deleted: list[OldVersion] = Field(description="In a dry run, those that would be.")
    in_use: list[OldVersion] = Field(description="Those that were spared for that reason alone.")


def prune_routes(database: Database, registry: Registry) -> APIRouter:
    router = APIRouter(tags=["pipelines"], responses=refusals(401, 403, 404, 422, 503, 507))

    @router.post("/v1/prune", response_model=Pruned)
    def prune_versions(
        name: Annotated[str | None, Query(description="Only this pipeline.")] = None,
        keep: Annotated[int, Query(ge=1, description="How many of each name's newest ready versions stay.")] = 1,
        older_than: Annotated[float, Query(ge=0, description="Only those last used this many seconds ago.")] = 0,
        generated: Annotated[bool, Query(description="Also delete unused names that plugins made up, whole.")] = False,
        dry_run: Annotated[bool, Query(description="Only say what would be deleted.")] = False,
    ) -> Response:
        """Delete old versions that are not in use, with their snapshots and code."""
        return Json(prune(database, registry, Rules(name, keep, older_than, generated), dry_run))

    return router
