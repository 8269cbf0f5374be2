"""The workers that are up, and which of them lists each pending version.

Heartbeats go to the database, where other replicas and the next start find them. A full disk fails none of them.
"""

import contextlib
import threading
import time
from collections.abc import Collection, Mapping
from typing import Any

import sqlalchemy as sa

from feedline_server.control.db.database import Database, DiskFullError
from feedline_server.control.loaders import merge_loaders

# Several heartbeats, which come about once a second. A worker's listings are leased for as long.
SILENCE_SECONDS = 6
# The worker that listed a data set before has the copy whose checksums are known, and two heartbeats to come for it.
_RESERVED_SECONDS = 2

# None when the worker has left.
Status = Mapping[str, Any] | None


class Fleet:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._workers, self._versions = database.workers, database.versions
        # What the database has not taken yet, because its disk is full or a long write is in the way, and when it came.
        self._backlog: dict[str, tuple[float, Status]] = {}
        self._lock = threading.Lock()

    def live_workers(self) -> list[dict[str, Any]]:
        return [{key: value for key, value in worker.items() if key != "trainers"} for worker in self._statuses()]

    def live_loaders(self) -> list[dict[str, Any]]:
        return merge_loaders(self._statuses())

    def heard_from(self, worker: str, status: Mapping[str, Any], listing: Mapping[str, Mapping[str, Any]]) -> None:
        if not self._store(worker, status) or not listing:
            return
        versions = self._versions
        with contextlib.suppress(DiskFullError), self._database.writing() as db:
            lease_ends = self._database.now(db) + SILENCE_SECONDS
            for version, progress in listing.items():
                own = versions.update().where(versions.c.id == version, versions.c.lister == worker)
                db.execute(own.values(**progress, lease_ends=lease_ends))

    def unwanted(self, listing: Collection[str]) -> list[str]:
        """Those of a worker's listings whose version has been deleted, or completed by another."""
        if not listing:
            return []
        with self._database.reading() as db:
            pending = db.scalars(sa.select(self._versions.c.id).where(self._versions.c.status == "pending"))
            return list(set(listing).difference(pending))

    def assign_listing(self, worker: str) -> list[dict[str, str]]:
        """Lease the oldest version that nobody is listing, if there is one and the worker has not left."""
        # Nearly always there is none, and finding that out should not queue behind the writers.
        with self._database.reading() as db:
            if not self._next_listing(db, worker):
                return []
        try:
            with self._database.writing() as db:
                if not (row := self._next_listing(db, worker)):
                    return []
                lease = {"lister": worker, "lease_ends": self._database.now(db) + SILENCE_SECONDS}
                db.execute(self._versions.update().where(self._versions.c.id == row.id).values(lease))
        except DiskFullError:
            return []
        return [{"pipeline": row.pipeline, "version": row.id}]

    def remove(self, worker: str) -> None:
        if self._store(worker, None):
            with contextlib.suppress(DiskFullError), self._database.writing() as db:
                db.execute(self._versions.update().where(self._versions.c.lister == worker).values(lease_ends=0))

    def _statuses(self) -> list[dict[str, Any]]:
        # Taken first: what is stored meanwhile leaves the backlog, and must be found in one of the two.
        with self._lock:
            unstored = {worker: status for worker, (_, status) in self._recent_backlog().items()}
        with self._database.reading() as db:
            query = self._workers.select().where(self._workers.c.seen > self._database.now(db) - SILENCE_SECONDS)
            statuses = {row.id: row.status for row in db.execute(query)} | unstored
        return [{"id": worker, **status} for worker, status in sorted(statuses.items()) if status is not None]

    def _next_listing(self, db: sa.Connection, worker: str) -> Any:
        versions, is_up = self._versions, sa.exists().where(self._workers.c.id == worker)
        now, other = self._database.now(db), versions.alias()
        # One data set is listed once at a time, so that all who ask meanwhile can share the next listing.
        under_way = (other.c.listing_key == versions.c.listing_key) & (other.c.lease_ends > now)
        is_ahead = (other.c.id == versions.c.follows) | (under_way & other.c.lister.is_not(None))
        is_behind = sa.exists().where(other.c.status == "pending", is_ahead)
        is_reserved = sa.exists().where(self._workers.c.id == versions.c.lister, self._workers.c.id != worker)
        waits = is_behind | (is_reserved & (versions.c.created > now - _RESERVED_SECONDS))
        query = versions.select().where(versions.c.status == "pending", versions.c.lease_ends < now, ~waits, is_up)
        return db.execute(query.order_by(versions.c.number).limit(1)).first()

    def _store(self, worker: str, status: Status) -> bool:
        """Return whether there was room. A status that is not stored stays in the backlog."""
        database, workers = self._database, self._workers
        entry = time.monotonic(), status
        with self._lock:
            self._backlog = self._recent_backlog() | {worker: entry}
        try:
            with database.writing(f"worker {worker}") as db:
                now = database.now(db)
                db.execute(workers.delete().where(workers.c.id == worker))
                if status is not None:
                    db.execute(workers.insert().values(id=worker, seen=now, status=status))
                # Two workers' heartbeats would deadlock if each waited to sweep the other's row.
                silent = sa.select(workers.c.id).where(workers.c.seen < now - SILENCE_SECONDS)
                db.execute(workers.delete().where(workers.c.id.in_(silent.with_for_update(skip_locked=True))))
        except DiskFullError:
            return False
        with self._lock:
            if self._backlog.get(worker) is entry:
                del self._backlog[worker]
        return True

    def _recent_backlog(self) -> dict[str, tuple[float, Status]]:
        oldest = time.monotonic() - SILENCE_SECONDS
        return {worker: entry for worker, entry in self._backlog.items() if entry[0] > oldest}
