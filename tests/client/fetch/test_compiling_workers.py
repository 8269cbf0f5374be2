"""Compiling is no stall. The faulty worker holds Numba's lock for as long as a test says."""

import concurrent.futures

import pytest

import feedline
from feedline import Pipeline, fn
from feedline._core import timing
from feedline._service.endpoint import Endpoint
from tests.harness.numbered import values
from tests.harness.service import eventually

pytestmark = pytest.mark.slow

ALL = list(range(40))
TIMEOUT = 3


@pytest.fixture
def threads(pair):
    with concurrent.futures.ThreadPoolExecutor() as executor:
        yield executor
        pair.set_fault("")


@pytest.fixture
def alone(pair):
    """Only the faulty worker is seen, and it has its own loops at hand."""
    pair.hidden.append(pair.sound.address)
    with pair.client.loader(pair.register()) as loader:
        next(iter(loader))
    return pair


def outlast_the_timeout(caplog, *waits):
    eventually(lambda: caplog.text.count("is compiling") >= len(waits) or any(wait.done() for wait in waits))
    assert not concurrent.futures.wait(waits, TIMEOUT).done


def test_a_worker_says_that_it_compiles_and_when_it_is_ready(alone):
    pipeline = Pipeline(4)
    pipeline.set_outputs(fn.readers.numpy(file_root="set") * 3 + 1)  # an expression's loop is in no cache on disk
    with alone.client.loader(name := alone.register(pipeline)) as loader:
        assert values(loader) == [3 * value + 1 for value in ALL]
    assert "compiling CPU loops" in alone.faulty.log and f"'{name}' is compiled and ready" in alone.faulty.log


@pytest.mark.parametrize("place", ["load", "prepare"])
def test_compiling_does_not_count_towards_a_timeout(alone, threads, place, caplog):
    name, echo = alone.register(), alone.register_echo()
    alone.set_fault(f"{place} compiles")
    epoch = threads.submit(lambda: values(alone.client.loader(name, timeout=TIMEOUT)))
    call = threads.submit(alone.client.runner(echo, timeout=TIMEOUT), x=[5])
    outlast_the_timeout(caplog, epoch, call)
    eventually(lambda: any(worker["usage"]["compiling"] for worker in alone.client.workers()))
    alone.set_fault("")
    assert sorted(epoch.result()) == ALL and call.result()[0].tolist() == [5]


def test_a_helper_process_asks_for_its_trainer(alone, threads, caplog, monkeypatch):
    """In a forked trainer, only it can use gRPC."""
    with alone.client.loader(alone.register(), helper=True) as loader:
        monkeypatch.setattr(Endpoint, "channel", None)
        alone.set_fault("prepare compiles")
        epochs = threads.submit(lambda: [sorted(values(loader)) for _ in range(2)])
        eventually(lambda: "is compiling" in caplog.text)
        alone.set_fault("")
        assert epochs.result() == [ALL, ALL]


def test_a_later_compile_is_no_stall_but_a_hang_after_it_is(alone, threads, caplog, monkeypatch):
    monkeypatch.setattr(timing, "LOG_SILENCE", 1)
    runner = alone.client.runner(alone.register_echo(), timeout=TIMEOUT)
    with alone.client.loader(alone.register(), timeout=TIMEOUT) as loader, runner:
        assert sorted(values(loader)) == ALL and runner(x=[5])
        alone.set_fault("prepare compiles")
        epoch, call = threads.submit(values, loader), threads.submit(runner, x=[5])
        outlast_the_timeout(caplog, epoch, call)
        alone.set_fault("prepare hangs")
        with pytest.raises(feedline.UnavailableError, match=f"sent nothing for {TIMEOUT} s"):
            epoch.result(60)
        with pytest.raises(feedline.UnavailableError, match="did not answer in time"):
            call.result(60)
    assert f"s more for the worker at {alone.faulty.address}" in caplog.text


def test_a_worker_gets_no_steps_until_it_is_ready_if_another_is(pair):
    name = pair.register()
    pair.hidden.append(pair.faulty.address)
    with pair.client.loader(name) as loader:
        next(iter(loader))
    pair.hidden.clear()
    pair.set_fault("prepare compiles")
    with pair.client.loader(name, seed=1) as loader:
        eventually(lambda: len(loader.stats()["workers"]) == 2)
        assert sorted(values(loader)) == ALL and loader.stats()["workers"][pair.faulty.address] == 0
        pair.set_fault("")
        eventually(lambda: values(loader) and loader.stats()["workers"][pair.faulty.address])


@pytest.mark.parametrize("later", [False, True])
def test_the_steps_of_a_worker_that_compiles_go_to_one_that_is_ready(pair, later, caplog):
    name = pair.register()
    pair.set_fault("" if later else "prepare compiles")
    with pair.client.loader(name, timeout=10**6) as loader:
        if later:
            eventually(lambda: values(loader) and sum(map(bool, loader.stats()["workers"].values())) == 2)
            caplog.clear()
            pair.set_fault("prepare compiles")
        for _ in range(3):
            assert sorted(values(loader)) == ALL
    assert f"{pair.faulty.address} is 2.0 s late" not in caplog.text


def test_a_call_moves_from_a_newcomer_that_compiles_to_a_worker_that_has_answered(pair):
    with pair.client.runner(pair.register_echo()) as runner:
        pair.hidden.append(pair.faulty.address)
        runner(x=[1])
        pair.hidden.clear()
        pair.set_fault("prepare compiles")
        assert runner(x=[2])[0].tolist() == [2]
