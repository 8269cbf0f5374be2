"""The bytes of a list, a table or annotations, read only as far as they are needed."""

import io
import os
import weakref
from typing import Any

from feedline.errors import DataError
from feedline_server.data.storage import progress
from feedline_server.data.storage.retries import with_retries
from feedline_server.data.storage.roots import Roots

_FIRST_BYTES, _MOST_BYTES = 64 << 10, 16 << 20


class Contents:
    """So a wrong file is refused from its first bytes, however large it is. Failures of storage raise DataError.

    Attributes:
        data: What has been read so far, which is the file's start from the beginning.
    """

    def __init__(self, roots: Roots, path: str, what: str) -> None:
        """`path` is resolved. `what` names the file in a message, as in "the table"."""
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

    def stream(self) -> io.BufferedReader:
        """From the start. Several may be in use, and the file is still read once."""
        return io.BufferedReader(_Stream(self))

    def _read(self) -> bytes:
        file = self._file = self._file or self._open()
        try:
            return file.read(min(max(_FIRST_BYTES, len(self.data)), _MOST_BYTES)) or b""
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
        file.seek(len(self.data))
        return file


class _Stream(io.RawIOBase):
    def __init__(self, contents: Contents) -> None:
        self._contents, self._position = contents, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._position == len(self._contents.data):
            self._contents.read_more()
        progress.advance()
        piece = self._contents.data[self._position : self._position + len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)
