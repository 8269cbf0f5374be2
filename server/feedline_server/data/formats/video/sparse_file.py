"""A file of which only a few parts are to be fetched, each once."""

import contextlib
import os
from collections.abc import Iterator
from typing import IO

_BLOCK = 1 << 14


class SparseFile:
    def __init__(self, source: IO[bytes], size: int) -> None:
        self._source, self._size = source, size
        self._blocks: dict[int, memoryview] = {}
        self._position, self._is_blank = 0, False

    @contextlib.contextmanager
    def blank(self) -> Iterator[None]:
        """Meanwhile it reads as zeros. FFmpeg gives a packet's time of showing only along with its bytes."""
        self._is_blank = True
        try:
            yield
        finally:
            self._is_blank = False

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def read(self, count: int) -> bytes:
        start, count = self._position, max(min(count, self._size - self._position), 0)
        self._position += count
        if self._is_blank or not count:
            return bytes(count)
        numbers = range(start // _BLOCK, (start + count - 1) // _BLOCK + 1)
        if missing := [number for number in numbers if number not in self._blocks]:
            self._source.seek(missing[0] * _BLOCK)
            data = memoryview(self._source.read((missing[-1] + 1 - missing[0]) * _BLOCK))
            self._blocks |= {number: data[(number - missing[0]) * _BLOCK :][:_BLOCK] for number in missing}
        return b"".join(self._blocks[number] for number in numbers)[start % _BLOCK :][:count]
