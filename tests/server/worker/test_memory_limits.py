"""A worker keeps to its memory budgets, whatever its loaders do."""

import concurrent.futures
import contextlib
import itertools
import json
import subprocess
import sys
import threading
import time

import psutil
import pytest

import feedline
from feedline import fn
from tests.emulation import emulated_gpu
from tests.harness.service import Daemon, Service, contents, eventually, feedline_says
from tests.harness.trainers import crowd
from tests.harness.usage import MIB, usage_when
from tests.support import pipeline_of, recipe

pytestmark = pytest.mark.slow

MEMORY = 512 * MIB


@pytest.fixture(scope="module")
def tight(tmp_path_factory, data_root):
    files = tmp_path_factory.mktemp("files")
    with Service(data_root, fresh=True) as running:
        running.add_worker("cpu", "--memory", MEMORY, "--threads", 2, "--idle-seconds", 0.1, "--data-root", files)
        running.files = files
        yield running


def register_sizes(service, name, sizes, **settings):
    """Sample n is a file of `sizes[n]` bytes, each of them n."""
    files = [service.files / f"{name}-{number}" for number in range(len(sizes))]
    for number, (file, size) in enumerate(zip(files, sizes, strict=True)):
        file.write_bytes(bytes([number]) * size)
    pipeline = feedline.Pipeline(1, **settings)
    pipeline.set_outputs(fn.readers.file(files=list(map(str, files)))[0])
    service.client.register(name, pipeline)


@contextlib.contextmanager
def watching(worker):
    """Yields a list that gets the growth of the worker's resident memory, from now on."""
    process, done = psutil.Process(worker.process.pid), threading.Event()
    base, growth = process.memory_info().rss, []

    def watch():
        while not done.wait(0.005):
            growth.append(process.memory_info().rss - base)

    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        watcher = threads.submit(watch)
        try:
            yield growth
        finally:
            done.set()
        watcher.result()


