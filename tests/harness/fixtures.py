import contextlib

import pytest

from feedline._core import timing
from tests.emulation import emulated_gpu
from tests.harness.service import Service, contents
from tests.support import recipe


@pytest.fixture(scope="session")
def service(data_root):
    """A control plane and a CPU worker that tests share, with the recipe registered as "train".

    They are started as a user starts them. Most other daemons are forks.
    """
    with Service(data_root, fresh=True) as running:
        running.add_worker()
        running.client.register("train", recipe(size=96))
        yield running


@pytest.fixture
def client(service):
    return service.client


@pytest.fixture(scope="session")
def two_epochs(service):
    with service.client.loader("train", zero_copy=False) as loader:
        return [contents(loader), contents(loader)]


@pytest.fixture(scope="module", params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def kind(request):
    """The GPU that this process and `gpu_service` have."""
    with emulated_gpu() if request.param == "emulated" else contextlib.nullcontext():
        yield request.param


@pytest.fixture(scope="module")
def gpu_service(kind, data_root):
    with Service(data_root) as running:
        running.add_worker(kind)
        running.client.register("train", recipe(size=96))
        yield running


@pytest.fixture
def own_service(data_root):
    """A control plane without a worker, which the test may break."""
    with Service(data_root) as running:
        yield running


@pytest.fixture
def short_waits(monkeypatch):
    """Loaders find new workers and give up on silent ones sooner. Some test must keep each default."""
    waits = {"LATE_BATCH": 1, "PING_INTERVAL": 0.5, "PING_TIMEOUT": 3, "RETRY_WORKER": 2, "WORKER_LIST_INTERVAL": 0.5}
    for name, seconds in waits.items():
        monkeypatch.setattr(timing, name, seconds)


@pytest.fixture(scope="session")
def postgres():
    from tests.harness.postgres import Postgres

    with Postgres() as running:
        yield running
