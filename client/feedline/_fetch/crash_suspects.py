"""Batches that a worker had to make when it died. One of them may be why, so the next worker is warned."""

import functools
from collections.abc import Iterable

from feedline._core.error_codes import BrokenGpuError
from feedline._core.order import Rows
from feedline._transport.helper_link import HelperError
from feedline.errors import FeedlineError
from feedline.v1 import worker_pb2 as wire

_MOST_KEPT = 1024


@functools.lru_cache(256)
def named_samples(version: str) -> set[int]:
    """Those that workers have named to any loader of this process. The next may come before the registry's news."""
    return set()


class CrashSuspects:
    def __init__(self) -> None:
        self._levels: dict[Rows, wire.Suspicion] = {}
        self._lost: set[Rows] = set()

    def level(self, rows: Rows) -> wire.Suspicion:
        return self._levels.get(rows, wire.SUSPICION_UNSPECIFIED)

    def level_beside(self, coming: Iterable[Rows]) -> wire.Suspicion:
        """For any batch, while these are to come. Until a lost one has been tried, others may repeat its sample."""
        lost = self._lost.intersection(coming) if self._lost else ()
        return max(map(self.level, lost), default=wire.SUSPICION_UNSPECIFIED)

    def add(self, rows: Rows, level: wire.Suspicion) -> None:
        self._levels[rows] = max(level, self._levels.pop(rows, level))
        if len(self._levels) > _MOST_KEPT:
            self.clear(next(iter(self._levels)))

    def mark_lost(self, unanswered: Iterable[tuple[Rows, wire.Suspicion]], ending: FeedlineError) -> None:
        """`unanswered` is what a stream still owed when it ended, each with the warning that it came with."""
        if not isinstance(ending, HelperError):
            for rows, warned in unanswered:
                on_device = warned or isinstance(ending, BrokenGpuError)
                self.add(rows, wire.SUSPICION_DEVICE if on_device else wire.SUSPICION_HOST)
                self._lost.add(rows)

    def clear(self, rows: Rows) -> None:
        self._levels.pop(rows, None)
        self._lost.discard(rows)
