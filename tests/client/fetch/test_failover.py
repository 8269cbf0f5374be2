"""Workers and the control plane fail in the middle of an epoch, and the trainer gets the bytes of an undisturbed run.

A loader's `timeout` bounds each wait for a batch, so a run that ends without an error has had no longer stall.
"""

import concurrent.futures
import itertools
import signal

import psutil
import pytest

import feedline
from tests.harness.service import Daemon, contents, eventually, from_two, read_until
from tests.harness.soak import KINDS, soak
from tests.support import recipe

slow = pytest.mark.slow

ROUTES = {
    "shm": {"transport": "shm"},
    "tcp": {"transport": "tcp"},
    "grpc": {"transport": "grpc", "helper": False},
    "helper": {"transport": "grpc", "helper": True},
}
# What happens to a worker, and the longest stall that this may cause.
FAULTS = {
    "kill": (lambda worker: worker.kill(), 2),
    "terminate": (lambda worker: worker.process.terminate(), 2),
    "cut": (lambda worker: worker.proxy.cut(), 2),
    "freeze": (lambda worker: worker.freeze(), 10),
    "silence": (lambda worker: worker.proxy.silence(), 10),
}
EPOCHS = 6


@pytest.fixture(scope="module")
def undisturbed(service):
    with service.client.loader("train") as loader:
        return [batch for _ in range(EPOCHS) for batch in contents(loader)]


@pytest.fixture(autouse=True)
def _short_waits_on_some_routes(request):
    """The same cases run on the others, and there with the default waits."""
    if hasattr(request.node, "callspec") and request.node.callspec.params.get("route") in ("helper", "grpc"):
        request.getfixturevalue("short_waits")


def start(service, workers):
    """Workers that have loaded their kernels."""
    started = [service.add_worker_behind_proxy() for _ in range(workers)]
    service.client.register("train", recipe(size=96))
    for rank in range(workers):
        with service.client.loader("train", rank=rank, world_size=workers, workers=1) as loader:
            contents(loader)
    return started


def from_the_start(loader):
    loader.set_epoch(0)
    return itertools.chain.from_iterable(loader for _ in range(EPOCHS))


def take(batches, count):
    return contents(itertools.islice(batches, count))


@slow
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("fault", FAULTS)
def test_one_of_two_workers_fails(own_service, undisturbed, two_epochs, fault, route):
    workers, (harm, longest_stall) = start(own_service, 2), FAULTS[fault]
    with own_service.client.loader("train", **ROUTES[route]) as loader:
        read_until(loader, two_epochs[0], from_two)
        batches = from_the_start(loader)
        seen = take(batches, 3)
        owing = min((s.wanted[0].step, s.address) for s in loader._fetcher._pool.streams if s.wanted)[1]
        (victim,) = [worker for worker in workers if worker.address == owing]
        loader._fetcher._options.timeout = longest_stall
        harm(victim)
        try:
            assert seen + contents(batches) == undisturbed
        finally:
            victim.kill()


@slow
@pytest.mark.parametrize("fault", ["kill", "freeze", "terminate"])
def test_a_loader_that_uses_one_worker_moves_to_another(own_service, undisturbed, fault):
    workers = start(own_service, 2)
    with own_service.client.loader("train", workers=1, timeout=10) as loader:
        batches = from_the_start(loader)
        seen = take(batches, 3)
        own_service.control.kill()
        (victim,) = [worker for worker in workers if worker.address == loader.stats()["worker"]]
        FAULTS[fault][0](victim)
        try:
            assert seen + contents(batches) == undisturbed
            read_until(loader, undisturbed[: len(loader)], lambda stats: stats["worker"] != victim.address)
        finally:
            victim.kill()


@pytest.mark.parametrize(
    ("fault", "route"),
    [
        ("cut", "shm"),
        *(pytest.param(*case, marks=slow) for case in itertools.product(["cut", "silence"], list(ROUTES)[1:])),
    ],
)
def test_the_only_connection_is_made_anew(own_service, undisturbed, fault, route):
    (worker,) = start(own_service, 1)
    with own_service.client.loader("train", **ROUTES[route]) as loader:
        batches = from_the_start(loader)
        seen = take(batches, 3)
        FAULTS[fault][0](worker)
        assert seen + contents(batches) == undisturbed


@slow
def test_tcp_connections_that_fail_beside_a_sound_stream_are_made_anew(own_service, undisturbed, short_waits, caplog):
    (worker,) = start(own_service, 1)
    with own_service.client.loader("train", transport="tcp") as loader:
        batches, seen = from_the_start(loader), []
        for harm in (worker.proxy.cut, worker.proxy.silence):
            seen += take(batches, 12)
            harm(only=worker.tcp_port)
        assert seen + contents(batches) == undisturbed
    assert caplog.text.count("broke off in a batch") >= 2


