"""When each version was last in use, as workers and clients report it.

Whether that is long ago goes by a clock of its own, which only workers' heartbeats move. So no version seems unused
just because the control plane or its database was down, or out of reach. All replicas share it.
"""

import contextlib
import threading
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import sqlalchemy as sa

from feedline.errors import UnavailableError
from feedline_server.control.db.database import Database

# Many of a client's reports, and time for a worker's pod to be replaced.
IN_USE_SECONDS = 300
# One replica writes the same thing at most this often.
_WRITE_SECONDS = 2
# A longer gap between two heartbeats is an outage.
_LONGEST_STEP_SECONDS = 10
_CLOCK = ""  # in place of a version


class Use(NamedTuple):
    time: float
    is_current: bool


class Uses:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._uses, self._clock, self._versions = database.uses, database.clock, database.versions
        self._written: dict[str, float] = {}
        self._lock = threading.Lock()

    def note(self, versions: Iterable[str], is_heartbeat: bool = False) -> None:
        """Never fails, so that a full disk stops no loader. The clock then stands still too."""
        if not (due := self._due({*versions, _CLOCK} if is_heartbeat else set(versions))):
            return
        uses, ids = self._uses, sa.select(self._versions.c.id)
        with contextlib.suppress(UnavailableError), self._database.writing("uses") as db:
            now, (seconds, moved) = self._database.now(db), db.execute(self._clock.select()).one()
            if _CLOCK in due:
                seconds += min(max(now - moved, 0), _LONGEST_STEP_SECONDS)
                db.execute(self._clock.update().values(seconds=seconds, moved=now))
            db.execute(uses.delete().where(uses.c.version.in_(due) | uses.c.version.not_in(ids)))
            if known := db.scalars(ids.where(self._versions.c.id.in_(due))).all():
                db.execute(uses.insert(), [{"version": version, "used": now, "clock": seconds} for version in known])

    def of(self, db: sa.Connection, rows: Iterable[Any]) -> dict[str, Use]:
        """For these rows of `versions`, by id. One that nobody has reported yet was used when it was made."""
        now, clock = self._database.now(db), db.execute(self._clock.select()).one().seconds
        found = {row.id: Use(row.created, now - row.created < IN_USE_SECONDS) for row in rows}
        reported = (row for row in db.execute(self._uses.select()) if row.version in found)
        return found | {row.version: Use(row.used, clock - row.clock < IN_USE_SECONDS) for row in reported}

    def _due(self, subjects: set[str]) -> list[str]:
        with self._lock:
            now = time.monotonic()
            self._written = {subject: at for subject, at in self._written.items() if now - at < _WRITE_SECONDS}
            due = list(subjects - self._written.keys())
            self._written |= dict.fromkeys(due, now)
        return due
