"""Code that travels with its registration, on real workers."""

import contextlib
import importlib
import itertools
import os
import random
import signal
import sys
import threading
from unittest import mock

import httpx
import numpy as np
import psutil
import pytest

import feedline
from feedline import fn
from feedline._code import bundle
from tests.harness.processes import command_of, has_ended
from tests.harness.service import Service, contents, eventually, feedline_says
from tests.server.user_code import programs

TOKEN, READ_TOKEN = "full-" + "f" * 20, "read-" + "r" * 20


def allowing_service(root):
    return Service(root, env={"FEEDLINE_TOKEN": TOKEN, "FEEDLINE_READ_TOKEN": READ_TOKEN}, token=TOKEN)


@pytest.fixture(scope="module")
def allowing(tmp_path_factory):
    with allowing_service(tmp_path_factory.mktemp("root")) as running:
        running.add_worker("cpu", "--allow-code", "--processes", 3)
        yield running


def pipeline_of(outputs, batch_size=4):
    pipeline = feedline.Pipeline(batch_size, seed=3)
    pipeline.set_outputs(*(outputs if isinstance(outputs, list) else [outputs]))
    return pipeline


def faulty(keys=(0, 2), timeout=None, **options):
    return pipeline_of(fn.readers.dataset(programs.Faulty(**options), keys=list(keys), timeout=timeout))


def column(batches, place=0):
    return [row for batch in batches for row in batch[place][batch.mask].tolist()]


def pools_of(worker):
    children = psutil.Process(worker.process.pid).children(recursive=True)
    return [one for one in children if "user_code.pool.main" in command_of(one)]


def test_draws_repeat_for_any_ranks_and_batch_size_and_equal_those_in_process(allowing):
    pipeline = pipeline_of(fn.readers.dataset(programs.Draws(), keys=["index", "draws"], random_shuffle=True))
    described = allowing.client.register("draws", pipeline)
    assert described["samples"] == 12 and [out["dtype"] for out in described["outputs"]] == ["int64", "float64"]
    with allowing.client.loader("draws") as loader:
        whole = column(loader, 1)
        assert loader.sample_names([3]) == ["Draws[3]"] and loader.stats()["stages"]["python:Draws"]["seconds"] > 0
        with allowing.client.loader("draws", rank=1, world_size=2, batch_size=3) as second:
            assert column(second, 1) == whole[3:6] + whole[9:]
    assert pipeline.run()[1].as_array().tolist() == whole[:4]
    eventually(lambda: not pools_of(allowing.worker))


def test_a_function_from_a_notebook_and_its_stage(allowing):
    cell = {"__name__": "__main__"}
    exec("import time, random\ndef slow(x):\n    time.sleep(0.1)\n    return x + random.random()", cell)
    allowing.client.register("cell", pipeline_of(fn.python_function(fn.random.uniform(), function=cell["slow"])))
    with allowing.client.loader("cell") as loader:
        batches = iter(loader)

        def is_reported():
            contents(itertools.islice(batches, 8))
            return [each["limit"] for each in allowing.client.loaders()] == ["python:slow"]

        eventually(is_reported)
        assert loader.stats()["limit"] == "python:slow" and "--processes" in loader.stats()["advice"]


def test_own_modules_travel_with_their_variables_and_an_edit_is_a_new_version(allowing, tmp_path, monkeypatch):
    (tmp_path / "project/steps").mkdir(parents=True)
    files = {
        "project/__init__.py": "",
        "project/config.py": "OFFSET = 0\nclass Sizes:\n    scale = 1",
        "project/steps/late.py": "def twice(x): return 2 * x",
        "project/data.py": "from . import config\ndef make(x):\n    from .steps.late import twice\n"
        "    return twice(x) * config.Sizes.scale + config.OFFSET",
    }
    monkeypatch.syspath_prepend(tmp_path)

    def run(**edits):
        for name, text in (files | edits).items():
            (tmp_path / name).write_text(text)
        with mock.patch.dict(sys.modules):
            importlib.invalidate_caches()
            data = importlib.import_module("project.data")
            data.config.OFFSET, data.config.Sizes.scale = 100, 10
            version = allowing.client.register("own", pipeline_of(fn.python_function(3, function=data.make)))["version"]
        for name in files:
            (tmp_path / name).unlink()
        with allowing.client.loader("own") as loader:
            return version, int(next(iter(loader))[0][0])

    first, again, edited = run(), run(), run(**{"project/steps/late.py": "def twice(x): return 3 * x"})
    assert first == again and first[1] == 160 and edited[1] == 190 and edited[0] != first[0]


