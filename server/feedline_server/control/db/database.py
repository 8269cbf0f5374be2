"""Opens the registry's database, brings it up to the present schema, and turns its failures into clear errors.

The migrations are the only definition of the schema. These are its tables:

versions   One row for each version. `summary` is what the graph shows and `outcome` what the listing found,
           or why it failed. A row is `withdrawn` (at that time) when its registration was refused, or turned out
           to be `same_as` another version; it then answers only to its id, until it is swept away.
           `lister` may list it until `lease_ends`, unless it `follows` another with its `listing_key`, whose listing it
           is to take. The greatest `number` is a name's newest. digests.py explains the keys and `digest`.
           Meanwhile it counts the samples `listed`, and the bytes `summed` so far and in all.
           A version from schema 1 has the time at which it was `upgraded`.
contents   The large parts of a version: its graph and its snapshot.
code       The pieces of uploaded code. Each lasts while `code_uses` gives it a version, or a time `until`.
claims     What the ranks of recent jobs have asked for. See claims.py.
refusals   Each name's last refused registration.
suspects   The samples of each version that have killed a process or hung a decoder.
uses       When each version was last `used`, and the `clock` then. See uses.py.
clock      One row: the `seconds` for which workers have been heard, and when that last `moved`.
workers    Each worker's last heartbeat.
"""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from feedline.errors import StateError, UnavailableError
from feedline_server.control.db.postgres import Postgres
from feedline_server.control.db.sqlite import Sqlite

log = logging.getLogger("feedline.control")

_TABLES = ("versions", "contents", "workers", "claims", "code", "code_uses", "refusals", "suspects", "uses", "clock")
# Longer than a worker's pause between two tries to store a listing.
_SHORTAGE_SECONDS = 10
_WARNING_SECONDS = 60


class RegistryAwayError(UnavailableError):
    """Clients are told to try again."""


class DiskFullError(UnavailableError):
    """A write was rolled back for lack of room. Clients see an UnavailableError, under the status 507."""


class Backend(Protocol):
    """What differs between the kinds of database that can keep the registry."""

    engine: sa.Engine
    name: str  # how messages name the database; never holds a password
    flag: str  # the flag that chose it
    shared: bool  # whether other control planes may be writing to it

    def begin_reading(self, connection: sa.Connection) -> None:
        """Make the transaction see one state throughout, without waiting for writers."""

    def begin_writing(self, connection: sa.Connection, subject: str) -> None:
        """Wait for any other writer of `subject`, so that a look-up and the write after it are one step."""

    def now(self, connection: sa.Connection) -> float:
        """Seconds since 1970, by a clock that all users of the database share."""

    def lacks_room(self, error: BaseException) -> bool:
        """Whether the driver's error says that the disk took no more."""


class Database:
    def __init__(self, state_dir: Path, url: str | None = None) -> None:
        """With a `url`, the state folder is not touched."""
        self._backend: Backend = Sqlite(state_dir) if url is None else Postgres(url)
        self.shared, self.now = self._backend.shared, self._backend.now
        self._shortage: str | None = None
        self._shortage_ends = self._next_warning = -math.inf
        name = self._backend.name
        try:
            tables = self._migrate()
        except CommandError as error:
            raise StateError(
                f"{name} is from a later release of Feedline, or is another program's ({error}). "
                f"Upgrade, or change {self._backend.flag}."
            ) from None
        except sa.exc.DBAPIError as error:
            remedy = "Make room on its disk" if self._lacks_room(error) else f"Check {self._backend.flag}"
            raise StateError(f"cannot open {name}: {_cause(error)}. {remedy}.") from None
        self.versions, self.contents, self.workers, self.claims, self.code, self.code_uses, *others = tables
        self.refusals, self.suspects, self.uses, self.clock = others

    @contextlib.contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with self._transaction() as connection:
            self._backend.begin_reading(connection)
            yield connection

    @contextlib.contextmanager
    def writing(self, subject: str = "versions") -> Iterator[sa.Connection]:
        """Writers of one subject take turns, across replicas too. What they wrote is on disk when the block ends."""
        with self._transaction() as connection:
            self._backend.begin_writing(connection, subject)
            yield connection

    def shortage(self) -> str | None:
        """The refusal that a write has just had for lack of room, if one has."""
        return self._shortage if time.monotonic() < self._shortage_ends else None

    def close(self) -> None:
        self._backend.engine.dispose()

    def _migrate(self) -> list[sa.Table]:
        with self._backend.engine.begin() as connection:
            self._backend.begin_writing(connection, "schema")
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
            command.upgrade(config, "head")
            schema = sa.MetaData()
            return [sa.Table(name, schema, autoload_with=connection) for name in _TABLES]

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        try:
            with self._backend.engine.begin() as connection:
                yield connection
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            raise self._refusal(error) from None

    def _refusal(self, error: Exception) -> UnavailableError:
        registry, now = f"the registry ({self._backend.name})", time.monotonic()
        refusal: UnavailableError
        refusal = RegistryAwayError(f"{registry} cannot be used: {_cause(error)}. Try again when it is back.")
        if self._lacks_room(error):
            refusal = DiskFullError(f"{registry} has no room to write: {_cause(error)}. Make room on its disk.")
            self._shortage, self._shortage_ends = str(refusal), now + _SHORTAGE_SECONDS
        if now >= self._next_warning:
            self._next_warning = now + _WARNING_SECONDS
            log.warning("%s", refusal)
        return refusal

    def _lacks_room(self, error: Exception) -> bool:
        return self._backend.lacks_room(getattr(error, "orig", error))


def _cause(error: Exception) -> str:
    """The driver's first line. What follows it, and SQLAlchemy's wrapping, quote the statement and its values."""
    if isinstance(error, sa.exc.TimeoutError):
        return "all connections to it are waiting for an answer"
    return str(getattr(error, "orig", error)).partition("\n")[0].rstrip(".")
