"""One HTTP request and its answer."""

import contextlib
import re
import time
from collections.abc import Hashable
from email.utils import parsedate_to_datetime

STOP = 0  # libcurl ends a transfer whose callback did not take all it was given
# A page of a listing has a few megabytes at most.
_MOST_BODY_BYTES = 64 << 20
_LONGEST_RETRY_AFTER = 60.0
# How S3, STS and Cloud Storage say it under the statuses 400 and 403.
_THROTTLED = re.compile(
    rb"<Code>(SlowDown|Throttl|Request(LimitExceeded|Throttled)|TooManyRequests)|\"(user[Rr]|r)ateLimitExceeded\""
)


class Exchange:
    """Its results are there once `Connections.run` has returned."""

    def __init__(self, url: str, headers: list[str], method: str = "GET", content: bytes = b"") -> None:
        self.url, self.headers, self.method, self.content = url, headers, method, content
        self.head_lines: list[bytes] = []
        self.status = 0
        self.body = bytearray()
        self.broke_off: OSError | None = None
        self._head = ""

    @property
    def subject(self) -> Hashable:
        """Equal for the attempts at one request."""
        return self.url

    @property
    def is_complete(self) -> bool:
        """Whether it was for an object's bytes, and has brought them."""
        return False

    @property
    def is_throttled(self) -> bool:
        return self.status in (429, 503) or (self.status in (400, 403) and bool(_THROTTLED.search(self.body)))

    @property
    def retry_after(self) -> float:
        """In seconds, and 0 if the server asks for no wait that can be understood."""
        asked, seconds = self.header("retry-after"), 0.0
        with contextlib.suppress(ValueError, OverflowError):
            if re.fullmatch(r"[\d.]+", asked):
                seconds = float(asked)
            elif asked:
                # By the server's own clock, which may differ from ours by more than the wait.
                now = parsedate_to_datetime(date).timestamp() if (date := self.header("date")) else time.time()
                seconds = parsedate_to_datetime(asked).timestamp() - now
        return min(max(seconds, 0.0), _LONGEST_RETRY_AFTER)

    def header(self, name: str) -> str:
        """`name` is in lower case."""
        if (found := self._head.lower().find(f"\n{name}:")) < 0:
            return ""
        return self._head[found + len(name) + 2 :].partition("\n")[0].strip()

    def all_headers(self) -> dict[str, str]:
        """By their names in lower case."""
        lines = (line.partition(":") for line in self._head.split("\n")[1:])
        return {name.lower(): value.strip() for name, colon, value in lines if colon}

    def write(self, chunk: bytes) -> int | None:
        self.body += chunk
        return STOP if len(self.body) > _MOST_BODY_BYTES else None

    def finish(self, failure: OSError | None) -> None:
        self.broke_off = failure
        if not failure:
            self._read_head()

    def _read_head(self) -> None:
        # The last of the heads: a proxy's may come first, or "103 Early Hints".
        self._head = f"\n{b''.join(self.head_lines).decode('latin-1')}".rpartition("\nHTTP/")[2]
        code = self._head.partition(" ")[2][:3]
        self.status = int(code) if code.isdecimal() else -1
