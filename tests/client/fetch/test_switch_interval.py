"""The interpreter's switch interval is short while a stream is behind its trainer, and only then."""

import os
import sys
import threading

import pytest

from feedline._fetch import stream
from feedline._fetch.switch_interval import SWITCH_INTERVAL, SwitchInterval
from feedline._transport.connection import Connection
from tests.harness.service import eventually


@pytest.fixture(autouse=True)
def own_interval():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(0.0030001)
    yield sys.getswitchinterval()
    sys.setswitchinterval(usual)


@pytest.mark.parametrize("ending", ["catching up", "closing"])
def test_it_is_short_from_a_wait_until_the_stream_has_caught_up_or_ended(client, monkeypatch, own_interval, ending):
    def receive_late(connection, batch, *arguments, **more):
        eventually(lambda: sys.getswitchinterval() < 1e-4 if batch.ticket == 1 else go_on.is_set())
        return receive(connection, batch, *arguments, **more)

    receive, go_on = Connection.receive, threading.Event()
    monkeypatch.setattr(stream, "SWITCH_INTERVAL", SwitchInterval())
    monkeypatch.setattr(Connection, "receive", receive_late)
    with client.loader("train") as loader:
        assert sys.getswitchinterval() == own_interval
        next(iter(loader))
        assert sys.getswitchinterval() < 1e-4
        if ending == "closing":
            loader._fetcher._pool.nearest.connection.abort()
        go_on.set()
        eventually(lambda: sys.getswitchinterval() == own_interval)


def test_the_last_of_several_streams_restores_it(own_interval):
    interval = SwitchInterval()
    for asker in "aab":
        interval.shorten(asker)
    for asker in "aac":
        interval.restore(asker)
    assert sys.getswitchinterval() < own_interval
    interval.restore("b")
    assert sys.getswitchinterval() == own_interval


def test_a_value_that_the_program_sets_meanwhile_stays():
    (interval := SwitchInterval()).shorten("a")
    sys.setswitchinterval(0.5)
    interval.restore("a")
    assert sys.getswitchinterval() == pytest.approx(0.5, rel=1e-3)


def test_a_child_that_is_forked_meanwhile_has_the_programs_own(own_interval):
    SWITCH_INTERVAL.shorten("a")
    if not (child := os.fork()):
        os._exit(sys.getswitchinterval() != own_interval)
    SWITCH_INTERVAL.restore("a")
    assert os.waitpid(child, 0)[1] == 0
