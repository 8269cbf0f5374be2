"""Matches what the processes of one job ask for, without making any of them wait.

Ranks run the same program, so one rank's n-th claim on a subject belongs with every other rank's n-th, and the first
to come sets the terms. A job's name may be used again by its next run. That run shows when a member comes again in a
process that was started later, and it then takes nothing over.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa
from pydantic import BaseModel, Field

from feedline_server.control.db.database import Database

# Far longer than a process group waits for a rank. An older claim is from a run that died as it started.
_MATCH_SECONDS = 3600
_KEEP_SECONDS = 24 * 3600
_REFUSED = -1  # in place of a turn


class Claimant(BaseModel):
    job: str = Field(pattern="^[0-9a-f]{64}$")
    process: str = Field(pattern="^[0-9a-f]{1,32}$")
    age: float = Field(ge=0, le=1e10)  # seconds since the process started
    rank: int | None = Field(ge=0)
    world_size: int | None = Field(ge=1)
    call: str | None = Field(None, pattern="^[0-9a-f]{1,32}$")  # the same when a call is sent again


class Claim:
    """One member's next claim, within a transaction that writes.

    Attributes:
        turn: How many claims on the subject this member has been granted before.
        earlier: The terms that were granted before in this turn, if any.
    """

    def __init__(self, database: Database, db: sa.Connection, who: Claimant, subject: object, member: object) -> None:
        self._db, self._claims = db, database.claims
        columns, now = self._claims.c, database.now(db)
        key = hashlib.sha256(json.dumps([who.job, who.world_size, subject]).encode()).hexdigest()
        self._row = {"job": who.job, "subject": key, "member": str(member), "process": who.process, "made": now}
        on_subject, by_member = columns.subject == key, columns.member == str(member)
        db.execute(self._claims.delete().where(columns.made < now - _KEEP_SECONDS))
        before_start = (columns.job == who.job) & (columns.made < now - who.age) & (columns.process != who.process)
        signs_of_an_earlier_run = on_subject & by_member, columns.turn == _REFUSED
        if any(db.scalar(sa.exists().where(before_start, sign).select()) for sign in signs_of_an_earlier_run):
            db.execute(self._claims.delete().where(before_start))
        own = sa.select(columns.turn, columns.terms).where(on_subject, by_member, columns.process == who.process)
        last = db.execute(own.order_by(columns.turn.desc()).limit(1)).first()
        # A call whose answer was lost must not put its rank one turn ahead of the others.
        self._call, self._is_repeated = who.call, bool(last and who.call and last.terms.get("call") == who.call)
        self.turn = last.turn + (not self._is_repeated) if last else 0
        others = sa.select(columns.terms).where(on_subject, columns.turn == self.turn)
        recent = others.where(columns.made > now - _MATCH_SECONDS)
        self.earlier: dict[str, Any] | None = db.scalar(recent.order_by(columns.made.desc()).limit(1))

    def count_members(self) -> int:
        """How many have come to the subject, in any turn."""
        columns = self._claims.c
        members = sa.select(sa.func.count(columns.member.distinct())).where(columns.subject == self._row["subject"])
        return self._db.scalar(members) or 0

    def grant(self, terms: Mapping[str, Any]) -> None:
        if not self._is_repeated:
            terms = {**terms, "call": self._call}
            self._db.execute(self._claims.insert().values(**self._row, turn=self.turn, terms=terms))

    def refuse(self) -> None:
        """The run is about to fail, perhaps before its other ranks come, and must not bind the next."""
        self._db.execute(self._claims.insert().values(**self._row, turn=_REFUSED, terms={}))
