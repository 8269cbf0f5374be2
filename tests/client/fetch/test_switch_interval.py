"""The interpreter's switch interval is short while a loader fetches, and only then."""

import os
import sys

import pytest

import feedline
from feedline._fetch.pool import WorkerPool
from feedline._fetch.switch_interval import short_switch_interval


@pytest.fixture(autouse=True)
def own_interval():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(0.0030001)
    yield sys.getswitchinterval()
    sys.setswitchinterval(usual)


def test_it_is_short_within_next_and_restored_also_after_an_error(client, monkeypatch, own_interval):
    def fail(*_):
        seen.append(sys.getswitchinterval())
        raise feedline.DataError("it is bad.")

    seen = []
    with client.loader("train") as loader:
        assert {sys.getswitchinterval() for _ in loader} == {own_interval}
        monkeypatch.setattr(WorkerPool, "receive", fail)
        with pytest.raises(feedline.DataError):
            next(iter(loader))
    assert seen[0] < 1e-4 and sys.getswitchinterval() == own_interval


def test_the_last_of_several_loaders_restores_it(own_interval):
    first, second = short_switch_interval(), short_switch_interval()
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert sys.getswitchinterval() < own_interval
    second.__exit__(None, None, None)
    assert sys.getswitchinterval() == own_interval


def test_a_value_that_the_program_sets_meanwhile_stays():
    with short_switch_interval():
        sys.setswitchinterval(0.5)
    assert sys.getswitchinterval() == pytest.approx(0.5, rel=1e-3)


def test_a_child_that_is_forked_meanwhile_has_the_programs_own(own_interval):
    with short_switch_interval():
        if not (child := os.fork()):
            os._exit(sys.getswitchinterval() != own_interval)
    assert os.waitpid(child, 0)[1] == 0
