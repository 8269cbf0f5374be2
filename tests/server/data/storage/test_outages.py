"""A store that goes away and comes back: under a loader, a registration and an in-process pipeline."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

import concurrent.futures
import io
import math
import signal
import sys

import numpy as np
import pytest

import feedline
from feedline import fn
from feedline._core import timing
from feedline_server.data.storage.roots import Roots
from feedline_server.data.storage.stores import outages
from feedline_server.graph.context import OutageError
from tests.harness.service import Daemon, eventually
from tests.harness.stores import FakeStore, impatient, no_cloud, store  # noqa: F401
from tests.server.ops.readers.files import reader

slow = pytest.mark.slow
NAMES = [f"{number}.jpg" for number in range(40)]
# No name server is asked about so long a name.
NO_HOST = f"http://{'x' * 70}.invalid"
HASTY_WORKER = """
import runpy
from feedline_server.data.storage.stores import connections, outages
outages.RETRY_SECONDS, connections.STALL_SECONDS = 0.3, 2
runpy.run_module("feedline_server", run_name="__main__")
"""


def fill(store):
    store.faults.clear()
    return store.put({name: name.encode() for name in NAMES})


def go_down(store, fault, names=NAMES):
    for name in names:
        store.fail(name, fault, forever=True)


def names_in(batches):
    return [row.tobytes().decode() for batch in batches for row in batch[0]]


def test_an_unknown_name_fails_soon_unless_it_has_been_known(no_cloud, impatient):
    roots = Roots()
    roots.stores.outages.seconds = math.inf
    with pytest.raises(OutageError, match=r"name is not known.* Check its spelling"):
        roots.status(f"{NO_HOST}/a")
    roots.stores.outages.reached.add(NO_HOST)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        asked = pool.submit(roots.status, f"{NO_HOST}/a")
        try:
            eventually(lambda: roots.stores.outages.cause or asked.done())
            assert "name is not known" in roots.stores.outages.cause
        finally:
            roots.stores.outages.seconds = 0
    assert isinstance(asked.exception(), OutageError) and not roots.stores.outages.cause


def test_an_outage_is_not_taken_for_a_damaged_array(store, impatient, monkeypatch):
    monkeypatch.setattr(timing, "TIMEOUT", 0)
    np.save(array := io.BytesIO(), np.arange(3))
    pipeline = feedline.Pipeline(1)
    pipeline.set_outputs(fn.readers.numpy(files=[f"{store.put({'a.npy': array.getvalue()})}/a.npy"]))
    store.fail("a.npy", None, *[500] * 100)
    with pytest.raises(feedline.UnavailableError, match=r"a\.npy: the server answered HTTP 500"):
        pipeline.build()


def test_in_process_an_outage_is_waited_out_and_logged(store, impatient, monkeypatch, caplog):
    monkeypatch.setattr(outages, "_QUIET_SECONDS", 0)
    pipeline = reader(4, file_root=(url := fill(store)), files=NAMES)
    store.fail("1.jpg", *[500] * 5)
    pipeline.build()
    assert f"waiting for {store.endpoint}: cannot read {url}/1.jpg: the server answered HTTP 500" in caplog.text
    store.fail("39.jpg", *["reset"] * 12)
    assert [row.tobytes().decode() for _ in range(10) for row in pipeline.run()[0]] == NAMES


def test_in_process_the_wait_ends(store, impatient, monkeypatch):
    with FakeStore() as gone:
        url = gone.put({})
    with pytest.raises(feedline.UnavailableError, match="no connection"):
        reader(files=[f"{url}/a.jpg"]).build()
    monkeypatch.setattr(timing, "TIMEOUT", 0.3)
    pipeline = reader(4, file_root=fill(store), files=NAMES)
    pipeline.build()
    go_down(store, 500, ["39.jpg"])
    with pytest.raises(feedline.UnavailableError, match=r"39\.jpg: the server answered HTTP 500"):
        for _ in range(10):
            pipeline.run()


@slow
@pytest.mark.parametrize("served", [1, 2], ids=["listing", "batch"])
def test_ctrl_c_ends_a_program_that_waits_for_a_store(store, served):
    script = """
import logging, sys
from feedline_server.data.storage.stores import outages
from tests.server.ops.readers.files import reader
logging.basicConfig()
outages.RETRY_SECONDS, outages._QUIET_SECONDS = 1, 0
reader(64, files=[sys.argv[1]]).run()
"""
    url = fill(store)
    store.fail("0.jpg", *[None] * served, *[500] * 10**5)
    with Daemon(f"{url}/0.jpg", program=[sys.executable, "-c", script], fresh=True) as program:
        program.wait_for("waiting for")
        program.process.send_signal(signal.SIGINT)
        assert program.process.wait(60) == -signal.SIGINT
