"""Batches that are received in a helper process."""

import gc
import itertools
import os
import re
import signal
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

import feedline
from tests.emulation import emulated_gpu
from tests.harness.processes import command_of, has_ended
from tests.harness.service import contents, eventually
from tests.support import ROOT, recipe

# Its forked child outlives it, with copies of all its descriptors.
TRAINER = """
import os, signal, sys, time, feedline
print("started", file=sys.stderr)
signal.signal(signal.SIGINT, lambda *_: None)
batches = iter(feedline.connect(sys.argv[1]).loader("train", transport="grpc", helper=True))
next(batches)
if (child := os.fork()) == 0:
    time.sleep(100)
    os._exit(0)
print(child, flush=True)
input()
print(len(list(batches)), flush=True)
input()
"""


def is_unreaped(child):
    return has_ended(child) and child.is_running()


def helpers(parent=None):
    children = psutil.Process(parent).children()
    return [child for child in children if "helper_main" in command_of(child) or is_unreaped(child)]


@pytest.fixture(autouse=True)
def _nothing_is_left(service):
    gc.collect()
    eventually(lambda: not helpers())
    threads = set(threading.enumerate())
    yield
    eventually(lambda: not helpers() and set(threading.enumerate()) <= threads)


@pytest.mark.parametrize(
    "transport", ["grpc", pytest.param("tcp", marks=pytest.mark.slow), pytest.param("shm", marks=pytest.mark.slow)]
)
def test_batches_stay_intact_and_slots_are_used_again(client, two_epochs, transport):
    with client.loader("train", transport=transport, helper=True, timeout=20) as loader:
        kept = list(loader)
        for epoch in (1, 0) * 8:
            loader.set_epoch(epoch)
            assert contents(itertools.islice(loader, 3)) == two_epochs[epoch][:3]
        (helper,) = helpers()
        assert (
            (transport != "shm")
            <= sum("memfd:feedline" in area.path for area in helper.memory_maps(grouped=False))
            <= 12
        )
        assert loader.stats()["receiver"] == "a helper process" and loader.stats()["transfer_seconds"] > 0
    assert contents(kept) == two_epochs[0]


def test_only_large_grpc_batches_get_one_unasked(client):
    def receiver(**options):
        with client.loader("train", **options) as loader:
            return loader.stats()["receiver"], len(helpers())

    assert receiver(transport="grpc", batch_size=80) == ("a helper process", 1)
    for options in (
        {"transport": "grpc", "batch_size": 70},
        {"batch_size": 80},
        {"transport": "tcp"},
        {"transport": "grpc", "helper": False},
    ):
        assert receiver(**{"batch_size": 80} | options) == ("this process", 0)


@pytest.mark.parametrize("helper", [True, False])
def test_stripes_over_four_connections(client, monkeypatch, helper, tmp_path):
    many_cores = "import os; os.sched_getaffinity = lambda _: range(8)"
    (tmp_path / "sitecustomize.py").write_text(many_cores)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    client.register("large", recipe(size=331, batch_size=27))
    with client.loader("large") as shared, client.loader("large", transport="grpc", helper=helper) as streamed:
        assert contents(shared) == contents(streamed)
        assert not helper or len(helpers()[0].net_connections("tcp")) == 5


def test_a_killed_helper_is_replaced_and_costs_no_batch(client, two_epochs, caplog):
    with client.loader("train", transport="grpc", helper=True) as loader:
        batches = iter(loader)
        held = [next(batches), next(batches)]
        helpers()[0].kill()
        rest = contents(batches)
        assert [contents(held) + rest, contents(loader)] == two_epochs
    assert "killed by signal 9" in caplog.text


def test_uploads_come_from_its_slots(client, two_epochs):
    with emulated_gpu():
        with client.loader("train", transport="grpc", helper=True, framework="cupy") as loader:
            kept = list(loader)
            assert contents(loader) == two_epochs[1]
            assert loader.stats()["upload"] == "ahead of the trainer"
        assert contents(kept) == two_epochs[0]


def test_a_dropped_loader_ends_its_helper_and_sockets(client):
    before = psutil.Process().num_fds()
    next(iter(client.loader("train", transport="grpc", helper=True)))
    eventually(lambda: not helpers() and psutil.Process().num_fds() <= before + 2)  # gRPC keeps its poller


def ends_before_it_is_told_anything(patch):
    def start(*_):
        (process := subprocess.Popen(["/bin/false"])).wait()
        return process

    patch.setattr("feedline._transport.helper_link._start", start)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda patch: patch.setattr("feedline._transport.memfd._libc", object()), "no memfd"),
        (lambda patch: patch.setattr(sys, "frozen", True, raising=False), "no Python interpreter"),
        (lambda patch: patch.setattr(sys, "executable", "/missing/python"), "did not start.*/missing/python"),
        (lambda patch: patch.setattr(sys, "executable", "/bin/false"), "ended with status 1"),
        (ends_before_it_is_told_anything, "ended with status 1"),
    ],
)
def test_where_none_can_start_the_trainer_receives(client, monkeypatch, damage, words):
    damage(monkeypatch)
    with (
        client.loader("train", transport="grpc", batch_size=80) as loader,
        client.loader("train", batch_size=80) as shm,
    ):
        assert contents(loader) == contents(shm)
        assert re.match(f"this process, because .*{words}", loader.stats()["receiver"])
    with pytest.raises(feedline.TransportError, match=f"helper=True does not work here: .*{words}"):
        client.loader("train", helper=True)


def test_it_ignores_ctrl_c_and_dies_with_a_killed_trainer(service, tmp_path):
    (script := tmp_path / "train.py").write_text(TRAINER)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, script, service.url], text=True, **pipes) as trainer:
        child = psutil.Process(int(trainer.stdout.readline()))
        try:
            (helper,) = helpers(trainer.pid)
            helper.send_signal(signal.SIGINT)
            print(file=trainer.stdin, flush=True)
            assert trainer.stdout.readline() == "6\n" and helpers(trainer.pid) == [helper]
            trainer.kill()
            eventually(lambda: has_ended(helper))
        finally:
            trainer.kill()
            child.kill()
        assert trainer.stderr.read().count("started") == 1


@pytest.mark.slow
def test_the_example_that_saves_bandwidth(client):
    page = (ROOT / "docs/guides/throughput.md").read_text().partition("## Network bandwidth")[2]
    names = {"client": client}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    client.register("as-floats", recipe(size=224, batch_size=256))
    with client.loader("as-floats") as loader:
        (batch,) = loader
    assert batch[0].nbytes == 2 * names["pixels"].nbytes
    np.testing.assert_allclose(names["images"].numpy(), batch[0], atol=0.002)
