"""Batches that arrive in host memory and are bound for a GPU: emulated here, and real under `-m gpu`."""

import contextlib
import gc
import itertools
import threading

import numpy as np
import pytest
import torch
from cuda.bindings import driver

import feedline
from feedline import errors
from feedline.plugin.base_iterator import BaseIterator, EpochOptions, LastBatchPolicy
from tests.emulation import emulated_gpu, fake_driver, memory
from tests.harness.service import contents, eventually, to_numpy
from tests.support import assert_same, recipe, whole_images

host_transports = pytest.mark.parametrize("transport", ["tcp", "grpc", "shm"])


@pytest.fixture
def cupy():
    with emulated_gpu() as module:
        yield module


@pytest.fixture(
    params=["emulated", pytest.param("cupy", marks=pytest.mark.gpu), pytest.param("torch", marks=pytest.mark.gpu)]
)
def on_gpu(request):
    with emulated_gpu() if request.param == "emulated" else contextlib.nullcontext():
        yield {"framework": "torch" if request.param == "torch" else "cupy", "device": "cuda"}


@pytest.fixture
def uploads(cupy, monkeypatch):
    """The thread of each upload so far."""
    threads, upload = [], fake_driver.cuMemcpyHtoDAsync

    def counted(*args):
        threads.append(threading.current_thread())
        return upload(*args)

    monkeypatch.setattr(fake_driver, "cuMemcpyHtoDAsync", counted)
    return threads


def held(earlier):
    """Device allocations and pinned ones. Those of `earlier` tests are left out, since other threads free them."""
    return len(set(fake_driver.allocated.copy().values()) - earlier), len(memory.pinned)


@host_transports
@pytest.mark.parametrize("zero_copy", [None, True])
def test_uploaded_batches_stay_intact(client, two_epochs, on_gpu, transport, zero_copy):
    with client.loader("train", transport=transport, zero_copy=zero_copy, **on_gpu) as loader:
        kept = list(loader)  # on the emulated GPU, nothing has made the trainer's stream run yet
        assert contents(loader) == two_epochs[1]
        assert loader.stats()["upload"] == "ahead of the trainer"
    assert all(hasattr(output, "__cuda_array_interface__") for output in kept[0])
    assert contents(kept) == two_epochs[0]


@host_transports
def test_uploads_run_ahead_and_wait_for_no_kernel(client, two_epochs, cupy, uploads, transport):
    kernels = []
    with cupy.cuda.Stream() as stream, client.loader("train", framework="cupy", transport=transport) as loader:
        stream.pending.append(lambda: kernels.append("done"))
        batches = iter(loader)
        first = next(batches)
        eventually(lambda: len(uploads) == 4)
        second = next(batches)
        assert not kernels and threading.current_thread() not in uploads
        assert contents([first, second]) == two_epochs[0][:2]


@host_transports
def test_epochs_that_are_broken_off_give_their_buffers_back(client, two_epochs, on_gpu, transport):
    with client.loader("train", transport=transport, timeout=20, **on_gpu) as loader:
        for epoch in (0, 1, 0, 1, 0, 1):
            loader.set_epoch(epoch)
            assert contents(itertools.islice(loader, 2)) == two_epochs[epoch][:2]


@host_transports
def test_batches_outgrow_their_buffers(client, data_root, on_gpu, transport):
    client.register("whole", whole_images())
    local = whole_images(data_root / "train", batch_size=53).run()[0]
    with client.loader("whole", ragged=True, transport=transport, **on_gpu) as loader:
        assert_same([to_numpy(image) for batch in list(loader) for image in batch[0]], list(local))
    with client.loader("whole", transport=transport, timeout=20, **on_gpu) as loader:
        batches = iter(loader)
        for _ in range(6):  # more often than there are buffers
            with pytest.raises(feedline.DataError, match="differ in shape"):
                next(batches)


@host_transports
@pytest.mark.parametrize("ending", [pytest.param("closed", marks=pytest.mark.slow), "dropped"])
def test_memory_is_bounded_and_freed(client, uploads, transport, ending):
    client.register("deep", recipe(prefetch_queue_depth=6))
    gc.collect()  # what earlier tests left; this one's memory must go without a collection
    earlier = set(fake_driver.allocated.copy().values())
    before, threads, side_streams = held(earlier), set(threading.enumerate()), set(fake_driver.side_streams)
    loader = client.loader("deep", framework="cupy", transport=transport)
    assert held(earlier) == before
    next(iter(loader))
    eventually(lambda: len(uploads) == 4)  # the receiver now waits for a buffer
    assert held(earlier)[0] == before[0] + 4
    if ending == "closed":
        loader.close()
    else:
        del loader
    eventually(lambda: held(earlier) == before and set(threading.enumerate()) <= threads)
    assert fake_driver.side_streams == side_streams


