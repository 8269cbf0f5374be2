"""A GPU that cannot compile, or that computes wrongly, is not used."""

import logging

import pytest

from feedline_server.engine import self_test
from feedline_server.graph.kernel import Kernel
from tests.emulation import environment, installed
from tests.harness.service import Daemon, contents, eventually
from tests.support import recipe

# CUDA 13 has dropped the V100.
V100 = {"EMULATED_GPU_ARCHITECTURE": "sm_70"}


def worker(service, device):
    options = "--control", service.url, "--data-root", service.data_root, "--socket-dir", service.folder
    return Daemon("worker", *options, "--device", device, env=V100 | environment())


def test_auto_takes_the_cpu_and_says_why(own_service, two_epochs):
    with worker(own_service, "auto") as daemon:
        daemon.wait_for("worker at")
        (joined,) = eventually(own_service.client.workers)
        assert joined["device"] == "cpu"
        assert "failed its self-test" in joined["device_reason"] and "NVRTC" in joined["device_reason"]
        own_service.client.register("train", recipe(size=96))
        with own_service.client.loader("train") as loader:
            assert contents(loader) == two_epochs[0]


def test_gpu_exits_without_joining(own_service):
    with worker(own_service, "gpu") as daemon:
        assert daemon.process.wait() == 1
        assert "failed its self-test" in daemon.log and "Traceback" not in daemon.log
    assert own_service.client.workers() == []


@pytest.fixture
def cupy(monkeypatch):
    monkeypatch.setattr(self_test, "_passed", set())
    monkeypatch.setenv("EMULATED_GPU_UNCHECKED", "1")
    with installed() as module:
        yield module


def without_headers(cupy, patch):
    def compile(_):
        raise RuntimeError("Failed to find CUDA headers.")

    patch.setattr(cupy.RawKernel, "compile", compile)


def editing(sound, wrong):
    def edit(_, patch, source=Kernel.source):
        patch.setattr(Kernel, "source", lambda kernel: source(kernel).replace(sound, wrong))

    return edit


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (without_headers, "Failed to find CUDA headers"),
        (lambda cupy, patch: patch.setattr(cupy.RawKernel, "__call__", lambda *_: None), "differs from the CPU's"),
        (editing("116130 * blue", "116000 * blue"), "image_random_crop' differs from the CPU's by 1"),
        (editing("tone.gain + shift", "tone.gain * 1.02f + shift"), "crop_mirror_normalize' differs from the CPU's"),
    ],
)
def test_a_pipeline_in_the_process_takes_the_cpu_and_warns(
    cupy, monkeypatch, caplog, data_root, two_epochs, damage, words
):
    damage(cupy, monkeypatch)
    with caplog.at_level(logging.WARNING):
        images, _ = recipe(data_root / "train", size=96).run()
    assert images.as_tensor().tobytes() == two_epochs[0][0][1]
    assert "failed its self-test" in caplog.text and words in caplog.text


def test_a_sound_gpu_is_tested_once_and_keeps_nothing(cupy, caplog):
    with caplog.at_level(logging.INFO):
        gpus = [self_test.choose_gpu("auto", 0)[0] for _ in range(2)]
    assert all(gpus) and caplog.text.count("testing GPU 0") == 1
    eventually(lambda: not gpus[0].driver.allocated)
