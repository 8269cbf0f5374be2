"""Deletes the versions that nobody needs any more."""

import collections
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from feedline._core.settings import is_generated_name
from feedline_server.control.db.database import Database
from feedline_server.control.registry import Registry, iso_time
from feedline_server.control.uses import Use

log = logging.getLogger("feedline.control")

_COLUMNS = "id", "pipeline", "status", "created", "withdrawn", "same_as", "follows"


@dataclass(frozen=True)
class Rules:
    name: str | None
    keep: int
    older_than: float
    generated: bool  # whether names that plugins made up lose their newest versions too


def prune(database: Database, registry: Registry, rules: Rules, dry_run: bool) -> dict[str, list[dict[str, str]]]:
    """Return the versions that are `deleted`, and those that would be if they were not `in_use`."""
    versions = database.versions
    with database.reading() if dry_run else database.writing() as db:
        if rules.name is not None:
            registry.find(db, rules.name, None)
        query = sa.select(*(versions.c[column] for column in _COLUMNS)).order_by(versions.c.number.desc())
        rows = db.execute(query).all()
        uses, now = registry.uses.of(db, rows), database.now(db)
        needed = _needed(rows, uses)
        old = {version for version, use in uses.items() if max(now - use.time, 0) >= rules.older_than}
        surplus = [row for row in _surplus(rows, rules, old - needed) if row.id in old]
        doomed = {row.id for row in surplus} - needed
        if doomed and not dry_run:
            aliases = [row.id for row in rows if row.same_as in doomed]
            gone = [{"gone": version} for version in (*doomed, *aliases)]
            db.execute(versions.delete().where(versions.c.id == sa.bindparam("gone")), gone)
        if not dry_run:
            registry.code.sweep(db)
    result: dict[str, list[dict[str, str]]] = {"deleted": [], "in_use": []}
    for row in sorted(surplus, key=lambda row: row.pipeline):
        entry = {"name": row.pipeline, "version": row.id, "last_used": iso_time(uses[row.id].time)}
        result["deleted" if row.id in doomed else "in_use"].append(entry)
        if row.id in doomed and not dry_run:
            log.info("version %(version)s of '%(pipeline)s' is pruned", {"pipeline": row.pipeline, "version": row.id})
    return result


def _needed(rows: Sequence[Any], uses: dict[str, Use]) -> set[str]:
    """Those in use under any id, those that wait for a listing, and those whose listing they are to take."""
    needed = {row.id for row in rows if uses[row.id].is_current}
    needed |= {version for row in rows if row.status == "pending" for version in (row.id, row.follows)}
    return needed | {row.same_as for row in rows if row.id in needed}


def _surplus(rows: Sequence[Any], rules: Rules, unused: set[str]) -> Iterator[Any]:
    """All but each name's newest ready versions, and its newest of any status, which is what loaders get."""
    by_name = collections.defaultdict(list)
    for row in rows:
        if row.withdrawn is None and rules.name in (None, row.pipeline):
            by_name[row.pipeline].append(row)
    for name, own in by_name.items():
        kept = {own[0].id, *[row.id for row in own if row.status == "ready"][: rules.keep]}
        if rules.generated and is_generated_name(name) and all(row.id in unused for row in own):
            kept = set()
        yield from (row for row in own if row.id not in kept)