def test_a_crash_an_exit_and_a_hang_are_named_bad_samples(allowing):
    faults = {1: "crash", 4: "exit", 9: "hang", 12: "raise"}
    allowing.client.register("faulty", faulty(faults=faults, timeout=1.5))
    words = r"sample 1 \(Faulty\[1\]\): .*Faulty> kills a process \(Segmentation fault\)"
    with allowing.client.loader("faulty", on_error="skip") as loader:
        with allowing.client.loader("faulty") as strict, pytest.raises(feedline.DataError, match=words):
            contents(strict)
        assert column(loader) == [index for index in range(20) if index not in faults]
        reasons = {sample.index: sample.reason for sample in loader.bad_samples}
    assert "exit status 3" in reasons[4] and "takes more than 1.5 s" in reasons[9]
    assert "raised ValueError at programs.py" in reasons[12] and allowing.worker.process.poll() is None


def test_killed_processes_change_no_byte(allowing, tmp_path):
    gate = tmp_path / "gate"
    gate.touch()
    allowing.client.register("killed", faulty(faults={6: "wait", 17: "wait"}, gate=str(gate)))
    with allowing.client.loader("killed") as loader:
        want = contents(loader)

    def kill_then_open():
        for victims in (lambda pid: [psutil.Process(pid)], lambda pid: pools_of(allowing.worker)):
            mark = eventually(lambda: next(tmp_path.glob("gate.*"), None))
            processes = victims(int(mark.suffix[1:]))
            mark.unlink()
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        gate.touch()

    eventually(lambda: not pools_of(allowing.worker))
    for path in tmp_path.glob("gate*"):
        path.unlink()
    killer = threading.Thread(target=kill_then_open)
    killer.start()
    with allowing.client.loader("killed") as loader:
        assert contents(loader) == want
    killer.join()


@pytest.mark.parametrize("end", [10, float("inf")])
def test_a_source_that_takes_a_sample_info_is_served(allowing, end):
    def define():
        places, draws = fn.external_source(programs.until(end), 2, batch=False, parallel=True)
        return pipeline_of([places, draws, fn.random.uniform()])

    assert allowing.client.register("source", define())["samples"] == (10 if end == 10 else None)
    local = define()
    with allowing.client.loader("source") as loader:
        for batch, _ in zip(loader, range(2), strict=False):
            assert [output.tolist() for output in batch] == [output.as_array().tolist() for output in local.run()]
        if end == 10:
            assert column(loader)[-2:] == [[8, 0, 2, 1], [9, 1, 2, 1]]


def test_only_chosen_samples_are_asked_for_and_a_source_beside_them_counts_as_in_process(allowing):
    def define():
        dataset = programs.Faulty(faults=dict.fromkeys(range(12), "crash") | {17: "raise"})
        places, _ = fn.external_source(programs.until(4), 2, batch=False, parallel=True)
        return pipeline_of([*fn.readers.dataset(dataset, keys=[0], indices=[15, 12, -1, 17]), places])

    assert allowing.client.register("chosen", define())["samples"] == 4
    with allowing.client.loader("chosen", on_error="skip") as loader:
        batches = list(loader)
        assert column(batches) == [15, 12, 19] and [place[0] for place in column(batches, 1)] == [0, 1, 2]
        assert [(sample.index, sample.name) for sample in loader.bad_samples] == [(3, "Faulty[17]")]


def test_a_source_with_a_place_of_its_own_is_refused(allowing):
    with pytest.raises(feedline.ArgumentError, match="a callable that takes a SampleInfo"):
        allowing.client.register("stateful", pipeline_of(fn.external_source(iter([1]), batch=False)))


def test_ranks_settle_on_one_of_equal_data_sets_and_refuse_unequal_ones(allowing, monkeypatch):
    def open_rank(rank, samples):
        monkeypatch.setattr("feedline._service.job._token", lambda pid: f"{rank:x}")
        dataset = type("Rows", (list,), {"rank": rank})(samples)
        allowing.client.register("ranks", pipeline_of(fn.readers.dataset(dataset)))
        return allowing.client.loader("ranks", rank=rank, world_size=3)

    monkeypatch.setenv("FEEDLINE_JOB", "uploaded")
    with open_rank(0, range(9)) as first, open_rank(1, range(9)) as second:
        assert first.version == second.version
        with pytest.raises(feedline.StateError, match="seed any random split"):
            open_rank(2, random.Random(0).sample(range(9), 9))