def test_a_segment_that_cannot_be_pinned_is_staged(client, two_epochs, uploads, monkeypatch):
    monkeypatch.setattr(fake_driver, "cuMemHostRegister", lambda *_: (driver.CUresult.CUDA_ERROR_NOT_SUPPORTED,))
    with client.loader("train", framework="cupy", transport="shm") as loader:
        assert contents(loader) == two_epochs[0]
    assert len(uploads) >= 7


def test_a_full_gpu_is_reported_and_costs_no_batch(client, two_epochs, cupy, monkeypatch):
    with client.loader("train", framework="cupy") as loader:
        batches = iter(loader)
        with (
            monkeypatch.context() as patch,
            pytest.raises(feedline.DeviceError, match=r"upload buffers.*smaller batch"),
        ):
            patch.setattr(fake_driver, "cuMemAlloc", lambda _: (driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY,))
            next(batches)
        assert contents(batches) == two_epochs[0]


def test_without_the_driver_bindings_the_framework_uploads(client, two_epochs, cupy, monkeypatch):
    def missing(ordinal):
        raise errors.DeviceError("cuda-bindings is not installed.")

    monkeypatch.setattr("feedline._transport.selection.cuda_device", missing)
    with client.loader("train", framework="cupy") as loader:
        assert contents(loader) == two_epochs[0]
        assert "because cuda-bindings is not installed" in loader.stats()["upload"]


def test_uploads_follow_the_current_gpu(client, two_epochs, cupy, monkeypatch):
    monkeypatch.setattr(fake_driver, "cuDeviceGet", lambda ordinal: (driver.CUresult.CUDA_SUCCESS, ordinal))
    monkeypatch.setattr(cupy.cuda, "Device", lambda ordinal: contextlib.nullcontext())
    with client.loader("train", framework="cupy") as loader:
        monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: 1)
        assert contents(loader) == two_epochs[0]
        assert loader._fetcher._pool.nearest.connection.uploader.gpu.ordinal == 1


def test_batches_for_the_host_are_not_uploaded(client, uploads):
    with client.loader("train", framework="cupy", device="cpu") as loader:
        assert isinstance(next(iter(loader))[0], np.ndarray)
        assert (loader.stats()["upload"], uploads) == (None, [])


class CuPyIterator(BaseIterator):
    """The PyTorch iterator's paths to a GPU, with a framework that the emulation has."""

    _framework = "cupy"

    def __init__(self, pipeline, service):
        epochs = EpochOptions(-1, "Reader", False, False, LastBatchPolicy.DROP, True)
        super().__init__([pipeline], ["images", "labels"], epochs, service, {})

    def _devices(self, position, device_id, hints):
        return ["cuda:0" if hint else "cpu" for hint in hints]

    def _assemble(self, batches):
        return batches[0]


@pytest.mark.parametrize("remote", [False, True])
def test_an_iterator_leaves_labels_on_the_host(client, data_root, two_epochs, cupy, remote):
    pipeline = recipe(data_root / "train", size=96, name="Reader")
    with cupy.cuda.Stream(), CuPyIterator(pipeline, client if remote else None) as iterator:
        steps = list(iterator)
        for (images, labels), (_, want_images, want_labels) in zip(steps, two_epochs[0][:6], strict=True):
            assert labels.tobytes() == want_labels
            np.testing.assert_allclose(images.get().ravel(), np.frombuffer(want_images, np.float16), atol=0.03)


@pytest.mark.gpu
@host_transports
def test_a_busy_stream_reads_what_was_uploaded(client, two_epochs, transport):
    options = {"framework": "torch", "device": "cuda", "transport": transport}
    with torch.cuda.stream(torch.cuda.Stream()), client.loader("train", **options) as loader:
        copies = []
        for images, _ in loader:
            torch.cuda._sleep(100_000_000)  # so that the stream lags behind the uploads
            copies.append(images.clone())
        assert [to_numpy(copy).tobytes() for copy in copies] == [images for _, images, _ in two_epochs[0]]


@pytest.mark.gpu
def test_a_graph_can_be_captured_beside_uploads(client, two_epochs):
    with client.loader("train", framework="torch", device="cuda", transport="grpc") as loader:
        batches, graph = iter(loader), torch.cuda.CUDAGraph()
        first = next(batches)
        with torch.cuda.graph(graph):
            doubled = first[0] * 2
            eventually(lambda: loader._fetcher._pool.nearest.ready >= 2)
        graph.replay()
        assert torch.equal(doubled, first[0] * 2) and contents([first, *batches]) == two_epochs[0]


@pytest.mark.gpu
def test_batch_to_does_not_lose_a_slot_that_is_reused(client, two_epochs):
    with client.loader("train", framework="torch", transport="shm") as loader:
        torch.cuda._sleep(1_000_000_000)
        assert contents([batch.to("cuda") for batch in loader]) == two_epochs[0]
