"""A control plane on SQLite that is killed, or whose disk fills up."""

import concurrent.futures
import contextlib
import itertools
import resource
import secrets
import sqlite3
import subprocess
from pathlib import Path

import httpx
import pytest

import feedline
from tests.harness.rest import GRAPH, http_for
from tests.harness.service import FEEDLINE, Daemon, Service, contents, eventually
from tests.support import ROOT, recipe


def assert_sound(folder):
    with contextlib.closing(sqlite3.connect(Path(folder) / "registry.sqlite")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        whole = "SELECT id FROM versions JOIN contents ON version = id WHERE (status = 'ready') = (snapshot NOTNULL)"
        assert database.execute(f"SELECT id FROM versions EXCEPT {whole}").fetchall() == []


@pytest.mark.slow
def test_every_answered_registration_survives_kills_amid_writes(own_service):
    own_service.add_worker()
    numbers, answered = itertools.count(), {}

    def register_until_cut_off():
        with http_for(own_service) as http, contextlib.suppress(httpx.TransportError):
            for number in numbers:
                response = http.put(f"/v1/pipelines/p{number}", json=GRAPH, params={"wait": 60 * (number % 2)})
                answered[f"p{number}"] = response.raise_for_status().json()

    for _ in range(4):
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            goal, writers = len(answered) + 12, [pool.submit(register_until_cut_off) for _ in range(4)]
            try:
                eventually(lambda goal=goal: len(answered) >= goal)
            finally:
                own_service.control.kill()
        assert [writer.result() for writer in writers] == [None] * 4
        own_service.start_control(own_service.port)

    client = own_service.client
    # Those that were pending are finished by the same worker, which has come back by itself.
    eventually(lambda: {pipeline["status"] for pipeline in client.pipelines()} == {"ready"})
    assert [worker["address"] for worker in client.workers()] == [own_service.address]
    for name, answer in answered.items():
        found = client.describe(name)
        assert (found["version"], found["graph"], found["samples"]) == (answer["version"], answer["graph"], 53)
    assert_sound(own_service.folder)


class Quota(Service):
    """Its disk counts as full when the control plane may not make its write-ahead log any longer."""

    def leave_room(self, size):
        used = Path(self.folder, "registry.sqlite-wal").stat().st_size
        limit = resource.RLIM_INFINITY if size is None else used + size
        resource.prlimit(self.control.process.pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))


class SmallDisk(Service):
    """Its state is on a file system of 16 MiB, in a mount namespace that lasts as long as it does."""

    _holder = None

    def start_control(self, port=0):
        state = Path(self.folder, "state")
        if not self._holder:
            if subprocess.run("unshare --map-root-user --mount true", shell=True).returncode:
                pytest.skip("needs a user namespace to mount a file system")
            state.mkdir()
            script = f"mount -t tmpfs -o size=16m none {state} && echo mounted && exec sleep infinity"
            self._holder = self.enter_context(Daemon("-c", script, program=["unshare", "-r", "--mount", "sh"]))
            self._holder.wait_for("mounted")
        pid = self._holder.process.pid
        self._filler = Path(f"/proc/{pid}/root{state}/filler")
        program = ["nsenter", f"--target={pid}", "--user", "--mount", "--preserve-credentials", f"--wd={ROOT}"]
        daemon = Daemon("control", "--port", port, "--state-dir", state, program=[*program, *FEEDLINE])
        self.control = self.enter_context(daemon)
        self.url, self.port = daemon.wait_for(r"serving at (\S+:(\d+));").groups()
        self.client = feedline.connect(self.url)

    def leave_room(self, size):
        if size is None:
            return self._filler.unlink()
        with self._filler.open("ab", buffering=0) as filler:
            with pytest.raises(OSError, match="No space left"):
                while True:
                    filler.write(bytes(1 << 20))
            filler.truncate(filler.tell() - size)


def fill_up(service):
    """A log that has just started over has room left inside it, so write until that is gone too."""
    service.leave_room(0)
    with http_for(service) as http:
        for number in itertools.count():
            response = http.put(f"/v1/pipelines/spare{number}", json=GRAPH, params={"wait": 0})
            if not response.is_success:
                return f"spare{number}", response


@pytest.mark.parametrize("kind", [Quota, pytest.param(SmallDisk, marks=pytest.mark.slow)])
def test_a_full_disk_refuses_registrations_and_nothing_else(kind, data_root, two_epochs, monkeypatch):
    with kind(data_root) as service:
        first = service.add_worker()
        before = service.client.register("train", recipe(size=96))
        name, refusal = fill_up(service)
        assert refusal.status_code == 507
        with pytest.raises(feedline.UnavailableError, match=r"registry\.sqlite\) has no room to write.*Make room"):
            service.client.register("train", recipe(size=32))
        assert name not in [pipeline["name"] for pipeline in service.client.pipelines()]
        with pytest.raises(feedline.UnavailableError, match="Until then, refresh=False"):
            service.client.register("train", recipe(size=96))
        assert service.client.register("train", recipe(size=96), refresh=False) == before

        # None of this worker's heartbeats can be stored, and yet trainers find it.
        first.process.terminate()
        service.add_worker()
        eventually(lambda: [worker["address"] for worker in service.client.workers()] == [service.address])
        with service.client.loader("train") as loader:
            assert contents(loader) == two_epochs[0]
        monkeypatch.setenv("FEEDLINE_JOB", "on a full disk")
        with service.client.loader("train", rank=0, world_size=2) as loader:
            assert contents([next(iter(loader))]) == two_epochs[0][:1]
        assert "has no room" in service.control.log and "Traceback" not in service.control.log

        service.leave_room(None)
        assert service.client.register(name, GRAPH)["samples"] == 53
        assert service.client.describe("train") == before


@pytest.mark.slow
def test_a_control_plane_that_is_killed_on_a_full_disk_starts_again(data_root):
    with SmallDisk(data_root) as service:
        service.add_worker()
        before = service.client.register("train", GRAPH)
        fill_up(service)
        service.control.kill()
        service.start_control(service.port)
        assert service.client.describe("train") == before
        eventually(service.client.workers)


@pytest.mark.slow
def test_a_listing_that_does_not_fit_is_kept_until_there_is_room(tmp_path):
    (tmp_path / "many").mkdir()
    for _ in range(20_000):
        (tmp_path / "many" / f"{secrets.token_hex(100)}.jpg").write_bytes(b".")
    with Quota(tmp_path) as service:
        service.add_worker()
        service.leave_room(1 << 20)
        with http_for(service) as http:
            accepted = http.put("/v1/pipelines/many", content=recipe("many").serialize(), params={"wait": 0})
        assert accepted.status_code == 202
        service.worker.wait_for("will keep trying to report the listing of 'many'")
        eventually(lambda: "has no room to write" in service.client.describe("many")["reason"])
        (tmp_path / "many").rename(tmp_path / "moved")  # so a second listing would fail
        service.leave_room(None)
        assert eventually(lambda: service.client.describe("many")["samples"]) == 20_000
        assert_sound(service.folder)
