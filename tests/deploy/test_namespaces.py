"""Workers and trainers in mount, IPC and PID namespaces of their own, which share at most the socket folder."""

import contextlib
import json
import os
import signal

import pytest

from tests.deploy.containers import CACHE, Container, run
from tests.harness.locked import FILES, GRAPH
from tests.harness.service import Service, eventually

pytestmark = pytest.mark.deploy

SOCKETS = "/run/feedline"
TRAINER = """
import json, logging, os, sys
import feedline

logging.basicConfig(level="INFO", format="%(levelname)s %(message)s")
with feedline.connect(sys.argv[1]).loader("files") as loader:
    rows = [row.tobytes().decode() for batch in loader for row in batch[0]]
    spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "ipc", "pid")]
    print("RESULT", json.dumps({"rows": rows, "pid": os.getpid(), "namespaces": spaces} | loader.stats()))
"""


class Machine(contextlib.ExitStack):
    """A control plane outside any container, and workers in containers with one socket folder."""

    def __init__(self, image, cache, folder):
        super().__init__()
        self._image, self._cache = image, cache
        self._data = image.new_volume(folder / "data", "/data")
        for number, content in enumerate(FILES):
            (self._data / f"{number}.jpg").write_bytes(content)
        self.sockets = image.new_volume(folder / "sockets", SOCKETS)
        self.service = self.enter_context(Service(None))

    def start_worker(self):
        command = ["feedline", "worker", "--control", self.service.url, "--data-root", "/data", "--socket-dir", SOCKETS]
        mounts = [(self._cache, CACHE, True), (self._data, "/data", False), (self.sockets, SOCKETS, True)]
        return self.enter_context(Container(self._image, command, mounts=mounts))

    def train(self, *mounts, user=None):
        """Returns the trainer's figures, and the lines that Feedline logged."""
        said = run(self._image, ["python", "-c", TRAINER, self.service.url], mounts=mounts, user=user)
        lines = said.splitlines()
        (result,) = [json.loads(line.removeprefix("RESULT")) for line in lines if line.startswith("RESULT")]
        assert result["rows"] == [content.decode() for content in FILES]
        return result, [line for line in lines if "comes from" in line]


@pytest.fixture(scope="module")
def machine(cpu_image, kernel_cache, tmp_path_factory):
    with Machine(cpu_image, kernel_cache, tmp_path_factory.mktemp("machine")) as running:
        running.workers = [running.start_worker() for _ in range(2)]
        eventually(lambda: len(running.service.client.workers()) == 2)
        running.service.client.register("files", GRAPH)
        yield running


@pytest.mark.parametrize("user", [None, 20002], ids=["the same user", "another user"])
def test_the_socket_folder_is_all_that_shm_needs(machine, user):
    result, log = machine.train((machine.sockets, SOCKETS, False), user=user)
    assert result["transport"] == "shm"
    assert log and all(line.startswith("INFO") and "over shm" in line for line in log)
    assert result["pid"] == 1
    for worker in machine.workers:
        theirs = {os.readlink(f"/proc/{worker.first_process.pid}/ns/{kind}") for kind in ("mnt", "ipc", "pid")}
        assert not theirs & set(result["namespaces"])


def test_without_the_folder_it_is_tcp_and_one_warning_says_what_to_mount(machine):
    result, log = machine.train()
    assert result["transport"] == "tcp"
    (warning,) = [line for line in log if line.startswith("WARNING")]
    for text in (warning, result["transport_reason"]):
        assert "Not shm: the worker is on this machine" in text
        assert f"mount its --socket-dir in the trainer's container, at the same path ({SOCKETS})" in text


def test_a_worker_on_another_machine_is_no_cause_for_a_warning(machine, tmp_path):
    (tmp_path / "boot_id").write_text("0b0e5f0c-7c57-4d0e-9d56-0d7f0a4c1e11\n")
    result, log = machine.train((tmp_path / "boot_id", "/proc/sys/kernel/random/boot_id", False))
    assert result["transport"] == "tcp"
    assert log and all(line.startswith("INFO") and "another host" in line for line in log)


def test_a_folder_that_the_trainer_may_not_enter_is_named(machine):
    machine.sockets.chmod(0o600)
    try:
        result, log = machine.train((machine.sockets, SOCKETS, False), user=20002)
    finally:
        machine.sockets.chmod(0o755)
    assert result["transport"] == "tcp"
    assert log[0].startswith("WARNING") and f"let that user enter {SOCKETS}" in log[0] and "user 20002" in log[0]


def test_workers_that_are_each_pid_1_come_and_go_without_touching_the_others_sockets(machine):
    before = set(machine.sockets.iterdir())
    assert len(before) == 2
    killed = machine.start_worker()
    killed.wait_for("joined the control plane")
    killed.stop(signal.SIGKILL)
    (stale,) = set(machine.sockets.iterdir()) - before

    stopped = machine.start_worker()
    stopped.wait_for("joined the control plane")
    assert len(set(machine.sockets.iterdir())) == 4
    assert stopped.stop() == 0
    assert set(machine.sockets.iterdir()) == before | {stale}
    assert machine.train((machine.sockets, SOCKETS, False))[0]["transport"] == "shm"


def test_a_container_ignores_no_signal_that_its_starter_does(cpu_image):
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        said = run(cpu_image, ["grep", "SigIgn", "/proc/self/status"])
    finally:
        signal.signal(signal.SIGINT, handler)
    assert int(said.split()[1], 16) == 0