def test_a_missing_package_and_another_python_are_named(allowing, tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/only_here.py").write_text("def one(): return 1")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    with mock.patch.dict(sys.modules):
        for function in (importlib.import_module("only_here").one, lambda: __import__("only_here").one()):
            with pytest.raises(feedline.StateError, match=r"needs 'only_here', which \S+ lacks"):
                allowing.client.register("missing", pipeline_of(fn.python_function(function=function)))
    monkeypatch.setattr(bundle, "python_release", lambda: "cpython 3.99")
    with pytest.raises(feedline.StateError, match=r"sent from Python cpython 3.99, and the worker on \S+ runs"):
        allowing.client.register("other", faulty())


class Tells:
    """Notes each process that unpickles it, with its variables."""

    def __init__(self, folder):
        self.folder = folder

    def __setstate__(self, state):
        (state["folder"] / str(os.getpid())).write_text(repr(os.environ))

    def __call__(self):
        return os.getppid()


def test_only_the_pool_unpickles_and_it_has_no_token(allowing, tmp_path):
    allowing.client.register("tells", pipeline_of(fn.python_function(function=Tells(tmp_path))))
    with feedline.connect(allowing.url, token=READ_TOKEN).loader("tells") as loader:
        template = int(next(iter(loader))[0][0])
    notes = {int(path.name): path.read_text() for path in tmp_path.iterdir()}
    assert template in notes and len(notes) == 2  # and that of the registration
    assert not notes.keys() & {os.getpid(), allowing.worker.process.pid, allowing.control.process.pid}
    assert all("PATH" in text and TOKEN not in text and READ_TOKEN not in text for text in notes.values())


def test_the_read_only_token_neither_uploads_nor_downloads(allowing):
    with pytest.raises(feedline.AccessError, match="read-only"):
        feedline.connect(allowing.url, token=READ_TOKEN).register("refused", faulty())
    (piece,) = allowing.client.register("stored", faulty())["graph"]["nodes"][0]["args"]["code"]
    with httpx.Client(base_url=allowing.url, trust_env=False) as http:
        as_reader, as_owner = ({"authorization": f"Bearer {token}"} for token in (READ_TOKEN, TOKEN))
        assert http.get(f"/internal/v1/code/{piece}", headers=as_reader).status_code == 403
        assert http.put(f"/v1/code/{piece}", content=b"", headers=as_reader).status_code == 403
        assert http.put(f"/v1/code/{piece}", content=b"other", headers=as_owner).status_code == 422


def test_json_that_names_no_stored_code_is_refused(allowing):
    document = faulty().to_dict()
    with pytest.raises(feedline.ArgumentError, match="given the Pipeline itself"):
        allowing.client.register("bare", document)
    document["nodes"][0]["args"]["code"] = ["0" * 64]
    with pytest.raises(feedline.ArgumentError, match="has not been uploaded"):
        allowing.client.register("bare", document)


@pytest.mark.parametrize("command", ["serve", "worker"])
def test_the_flag_needs_a_token(command, tmp_path):
    assert "needs a token, even on" in feedline_says(command, "--allow-code", "--data-root", tmp_path, status=1)


@pytest.mark.slow
def test_workers_without_the_flag_are_refused_or_left_out_and_a_killed_one_changes_no_byte(tmp_path):
    with allowing_service(tmp_path) as service:
        without = service.add_worker()
        with pytest.raises(feedline.ArgumentError, match=r"none of them takes any.* --allow-code"):
            service.client.register("moved", faulty())
        without.freeze()
        eventually(lambda: not service.client.workers())
        first = service.add_worker("cpu", "--allow-code")
        service.client.register("moved", faulty(count=200))
        without.process.send_signal(signal.SIGCONT)
        eventually(lambda: len(service.client.workers()) == 2)
        with service.client.loader("moved") as loader:
            want = contents(loader)
            loader.set_epoch(0)
            batches, pool = iter(loader), pools_of(first)
            found = contents([next(batches)])
            first.kill()
            service.add_worker("cpu", "--allow-code")
            assert found + contents(batches) == want and without.address not in loader.stats()["workers"]
        assert pool
        eventually(lambda: all(map(has_ended, pool)))


@pytest.mark.slow
def test_a_pool_keeps_to_the_budget(tmp_path):
    with allowing_service(tmp_path) as service:
        worker = service.add_worker("cpu", "--allow-code", "--memory", "300MiB", "--processes", 1)
        service.client.register("grows", faulty(keys=(0, 1), faults=dict.fromkeys(range(60), "grow"), count=60))
        with service.client.loader("grows") as loader:
            rows = [(batch[0].tolist(), batch[1].tolist()) for batch in loader]
            used = service.client.workers()[0]["usage"]["memory_used"]
        assert np.ravel([indices for indices, _ in rows]).tolist() == list(range(60))
        assert len({pid for _, pids in rows for pid in pids}) > 2 and 30 << 20 < used <= 300 << 20
        service.client.register("large", pipeline_of(fn.readers.dataset(programs.LargeOnceLoaded())))
        with pytest.raises(feedline.LimitError, match=r"the Python of 'large' needs at least .* --memory"):
            service.client.loader("large")
        assert worker.process.poll() is None
