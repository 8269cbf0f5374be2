"""Batches that a worker had to make when it died. One of them may be why, so the next worker is warned."""

import collections
from collections.abc import Iterable

from feedline._core.error_codes import BrokenGpuError
from feedline._core.order import Rows
from feedline._transport.helper_link import HelperError
from feedline.errors import FeedlineError
from feedline.v1 import worker_pb2 as wire

_MOST_KEPT = 1024


class CrashSuspects:
    def __init__(self) -> None:
        self.samples = collections.defaultdict[str, set[int]](set)  # those that workers have named, by version
        self._levels: dict[Rows, wire.Suspicion] = {}

    def level(self, rows: Rows) -> wire.Suspicion:
        return self._levels.get(rows, wire.SUSPICION_UNSPECIFIED)

    def add(self, rows: Rows, level: wire.Suspicion) -> None:
        self._levels[rows] = max(level, self._levels.pop(rows, level))
        if len(self._levels) > _MOST_KEPT:
            del self._levels[next(iter(self._levels))]

    def mark_lost(self, unanswered: Iterable[tuple[Rows, wire.Suspicion]], ending: FeedlineError) -> None:
        """`unanswered` is what a stream still owed when it ended, each with the warning that it came with."""
        if not isinstance(ending, HelperError):
            for rows, warned in unanswered:
                on_device = warned or isinstance(ending, BrokenGpuError)
                self.add(rows, wire.SUSPICION_DEVICE if on_device else wire.SUSPICION_HOST)

    def clear(self, rows: Rows) -> None:
        self._levels.pop(rows, None)
