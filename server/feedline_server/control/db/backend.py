"""What differs between the kinds of database that can keep the registry."""

from typing import Protocol

import sqlalchemy as sa


class Backend(Protocol):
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
