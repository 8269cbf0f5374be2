import gc
import itertools
import sys
import threading

import pytest

import feedline
from tests.emulation import emulated_gpu
from tests.harness.service import Service, contents, eventually, from_two, read_until
from tests.support import recipe

both_transports = pytest.mark.parametrize("transport", ["shm", "grpc"])

SLOW_WORKER = """
import time
from feedline_server import cli
from feedline_server.engine.core import Engine
start = Engine.start
Engine.start = lambda *arguments: time.sleep(1) or start(*arguments)
cli.main()
"""


@pytest.fixture(scope="module")
def pair(data_root):
    with Service(data_root) as running:
        running.workers = [running.add_worker(), running.add_worker()]
        running.client.register("train", recipe(size=96))
        running.client.register("shallow", recipe(size=96, prefetch_queue_depth=1))
        yield running


@both_transports
@pytest.mark.parametrize("name", ["train", "shallow"])
def test_two_workers_give_the_bytes_of_one(pair, two_epochs, transport, name):
    with pair.client.loader(name, transport=transport, timeout=20) as loader:
        kept = [list(loader), list(loader)]
        read_until(loader, two_epochs[0], from_two)
        for epoch in (1, 0, 0, 1, 1):
            loader.set_epoch(epoch)
            assert contents(itertools.islice(loader, 3)) == two_epochs[epoch][:3]
        stats = loader.stats()
    assert [contents(batches) for batches in kept] == two_epochs
    assert sum(stats["workers"].values()) == stats["batches"] and stats["worker"] in stats["workers"]


def test_uploads_from_two_workers(pair, two_epochs):
    with emulated_gpu(), pair.client.loader("train", framework="cupy", zero_copy=True, timeout=20) as loader:
        kept = list(loader)
        read_until(loader, two_epochs[0], from_two)
        assert contents(kept) == two_epochs[0]


def test_with_one_worker_each_two_ranks_take_different_ones(pair):
    used = []
    for rank in range(2):
        with pair.client.loader("train", rank=rank, world_size=2, workers=1) as loader:
            contents(loader)
            used += loader.stats()["workers"]
    assert sorted(used) == sorted(worker["address"] for worker in pair.client.workers())


def test_a_dropped_loader_ends_every_stream(pair, two_epochs):
    before = set(threading.enumerate())
    read_until(pair.client.loader("train"), two_epochs[0], from_two)
    gc.collect()
    eventually(lambda: set(threading.enumerate()) <= before)
    eventually(lambda: not any(worker.usage()["segments"] for worker in pair.workers))


@pytest.mark.parametrize("transport", ["shm", pytest.param("grpc", marks=pytest.mark.slow)])
def test_a_late_worker_joins_and_takes_over_without_the_control_plane(own_service, two_epochs, transport, caplog):
    first, address = own_service.add_worker(), own_service.address
    own_service.client.register("train", recipe(size=96, prefetch_queue_depth=1))
    with own_service.client.loader("train", transport=transport, helper=transport == "grpc", timeout=20) as loader:
        own_service.add_worker()
        read_until(loader, two_epochs[0], from_two)
        own_service.control.kill()
        loader.set_epoch(0)
        batches = iter(loader)
        held = [next(batches) for _ in range(3)]  # which leaves each worker as few slots as it can have
        first.kill()
        rest = contents(batches)
        assert [contents(held) + rest, contents(loader)] == two_epochs
        assert loader.stats()["worker"] == own_service.address
        assert address in caplog.text and "take over" in caplog.text


@pytest.mark.slow
def test_loaders_that_have_their_fill_spread_over_a_grown_fleet(own_service, short_waits):
    first = own_service.add_worker()
    own_service.client.register("train", recipe(size=96))
    loaders = [own_service.client.loader("train", rank=rank, world_size=2, workers=1) for rank in range(2)]
    with loaders[0], loaders[1]:
        wants = [contents(loader) for loader in loaders]
        own_service.add_worker()

        def spread():
            for loader, want in zip(loaders, wants, strict=True):
                read_until(loader, want, bool)
            return len({loader.stats()["worker"] for loader in loaders}) == 2

        eventually(spread)
        eventually(lambda: [worker["loaders"] for worker in own_service.client.workers()] == [1, 1])
    assert "Traceback" not in first.log


@pytest.mark.slow
def test_a_slow_worker_gets_few_steps(own_service, two_epochs):
    own_service.add_worker()
    own_service.add_worker(program=[sys.executable, "-c", SLOW_WORKER])
    own_service.client.register("train", recipe(size=96))
    with own_service.client.loader("train") as loader:
        assert [contents(loader) for _ in range(40)][:2] == two_epochs
        assert loader.stats()["workers"][own_service.address] <= 28


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": "all"}, {"helper": "yes"}])
def test_bad_arguments(client, options):
    with pytest.raises(feedline.ArgumentError, match=f"'{next(iter(options))}' must be"):
        client.loader("train", **options)
