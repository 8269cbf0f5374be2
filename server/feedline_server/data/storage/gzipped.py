"""Decompresses a gzip file piece by piece, from its start or from a place that was passed before."""

import copy
import zlib
from collections.abc import Callable

from feedline.errors import DataError

MAGIC = b"\x1f\x8b"
# Text shrinks about five times. What shrinks far more could keep a listing busy for hours.
_MOST_EXPANSION, _ALWAYS_ALLOWED = 100, 256 << 20
_WITH_HEADER = 31
# A copy keeps what is left of one such read.
_READ_BYTES = 16 << 10


class Gunzip:
    """A place in a file, which may be several gzip files joined. A copy takes about 50 KiB."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._member = zlib.decompressobj(_WITH_HEADER)
        self._taken = self._given = 0

    def copy(self) -> "Gunzip":
        other = copy.copy(self)
        other._member = self._member.copy()
        return other

    def read(self, fetch: Callable[[int, int], bytes], size: int) -> bytes:
        """Short only at the end. `fetch` is given a position in the file, never an earlier one, and a size."""
        pieces = []
        while size:
            stored = fetch(self._taken, _READ_BYTES)
            if self._member.eof and not stored:
                break
            pieces.append(self._inflate(stored, size))
            size -= len(pieces[-1])
        if self._given > max(_ALWAYS_ALLOWED, _MOST_EXPANSION * self._taken):
            raise DataError(
                f"{self._path} grows more than {_MOST_EXPANSION} times when it is decompressed, which is the limit "
                f"for gzip beyond {_ALWAYS_ALLOWED >> 20} MiB. If it is the right file, decompress it with gunzip."
            )
        return b"".join(pieces)

    def _inflate(self, stored: bytes, size: int) -> bytes:
        if self._member.eof:
            self._member = zlib.decompressobj(_WITH_HEADER)
        try:
            piece = self._member.decompress(stored, size)
            if not (piece or stored or self._member.eof):
                raise zlib.error("it is cut short")
        except zlib.error as error:
            raise DataError(f"{self._path} cannot be read as gzip: {error}. Copy or write it again.") from None
        self._taken += len(stored) - len(self._member.unused_data if self._member.eof else self._member.unconsumed_tail)
        self._given += len(piece)
        return piece