def test_64_loaders_of_which_some_are_killed_and_some_paused(tight):
    # Queues this deep would take twice the budget.
    tight.client.register("train", recipe(size=192, batch_size=2, prefetch_queue_depth=32))
    want = []
    for seed in range(3):
        with tight.client.loader("train", seed=seed) as loader:
            want.append(crowd.digest(loader))
    usage_when(tight, lambda usage: usage["computed_batches"], memory_used=0)
    command = [sys.executable, crowd.__file__, tight.url, "64"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with watching(tight.worker) as growth, subprocess.Popen(command, **pipes) as trainers:
        assert dict(json.loads(trainers.stdout.readline())) == {n: want[n % 3] for n in range(64) if n % 4 > 1}
        assert 0 < usage_when(tight, loaders=16)["memory_used"] <= MEMORY
        resumed, _ = trainers.communicate("\n")
        assert dict(json.loads(resumed)) == {n: want[n % 3] for n in range(1, 64, 4)}
        usage_when(tight, loaders=0, pipelines=0, memory_used=0)
        eventually(lambda: growth[-1] < MEMORY / 10)
    print(f"MiB: at most {max(growth) / MIB:.0f}, in the end {growth[-1] / MIB:.0f}")
    assert MEMORY / 4 < max(growth) <= MEMORY
    assert tight.worker.usage()["segments"] == 0 and "Traceback" not in tight.worker.log


def test_a_batch_that_can_never_fit_is_refused_before_it_is_allocated(tight):
    tight.client.register("huge", pipeline_of(fn.zeros(shape=[MEMORY // 4], dtype=feedline.types.UINT8), 2))
    refusal = r"needs at least [\d.]+ MiB, and the worker's budget is 512.0 MiB. Use a smaller batch, or raise --memory"
    with watching(tight.worker) as growth, tight.client.loader("huge") as loader:
        with pytest.raises(feedline.LimitError, match=refusal):
            next(iter(loader))
        assert usage_when(tight, loaders=1)["memory_used"] < 2 * MIB
    assert max(growth, default=0) < MEMORY / 4


def test_a_loader_is_refused_while_others_have_the_memory_and_they_go_on(tight):
    register_sizes(tight, "large", [MEMORY // 10] * 3)
    with tight.client.loader("large") as first, tight.client.loader("large", rank=1, world_size=3) as second:
        running, refused = iter(first), iter(second)
        assert next(running)[0].max() == 0
        with pytest.raises(feedline.LimitError, match=r"MiB in use\. Close loaders, add a worker, or raise --memory"):
            next(refused)
        assert [batch[0].min() for batch in running] == [1, 2]
        first.close()
        assert next(refused)[0].min() == 1


def test_prefetch_makes_way_for_a_batch_that_fits_only_alone(tight):
    sizes = [MIB] * 12 + [MEMORY // 8] + [MIB] * 12
    register_sizes(tight, "uneven", sizes, prefetch_queue_depth=8)
    with tight.client.loader("uneven") as loader:
        got = [(batch[0].size, batch[0].min(), batch[0].max()) for batch in loader]
    assert got == [(size, number, number) for number, size in enumerate(sizes)]


def test_a_pipeline_is_unloaded_when_idle_and_not_while_a_loader_is_open(tight):
    tight.client.register("idle", recipe())
    usage_when(tight, pipelines=0)
    with tight.client.loader("idle") as loader:
        time.sleep(2)  # many times --idle-seconds, and then a heartbeat
        assert usage_when(tight, loaders=1)["pipelines"] == 1
        first = contents(loader)
    usage_when(tight, pipelines=0, memory_used=0)
    with tight.client.loader("idle") as loader:
        assert contents(loader) == first


def test_the_gpus_budget_holds(own_service):
    budget, probe = 48 * MIB, 2 * MIB
    worker = own_service.add_worker("emulated", "--gpu-memory", budget, env={"EMULATED_GPU_FREE": str(budget + probe)})
    own_service.client.register("train", recipe(size=96, prefetch_queue_depth=16))
    with own_service.client.loader("train", transport="grpc") as loader:
        want = contents(itertools.chain(loader, loader, loader))
    usage_when(own_service, lambda usage: usage["computed_batches"], gpu_memory_used=0)
    with emulated_gpu(), contextlib.ExitStack() as stack:
        streams = []
        with pytest.raises(feedline.LimitError, match="raise --gpu-memory"):
            for _ in range(budget // probe):
                loader = stack.enter_context(own_service.client.loader("train", transport="cuda"))
                stream = itertools.chain(loader, loader, loader)
                assert contents([next(stream)]) == want[:1]
                streams.append(stream)
        assert len(streams) > 1
        for start in range(1, len(want), 5):
            assert all(contents(itertools.islice(stream, 5)) == want[start : start + 5] for stream in streams)
        assert usage_when(own_service, lambda usage: usage["gpu_memory_used"])["gpu_memory_budget"] == budget
    usage_when(own_service, gpu_memory_used=0)
    assert "out of memory" not in worker.log


@pytest.mark.parametrize("transport", ["cuda", "shm"])
def test_a_gpu_that_others_have_filled_is_a_limit_and_not_a_fault(own_service, transport):
    own_service.add_worker("emulated", env={"EMULATED_GPU_FREE": str(16 * MIB)})
    own_service.client.register("train", recipe(size=512))
    with emulated_gpu():
        refusal = pytest.raises(feedline.LimitError, match="the GPU is full")
        with own_service.client.loader("train", transport=transport, batch_size=16) as loader, refusal:
            next(iter(loader))
    with own_service.client.loader("train", batch_size=1) as loader:
        assert next(iter(loader))[0].shape == (1, 3, 512, 512)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--memory 1PiB", "that this process may use"),
        ("--memory 0", "must be above 0"),
        ("--memory 1GiB --file-cache 768MiB --batch-cache 512MiB", "part of --memory, which leaves 256.0 MiB"),
    ],
)
def test_a_budget_that_cannot_be(tmp_path, flags, words):
    assert words in feedline_says("worker", "--data-root", tmp_path, "--device", "cpu", *flags.split(), status=1)


def test_the_workers_of_one_service_divide_the_default(own_service, tmp_path):
    own_service.add_worker()
    alone = usage_when(own_service)["memory_budget"]
    options = ["--state-dir", tmp_path, "--data-root", tmp_path, "--port", 0, "--device", "cpu", "--workers", 2]
    with Daemon("serve", *options) as serve:
        client = feedline.connect(serve.wait_for(r"serving at (\S+);")[1])
        eventually(lambda: len(client.workers()) == 2)
        assert all(alone / 4 < worker["usage"]["memory_budget"] <= alone / 2 for worker in client.workers())
