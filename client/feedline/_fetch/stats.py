"""The totals behind `Loader.stats`."""

import collections
import time
from typing import Any

from feedline._fetch.bottleneck import ADVICE, find_limit
from feedline._transport.connection import Arrival


class LoaderStats:
    def __init__(self) -> None:
        self.reset()

    def reset(self, since: float = 0.0) -> None:
        """Time counts from `since`, or else from the next request."""
        self._batches = self._samples = 0
        self._first = self._last = since
        self._waited = self._transferred = 0.0
        self._in_stage = collections.defaultdict[str, float](float)
        # The same seconds, divided among the batches that a stage can hold at once.
        self._occupied = collections.defaultdict[str, float](float)
        self._launching = self._streamed = 0.0  # `_streamed` adds up the time of every worker's stream

    def add(self, asked_at: float, samples: int, arrival: Arrival) -> None:
        self._first, self._last = self._first or asked_at, time.perf_counter()
        self._waited += self._last - asked_at
        self._transferred += arrival.transfer_seconds
        self._batches += 1
        self._samples += samples
        times = arrival.batch.times
        for stage, seconds, lanes in (
            ("storage", times.storage_seconds, times.host_lanes),
            ("host", times.host_seconds, times.host_lanes),
            ("gpu" if times.on_gpu else "cpu", times.kernel_seconds, times.kernel_lanes),
            ("network", arrival.transfer_seconds, 1),
        ):
            self._in_stage[stage] += seconds
            self._occupied[stage] += seconds / max(lanes, 1)
        self._launching += times.launch_seconds
        self._streamed += times.period_seconds

    def totals(self) -> dict[str, Any]:
        seconds = self._last - self._first
        stages = self._stages(seconds) if self._streamed else {}
        limit = find_limit({name: stage["busy"] for name, stage in stages.items()}) if stages else None
        return {
            "batches": self._batches,
            "samples": self._samples,
            "seconds": seconds,
            "samples_per_second": self._samples / seconds if seconds else 0.0,
            "transfer_seconds": self._transferred,
            "wait_seconds": self._waited,
            "wait_share": self._waited / seconds if seconds else 0.0,
            "stages": stages,
            "limit": limit,
            "advice": limit and ADVICE[limit],
        }

    def _stages(self, seconds: float) -> dict[str, dict[str, float]]:
        in_stage, occupied = dict(self._in_stage), dict(self._occupied)
        # Launching has a thread of its own, so the host is as busy as the busier of the two.
        in_stage["host"] += self._launching
        occupied["host"] = max(occupied["host"], self._launching)
        stages = {
            name: {"seconds": in_stage[name], "busy": min(1.0, occupied[name] / self._streamed)} for name in in_stage
        }
        return stages | {"trainer": {"seconds": seconds - self._waited, "busy": 1 - self._waited / seconds}}
