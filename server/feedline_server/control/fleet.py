"""The workers that are up.

Heartbeats go to the database, where other replicas and the next start find them. A full disk fails none of them.
"""

import threading
import time
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from feedline_server.control.db.database import Database, DiskFullError
from feedline_server.control.loaders import merge_loaders

# Several heartbeats, which come about once a second. A worker's listings are leased for as long.
SILENCE_SECONDS = 6

# None when the worker has left.
Status = Mapping[str, Any] | None


class Fleet:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._workers = database.workers
        # What the database has not taken yet, because its disk is full or a long write is in the way, and when it came.
        self._backlog: dict[str, tuple[float, Status]] = {}
        self._lock = threading.Lock()

    def live_workers(self) -> list[dict[str, Any]]:
        return [{key: value for key, value in worker.items() if key != "trainers"} for worker in self._statuses()]

    def live_loaders(self) -> list[dict[str, Any]]:
        return merge_loaders(self._statuses())

    def heard_from(self, worker: str, status: Status) -> bool:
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

    def _statuses(self) -> list[dict[str, Any]]:
        # Taken first: what is stored meanwhile leaves the backlog, and must be found in one of the two.
        with self._lock:
            unstored = {worker: status for worker, (_, status) in self._recent_backlog().items()}
        with self._database.reading() as db:
            query = self._workers.select().where(self._workers.c.seen > self._database.now(db) - SILENCE_SECONDS)
            statuses = {row.id: row.status for row in db.execute(query)} | unstored
        return [{"id": worker, **status} for worker, status in sorted(statuses.items()) if status is not None]

    def _recent_backlog(self) -> dict[str, tuple[float, Status]]:
        oldest = time.monotonic() - SILENCE_SECONDS
        return {worker: entry for worker, entry in self._backlog.items() if entry[0] > oldest}
