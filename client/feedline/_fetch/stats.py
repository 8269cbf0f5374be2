"""The totals behind `Loader.stats`, and behind the reports that go to the workers, the metrics and the web page."""

import collections
import secrets
import socket
import time
from typing import Any

from feedline._fetch.bottleneck import PYTHON_STAGE, advice_for, find_limit
from feedline._transport.connection import Arrival
from feedline.v1 import worker_pb2 as wire

_WINDOW_SECONDS = 2.0


class LoaderStats:
    def __init__(self, since: float = 0.0) -> None:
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
            *((PYTHON_STAGE + each.name, each.seconds, each.lanes) for each in times.python),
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
            "advice": limit and advice_for(limit),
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


class Reporter:
    """Sums up the last few seconds. `latest` is replaced and never changed, so a stream can tell what is news."""

    def __init__(self) -> None:
        host = socket.gethostname().encode(errors="replace").decode()
        self._who = wire.Report(loader=secrets.token_hex(6), host=host)
        self.latest: wire.Report | None = None  # workers list no loader that has not introduced itself
        self._stats = LoaderStats()
        self._since: float | None = None
        self._filled = 0.0

    def introduce(self, rank: int, world_size: int, batch_size: int) -> None:
        self.latest = self._who = wire.Report(
            loader=self._who.loader, host=self._who.host, rank=rank, world_size=world_size, batch_size=batch_size
        )

    def add(self, asked_at: float, samples: int, arrival: Arrival, epoch: int, fill: float, has_all: bool) -> None:
        now = time.perf_counter()
        # The first batch only starts the clock: its wait is for compiling, which no number of workers would shorten.
        if self._since is not None:
            self._stats.add(asked_at, samples, arrival)
            self._filled += fill
            if now - self._since < _WINDOW_SECONDS:
                return
            self.latest = self._report(epoch, has_all)
        self._stats = LoaderStats(now)
        self._since, self._filled = now, 0.0

    def _report(self, epoch: int, has_all_workers: bool) -> wire.Report:
        totals = self._stats.totals()
        report = wire.Report(
            epoch=epoch,
            queue_fill=self._filled / totals["batches"],
            busy={name: stage["busy"] for name, stage in totals["stages"].items()},
            has_all_workers=has_all_workers,
            **{key: totals[key] for key in ("seconds", "samples_per_second", "wait_share", "limit")},
        )
        report.MergeFrom(self._who)
        return report
