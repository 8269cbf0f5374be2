"""A trainer captures a CUDA graph while Feedline's threads and finalizers map, allocate, wait and free."""

import contextlib
import gc

import numpy as np
import pytest

from feedline._arrays.cuda_driver import cuda_device
from tests.emulation import fake_driver, streams
from tests.harness.service import eventually
from tests.support import recipe


@pytest.fixture
def gpu_client(gpu_service):
    return gpu_service.client


@pytest.fixture
def cupy(kind):
    import cupy

    return cupy


@contextlib.contextmanager
def capturing(cupy, stream):
    """It raises at its end if anything has broken the capture."""
    stream.begin_capture(mode=cupy.cuda.runtime.streamCaptureModeGlobal)
    try:
        yield
    finally:
        stream.end_capture()


def test_a_wait_for_the_whole_gpu_breaks_a_capture(cupy):
    stream = cupy.cuda.Stream(non_blocking=True)
    with pytest.raises(RuntimeError, match="Invalidated"), capturing(cupy, stream), pytest.raises(RuntimeError):
        cupy.cuda.Device().synchronize()


@pytest.mark.parametrize("transport", ["cuda", "shm", "grpc"])
def test_a_loader_opens_and_prefetches_and_another_is_dropped(cupy, gpu_client, transport):
    options = {"framework": "cupy", "transport": transport, "zero_copy": True}
    gc.collect()
    gpu, stream = cuda_device(0), cupy.cuda.Stream(non_blocking=True)
    before = gpu.allocated
    with stream, gpu_client.loader("train", **options) as loader:
        dropped = gpu_client.loader("train", **options)
        view = next(iter(dropped))[0]
        next(iter(loader))
        with capturing(cupy, stream):
            eventually(lambda: loader._fetcher._pool.nearest.ready >= 2)
            del dropped, view
            gc.collect()
    eventually(lambda: gpu.allocated <= before)


def test_a_pipeline_in_the_process_prefetches_and_is_dropped(cupy, data_root):
    pipeline = recipe(data_root / "train")
    batch = pipeline.run()
    with capturing(cupy, cupy.cuda.Stream(non_blocking=True)):
        for _ in range(6):
            batch = pipeline.run()
        del pipeline, batch
        gc.collect()


@pytest.mark.parametrize("kind", ["emulated"], indirect=True)
@pytest.mark.parametrize("zero_copy", [None, True])
def test_memory_is_unmapped_only_when_the_trainers_stream_has_read_it(cupy, gpu_client, zero_copy):
    with gpu_client.loader("train", transport="cuda") as loader:
        want = next(iter(loader))[0]
    gpu = cuda_device(0)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        copy, loader = (
            cupy.empty(want.size, want.dtype),
            gpu_client.loader("train", framework="cupy", zero_copy=zero_copy),
        )
        images = next(iter(loader))[0]
        streams.copy_later(copy.data.ptr, images.data.ptr, want.nbytes, stream.ptr)
        del loader, images
        eventually(lambda: gc.collect() is not None and not gpu.allocated)
        np.testing.assert_array_equal(copy.get(), want.ravel())


@pytest.mark.parametrize("kind", ["emulated"], indirect=True)
def test_a_wait_that_fails_leaks_no_mapping(cupy, gpu_client, monkeypatch):
    with gpu_client.loader("train", framework="cupy", zero_copy=True) as loader:
        view = next(iter(loader))[0]
    cupy.cuda.Device().synchronize()  # the copy of the labels, which a failed wait cannot protect
    monkeypatch.setattr(fake_driver, "cuEventCreate", lambda _: (fake_driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY,))
    assert cuda_device(0).allocated
    del view
    eventually(lambda: not cuda_device(0).allocated)
