"""Which worker lists each pending version, and what follows when it fails, dies or hangs.

A version gets two tries. While it is pending its `outcome` holds the `failure` of the first, for how many seconds
its listing has been `stalled`, and the `outage` of a store that it waits for.
"""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from feedline_server.control.db.database import Database, DiskFullError
from feedline_server.control.fleet import SILENCE_SECONDS, Fleet
from feedline_server.control.registrar import Registrar

log = logging.getLogger("feedline.control")

# The worker that listed a data set before has the copy whose checksums are known, and two heartbeats to come for it.
_RESERVED_SECONDS = 2
# A listing hangs after this long without progress, which outlasts the retries of a mount.
_HUNG_SECONDS = 60
# Or after this long, while it waits for a store that is away. A caller's own timeout ends its wait sooner.
_OUTAGE_SECONDS = 3600
# Or after this long, if it is the first try and another worker is up.
_HANDOVER_SECONDS = 10
# It may always pause for as long as it has worked, up to this, since all that work would be lost.
_LONGEST_PAUSE_SECONDS = 600
# For this long, new versions of the same data go to other workers than the one on which it hung.
_AVOIDED_SECONDS = 600

_GOING = {"stalled": 0, "outage": None}

_Workers = Sequence[Mapping[str, Any]]


class Failure(NamedTuple):
    worker: str
    host: str | None
    error: str
    reason: str
    is_lost: bool = False  # it has died or hung, which says little about the data
    has_hung: bool = False


class Leases:
    def __init__(self, database: Database, fleet: Fleet, registrar: Registrar) -> None:
        self._database, self._fleet, self._registrar = database, fleet, registrar
        self._workers, self._versions = database.workers, database.versions
        # Until then a worker may be silent only because the control plane was away.
        self._hears_all_at = time.monotonic() + SILENCE_SECONDS
        # Until when, by worker and `data_key`. A replica that does not know of one only loses a handover's time.
        self._avoided: dict[tuple[str, str], float] = {}

    def renew(self, worker: str, host: str, listings: Mapping[str, Mapping[str, Any]]) -> bool:
        """Note a worker's progress. Return whether a listing was taken from it."""
        if not listings:
            return False
        with contextlib.suppress(DiskFullError):
            with self._database.writing() as db:
                lease_ends = self._database.now(db) + SILENCE_SECONDS
                rows = db.execute(self._own(worker).where(self._versions.c.id.in_(list(listings)))).all()
                for row in rows:
                    progress = listings[row.id]
                    counts = {"listed": progress["listed"], "summed": progress["summed"]}
                    outcome = row.outcome | {"stalled": progress["stalled"], "outage": progress["outage"]}
                    self._update(db, row.id, **counts, outcome=outcome, lease_ends=lease_ends)
            hung = [row.id for row in rows if self._hangs(row, listings[row.id])]
            for version in hung:
                cause = listings[version]["outage"] or "Check that the worker's storage answers"
                reason = f"it made no progress for {listings[version]['stalled']} s. {cause}."
                self.fail(version, Failure(worker, host, "DataError", reason, is_lost=True, has_hung=True))
            return bool(hung)
        return False

    def unwanted(self, worker: str, listings: Collection[str]) -> list[str]:
        """Those of a worker's listings that hang, or whose version has been deleted, or completed by another."""
        if not listings:
            return []
        columns = self._versions.c
        with self._database.reading() as db:
            rows = db.execute(
                self._versions.select().where(columns.status == "pending", columns.id.in_(list(listings)))
            )
            return list(set(listings) - {row.id for row in rows if not _hangs_on(row, worker)})

    def assign(self, worker: str, listings: Collection[str]) -> list[dict[str, str]]:
        """Lease the oldest version that nobody is listing, if there is one and the worker has not left."""
        live = functools.cache(self._fleet.live_workers)
        # Nearly always there is none, and finding that out should not queue behind the writers.
        with self._database.reading() as db:
            free = db.execute(self._free(db, worker).where(self._versions.c.id.not_in(list(listings)))).all()
        with contextlib.suppress(DiskFullError):
            for row in free:
                if _has_lapsed(row) and row.lister not in {each["id"] for each in live()}:
                    if time.monotonic() > self._hears_all_at:
                        reason = "the worker died or fell silent. Its log may say why."
                        self.fail(row.id, Failure(row.lister, None, "DataError", reason, is_lost=True))
                elif self._suits(row, worker, live) and self._lease(row, worker):
                    return [{"pipeline": row.pipeline, "version": row.id}]
        return []

    def fail(self, version: str, failure: Failure) -> None:
        """End a worker's try, and the version too unless another try may help."""
        # The same worker would only say the same again, and no worker accepts a wrong argument.
        may_help = failure.is_lost or (
            failure.error != "ArgumentError" and _has_other(self._fleet.live_workers(), failure.worker)
        )
        with self._database.writing() as db:
            if not (row := db.execute(self._own(failure.worker).where(self._versions.c.id == version)).first()):
                return
            if failure.has_hung:
                now = time.monotonic()
                self._avoided = {key: until for key, until in self._avoided.items() if until > now} | {
                    (failure.worker, row.data_key): now + _AVOIDED_SECONDS
                }
            if is_retried := may_help and not _failure_of(row):
                fresh = {"lister": None, "lease_ends": 0, "listed": 0, "summed": (0, 0)}
                self._update(db, version, **fresh, outcome={"failure": failure._asdict()})
            else:  # so that nobody takes it meanwhile
                self._update(db, version, lease_ends=self._database.now(db) + SILENCE_SECONDS)
        if is_retried:
            facts = {"pipeline": row.pipeline, "version": version, "reason": _in_words(failure)}
            log.warning("listing version %(version)s of '%(pipeline)s' will be tried again. %(reason)s", facts)
        else:
            self._registrar.fail(version, *_verdict(_failure_of(row), failure))

    def give_up(self, worker: str) -> None:
        """For a worker that leaves in good order, which costs its versions no try."""
        with contextlib.suppress(DiskFullError), self._database.writing() as db:
            db.execute(self._versions.update().where(self._versions.c.lister == worker).values(lease_ends=0))

    def _suits(self, row: Any, worker: str, live: Callable[[], _Workers]) -> bool:
        def is_avoided(other: str) -> bool:
            return self._avoided.get((other, row.data_key), 0) > time.monotonic()

        if failure := _failure_of(row):
            return worker in _best_after(failure, live())
        return not is_avoided(worker) or all(is_avoided(each["id"]) for each in live())

    def _hangs(self, row: Any, progress: Mapping[str, Any]) -> bool:
        if progress["stalled"] < max(_HANDOVER_SECONDS, min(progress["worked"], _LONGEST_PAUSE_SECONDS)):
            return False
        if not _failure_of(row) and _has_other(self._fleet.live_workers(), row.lister):
            return True
        return progress["stalled"] >= (_OUTAGE_SECONDS if progress["outage"] else _HUNG_SECONDS)

    def _lease(self, seen: Any, worker: str) -> bool:
        with self._database.writing() as db:
            row = db.execute(self._free(db, worker).where(self._versions.c.id == seen.id)).first()
            if not row or row.outcome != seen.outcome:
                return False
            lease_ends = self._database.now(db) + SILENCE_SECONDS
            self._update(db, row.id, lister=worker, lease_ends=lease_ends, outcome=row.outcome | _GOING)
        return True

    def _free(self, db: sa.Connection, worker: str) -> Any:
        versions, is_up = self._versions, sa.exists().where(self._workers.c.id == worker)
        now, other = self._database.now(db), versions.alias()
        # One data set is listed once at a time, so that all who ask meanwhile can share the next listing.
        under_way = (other.c.listing_key == versions.c.listing_key) & (other.c.lease_ends > now)
        is_ahead = (other.c.id == versions.c.follows) | (under_way & other.c.lister.is_not(None))
        is_behind = sa.exists().where(other.c.status == "pending", is_ahead)
        is_reserved = sa.exists().where(self._workers.c.id == versions.c.lister, self._workers.c.id != worker)
        waits = is_behind | (is_reserved & (versions.c.created > now - _RESERVED_SECONDS))
        query = versions.select().where(versions.c.status == "pending", versions.c.lease_ends < now, ~waits, is_up)
        return query.order_by(versions.c.number)

    def _own(self, worker: str) -> Any:
        return self._versions.select().where(self._versions.c.status == "pending", self._versions.c.lister == worker)

    def _update(self, db: sa.Connection, version: str, **values: Any) -> None:
        db.execute(self._versions.update().where(self._versions.c.id == version).values(values))


