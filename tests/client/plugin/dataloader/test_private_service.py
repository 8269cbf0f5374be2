"""The service that a trainer starts for itself, seen from outside."""

import concurrent.futures
import contextlib
import gc
import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import feedline
from feedline._core.deadline import Deadline
from feedline._service.endpoint import Endpoint
from feedline._transport.selection import open_plain
from feedline.plugin._dataloader.private_service import private_service
from feedline.plugin.pytorch import DataLoader
from feedline.v1 import worker_pb2 as wire
from tests.client.plugin.dataloader.samples import Draws
from tests.client.plugin.launching import trainer_environment
from tests.harness.processes import command_of, has_ended
from tests.harness.service import eventually
from tests.server.user_code.programs import Labels, write_labels

# Each would break a service, or a client, that took it.
MEANT_FOR_OTHERS = {"FEEDLINE_TOKEN": "other", "FEEDLINE_CA_CERT": "/missing", "FEEDLINE_MEMORY": "1"}


def test_it_outlasts_ctrl_c_a_fork_and_its_worker_and_ends_with_a_killed_trainer(tmp_path_factory):
    temporary = tmp_path_factory.mktemp("t", numbered=False)
    with contextlib.ExitStack() as stack:
        trainer = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("script.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stack.enter_context((errors := temporary / "errors").open("w")),
            env=trainer_environment() | MEANT_FOR_OTHERS | {"TMPDIR": str(temporary)},
            text=True,
            start_new_session=True,
        )
        stack.enter_context(trainer)
        stack.callback(os.killpg, trainer.pid, signal.SIGKILL)
        facts = json.loads(trainer.stdout.readline() or pytest.fail(errors.read_text()))
        service = psutil.Process(facts["service"])
        (worker,), (folder,) = service.children(), temporary.glob("feedline-*")
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700 and facts["url"].startswith("http://127.0.0.1:")
        assert not any(facts["token"] in command_of(one) for one in [service, *service.children(True)])

        os.killpg(trainer.pid, signal.SIGINT)
        started = service.children(True)
        worker.kill()
        print(file=trainer.stdin, flush=True)
        disturbed, calm = json.loads(trainer.stdout.readline() or pytest.fail(errors.read_text()))
        assert disturbed == calm and len(calm) == 20

        started += [service, *service.children(True)]
        trainer.kill()
        eventually(lambda: all(map(has_ended, started)))
        assert not folder.exists() and not has_ended(psutil.Process(facts["fork"]))
    said = set(errors.read_text().splitlines())
    assert {line for line in said if not line.startswith(("the last worker is lost", "the worker at"))} == {
        "the last sample"
    }


def test_it_keeps_only_the_versions_that_are_in_use():
    loader = DataLoader(dataset := Draws(5), 5)
    for length in (5, 6, 7):
        dataset.length = length
        list(loader)
    names = {pipeline["name"] for pipeline in private_service().started().client.pipelines()}
    assert "Draws-7" in names and "Draws-5" not in names


def test_one_thread_deletes_no_version_that_another_has_just_been_given(monkeypatch):
    DataLoader(Draws(8), 8)
    gc.collect()
    client = private_service().started().client
    register, others = client.register, []

    def overtaken(name, pipeline):
        description = register(name, pipeline)
        if name == "Draws-8":
            others.append(threads.submit(DataLoader, Draws(9), 9))
            concurrent.futures.wait(others, 2)  # it has to wait for this one
        return description

    monkeypatch.setattr(client, "register", overtaken)
    with concurrent.futures.ThreadPoolExecutor() as threads, DataLoader(Draws(8), 8) as loader:
        assert len(list(others[0].result())) == len(list(loader)) == 1


def test_a_second_loader_reads_an_edited_file_while_the_first_is_open(tmp_path):
    dataset = Labels(write_labels(tmp_path / "labels", 1), keeps=True)
    with DataLoader(dataset, 4, num_workers=1) as first:
        assert next(iter(first))[1] == 1
        write_labels(tmp_path / "labels", 77)
        with DataLoader(dataset, 4, num_workers=1) as second:
            assert next(iter(second))[1] == 77


def test_it_answers_no_one_without_its_token():
    client = private_service().started().client
    with pytest.raises(feedline.AccessError):
        feedline.connect(client.url).pipelines()
    (worker,) = client.workers()
    assert worker["address"].startswith("127.0.0.1:") and worker["device"] == "cpu"
    with pytest.raises(feedline.AccessError):
        open_plain(Endpoint(worker["address"]), wire.Open(pipeline="any", version="any"), Deadline(60))
