"""Sums up a loader's last few seconds. Its streams take that to the workers, and so to the metrics and the web page."""

import secrets
import socket
import time

from feedline._fetch.stats import LoaderStats
from feedline._transport.connection import Arrival
from feedline.v1 import worker_pb2 as wire

_WINDOW_SECONDS = 2.0


class Reporter:
    """For the trainer's thread. `latest` is replaced and never changed, so a stream can tell whether it is news."""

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
        self._stats.reset(now)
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
