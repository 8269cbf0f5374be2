"""Keeps uploaded code, in pieces that are named by their SHA-256. They are only bytes here.

A piece lasts while a version uses it, and for a while after it was offered, so that its registration can follow.
"""

import hashlib
from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from feedline.errors import ArgumentError, NotFoundError
from feedline_server.control.db.database import Database

_KEEP_UNUSED_SECONDS = 3600


class CodeStore:
    def __init__(self, database: Database) -> None:
        self._database, self._code, self._uses = database, database.code, database.code_uses

    def offer(self, digests: Collection[str]) -> list[str]:
        """Keep these pieces for a while, and return those that have yet to be uploaded."""
        with self._database.writing() as db:
            until = self._database.now(db) + _KEEP_UNUSED_SECONDS
            db.execute(self._uses.insert(), [{"digest": digest, "until": until} for digest in digests])
            self.sweep(db)
            return self._missing(db, digests)

    def put(self, digest: str, data: bytes) -> None:
        if hashlib.sha256(data).hexdigest() != digest:
            raise ArgumentError("the piece does not have the SHA-256 that names it.")
        with self._database.writing() as db:
            if self._missing(db, [digest]):  # ranks upload the same pieces together
                db.execute(self._code.insert(), {"digest": digest, "data": data})
            db.execute(self._uses.insert().values(digest=digest, until=self._database.now(db) + _KEEP_UNUSED_SECONDS))

    def get(self, digest: str) -> bytes:
        return self._read(self._code.c.data, digest)

    def size(self, digest: str) -> int:
        return self._read(sa.func.length(self._code.c.data), digest)

    def use(self, db: sa.Connection, version: str, digests: Collection[str]) -> None:
        if missing := self._missing(db, digests):
            raise ArgumentError(
                f"the pipeline names code that has not been uploaded ({missing[0][:64]}). Register the Pipeline itself "
                "with client.register, and not its JSON."
            )
        if digests:
            db.execute(self._uses.insert(), [{"digest": digest, "version": version} for digest in digests])

    def sweep(self, db: sa.Connection) -> None:
        db.execute(self._uses.delete().where(self._uses.c.until < self._database.now(db)))
        db.execute(self._code.delete().where(self._code.c.digest.not_in(sa.select(self._uses.c.digest))))

    def _read(self, value: Any, digest: str) -> Any:
        with self._database.reading() as db:
            if (found := db.scalar(sa.select(value).where(self._code.c.digest == digest))) is None:
                raise NotFoundError("the version's code is gone. Register the pipeline again.")
            return found

    def _missing(self, db: sa.Connection, digests: Collection[str]) -> list[str]:
        return sorted(set(digests).difference(db.scalars(sa.select(self._code.c.digest)) if digests else ()))
