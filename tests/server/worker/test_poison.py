"""A sample that kills the process which decodes it, or breaks its CUDA context, and what that does to a fleet."""

import os
import signal
import sys

import psutil
import pytest

import feedline
from feedline._core.order import RowIterator
from tests.harness.service import contents, eventually, indices
from tests.support import recipe

pytestmark = pytest.mark.slow

# A worker on which one sample does real harm, as a bug in a decoder would.
POISONED = """
import contextlib, ctypes, os, resource
from feedline._arrays.cuda_driver import CudaDevice
from feedline.errors import DeviceError
from feedline_server import cli
from feedline_server.engine.core import Engine
from tests.emulation import emulated_gpu

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
prepare, start, harm = Engine.prepare, Engine.start, os.environ["HARM"]

def fail(*_):
    raise DeviceError("CUDA_ERROR_INVALID_VALUE" if harm == "passing" else "CUDA_ERROR_ILLEGAL_ADDRESS")

def holds_poison(batch):
    return batch.task.epochs[0] == 0 and int(os.environ["POISON"]) in batch.program.indices(batch.task)

def poisoned_prepare(*arguments):
    batch = prepare(*arguments)
    if harm == "host crash" and batch.program.on_gpu and holds_poison(batch):
        ctypes.string_at(0)
    return batch

def poisoned_start(engine, batch, destination):
    if holds_poison(batch):
        if harm == "crash":
            ctypes.string_at(0)
        if harm == "sticky":
            CudaDevice._call = fail
        fail()
    return start(engine, batch, destination)

Engine.prepare, Engine.start = poisoned_prepare, poisoned_start
with contextlib.nullcontext() if harm == "crash" else emulated_gpu():
    cli.main()
"""
STEP = 5


@pytest.fixture
def poison(two_epochs):
    return two_epochs[0][STEP][0][3]


def start(service, harm, poison, workers):
    program, env = [sys.executable, "-c", POISONED], {"HARM": harm, "POISON": str(poison)}
    device = "cpu" if harm == "crash" else "emulated"
    started = [service.add_worker(device, program=program, env=env) for _ in range(workers)]
    service.client.register("train", recipe(size=96))
    for rank in range(workers):  # or one could be late while it compiles, and two would be asked for the same batch
        with service.client.loader("train", rank=rank, world_size=workers, workers=1, timeout=300) as loader:
            for epoch in range(1, workers + 1):
                loader.set_epoch(epoch)
                contents(loader)
    return started


@pytest.mark.parametrize(
    ("harm", "options", "effect"),
    [
        ("crash", {}, r"kills a process \(Segmentation fault\)"),
        ("crash", {"workers": 1, "transport": "grpc", "helper": True}, "kills a process"),
        ("host crash", {}, "kills a process"),
        ("sticky", {}, "breaks a CUDA context"),
        ("sticky", {"workers": 1, "transport": "grpc", "helper": True}, "breaks a CUDA context"),
    ],
)
def test_it_takes_one_worker_and_is_then_named(own_service, data_root, two_epochs, poison, harm, options, effect):
    workers = start(own_service, harm, poison, 3)
    path = sorted((data_root / "train").glob("*/*"))[poison]
    with own_service.client.loader("train", timeout=300, **options) as loader:
        batches = iter(loader)
        assert [next(batches).indices.tolist() for _ in range(STEP)] == [batch[0] for batch in two_epochs[0][:STEP]]
        for _ in range(3):
            with pytest.raises(feedline.DataError, match=rf"sample {poison} \(.+\): making it {effect}") as error:
                next(batches)
        assert f"{path.parent.name}/{path.name}" in str(error.value)
        loader.set_epoch(1)
        assert [batch[0] for batch in contents(loader)] == [batch[0] for batch in two_epochs[1]]
    eventually(lambda: any(worker.process.poll() for worker in workers))
    (dead,) = [worker for worker in workers if worker.process.poll() is not None]
    if harm == "sticky":
        assert dead.process.returncode == 1 and "context is broken" in dead.log and "ILLEGAL_ADDRESS" in dead.log


@pytest.mark.parametrize("way", ["skip", "check"])
def test_it_can_be_skipped_or_listed_like_any_bad_sample(own_service, poison, way):
    start(own_service, "crash", poison, 3)
    if way == "check":
        (found,) = own_service.client.check("train", workers=1)
    else:
        with own_service.client.loader("train", on_error="skip", workers=1, timeout=300) as loader:
            assert sorted([*indices(loader), poison]) == list(range(53))
            (found,) = loader.bad_samples
    assert found.index == poison and "kills a process" in found.reason


def test_a_gpu_error_that_passes_fails_one_batch_and_no_worker(own_service, poison):
    (worker,) = start(own_service, "passing", poison, 1)
    with own_service.client.loader("train", timeout=300) as loader:
        with pytest.raises(feedline.DeviceError, match="INVALID_VALUE"):
            contents(loader)
        assert len(contents(loader)) == len(loader)
    assert worker.process.poll() is None


def test_a_worker_serves_suspects_without_its_spare_processes_and_leaves_none_behind(own_service, two_epochs):
    worker = own_service.add_worker_behind_proxy()
    own_service.client.register("train", recipe(size=96))
    fork_server, _ = psutil.Process(worker.process.pid).children()

    def read_with_suspects():
        with own_service.client.loader("train") as loader:
            batches = iter(loader)
            worker.freeze()
            loader._fetcher._pool.prefetch(list(RowIterator(loader._share.schedule, loader.seed, end_epoch=2)))
            worker.proxy.cut()
            worker.process.send_signal(signal.SIGCONT)
            assert contents(batches) == two_epochs[0]

    for _ in range(2):
        read_with_suspects()
        assert fork_server.children()
        eventually(lambda: not fork_server.children())
    fork_server.kill()
    read_with_suspects()
    assert "could not be tried in a separate process" in worker.log

    fork_server, _ = psutil.Process(own_service.add_worker().process.pid).children()
    own_service.worker.kill()
    eventually(lambda: not os.path.exists(f"/proc/{fork_server.pid}/fd/1"))
