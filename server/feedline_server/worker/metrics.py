"""A worker's metrics, for Prometheus. All are read at the scrape from what the worker counts anyway."""

import collections
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

import feedline
from feedline_server.worker.rpc.service import WorkerService
from feedline_server.worker.state import WorkerState
from feedline_server.worker.stats.trainers import starvation

_BUSY_SECONDS = 10
_FOR_EACH_PIPELINE = {
    "batches": ("feedline_batches", "Batches delivered."),
    "samples": ("feedline_samples", "Samples delivered, without padding and stand-ins."),
    "nbytes": ("feedline_delivered_bytes", "Bytes of the batches delivered."),
    "bad_samples": ("feedline_bad_samples", "Bad samples that were skipped or listed."),
    "failures": ("feedline_failed_batches", "Batches that raised an error in a trainer."),
}


def worker_metrics(state: WorkerState, service: WorkerService) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Metrics(state, service))
    return registry


class _Clocks(NamedTuple):
    wall: float
    cpu: float
    gpu: float


class _Metrics(Collector):
    def __init__(self, state: WorkerState, service: WorkerService) -> None:
        self._state = state
        self._service = service
        self._scrapes = collections.deque([self._clocks()])
        self._scraping = threading.Lock()

    def collect(self) -> Iterator[Metric]:
        device = "gpu" if self._state.engine.gpu else "cpu"
        yield InfoMetricFamily("feedline_worker", "This worker.", {"device": device, "version": feedline.__version__})
        yield from self._pressure()
        yield from self._deliveries()
        yield from self._resources()

    def _pressure(self) -> Iterator[Metric]:
        trainers = self._service.trainers()
        # A loader's host stage has threads of its own, which may all be waiting while the cores are idle.
        reading = (min(1.0, trainer.busy.get("storage", 0) + trainer.busy.get("host", 0)) for trainer in trainers)
        busy = max([self._share_in_use(), *reading])
        yield GaugeMetricFamily("feedline_worker_busy", "The share in use of the cores, the GPU or the reads.", busy)
        text = "The largest share of its time that a trainer waits, where more workers would help."
        yield GaugeMetricFamily("feedline_trainer_starvation", text, starvation(trainers))
        yield GaugeMetricFamily("feedline_streams", "Open streams of loaders.", self._service.loaders)

    def _deliveries(self) -> Iterator[Metric]:
        pipelines = self._state.totals.by_pipeline()
        for key, (name, text) in _FOR_EACH_PIPELINE.items():
            counter = CounterMetricFamily(name, text, labels=["pipeline"])
            for pipeline, totals in pipelines.items():
                counter.add_metric([pipeline], getattr(totals, key))
            yield counter
        stages = CounterMetricFamily(
            "feedline_stage_seconds", "Batches' time in a stage.", labels=["pipeline", "stage"]
        )
        for pipeline, totals in pipelines.items():
            for stage, seconds in totals.stage_seconds.items():
                stages.add_metric([pipeline, stage], seconds)
        yield stages

    def _resources(self) -> Iterator[Metric]:
        usage, files = self._state.usage(), self._state.file_cache
        lookups = CounterMetricFamily("feedline_cache_lookups", "Batches or files wanted.", labels=["cache", "result"])
        lookups.add_metric(["batch", "hit"], usage["cache_hits"])
        lookups.add_metric(["batch", "miss"], usage["computed_batches"])
        if files:
            lookups.add_metric(["file", "hit"], files.hits)
            lookups.add_metric(["file", "miss"], files.misses)
        yield lookups
        for kind, text in (("used", "Memory that is set aside."), ("budget", "The most that may be set aside.")):
            memory = GaugeMetricFamily(f"feedline_memory_{kind}_bytes", text, labels=["memory"])
            for label, key in (("host", "memory"), ("gpu", "gpu_memory"), ("batch_cache", "batch_cache")):
                if usage[f"{key}_budget"]:
                    memory.add_metric([label], usage[f"{key}_{kind}"])
            yield memory

    def _share_in_use(self) -> float:
        """Since the latest scrape that is at least _BUSY_SECONDS old, so that several scrapers do not disturb it."""
        with self._scraping:
            now = self._clocks()
            while len(self._scrapes) > 1 and self._scrapes[1].wall < now.wall - _BUSY_SECONDS:
                self._scrapes.popleft()
            if now.wall > self._scrapes[-1].wall + 1:
                self._scrapes.append(now)
            then = self._scrapes[0]
        used = max((now.cpu - then.cpu) / self._state.engine.threads, now.gpu - then.gpu)
        return min(1.0, used / (now.wall - then.wall))

    def _clocks(self) -> _Clocks:
        return _Clocks(time.monotonic(), time.process_time(), self._state.totals.gpu_seconds)
