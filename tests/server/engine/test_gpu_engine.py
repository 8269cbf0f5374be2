"""What the engine must not wait for on a GPU, and what it must. The emulation shows both without a clock."""

import concurrent.futures
import ctypes
import gc
import io
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver
from PIL import Image

import feedline
from feedline import fn
from feedline._arrays.cuda_driver import CudaDevice
from feedline_server.engine.device import Gpu
from feedline_server.graph.kernel import Kernel
from feedline_server.ops.decoders import on_gpu
from feedline_server.recipe import PHOTOS
from tests.emulation import captures, emulated_gpu, fake_driver, memory, streams
from tests.harness.service import eventually


@pytest.fixture(autouse=True)
def cupy():
    with emulated_gpu() as module:
        yield module


def test_a_compilation_holds_up_only_those_who_need_its_kernel(cupy, tmp_path, monkeypatch):
    def launch(name):
        stream = gpu.stream()
        stream.launch(Kernel.of(file, name), (1,), 1, [])
        stream.wait()

    def compile(kernel):
        compiled.append(name := kernel.key[1])
        assert name != "slow" or finished.wait(60)
        return SimpleNamespace(run=lambda *_: None)

    (file := tmp_path / "kernels.cu").touch()
    gpu, compiled, finished = Gpu(0), [], threading.Event()
    monkeypatch.setattr(cupy.RawKernel, "compile", compile)
    monkeypatch.setattr(cupy.RawKernel, "__call__", lambda *_: None)
    launch("old")
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        waiting = [pool.submit(launch, "slow") for _ in range(2)]
        eventually(lambda: "slow" in compiled)
        launch("old")
        launch("new")
        assert not any(each.done() for each in waiting)
        finished.set()
    assert [each.result() for each in waiting] == [None, None] and compiled == ["old", "slow", "new"]


def counting():
    """Its batches hold 0, 1, 2 and so on."""
    numbers = iter(range(1000))
    pipeline = feedline.Pipeline(1)
    pipeline.set_outputs(fn.external_source(lambda: np.full((1, 64), next(numbers), np.uint8)).gpu() + np.uint8(0))
    return pipeline


def test_in_process_batches_do_not_wait_for_the_trainers_kernels(cupy):
    gc.collect()
    pipeline, waiters = counting(), set()
    kept = [pipeline.run() for _ in range(10)]  # by now the arenas have their size
    streams.default.pending.append(lambda: waiters.add(threading.get_ident()))
    kept += [pipeline.run() for _ in range(10)]
    # An earlier test's memory may still be being freed, on threads that `threading` does not list.
    assert waiters.isdisjoint(thread.ident for thread in threading.enumerate())


def test_a_dropped_batch_is_used_again_but_not_while_the_trainer_reads_it():
    pipeline, read, addresses = counting(), [], set()
    before = set(memory.on_device)
    for _ in range(40):
        batch = pipeline.run()[0].as_tensor()
        addresses.add(address := batch.data.ptr)
        streams.default.pending.append(lambda address=address: read.append(ctypes.string_at(address, 1)[0]))
    del pipeline, batch
    eventually(lambda: gc.collect() is not None and memory.on_device.keys() <= before)
    assert read == list(range(40)) and len(addresses) < 12


def jpeg(progressive):
    Image.open(PHOTOS / "chelsea.jpg").resize((40, 30)).save(file := io.BytesIO(), "JPEG", progressive=progressive)
    return np.frombuffer(file.getvalue(), np.uint8)


@pytest.mark.parametrize("fails", [False, True])
def test_later_batches_are_launched_while_the_cpu_decodes_a_progressive_file(cupy, monkeypatch, fails):
    def decode_on_cpu(*arguments, decode=on_gpu.decode_on_cpu):
        assert decoded.wait(60)
        decode(*arguments)

    def launch(kernel, *arguments, call=cupy.RawKernel.__call__):
        if fails and decoded.is_set():
            raise RuntimeError("cudaErrorLaunchOutOfResources")
        launched.append(kernel.key[1])
        call(kernel, *arguments)

    decoded, launched = threading.Event(), []
    monkeypatch.setattr(on_gpu, "decode_on_cpu", decode_on_cpu)
    monkeypatch.setattr(cupy.RawKernel, "__call__", launch)
    pipeline = feedline.Pipeline(2)
    pipeline.set_outputs(fn.flip(fn.decoders.image(fn.external_source(name="files"), device="mixed")))
    batches = [[jpeg(False), jpeg(True)], [jpeg(False)]]
    for files in batches:
        pipeline.feed_input("files", files)
    try:
        # Both batches' decoders, and the second one's flip.
        eventually(lambda: "map_images" in launched)
        assert launched.count("write_pixels") == 2 and launched.index("map_images") == len(launched) - 1
    finally:
        decoded.set()
    if fails:
        with pytest.raises(feedline.DeviceError, match="OutOfResources"):
            pipeline.run()
    for files in batches[fails:]:
        for image, file in zip(pipeline.run()[0], files, strict=True):
            np.testing.assert_array_equal(image, np.asarray(Image.open(io.BytesIO(file)))[:, ::-1])


def test_a_mig_instance_has_its_own_uuid_under_cuda_12(monkeypatch):
    card, instance = CudaDevice(0).uuid, SimpleNamespace(bytes=bytes(range(16)))
    monkeypatch.setattr(fake_driver, "cuDeviceGetUuid_v2", lambda _: (driver.CUresult.CUDA_SUCCESS, instance), False)
    assert card != CudaDevice(0).uuid == "GPU-00010203-0405-0607-0809-0a0b0c0d0e0f"


@pytest.mark.parametrize("begins", ["before", "just as the event is recorded"])
def test_a_wait_from_another_thread_lets_a_capture_end_first(cupy, monkeypatch, begins):
    def record(event, handle, original=fake_driver.cuEventRecord):
        if begins != "before" and not ended and handle == stream.ptr:
            stream.begin_capture(0)
        return original(event, handle)

    stream, ended, done = cupy.cuda.Stream(), [], []
    stream.pending.append(lambda: done.append(True))
    monkeypatch.setattr(fake_driver, "cuEventRecord", record)
    monkeypatch.setattr(
        "feedline._arrays.cuda_driver.time", SimpleNamespace(sleep=lambda _: ended.append(stream.end_capture()))
    )
    monkeypatch.setattr(captures, "valid", {})
    if begins == "before":
        stream.begin_capture(0)
    assert CudaDevice(0).fence_from_aside(stream.ptr)(True) and ended and done
