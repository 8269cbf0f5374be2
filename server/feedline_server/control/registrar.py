"""Takes a registration to its version: one listing for all who ask together, compared with the earlier ones."""

import contextlib
import hashlib
import logging
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa

from feedline._core.settings import is_generated_name
from feedline.errors import NotFoundError, StateError
from feedline_server.control.claims import Claim, Claimant
from feedline_server.control.db.database import Database, DiskFullError
from feedline_server.control.digests import probe_digest, version_digest
from feedline_server.control.fleet import SILENCE_SECONDS
from feedline_server.control.registry import Registry
from feedline_server.control.submission import Submission
from feedline_server.data.listing.comparison import contents_digest, is_unchanged
from feedline_server.data.listing.listing import Listing
from feedline_server.data.listing.snapshot import load_snapshot
from feedline_server.engine.user_code import code_in, recall_types, types_in

log = logging.getLogger("feedline.control")

# Long enough for everyone who waits on a withdrawn version to learn what became of it.
_KEEP_WITHDRAWN_SECONDS = 24 * 3600
# Whoever comes later than this to a listing under way may have changed the files since it began.
_TOGETHER_SECONDS = 5
# Each costs a snapshot's loading. There are several only where workers have copies with other file times.
_MOST_COMPARED = 8
# As text, so that a graph is not encoded a second time.
_INSERT_GRAPH = sa.text("INSERT INTO contents (version, graph) VALUES (:version, :graph)").bindparams(
    sa.bindparam("graph", type_=sa.types.NullType())
)


class Entered(NamedTuple):
    version: str
    is_new: bool  # it may yet turn out to be the same as an earlier one
    source: str | None  # the ready version for `take_listing`, if a new one needs no listing of its own


