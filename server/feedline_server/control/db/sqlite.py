"""The registry in one file of the state folder."""

import contextlib
import logging
import sqlite3
import time
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from feedline.errors import StateError

log = logging.getLogger("feedline.control")

_FILE_NAME = "registry.sqlite"
_PRAGMAS = (
    "journal_mode = WAL",
    "synchronous = FULL",
    "foreign_keys = ON",
    # Otherwise the log stays as large as the largest snapshot that ever passed through it.
    f"journal_size_limit = {16 << 20}",
)
# Only ENOSPC is reported as FULL. A quota or a limit on a file's size shows as a failed write.
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)


class Sqlite:
    flag = "--state-dir"
    shared = False

    def __init__(self, state_dir: Path) -> None:
        self.name = str(state_dir.resolve() / _FILE_NAME)
        try:
            state_dir.mkdir(0o700, parents=True, exist_ok=True)
            _keep_private(Path(self.name).resolve())
        except OSError as error:
            raise StateError(f"cannot open {self.name}: {error}. Check {self.flag}.") from None
        self.engine = sa.create_engine(sa.URL.create("sqlite", database=self.name), connect_args={"timeout": 30})
        sa.event.listen(self.engine, "connect", _configure)

    def begin_reading(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    def begin_writing(self, connection: sa.Connection, subject: str) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE")

    def now(self, connection: sa.Connection) -> float:
        return time.time()

    def lacks_room(self, error: BaseException) -> bool:
        return getattr(error, "sqlite_errorcode", None) in _NO_ROOM


def _keep_private(file: Path) -> None:
    """It holds uploaded code and the names of files. SQLite gives a new log and index the file's own mode."""
    with contextlib.suppress(FileExistsError):
        file.touch(0o600, exist_ok=False)
    for path in (file, Path(f"{file}-wal"), Path(f"{file}-shm")):
        try:
            if path.is_file() and (mode := path.stat().st_mode) & 0o077:
                path.chmod(mode & 0o700)
        except PermissionError as error:  # it is another user's, as on a volume that is shared through its group
            log.warning("other users can open %s, and its mode cannot be changed: %s.", path, error.strerror)


def _configure(connection: Any, _: object) -> None:
    connection.isolation_level = None  # the driver would begin a transaction only at its first write
    for pragma in _PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")
