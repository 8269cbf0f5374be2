import time
from types import SimpleNamespace

import pytest

from feedline._fetch.bottleneck import ADVICE, find_limit
from feedline._fetch.stats import LoaderStats
from feedline.v1 import worker_pb2 as wire


@pytest.mark.parametrize(
    ("busy", "limit"),
    [
        ({"trainer": 0.97, "gpu": 0.99}, "trainer"),
        ({"trainer": 0.9, "gpu": 0.8}, "gpu"),
        ({"trainer": 0.9, "gpu": 0.3}, "trainer"),
        ({"cpu": 0.95, "host": 0.6}, "cpu"),
        ({"storage": 0.55, "host": 0.4, "gpu": 0.7}, "storage"),
        ({"storage": 0.4, "host": 0.55, "gpu": 0.7}, "host"),
        ({"network": 0.9, "cpu": 0.6}, "network"),
        ({"storage": 0.25, "cpu": 0.1}, "storage"),
        ({"host": 0.1, "cpu": 0.1}, "network"),
    ],
)
def test_the_rule(busy, limit):
    assert find_limit(dict.fromkeys(["trainer", "storage", "host", "network"], 0.01) | busy) == limit
    assert ADVICE[limit]


def totals(*batches):
    stats = LoaderStats()
    for batch in batches:
        stats.add(time.perf_counter() - 1000, 1, SimpleNamespace(batch=batch, transfer_seconds=1))
    return stats.totals()


def timed(**seconds):
    return wire.Batch(times=wire.StageTimes(period_seconds=10, host_lanes=4, kernel_lanes=2, on_gpu=True, **seconds))


def test_a_stage_is_as_busy_as_its_lanes_are_full():
    found = totals(*[timed(storage_seconds=4, host_seconds=20, launch_seconds=2, kernel_seconds=18)] * 3)
    stages = {name: (stage["seconds"], stage["busy"]) for name, stage in found["stages"].items() if name != "trainer"}
    assert stages == {"storage": (12, 0.1), "host": (66, 0.5), "gpu": (54, 0.9), "network": (3, 0.1)}
    assert (found["limit"], found["advice"]) == ("gpu", ADVICE["gpu"])


def test_launches_alone_can_make_the_host_the_limit():
    assert totals(timed(host_seconds=1, launch_seconds=9, kernel_seconds=12))["limit"] == "host"


def test_before_the_first_batch_there_is_no_limit():
    found = totals()
    assert (found["batches"], found["stages"], found["limit"], found["advice"]) == (0, {}, None, None)