def _failure_of(row: Any) -> Failure | None:
    return Failure(**row.outcome["failure"]) if "failure" in row.outcome else None


def _has_lapsed(row: Any) -> bool:
    """A version that is only reserved for a worker, or was given up, has a lease that ends at 0."""
    return bool(row.lister and row.lease_ends)


def _hangs_on(row: Any, worker: str) -> bool:
    """One that was taken for dead and is back may go on, since the first listing to arrive stands."""
    failure = _failure_of(row)
    return bool(failure and failure.has_hung and failure.worker == worker != row.lister)


def _has_other(workers: _Workers, worker: str) -> bool:
    return any(each["id"] != worker for each in workers)


def _best_after(failure: Failure, workers: _Workers) -> list[str]:
    """The second try goes to a worker that is least likely to fail as the first did."""

    def promise(other: Mapping[str, Any]) -> tuple[bool, int, bool]:
        memory = other["usage"].get("memory_budget", 0) if failure.error == "LimitError" else 0
        return other["id"] != failure.worker, memory, other["host"] != failure.host

    best = max(map(promise, workers), default=None)
    return [each["id"] for each in workers if promise(each) == best]


def _verdict(first: Failure | None, last: Failure) -> tuple[str, str]:
    """An error's type and message. What a worker has said of the data counts for more than a death or a hang."""
    if not first or (first.reason == last.reason and not last.is_lost):
        return last.error, last.reason
    if first.is_lost and last.is_lost:
        return last.error, f"listing the data set has failed twice. {_in_words(first)} {_in_words(last)}"
    main, other = (first, last) if last.is_lost else (last, first)
    return main.error, f"{main.reason} Another try to list it failed too. {_in_words(other)}"


def _in_words(failure: Failure) -> str:
    return f"On worker {failure.worker}{f' at {failure.host}' if failure.host else ''}: {failure.reason}"
