"""The checks, in their order. One that fails does not stop those that can still run."""

import importlib.metadata
import os
import platform
import re
from collections.abc import Iterator

import numpy as np

import feedline
from feedline import FeedlineError
from feedline_server.cli.doctor.finding import Finding
from feedline_server.cli.doctor.kernels import check_kernels
from feedline_server.cli.trial import endless, private_service, rate_of
from feedline_server.engine.device import Gpu
from feedline_server.engine.machine import usable_cores
from feedline_server.recipe import PHOTOS, photo_files, recipe

_PACKAGES = (
    "numpy|numba|grpcio|protobuf|pillow|simplejpeg|imagecodecs|tifffile|"
    "cupy.*|cuda-bindings|.*nvrtc.*|torch|jax|tensorflow(-cpu)?"
)
_PIPELINE = "doctor"


def examine(device: str, seconds: float, batch_size: int | None) -> Iterator[Finding]:
    yield _versions()
    yield (gpu := _gpu(device))
    if has_gpu := gpu.status == "ok":
        yield from check_kernels()
    else:
        yield Finding("kernels", "skipped", "they need a GPU.")
    try:
        with private_service(PHOTOS, device if has_gpu else "cpu") as client:
            (worker,) = client.workers()
            on_gpu = worker["device"] == "gpu"
            where = worker["device_reason"] if has_gpu else "the CPU"
            yield Finding("worker", "ok" if on_gpu == has_gpu else "failed", f"computes on {where}")
            client.register(_PIPELINE, recipe(batch_size or (256 if on_gpu else 64), on_photos=True))
            yield from _transports(client, on_gpu)
            yield _rate(client, on_gpu, seconds)
    except (FeedlineError, OSError) as error:
        yield Finding("service", "failed", str(error))


def _versions() -> Finding:
    installed = {(each.name or "").lower(): each.version for each in importlib.metadata.distributions()}
    versions = {"feedline": feedline.__version__, "python": platform.python_version()}
    versions |= {name: version for name, version in sorted(installed.items()) if re.fullmatch(_PACKAGES, name)}
    detail = ", ".join(f"{name} {version}" for name, version in versions.items())
    system, cores = platform.platform(), usable_cores()
    values = {"versions": versions, "system": system, "cores": cores}
    return Finding("versions", "ok", f"{detail}; {cores} cores, {system}", values)


def _gpu(device: str) -> Finding:
    if device == "cpu":
        return Finding("gpu", "skipped", "the CPU was asked for.")
    try:
        gpu = Gpu(0)
        count, cuda = gpu.driver.device_count(), gpu.driver.version()
    except FeedlineError as error:
        if device == "gpu":
            return Finding("gpu", "failed", str(error))
        if os.path.exists("/dev/nvidiactl"):
            return Finding("gpu", "warning", f"NVIDIA's driver is loaded, but no GPU can be used: {error}")
        return Finding("gpu", "skipped", "this machine has no NVIDIA GPU.")
    detail = f"{gpu.name}, {gpu.memory / 2**30:.0f} GiB, driver for CUDA {cuda}"
    values = {"model": gpu.name, "uuid": gpu.driver.uuid, "memory": gpu.memory, "cuda": cuda, "count": count}
    return Finding("gpu", "ok", detail + f"; the first of {count}" * (count > 1), values)


def _transports(client: feedline.Client, on_gpu: bool) -> Iterator[Finding]:
    """All must give the bytes that the first one does."""
    first: tuple[str, bytes] | None = None
    for transport in ("cuda", "shm", "tcp", "grpc"):
        name = f"transport {transport}"
        if transport == "cuda" and not on_gpu:
            yield Finding(name, "skipped", "it needs a worker on a GPU.")
            continue
        try:
            with client.loader(_PIPELINE, rank=0, world_size=1, transport=transport) as loader:
                batch, receiver = next(iter(loader)), loader.stats()["receiver"]
        except FeedlineError as error:
            yield Finding(name, "failed", str(error))
            continue
        images, labels = batch
        first = first or (transport, images.tobytes())
        if not np.array_equal(labels.ravel(), batch.indices % len(photo_files())):
            yield Finding(name, "failed", "a batch arrived with the wrong labels.")
        elif images.tobytes() != first[1]:
            yield Finding(name, "failed", f"a batch differs from the same one over {first[0]}.")
        else:
            yield Finding(name, "ok", f"a batch of {images.nbytes / 1e6:,.1f} MB was received by {receiver}")


def _rate(client: feedline.Client, on_gpu: bool, seconds: float) -> Finding:
    with client.loader(_PIPELINE, rank=0, world_size=1, framework="cupy" if on_gpu else "numpy") as loader:
        rate, transport = rate_of(endless(loader), seconds), loader.transport
    detail = f"{rate:,.0f} images/s over {transport}, for the ResNet-50 recipe on the shipped photographs"
    return Finding("rate", "ok", detail, {"images_per_second": rate, "transport": transport})
