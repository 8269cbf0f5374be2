"""A store that goes away and comes back: under a loader, a registration and an in-process pipeline."""

# ruff: noqa: F811 (fixtures are imported, and then named as arguments)

import concurrent.futures
import math
import signal
import sys
import threading

import pytest

import feedline
from feedline import fn
from feedline._core import timing
from feedline_server.data.storage.roots import Roots
from feedline_server.data.storage.stores import connections, outages
from feedline_server.data.storage.stores.store import Read
from feedline_server.graph.context import OutageError
from tests.harness.service import Daemon, Service, eventually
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


def test_a_stalled_server_holds_up_no_other(store, monkeypatch):
    monkeypatch.setattr(connections, "MOST_IN_FLIGHT", 8)
    monkeypatch.setattr(connections, "STALL_SECONDS", 60)
    roots, is_back = Roots(), threading.Event()
    url = fill(store)
    reads = [Read(f"{url}/{name}") for name in NAMES]
    go_down(store, lambda handler: (is_back.wait(), handler.normal()))
    with FakeStore() as other, concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(roots.stores.fetch, reads)
        try:
            eventually(lambda: len(store.requests) == 8)
            assert pool.submit(roots.status, f"{other.put({'a': b'1'})}/a").result(30).size == 1
        finally:
            is_back.set()
    assert not any(read.error for read in reads)


@pytest.mark.parametrize("kind", ["numpy", "table", "webdataset"])
def test_an_outage_is_not_taken_for_a_damaged_file(store, impatient, monkeypatch, kind):
    monkeypatch.setattr(timing, "TIMEOUT", 0)
    url = store.put({"a": bytes(100_000), "a.parquet": b"PAR1" + bytes(100_000)})
    options = {
        "numpy": {"files": [f"{url}/a"]},
        "table": {"path": f"{url}/a.parquet", "label_columns": "x"},
        "webdataset": {"paths": [f"{url}/a"], "ext": ["jpg"]},
    }
    pipeline = feedline.Pipeline(1)
    pipeline.set_outputs(getattr(fn.readers, kind)(**options[kind]))
    store.fail("a", None, *[500] * 100)
    store.fail(
        "a.parquet", lambda handler: handler.refuse(500) if handler.wanted()[0] else handler.normal(), forever=True
    )
    with pytest.raises(feedline.UnavailableError, match="the server answered HTTP 500"):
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
outages.RETRY_SECONDS, outages._QUIET_SECONDS, outages._REMIND_SECONDS = 1, 0, 1
reader(64, files=[sys.argv[1]]).run()
"""
    url = fill(store)
    store.fail("0.jpg", *[None] * served, *[500] * 10**5)
    with Daemon(f"{url}/0.jpg", program=[sys.executable, "-c", script], fresh=True) as program:
        # Python misses a signal that comes just as the main thread begins to wait, so not at the first line.
        program.wait_for(r"(?s)(waiting for.*?){3}")
        program.process.send_signal(signal.SIGINT)
        assert program.process.wait(60) == -signal.SIGINT


@pytest.fixture(scope="module")
def served():
    with pytest.MonkeyPatch.context() as patch, FakeStore() as store, Service(store.endpoint) as service:
        patch.setenv("no_proxy", "*")
        service.add_worker("cpu", "--data-root", NO_HOST, program=[sys.executable, "-c", HASTY_WORKER])
        yield store, service


@slow
@pytest.mark.parametrize(
    ("fault", "cause"), [(500, "HTTP 500"), (503, "HTTP 503"), ("reset", "was lost"), ("stall", "did not answer")]
)
def test_a_loader_waits_out_an_outage_and_skips_nothing(served, caplog, fault, cause):
    store, service = served
    service.client.register("set", reader(4, file_root=fill(store), files=NAMES))
    go_down(store, fault, NAMES[20:])
    with service.client.loader("set", ragged=True, on_error="skip") as loader:
        with concurrent.futures.ThreadPoolExecutor() as pool:
            read = pool.submit(names_in, loader)
            try:
                eventually(lambda: cause in caplog.text or read.done())
            finally:
                store.faults.clear()
        assert read.result() == NAMES and cause in caplog.text


@slow
def test_an_object_that_always_fails_is_named_at_the_timeout_and_disturbs_no_other_trainer(served):
    store, service = served
    url = fill(store)
    service.client.register("all", reader(4, file_root=url, files=NAMES))
    service.client.register("rest", reader(4, file_root=url, files=NAMES[4:]))
    with service.client.loader("all", ragged=True) as loader:  # so that no compiling falls into the timeout
        assert names_in(loader) == NAMES
    go_down(store, 500, ["2.jpg"])
    with service.client.loader("all", ragged=True, on_error="skip", timeout=5, seed=1) as loader:
        with pytest.raises(feedline.UnavailableError, match=r"/2\.jpg: the server answered HTTP 500"):
            next(batches := iter(loader))
        with service.client.loader("rest", ragged=True) as other:
            assert names_in(other) == NAMES[4:]
        store.faults.clear()
        assert names_in(batches) == NAMES


@slow
def test_a_registration_waits_for_its_callers_timeout(served, caplog):
    store, service = served
    pipeline = reader(4, file_root=fill(store), files=NAMES)
    go_down(store, "reset")
    with pytest.raises(feedline.UnavailableError, match="connection was lost") as caught:
        feedline.connect(service.url, timeout=outages.RETRY_SECONDS + 5).register("late", pipeline)
    assert "trying again" not in str(caught.value) and "connection was lost" in caplog.text
    store.faults.clear()
    assert service.client.register("late", pipeline)["samples"] == len(NAMES)


@slow
def test_a_registration_with_a_mistyped_host_fails_long_before_its_timeout(served):
    with pytest.raises(feedline.UnavailableError, match=r"name is not known.* Check its spelling"):
        served[1].client.register("typo", reader(files=[f"{NO_HOST}/a.jpg"]))
