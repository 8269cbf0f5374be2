"""One ranged GET: puts the bytes that were asked for into their target, whichever bytes the server chooses to send."""

import re
from collections.abc import Hashable

from feedline_server.data.storage.stores.exchange import STOP, Exchange

_CONTENT_RANGE = re.compile(r"bytes[ =](\d{1,19})-\d+/(\d{1,19})")
_MOST_ERROR_BYTES = 2048
# Reading on to the end of an answer keeps its connection, which is worth about this much.
_MOST_SURPLUS = 1 << 16
# A server that ignores Range sends all that lies before the wanted bytes, for each sample again.
_MOST_SKIPPED = 16 << 20


class Transfer(Exchange):
    """`body` has only the beginning of an error's."""

    def __init__(self, url: str, headers: list[str], start: int, target: memoryview) -> None:
        # A range cannot be empty, and a GET, unlike a HEAD, is told why it failed.
        super().__init__(url, [*headers, f"Range: bytes={start}-{start + max(len(target), 1) - 1}"])
        self.size: int | None = None  # of the whole object
        self.misses_range = False
        self._start, self._target = start, target
        self._at = 0  # where in the target the body's next byte belongs
        self._room = -1  # the target's length, once the body is known to be the object's
        self._stopped = False

    @property
    def is_complete(self) -> bool:
        """Whether the target has all that the object holds for it."""
        return self.size is not None and self._at >= min(len(self._target), self.size - self._start)

    @property
    def subject(self) -> Hashable:
        return self.url, self._start

    def write(self, chunk: bytes) -> int | None:
        if not self.status:
            self._read_head()
        at = self._at
        self._at = end = at + len(chunk)
        if at >= 0 and end <= self._room:
            self._target[at:end] = chunk
            return None
        self._stopped = not self._write_part(chunk, at)
        return STOP if self._stopped else None

    def finish(self, failure: OSError | None) -> None:
        if failure and not self._stopped:
            self.broke_off = failure
        elif not self.status:
            self._read_head()
        if self.status == 200 and self.size is None and not failure:
            self.size = self._start + self._at

    def _write_part(self, chunk: bytes, at: int) -> bool:
        """Returns whether to read on."""
        if self._room < 0:
            self.body += chunk[: _MOST_ERROR_BYTES - len(self.body)]
            return len(self.body) < _MOST_ERROR_BYTES
        first, last = max(at, 0), min(self._at, self._room)
        if first < last:
            self._target[first:last] = chunk[first - at : last - at]
        return self.size is None or self._at < self._room + _MOST_SURPLUS

    def _read_head(self) -> None:
        super()._read_head()
        if self.status == 200:
            length = "" if self.header("transfer-encoding") else self.header("content-length")
            first, self.size = 0, int(length) if length.isdecimal() else None
        elif self.status == 206 and (sent := _CONTENT_RANGE.fullmatch(self.header("content-range"))):
            first, self.size = int(sent[1]), int(sent[2])
        else:
            self.misses_range = self.status == 206
            return
        self._at = first - self._start
        self.misses_range = not -_MOST_SKIPPED <= self._at <= 0
        self._room = -1 if self.misses_range else len(self._target)
