"""Finds, describes and deletes pipelines' versions. A version is pending until a worker has listed its data set."""

import logging
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from feedline._core.schema import brief, suggestion
from feedline.errors import NotFoundError
from feedline_server.control.code_store import CodeStore
from feedline_server.control.db.database import Database
from feedline_server.control.uses import Uses
from feedline_server.engine.compile.checked_graph import CheckedGraph

log = logging.getLogger("feedline.control")

# PostgreSQL sends bytes as hexadecimal text, and no value of more than 1 GB.
_PIECE_BYTES = 256 << 20
_LONG_PARTS = ("classes", "column_classes", "code")
_NOTABLE_PAUSE_SECONDS = 2


def iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


class Extent(NamedTuple):
    """The bytes of a version's large parts, which are 0 for those that it lacks."""

    graph: int = 0
    snapshot: int = 0
    snapshot_digest: str | None = None


class Registry:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.code, self.uses = CodeStore(database), Uses(database)
        self._versions, self._contents = database.versions, database.contents

    def describe(self, name: str, version: str | None, digest: str | None = None) -> dict[str, Any]:
        with self._database.reading() as db:
            return self._description(db, self.find(db, name, version, digest))

    def newest_versions(self) -> list[dict[str, Any]]:
        versions = self._versions
        newest = sa.select(sa.func.max(versions.c.number)).where(versions.c.withdrawn.is_(None))
        query = versions.select().where(versions.c.number.in_(newest.group_by(versions.c.pipeline)))
        with self._database.reading() as db:
            # Not sorted by the database, whose order of names depends on its locale.
            return self._brief_descriptions(db, sorted(db.execute(query), key=lambda row: row.pipeline))

    def versions_of(self, name: str) -> list[dict[str, Any]]:
        with self._database.reading() as db:
            self.find(db, name, None)
            rows = db.execute(self.visible(name)).all()
            descriptions, uses = self._brief_descriptions(db, rows), self.uses.of(db, rows)
        for each in descriptions:
            use = uses[each["version"]]
            each |= {"last_used": iso_time(use.time), "in_use": use.is_current}
        return descriptions

    def delete(self, name: str, version: str | None) -> None:
        versions = self._versions
        with self._database.writing() as db:
            row = self.find(db, name, version)
            one = (versions.c.id == row.id) | (versions.c.same_as == row.id)
            db.execute(versions.delete().where(versions.c.pipeline == name if version is None else one))
            self.code.sweep(db)
        what = "version %(version)s" if version else "every version"
        log.info(f"{what} of '%(pipeline)s' is deleted", {"pipeline": name, "version": version})

    def extent(self, version: str) -> Extent:
        columns = self._versions.c
        snapshot = self._content(sa.func.length(self._contents.c.snapshot), version).scalar_subquery()
        query = sa.select(columns.graph_bytes, snapshot, columns.snapshot_digest).where(columns.id == version)
        with self._database.reading() as db:
            row = db.execute(query).first()
        return Extent(row[0] or 0, row[1] or 0, row[2]) if row else Extent()

    def graph_text(self, version: str) -> bytes:
        query = self._content(sa.cast(self._contents.c.graph, sa.Text), self._kept(version))
        with self._database.reading() as db:
            if not (text := db.scalar(query)):
                raise NotFoundError(f"version {brief(version)} has just been deleted.")
        return text.encode()

    def graph(self, version: str) -> CheckedGraph | None:
        """None if the version is gone."""
        with self._database.reading() as db:
            document = db.scalar(self._content(self._contents.c.graph, self._kept(version)))
        return CheckedGraph(document) if document else None

    def snapshot(self, version: str) -> bytes:
        column = self._contents.c.snapshot
        with self._database.reading() as db:
            if (size := db.scalar(self._content(sa.func.length(column), version))) is None:
                raise NotFoundError(f"version {brief(version)} has no snapshot: it is gone, or not ready.")
            pieces = (sa.func.substr(column, start + 1, _PIECE_BYTES) for start in range(0, size, _PIECE_BYTES))
            return b"".join(db.execute(self._content(piece, version)).scalar_one() for piece in pieces)

    def visible(self, name: str) -> Any:
        """A pipeline's versions, newest first."""
        columns = self._versions.c
        query = self._versions.select().where(columns.pipeline == name, columns.withdrawn.is_(None))
        return query.order_by(columns.number.desc())

    def find(self, db: sa.Connection, name: str, version: str | None, digest: str | None = None) -> Any:
        """The version, or else the newest with the digest. Given neither, the newest."""
        columns = self._versions.c
        queries = [self.visible(name)] if version is None and digest is None else []
        if version is not None:
            queries.append(self._versions.select().where(columns.pipeline == name, columns.id == version))
        if digest is not None:
            queries.append(self.visible(name).where(columns.digest == digest))
        # No stored name holds other text, and PostgreSQL refuses even to compare a zero, or what its encoding lacks.
        text = f"{name}{version}{digest}"
        for query in queries if text.isascii() and text.isprintable() else ():
            if row := db.execute(query.limit(1)).first():
                return self.find(db, name, row.same_as) if row.same_as else row
        if digest is not None:
            raise NotFoundError(
                f"pipeline {name!r} has no version {brief(version or digest)}, nor another of the same graph, files "
                "and code. It may have been deleted: register it again."
            )
        if version is not None:
            raise NotFoundError(f"pipeline {name!r} has no version {brief(version)}. It may have been deleted.")
        names = db.scalars(sa.select(columns.pipeline).where(columns.withdrawn.is_(None)).distinct())
        raise NotFoundError(f"no pipeline is named {name!r}. Register it first. {suggestion(name, names)}")

    def _content(self, value: Any, version: Any) -> Any:
        return sa.select(value).where(self._contents.c.version == version)

    def _kept(self, version: str) -> Any:
        """The id that has its graph. A pending version can become an alias between two queries, and lose its own."""
        columns = self._versions.c
        return sa.select(sa.func.coalesce(columns.same_as, columns.id)).where(columns.id == version).scalar_subquery()

    def _description(self, db: sa.Connection, row: Any) -> dict[str, Any]:
        description = {
            "name": row.pipeline,
            "version": row.id,
            "digest": row.digest,
            "created": iso_time(row.created),
            "status": row.status,
            "reason": None,
            "samples": None,
            "sources": [],
            "independent": [],
            "classes": [],
            "column_classes": {},
            "warnings": [],
            "inputs": [],
            "code": {},
            **row.summary,
        }
        if row.status != "pending":
            return description | row.outcome
        columns, shortage = self._versions.c, self._database.shortage()
        # It may be waiting for the listing of another version.
        related = (columns.id == row.id) | (columns.listing_key == (row.listing_key or ""))
        under_way = related & (columns.status == "pending") & (columns.lease_ends > self._database.now(db))
        progress = self._versions.select().where(under_way, columns.lister.is_not(None))
        if not shortage and (furthest := db.execute(progress.order_by(columns.listed.desc())).first()):
            done, total = furthest.summed or (0, 0)
            summing = total and f", and reads it once for checksums: {done / 1e9:,.1f} of {total / 1e9:,.1f} GB"
            reason, stalled = f"a worker is listing its data set{summing or ''}.", furthest.outcome.get("stalled", 0)
            if stalled >= _NOTABLE_PAUSE_SECONDS:
                cause = furthest.outcome.get("outage") or f"check the storage of worker {furthest.lister}"
                reason += f" It has made no progress for {stalled} s: {cause}."
            return description | {"reason": reason, "listed": furthest.listed, "stalled_seconds": stalled}
        reason = shortage or "no worker is up to list its data set. Start `feedline worker`."
        if not shortage and (failure := row.outcome.get("failure")):
            reason = f"it waits for a worker, after a first try to list its data set failed: {failure['reason']}"
        return description | {"reason": reason, "listed": None}

    def _brief_descriptions(self, db: sa.Connection, rows: Sequence[Any]) -> list[dict[str, Any]]:
        descriptions = (self._description(db, row) for row in rows)
        return [{key: value for key, value in each.items() if key not in _LONG_PARTS} for each in descriptions]
