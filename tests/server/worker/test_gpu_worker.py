"""A GPU worker in its own process: emulated here, and real under `-m gpu`."""

import sys

import numpy as np
import pytest

import feedline
from tests.emulation import emulated_gpu
from tests.harness.service import contents, eventually, to_numpy
from tests.harness.usage import gpu_memory_falls_to, usage_when
from tests.server.data.formats.shard_files import pipeline_of
from tests.support import STD, assert_same, recipe, whole_images


@pytest.fixture(scope="module")
def want(gpu_service):
    with gpu_service.client.loader("train", transport="grpc") as loader:
        return contents(loader)


@pytest.fixture(params=["cupy", pytest.param("torch", marks=pytest.mark.gpu)])
def framework(request, kind):
    if (request.param, kind) == ("torch", "emulated"):
        pytest.skip("PyTorch cannot use the emulated GPU")
    return request.param


def test_a_gpu_worker_agrees_with_a_cpu_worker(want, two_epochs):
    for (indices, images, labels), (cpu_indices, cpu_images, cpu_labels) in zip(want, two_epochs[0], strict=True):
        assert (indices, labels) == (cpu_indices, cpu_labels)
        assert_same([np.frombuffer(images, np.float16)], [np.frombuffer(cpu_images, np.float16)], 1.2 / min(STD))


@pytest.mark.parametrize(("transport", "used"), [("auto", "shm"), ("cuda", "cuda")])
def test_numpy_batches(gpu_service, want, transport, used):
    with gpu_service.client.loader("train", transport=transport) as loader:
        assert (loader.transport, contents(list(loader))) == (used, want)


@pytest.mark.parametrize("framework", ["numpy", "cupy"])
def test_strings_come_from_gpu_memory(gpu_service, framework):
    captions = ["a cat", "", "é 猫" * 20_000]
    (gpu_service.data_root / "on_gpu.csv").write_text('text\n"' + '"\n"'.join(captions) + '"\n', "utf-8")
    text = feedline.fn.readers.table(path="on_gpu.csv", text_columns="text")
    gpu_service.client.register("captions", pipeline_of([text, text.gpu()], 3))
    with gpu_service.client.loader("captions", strings=True, transport="cuda", framework=framework) as loader:
        assert list(next(iter(loader))) == [captions] * 2
    gpu_service.client.delete("captions")


@pytest.mark.parametrize(
    ("transport", "zero_copy"), [("auto", None), ("auto", True), ("shm", None), ("tcp", None), ("grpc", None)]
)
def test_gpu_batches_stay_intact(gpu_service, want, framework, transport, zero_copy):
    options = {"framework": framework, "transport": transport, "zero_copy": zero_copy, "device": "cuda:0"}
    with gpu_service.client.loader("train", **options) as loader:
        assert loader.transport == ("cuda" if transport == "auto" else transport)
        kept = list(loader)
        loader.set_epoch(0)
        assert contents(loader) == want
    assert all(hasattr(output, "__cuda_array_interface__") for output in kept[0])
    assert contents(kept) == contents(batch.to("cpu") for batch in kept) == want


def test_zero_copy_gives_views_of_a_few_slots(gpu_service, framework):
    with gpu_service.client.loader("train", framework=framework, zero_copy=True, last_batch="drop") as loader:
        for batch in loader:
            slots = [
                memory.pointer
                for _, memory in list(loader._fetcher._pool.nearest.connection._receiver._by_slot.values())
            ]
            assert batch[0].__cuda_array_interface__["data"][0] in slots
        assert len(slots) <= 6  # the depth of 4, and the two that a trainer may hold


def test_ragged_batches_outgrow_their_slots(gpu_service, data_root, framework):
    gpu_service.client.register("whole", whole_images())
    local = whole_images(data_root / "train", batch_size=53).run()[0]
    for transport in ("cuda", "shm"):
        with gpu_service.client.loader("whole", ragged=True, framework=framework, transport=transport) as loader:
            assert_same([to_numpy(image).copy() for batch in loader for image in batch[0]], list(local))


def test_segments_are_freed_with_their_stream(gpu_service, framework):
    def descriptors_after(loaders):
        for _ in range(loaders):
            with gpu_service.client.loader("train", framework=framework) as loader:
                next(iter(loader))
        eventually(lambda: gpu_service.worker.usage()["segments"] == 0)
        gpu_service.wait_until_idle()
        return gpu_service.worker.usage()["descriptors"]

    before = descriptors_after(1)
    assert descriptors_after(10) <= before + 2


@pytest.mark.parametrize("transport", ["cuda", "shm", "grpc"])
def test_a_worker_frees_its_gpu_memory_when_a_loader_ends(gpu_service, transport):
    with gpu_service.client.loader("train", transport=transport) as loader:
        next(iter(loader))
        busy = usage_when(gpu_service, lambda usage: usage["gpu_memory_allocated"], loaders=1)
    gpu_memory_falls_to(gpu_service, 0, busy["computed_batches"])


LEAKING = """
from feedline_server import cli
from feedline_server.worker.transport.cuda import CudaTransport
leaked, allocate = [], CudaTransport.allocate
def leaking(transport, size):
    leaked.append(None if leaked else transport._gpu.block(1000))
    return allocate(transport, size)
CudaTransport.allocate = leaking
cli.main()
"""


def test_a_leak_of_gpu_memory_is_seen(kind, own_service):
    own_service.add_worker(kind, program=[sys.executable, "-c", LEAKING])
    own_service.client.register("train", recipe())
    with own_service.client.loader("train", transport="cuda") as loader:
        next(iter(loader))
    gpu_memory_falls_to(own_service, 1000, batches=1)


@pytest.mark.parametrize(("asked", "credits"), [(None, 8), (2, 4), ({"cpu_size": 1, "gpu_size": 2}, 3)])
def test_a_gpu_worker_chooses_a_greater_depth_unless_one_is_named(gpu_service, client, asked, credits):
    def credits_from(client):
        client.register("queued", recipe(prefetch_queue_depth=asked))
        with client.loader("queued") as loader:
            return loader._fetcher._pool.nearest.credits

    assert (credits_from(gpu_service.client), credits_from(client)) == (credits, min(credits, 4))


def test_a_view_outlives_its_worker(kind, own_service, want, framework):
    worker = own_service.add_worker(kind)
    own_service.client.register("train", recipe(size=96))
    with own_service.client.loader("train", framework=framework, zero_copy=True) as loader:
        batch = next(iter(loader))
        worker.kill()
    assert contents([batch]) == want[:1]


def test_a_worker_on_another_gpu_is_read_through_shared_memory(own_service):
    own_service.add_worker("emulated", env={"EMULATED_GPU": "second"})
    own_service.add_worker("cpu")
    own_service.client.register("train", recipe())
    with emulated_gpu(), own_service.client.loader("train", framework="cupy") as loader:
        assert loader.transport == "shm" and "the worker is on GPU-" in loader.stats()["transport_reason"]
        assert loader.stats()["worker"] != own_service.address
        with pytest.raises(feedline.TransportError, match="and the trainer on GPU-"):
            own_service.client.loader("train", framework="cupy", transport="cuda")
