"""Each name's last refused registration, which leaves no version behind to tell of it."""

import contextlib
from typing import Any

import sqlalchemy as sa

from feedline._core.error_codes import encode_error
from feedline.errors import FeedlineError, UnavailableError
from feedline_server.control.db.database import Database
from feedline_server.control.registry import iso_time

_MOST_NAMES = 100
_MOST_CHARACTERS = 2000


class Refusals:
    def __init__(self, database: Database) -> None:
        self._database, self._table = database, database.refusals

    def latest(self) -> list[dict[str, Any]]:
        with self._database.reading() as db:
            rows = db.execute(self._table.select().order_by(self._table.c.made.desc()))
            return [{"name": row.pipeline, "time": iso_time(row.made), **row.refusal} for row in rows]

    def record(self, name: str, error: FeedlineError) -> None:
        table, (kind, detail) = self._table, encode_error(error)
        if len(detail) > _MOST_CHARACTERS:  # the way out is usually at the end
            detail = f"{detail[: _MOST_CHARACTERS // 2]}…{detail[1 - _MOST_CHARACTERS // 2 :]}"
        others = sa.select(table.c.pipeline).where(table.c.pipeline != name)
        kept = others.order_by(table.c.made.desc()).limit(_MOST_NAMES - 1)
        # The caller is to hear of the refusal, and not of the trouble with storing it.
        with contextlib.suppress(UnavailableError), self._database.writing("refusals") as db:
            db.execute(table.delete().where(table.c.pipeline.not_in(kept)))
            refusal = {"error": kind, "detail": detail}
            db.execute(table.insert().values(pipeline=name, made=self._database.now(db), refusal=refusal))

    def clear(self, name: str) -> bool:
        """Return whether there was one. Nearly always there is none, and nothing is written."""
        with self._database.reading() as db:
            if name not in db.scalars(sa.select(self._table.c.pipeline)).all():
                return False
        with self._database.writing("refusals") as db:
            db.execute(self._table.delete().where(self._table.c.pipeline == name))
        return True