class Registrar:
    def __init__(self, database: Database, registry: Registry) -> None:
        self._database, self._registry = database, registry
        self._versions, self._contents = database.versions, database.contents

    def register(self, name: str, graph: Submission, refresh: bool, who: Claimant | None = None) -> Entered:
        try:
            return self._enter(name, graph, refresh and graph.can_change, who)
        except DiskFullError as error:
            raise DiskFullError(f"{error} Until then, refresh=False gives a version that is stored.") from None

    def take_listing(self, version: str, source: str) -> None:
        with contextlib.suppress(NotFoundError):  # deleted meanwhile, so a worker will list this one
            self.complete(version, self._registry.snapshot(source))

    def complete(self, version: str, snapshot: bytes) -> None:
        """Store a worker's listing, also for the versions that follow this one. The first to arrive stands."""
        listings = load_snapshot(snapshot)
        contents, columns = contents_digest(listings), self._versions.c
        followers = sa.select(columns.id).where(columns.follows == version, columns.status == "pending")

        def complete_followers() -> None:
            with self._database.reading() as db:
                waiting = db.scalars(followers.order_by(columns.number)).all()
            for follower in waiting:
                self._complete_one(follower, snapshot, listings, contents)

        # First, since workers may list them once their leader is ready. Later ones still have their lease.
        complete_followers()
        self._complete_one(version, snapshot, listings, contents)
        complete_followers()

    def fail(self, version: str, error: str, reason: str) -> None:
        outcome, columns = {"error": error, "reason": reason}, self._versions.c
        with self._database.writing() as db:
            if (name := db.scalar(sa.select(columns.pipeline).where(self._is_pending(version)))) is None:
                return
            waiting = (columns.id == version) | (columns.follows == version), columns.status == "pending"
            db.execute(self._versions.update().where(*waiting).values(status="failed", outcome=outcome))
        facts = {"pipeline": name, "version": version, **outcome}
        log.warning("version %(version)s of '%(pipeline)s' has failed: %(reason)s", facts)

    def withdraw(self, version: str) -> None:
        """Take back a registration that was refused, so that the name keeps what it had."""
        with self._database.writing() as db:
            self._update(db, version, withdrawn=self._database.now(db))

    def predecessor(self, version: str) -> str:
        """The ready version whose listing is most likely to spare this one's some reading."""
        with self._database.reading() as db:
            row = db.execute(self._versions.select().where(self._versions.c.id == version)).first()
            if row and (found := self._predecessor(db, row._mapping)):
                return found.id
        raise NotFoundError("the version has no predecessor.")

    def _predecessor(self, db: sa.Connection, row: Mapping[Any, Any]) -> Any:
        columns = self._versions.c
        ready = self._versions.select().where(columns.status == "ready", columns.withdrawn.is_(None))
        newest = ready.order_by(columns.number.desc()).limit(1)
        for key in ("listing_key", "data_key", "pipeline"):
            if found := db.execute(newest.where(columns[key] == row[key])).first():
                return found
        return None

    def _enter(self, name: str, graph: Submission, refresh: bool, who: Claimant | None) -> Entered:
        columns, fingerprint, key = self._versions.c, graph.fingerprint, graph.listing_key
        sharding = graph.summary["sharding"]
        with self._database.writing() as db:
            now = self._database.now(db)
            db.execute(self._versions.delete().where(columns.withdrawn < now - _KEEP_WITHDRAWN_SECONDS))
            claim = source = None
            if not refresh:
                same = self._registry.visible(name).where(columns.fingerprint == fingerprint).limit(1)
                source = db.execute(same.where(columns.status == "ready")).first()
                source = source or db.execute(same.where(columns.status == "pending")).first()
            elif who and ((who.world_size or 1) > 1 or sharding["num_shards"] > 1):
                subject = ["register", "" if is_generated_name(name) else name, key]
                claim = Claim(self._database, db, who, subject, (who.rank, sharding["shard_id"]))
                source = self._claimed(db, claim)
            source = source or self._listing_to_join(db, name, fingerprint, key, now)
            is_new = not source or (source.pipeline, source.fingerprint) != (name, fingerprint)
            version = secrets.token_hex(8) if is_new else source.id
            if is_new:
                row = {"id": version, "pipeline": name, "created": now, "fingerprint": fingerprint}
                row |= {"listing_key": key, "data_key": graph.data_key}
                if source:  # the lease keeps workers off it while it is given a listing that is there already
                    row |= {"follows": source.follows or source.id, "lease_ends": now + SILENCE_SECONDS}
                else:
                    row |= {"lister": (before := self._predecessor(db, row)) and before.lister, "lease_ends": 0}
                self._insert(db, graph, row)
            elif db.execute(self._registry.visible(name).limit(1)).one().id != version:
                self._update(db, version, number=self._next_number(db))
            if claim:
                claim.grant({"name": name, "version": version})
        return Entered(version, is_new, source.id if is_new and source and source.status == "ready" else None)

    def _claimed(self, db: sa.Connection, claim: Claim) -> Any:
        """The version that another rank of the job got in this turn, unless it is gone or has failed."""
        if claim.earlier:
            with contextlib.suppress(NotFoundError):
                row = self._registry.find(db, claim.earlier["name"], claim.earlier["version"])
                return None if row.status == "failed" else row
        return None

    def _listing_to_join(self, db: sa.Connection, name: str, fingerprint: str, key: str, now: float) -> Any:
        """A pending version whose listing has not begun, or only just. One of the same name and graph comes first."""
        columns = self._versions.c
        pending = self._versions.select().where(columns.listing_key == key, columns.status == "pending")
        fresh = (columns.lease_ends < now) | (columns.created > now - _TOGETHER_SECONDS)
        if not (leader := db.execute(pending.where(columns.follows.is_(None), fresh).limit(1)).first()):
            return None
        same = pending.where(columns.follows == leader.id, columns.pipeline == name, columns.fingerprint == fingerprint)
        return db.execute(same.limit(1)).first() or leader

    def _insert(self, db: sa.Connection, graph: Submission, row: dict[str, Any]) -> None:
        pending = {"number": self._next_number(db), "status": "pending", "outcome": {}, "listed": 0}
        db.execute(self._versions.insert().values(**row, **pending, summary=graph.summary, graph_bytes=len(graph.text)))
        db.execute(_INSERT_GRAPH, {"version": row["id"], "graph": graph.text})
        self._registry.code.use(db, row["id"], graph.code)

    def _complete_one(self, version: str, snapshot: bytes, listings: list[Listing], contents: str) -> None:
        if not (graph := self._registry.graph(version)):
            return
        graph.learn(listings)
        recall_types(graph, types_in(snapshot))
        code, versions, columns = code_in(snapshot), self._versions, self._versions.c
        outcome = graph.describe_data() | {"outputs": graph.describe_outputs(), "code": code}
        if probed := probe_digest(graph, contents, code):
            outcome["probe_digest"] = probed
        if graph.may_read_unlisted:
            outcome["registration"] = version  # which from now on names the version that is kept, if one is
        digest, checksum = version_digest(graph.document, contents, code), hashlib.sha256(snapshot).hexdigest()
        earlier = self._unchanged_version(version, snapshot, listings, digest)
        with self._database.writing() as db:
            if not (row := db.execute(versions.select().where(self._is_pending(version))).first()):
                return
            if kept := db.execute(versions.select().where(columns.id == (earlier or ""))).first():
                same = {"status": "ready", "same_as": kept.id, "withdrawn": self._database.now(db)}
                self._update(db, version, **same, number=self._next_number(db))
                db.execute(self._contents.delete().where(self._contents.c.version == version))
                self._update(db, kept.id, number=max(kept.number, row.number))
            # A version that is kept has the same samples in both listings, and the later has today's times and checks.
            final = kept or row
            lister = row.lister or db.scalar(sa.select(columns.lister).where(columns.id == (row.follows or "")))
            found = {"status": "ready", "outcome": outcome, "digest": digest, "snapshot_digest": checksum}
            found |= {"listing_key": row.listing_key, "data_key": row.data_key, "lister": lister}
            self._update(db, final.id, **found)
            if final.snapshot_digest != checksum:
                # Not in the statement, whose first values SQLAlchemy's cache keeps for good.
                db.execute(self._contents.update().where(self._contents.c.version == final.id), {"snapshot": snapshot})
        facts = {"pipeline": row.pipeline, "version": final.id, "samples": outcome["samples"]}
        log.info(f"version %(version)s of '%(pipeline)s' is {'unchanged' if kept else 'listed'}", facts)

    def _unchanged_version(self, version: str, snapshot: bytes, listings: list[Listing], digest: str) -> str | None:
        """A ready version of the same name, graph, code and data."""
        columns = self._versions.c
        with self._database.reading() as db:
            if not (row := db.execute(self._versions.select().where(self._is_pending(version))).first()):
                return None
            same_graph = self._registry.visible(row.pipeline).where(columns.fingerprint == row.fingerprint)
            alike = same_graph.where(columns.status == "ready", sa.func.coalesce(columns.digest, digest) == digest)
            candidates = db.execute(alike.limit(_MOST_COMPARED)).all()
        for other in candidates:
            with contextlib.suppress(NotFoundError, StateError):  # deleted meanwhile, or damaged
                stored, since = self._registry.snapshot(other.id), other.upgraded or other.created
                if stored == snapshot or (
                    is_unchanged(load_snapshot(stored), listings, since) and code_in(stored) == code_in(snapshot)
                ):
                    return other.id
        return None

    def _next_number(self, db: sa.Connection) -> int:
        return (db.scalar(sa.select(sa.func.max(self._versions.c.number))) or 0) + 1

    def _update(self, db: sa.Connection, version: str, **values: Any) -> None:
        db.execute(self._versions.update().where(self._versions.c.id == version).values(values))

    def _is_pending(self, version: str) -> Any:
        return (self._versions.c.id == version) & (self._versions.c.status == "pending")
