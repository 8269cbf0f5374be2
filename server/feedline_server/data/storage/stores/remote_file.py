"""An object as a seekable file, for the readers that scan a shard's headers or peek at an array's."""

import errno
import io
import os
from typing import Any

from feedline_server.data.storage.retries import StoreError
from feedline_server.data.storage.stores import urls
from feedline_server.data.storage.stores.pool import Stores
from feedline_server.data.storage.stores.store import Read

_LEAST_AHEAD, _MOST_AHEAD = 16 << 10, 8 << 20
# A connection carries about this much in the time of a round trip. So a shorter gap is better read than skipped, and
# a longer read is better divided.
_ROUND_TRIP_BYTES = 2 << 20


class RemoteFile(io.RawIOBase):
    """It reads further ahead while the caller moves on in short steps, and starts small again after a jump."""

    def __init__(self, stores: Stores, url: str) -> None:
        self.name = url
        self._stores = stores
        self._position = 0
        self._ahead = _LEAST_AHEAD
        stores.fetch([first := Read(url, 0, memoryview(bytearray(_LEAST_AHEAD)))])
        if first.error:
            raise first.error
        self._size, self._status = first.status.size, first.status
        self._start, self._window = 0, first.target[: first.status.size]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readall(self) -> bytes:
        self.readinto(rest := bytearray(max(0, self._size - self._position)))
        return bytes(rest)

    def readinto(self, buffer: Any) -> int:
        """Short only at the end of the file."""
        if self.closed:
            raise ValueError("I/O operation on closed file")
        target = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        rest = target[self._take(target) :]
        if len(rest) >= _MOST_AHEAD:
            self._fetch(rest)
            self._position += len(rest)
        elif rest:
            is_near = 0 <= self._position - (self._start + len(self._window)) <= _ROUND_TRIP_BYTES
            self._ahead = min(4 * self._ahead, _MOST_AHEAD) if is_near else _LEAST_AHEAD
            window = memoryview(bytearray(min(max(self._ahead, len(rest)), self._size - self._position)))
            self._fetch(window)
            self._start, self._window = self._position, window
            self._take(rest)
        return len(target)

    def close(self) -> None:
        self._window = memoryview(b"")
        super().close()

    def _take(self, target: memoryview) -> int:
        """Copy what the window has of it."""
        if (offset := self._position - self._start) < 0:
            return 0
        held = self._window[offset : offset + len(target)]
        target[: len(held)] = held
        self._position += len(held)
        return len(held)

    def _fetch(self, target: memoryview) -> None:
        step = _ROUND_TRIP_BYTES
        reads = [Read(self.name, self._position + at, target[at : at + step]) for at in range(0, len(target), step)]
        self._stores.fetch(reads)
        if errors := [read.error for read in reads if read.error]:
            raise max(errors, key=lambda error: isinstance(error, StoreError))
        # The mirrors behind a web address may differ in their times and tags.
        is_web = urls.is_web(self.name)
        if any(read.status.size != self._size if is_web else read.status != self._status for read in reads):
            raise OSError(errno.EBADF, "it changed while it was being read")
