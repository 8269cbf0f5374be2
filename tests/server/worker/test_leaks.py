"""Whatever trainers do, the worker gets its memory, threads and descriptors back."""

import os
import subprocess
import sys

import pytest

from tests.emulation import environment
from tests.harness.service import eventually
from tests.harness.usage import gpu_memory_falls_to
from tests.support import recipe

COUNTS = [40, pytest.param(1000, marks=[pytest.mark.slow, pytest.mark.timeout(1200)])]

# Forking from one warm process makes a thousand trainers affordable. Each dies at a different point.
KILLED_TRAINERS = """
import os, signal, sys, feedline
for number in range(int(sys.argv[2])):
    if (child := os.fork()) == 0:
        client = feedline.connect(sys.argv[1], timeout=300)  # the first batch may wait for the compiler
        loader = client.loader("train", transport=sys.argv[3:][number % len(sys.argv[3:])])
        held = [batch for _, batch in zip(range(number % 5), loader)]
        os.kill(os.getpid(), signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
"""


def killed_trainers(service, count, transports=("shm", "tcp", "grpc"), env=None):
    command = [sys.executable, "-c", KILLED_TRAINERS, service.url, str(count), *transports]
    subprocess.run(command, check=True, env=os.environ | (env or {}))


def abandoned_iterators(service, count):
    with service.client.loader("train") as loader:
        for _ in range(count):
            next(iter(loader))


def abandoned_loaders(service, count):
    for number in range(count):
        next(iter(service.client.loader("train", transport=["shm", "tcp", "grpc"][number % 3])))


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("misuse", [killed_trainers, abandoned_iterators, abandoned_loaders])
def test_the_worker_stays_flat(own_service, misuse, count):
    def usage_after(times):
        misuse(own_service, times)
        eventually(lambda: worker.usage()["segments"] == 0)
        own_service.wait_until_idle()
        return worker.usage()

    worker = own_service.add_worker(fresh=True)
    own_service.client.register("train", recipe(size=224))  # 2.4 MB a batch, so that one lost in ten would show
    before, after = usage_after(30), usage_after(count)
    print(misuse.__name__, count, before, after)
    assert after["megabytes"] - before["megabytes"] <= 30
    # Pools start their threads on demand, and a heartbeat may be under way.
    assert after["threads"] - before["threads"] <= 6
    assert after["descriptors"] - before["descriptors"] <= 2
    assert "Traceback" not in worker.log


@pytest.mark.parametrize("kind", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_gpu_worker_gets_its_gpu_memory_back_from_killed_trainers(own_service, kind):
    own_service.add_worker(kind)
    own_service.client.register("train", recipe())
    killed_trainers(own_service, 15, ("cuda", "shm", "tcp", "grpc"), environment() if kind == "emulated" else {})
    gpu_memory_falls_to(own_service, 0, batches=4)
