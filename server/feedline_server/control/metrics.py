"""The control plane's metrics, for Prometheus. They come from the database, so every replica gives the same."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from feedline_server.control.fleet import Fleet
from feedline_server.control.registry import Registry

_LOADER = ["pipeline", "loader", "host", "rank"]
_FOR_EACH_LOADER = {
    "samples_per_second": "A loader's rate.",
    "wait_share": "The share of its time that a trainer waits for batches.",
    "queue_fill": "The share of a loader's prefetch that has arrived when its trainer asks for a batch.",
}


class ControlMetrics(Collector):
    def __init__(self, registry: Registry, fleet: Fleet) -> None:
        self._registry = registry
        self._fleet = fleet
        self._process = ProcessCollector(registry=None)

    def collect(self) -> Iterator[Metric]:
        statuses = Counter(pipeline["status"] for pipeline in self._registry.newest_versions())
        pipelines = GaugeMetricFamily("feedline_pipelines", "Pipelines, by their newest version.", labels=["status"])
        for status in ("ready", "pending", "failed"):
            pipelines.add_metric([status], statuses[status])
        devices = Counter(worker["device"] for worker in self._fleet.live_workers())
        workers = GaugeMetricFamily("feedline_workers", "Workers that are up.", labels=["device"])
        for device in ("cpu", "gpu"):
            workers.add_metric([device], devices[device])
        yield from (*self._process.collect(), pipelines, workers, *self._loaders())

    def _loaders(self) -> Iterator[GaugeMetricFamily]:
        loaders = self._fleet.live_loaders()
        figures = {
            key: GaugeMetricFamily(f"feedline_loader_{key}", text, labels=_LOADER)
            for key, text in _FOR_EACH_LOADER.items()
        }
        staged = [*_LOADER, "stage"]
        busy = GaugeMetricFamily("feedline_loader_stage_busy", "The share of a stage's room in use.", labels=staged)
        limit = GaugeMetricFamily("feedline_loader_limit", "1 for the stage that limits a loader.", labels=staged)
        for loader in loaders:
            labels = [loader["pipeline"], loader["id"], loader["host"], str(loader["rank"])]
            for key, gauge in figures.items():
                gauge.add_metric(labels, loader[key])
            for stage, share in loader["busy"].items():
                busy.add_metric([*labels, stage], share)
            if loader["limit"]:
                limit.add_metric([*labels, loader["limit"]], 1)
        yield GaugeMetricFamily("feedline_loaders", "Loaders that are reading.", len(loaders))
        yield from (*figures.values(), busy, limit)
