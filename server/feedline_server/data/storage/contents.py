"""The bytes of a list, a table or annotations, read only as far as they are needed."""

import io
import os
import weakref
from collections.abc import Callable
from typing import Any

from feedline.errors import DataError
from feedline_server.data.storage import progress
from feedline_server.data.storage.gzipped import Gunzip
from feedline_server.data.storage.retries import with_retries
from feedline_server.data.storage.roots import Roots

_FIRST_BYTES, _MOST_BYTES = 64 << 10, 16 << 20


class Contents:
    """So a wrong file is refused from its first bytes, however large it is. Failures of storage raise DataError.

    Attributes:
        data: What has been read so far, which is the file's start from the beginning, unless it `keeps` nothing.
    """

    def __init__(self, roots: Roots, path: str, what: str, keeps: bool = True) -> None:
        """`path` is resolved. `what` names the file in a message, as in "the table". Unless it `keeps` its bytes,
        it serves one stream.
        """
        self._keeps, self._dropped = keeps, 0
        self._roots, self._path, self._what = roots, path, what
        self._file: io.RawIOBase | None = None
        self._size: int | None = None
        self.data = bytearray()
        self.is_whole = False
        while len(self.data) < _FIRST_BYTES and self.read_more():
            pass

    def read_more(self) -> bool:
        """Whether there was more."""
        if self.is_whole:
            return False
        try:
            piece = with_retries(self._read)
        except OSError as error:
            raise DataError(f"cannot read {self._what} {self._path}: {error.strerror}.") from None
        progress.advance()
        self.data += piece
        if not piece:
            self.is_whole = True
            self._close()
        return bool(piece)

    def stream(self, unzipped: bool = False) -> io.BufferedReader:
        """From the start. Several may be in use, and the file is still read once."""
        return io.BufferedReader(_Stream(self._at, Gunzip(self._path) if unzipped else None), _FIRST_BYTES)

    def _at(self, position: int, size: int) -> bytes:
        if position == self._dropped + len(self.data):
            if not self._keeps:
                self._dropped = position
                self.data.clear()
            self.read_more()
        return bytes(self.data[position - self._dropped : position - self._dropped + size])

    def _read(self) -> bytes:
        file = self._file = self._file or self._open()
        try:
            return file.read(min(max(_FIRST_BYTES, self._dropped + len(self.data)), _MOST_BYTES)) or b""
        except OSError:
            self._close()  # a mount that is back may not know the descriptor
            self._file = None
            raise

    def _open(self) -> io.RawIOBase:
        file = self._roots.open(self._path)
        self._close = weakref.finalize(self, file.close)
        size = file.seek(0, os.SEEK_END)
        if self._size not in (None, size):
            raise DataError(f"{self._path} changed while it was being read. Register again once it is written.")
        self._size = size
        file.seek(self._dropped + len(self.data))
        return file


class _Stream(io.RawIOBase):
    def __init__(self, fetch: Callable[[int, int], bytes], gunzip: Gunzip | None) -> None:
        self._fetch, self._gunzip, self._position = fetch, gunzip, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        progress.advance()
        size = len(buffer)
        piece = self._gunzip.read(self._fetch, size) if self._gunzip else self._fetch(self._position, size)
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)
