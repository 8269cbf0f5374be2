"""What workers have said and the database has not taken yet, because its disk is full or a long write is in the way."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

# Several heartbeats, which come about once a second. A worker's listings are leased for as long.
SILENCE_SECONDS = 6

# None when the worker has left.
Status = Mapping[str, Any] | None


class Backlog:
    def __init__(self) -> None:
        self._news: dict[str, tuple[float, Status]] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def storing(self, worker: str, status: Status) -> Iterator[None]:
        """Hold the status during the block and, if that raises, until the worker counts as silent."""
        news = time.monotonic(), status
        with self._lock:
            self._news = self._recent() | {worker: news}
        yield
        with self._lock:
            if self._news.get(worker) is news:
                del self._news[worker]

    def statuses(self) -> dict[str, Status]:
        with self._lock:
            return {worker: status for worker, (_, status) in self._recent().items()}

    def _recent(self) -> dict[str, tuple[float, Status]]:
        oldest = time.monotonic() - SILENCE_SECONDS
        return {worker: news for worker, news in self._news.items() if news[0] > oldest}
