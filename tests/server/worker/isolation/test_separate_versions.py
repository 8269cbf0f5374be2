"""One version's slow code holds up no other version on its worker."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from feedline._core.deadline import Deadline
from feedline._service.credentials import Credentials
from feedline._service.endpoint import Endpoint
from feedline._transport.selection import open_plain
from feedline.v1 import worker_pb2 as wire
from feedline_server.worker.memory.budget import Budget
from feedline_server.worker.programs import versions
from tests.harness.numbered import numbered, write_arrays
from tests.harness.service import Service, eventually

# Its import goes on until the test lets it end.
SLOW_MODULE = """
import pathlib, time
folder = pathlib.Path(__file__).parent
(folder / "importing").touch()
while not (folder / "go").exists():
    time.sleep(0.02)

def same(x):
    return x
"""


@pytest.mark.slow
def test_a_suspect_batch_is_tried_while_a_registration_imports(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_MODULE)
    write_arrays(tmp_path / "arrays", 8)
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    with Service(tmp_path) as service, ThreadPoolExecutor() as threads:
        worker, client = service.add_worker("cpu", "--allow-package", "slow", env=env), service.client
        request = wire.Open(pipeline="train", version=client.register("train", numbered("arrays"))["version"])
        registration = threads.submit(client.register, "other", numbered("arrays", function="slow:same"))
        try:
            eventually((tmp_path / "importing").exists)
            connection = open_plain(Endpoint(worker.address, None, Credentials()), request, Deadline(60))
            service.callback(connection.close)
            connection.send(fetch=wire.Fetch(count=4, suspicion=wire.SUSPICION_HOST))
            assert connection.next_response(Deadline(60)).HasField("batch") and not registration.done()
        finally:
            (tmp_path / "go").touch()
        assert registration.result()["status"] == "ready"
        assert "could not be tried" not in worker.log


def test_a_version_is_opened_while_the_pool_of_another_stops(monkeypatch):
    stopping, stopped = threading.Event(), threading.Event()

    def load(self, name, version, digest, entry):
        if name == "uploaded":
            entry.pool = SimpleNamespace(start=int, stop=lambda: stopping.set() or stopped.wait())
        return SimpleNamespace(graph=SimpleNamespace(readers=[]))

    def use(name):
        with loaded.using(name, "1"):
            return name

    monkeypatch.setattr(versions.Versions, "_load", load)
    monkeypatch.setattr(versions._Entry, "ends_with_its_loaders", property(lambda entry: bool(entry.pool)))
    loaded = versions.Versions(None, None, False, None, None, Budget(1, ""), None)
    with ThreadPoolExecutor() as threads:
        leaving = threads.submit(use, "uploaded")
        try:
            assert stopping.wait(60)
            assert threads.submit(use, "other").result(60) == "other"
        finally:
            stopped.set()
        leaving.result()
