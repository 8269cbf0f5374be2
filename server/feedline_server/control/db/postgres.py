"""The registry in a PostgreSQL database, which several control planes may share.

No message quotes the URL, or the driver's complaint about it, since either may hold the password.
"""

import os
import re
import selectors
from typing import Any

import sqlalchemy as sa

from feedline.errors import ArgumentError

# A bare '@', '/' or '?' in a password would shift part of it into the host or the database, which messages name.
_URL = re.compile(r"postgres(?:ql)?(?:\+psycopg)?://((?:[^@/?]*@)?[^@]*)")
_BAD_URL = (
    "--database-url must look like postgresql://USER:PASSWORD@HOST:PORT/DATABASE, with only libpq's options after "
    "a '?'. In a name or a password, write '@' as %40, '/' as %2F, '?' as %3F and '%' as %25."
)
_ANSWER_SECONDS = 5
_CONNECTION_DEFAULTS = {
    "application_name": "feedline",
    # From a database in SQL_ASCII, the driver would otherwise give bytes for text.
    "client_encoding": "utf8",
    # Left to the system, a request would wait for many minutes on a host that has vanished.
    "connect_timeout": _ANSWER_SECONDS,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
}
# The server ends the transaction of a replica that has frozen, before those that wait for its lock give up.
# Settings last for one transaction, which leaves the URL's own `options` alone.
_WRITE_SETTINGS = sa.text(
    """SELECT set_config('idle_in_transaction_session_timeout', '20s', true), set_config('lock_timeout', '30s', true),
    set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true)"""
)
_LOCK = sa.text("SELECT pg_advisory_xact_lock(hashtext('feedline'), hashtext(:subject))")
_DISK_FULL = "53100"


class Postgres:
    flag = "--database-url"
    shared = True

    def __init__(self, url: str) -> None:
        options = _connection_options(url)
        host, port, database = (options.get(key) for key in ("host", "port", "dbname"))
        place = f"{host or os.environ.get('PGHOST', 'localhost')}{f':{port}' if port else ''}"
        self.name = f"PostgreSQL at {place}{f'/{database}' if database else ''}"
        self.engine = sa.create_engine(
            "postgresql+psycopg://",
            connect_args=_CONNECTION_DEFAULTS | options,
            # Whatever the server's default: a writer must see what was committed while it waited for the lock.
            isolation_level="READ COMMITTED",
            pool_pre_ping=True,
            pool_timeout=10,
        )
        self.engine.dialect.do_ping = _answers  # type: ignore[assignment]

    def begin_reading(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")

    def begin_writing(self, connection: sa.Connection, subject: str) -> None:
        connection.execute(_WRITE_SETTINGS)
        connection.execute(_LOCK, {"subject": subject})

    def now(self, connection: sa.Connection) -> float:
        return float(connection.exec_driver_sql("SELECT extract(epoch FROM clock_timestamp())").scalar_one())

    def lacks_room(self, error: BaseException) -> bool:
        return getattr(error, "sqlstate", None) == _DISK_FULL


def _answers(connection: Any) -> bool:
    """The pool's test of a connection. SQLAlchemy's own would wait for ever on a paused server, whose TCP is alive."""
    libpq = connection.pgconn
    libpq.send_query(b"")
    with selectors.DefaultSelector() as selector:
        selector.register(libpq.socket, selectors.EVENT_READ)
        while True:
            while libpq.is_busy():
                if not selector.select(_ANSWER_SECONDS):
                    return False
                libpq.consume_input()
            if libpq.get_result() is None:
                return not connection.closed


def _connection_options(url: str) -> dict[str, Any]:
    if not (match := _URL.fullmatch(url)):
        raise ArgumentError(_BAD_URL)
    try:
        import psycopg
    except ImportError:
        raise ArgumentError("--database-url needs psycopg. Install Feedline with the extra 'postgres'.") from None
    try:
        options = psycopg.conninfo.conninfo_to_dict(f"postgresql://{match[1]}")
    except (psycopg.Error, UnicodeError):
        raise ArgumentError(_BAD_URL) from None
    # With the host left out, the password stands where the port should.
    if not re.fullmatch(r"[\d,]*", str(options.get("port", ""))):
        raise ArgumentError(_BAD_URL)
    return options
