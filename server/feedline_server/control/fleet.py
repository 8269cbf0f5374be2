"""The workers that are up, and which of them lists each pending version."""

import time
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from feedline_server.control.database import Database

# Several heartbeats, which come about once a second. A worker's listings are leased for as long.
_SILENCE_SECONDS = 6


class Fleet:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._workers, self._versions = database.workers, database.versions

    def live_workers(self) -> list[dict[str, Any]]:
        workers = self._workers
        query = workers.select().where(workers.c.seen > time.time() - _SILENCE_SECONDS).order_by(workers.c.id)
        with self._database.transaction() as db:
            return [{"id": row.id, **row.status} for row in db.execute(query)]

    def heard_from(self, worker: str, status: Mapping[str, Any], listing: Mapping[str, int]) -> None:
        workers, versions, now = self._workers, self._versions, time.time()
        with self._database.transaction() as db:
            db.execute(workers.delete().where((workers.c.id == worker) | (workers.c.seen < now - _SILENCE_SECONDS)))
            db.execute(workers.insert().values(id=worker, seen=now, status=status))
            for version, listed in listing.items():
                own = versions.update().where(versions.c.id == version, versions.c.lister == worker)
                db.execute(own.values(listed=listed, lease_ends=now + _SILENCE_SECONDS))

    def assign_listing(self, worker: str) -> list[dict[str, str]]:
        """Lease the oldest version that nobody is listing, if there is one and the worker has not left."""
        versions, now = self._versions, time.time()
        is_up = sa.exists().where(self._workers.c.id == worker)
        query = versions.select().where(versions.c.status == "pending", versions.c.lease_ends < now, is_up)
        with self._database.transaction() as db:
            if not (row := db.execute(query.order_by(versions.c.number).limit(1)).first()):
                return []
            lease = {"lister": worker, "lease_ends": now + _SILENCE_SECONDS}
            db.execute(versions.update().where(versions.c.id == row.id).values(lease))
            return [{"pipeline": row.pipeline, "version": row.id}]

    def remove(self, worker: str) -> None:
        with self._database.transaction() as db:
            db.execute(self._workers.delete().where(self._workers.c.id == worker))
            db.execute(self._versions.update().where(self._versions.c.lister == worker).values(lease_ends=0))