@pytest.mark.parametrize("route", ["shm", pytest.param("helper", marks=slow)])
def test_every_worker_dies_and_one_comes_back(own_service, undisturbed, route, caplog):
    workers = start(own_service, 2)
    with own_service.client.loader("train", **ROUTES[route]) as loader, concurrent.futures.ThreadPoolExecutor() as pool:
        batches = from_the_start(loader)
        seen = take(batches, 3)
        for worker in workers:
            worker.kill()
        rest = pool.submit(contents, batches)
        eventually(lambda: "the last worker is lost" in caplog.text)
        own_service.add_worker()
        assert seen + rest.result() == undisturbed


@slow
def test_when_none_comes_back_the_error_says_so_and_nothing_is_lost(own_service, undisturbed):
    (worker,) = start(own_service, 1)
    with own_service.client.loader("train", timeout=5) as loader:
        batches, seen = iter(loader), []
        worker.kill()
        with pytest.raises(feedline.UnavailableError, match=f"no worker .* within 5 s: .*{worker.address}"):
            for batch in batches:
                seen += contents([batch])
        start(own_service, 1)
        assert seen + contents(batches) == undisturbed[: len(loader)]


@slow
def test_a_frozen_only_worker_is_named_at_the_timeout_and_used_again_when_it_thaws(own_service, undisturbed):
    (worker,) = start(own_service, 1)
    with own_service.client.loader("train", timeout=3) as loader:
        batches = iter(loader)
        worker.freeze()
        try:
            with pytest.raises(feedline.UnavailableError, match=f"{worker.address} sent nothing for 3 s"):
                next(batches)
        finally:
            worker.process.send_signal(signal.SIGCONT)
        assert contents(batches) == undisturbed[: len(loader)]


@slow
def test_the_control_plane_is_killed_and_restarted(own_service, undisturbed, caplog):
    workers = start(own_service, 2)
    own_service.client.register("other", recipe(size=32))
    before = own_service.client.pipelines()
    with own_service.client.loader("train") as loader:
        batches = from_the_start(loader)
        seen = take(batches, 3)
        own_service.control.kill()
        seen += take(batches, 14)  # more than was prefetched
        own_service.start_control(own_service.port)
        seen += take(batches, 14)
        addresses = {worker.address for worker in workers}
        eventually(lambda: {worker["address"] for worker in own_service.client.workers()} == addresses)
        assert seen + contents(batches) == undisturbed
    assert own_service.client.pipelines() == before and "lost" not in caplog.text


@slow
def test_a_terminated_worker_serves_until_its_loaders_have_another(own_service, undisturbed, two_epochs, caplog):
    old = own_service.add_worker("cpu", "--drain-seconds", 600)
    own_service.client.register("train", recipe(size=96))
    with own_service.client.loader("train") as loader, concurrent.futures.ThreadPoolExecutor() as pool:
        contents(loader)
        old.process.terminate()
        read_until(loader, two_epochs[0], lambda _: not own_service.client.workers())
        assert contents(from_the_start(loader)) == undisturbed and old.process.poll() is None
        replacement = pool.submit(own_service.add_worker)
        read_until(loader, two_epochs[0], lambda _: old.process.poll() is not None)
        assert loader.stats()["worker"] == replacement.result().address
    assert old.process.returncode == 0 and "lost" not in caplog.text


@slow
@pytest.mark.parametrize(("drain_seconds", "reading"), [(1, True), (600, False)])
def test_a_drain_ends_at_its_limit_or_when_loaders_pause(own_service, drain_seconds, reading):
    worker = own_service.add_worker("cpu", "--drain-seconds", drain_seconds)
    own_service.client.register("train", recipe(size=96))
    with own_service.client.loader("train") as warm:
        contents(warm)
    with own_service.client.loader("train", timeout=5) as loader:
        held = next(iter(loader))
        worker.process.terminate()
        if reading:
            with pytest.raises(feedline.UnavailableError):
                eventually(lambda: not contents(loader))
        assert worker.process.wait(60) == 0 and len(held.indices) == 8


@slow
def test_serve_restarts_a_worker_that_dies(data_root, tmp_path, undisturbed):
    with Daemon("serve", "--data-root", data_root, "--state-dir", tmp_path, "--port", 0, "--device", "cpu") as serve:
        client = feedline.connect(serve.wait_for(r"serving at (\S+);")[1])
        client.register("train", recipe(size=96))
        with client.loader("train") as loader:
            batches, seen = from_the_start(loader), []
            for _ in range(2):
                seen += take(batches, 10)
                (worker,) = psutil.Process(serve.process.pid).children()
                worker.kill()
            assert seen + contents(batches) == undisturbed
        assert serve.log.count("a worker was killed by signal 9") == 2


@slow
def test_a_soak_of_random_faults_loses_nothing(data_root):
    assert soak(data_root, faults=len(KINDS), seed=0) > 100
