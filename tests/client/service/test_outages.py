"""A control plane that is away is waited for, and an address that may be mistyped is not."""

import concurrent.futures
import contextlib
import http.server
import json
import socket
import threading
import time
from types import SimpleNamespace

import pytest

import feedline
from feedline._core import timing
from feedline._service import outages
from feedline._service.job import RANKS_PATH, claimant
from tests.harness.service import contents, eventually
from tests.support import recipe

CUT = "cut"
AWAY = json.dumps({"error": "UnavailableError", "detail": "the registry is away."})


@pytest.fixture(autouse=True)
def _nothing_known(monkeypatch):
    monkeypatch.setattr(outages, "known", set())
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.fixture
def clock(monkeypatch):
    """It moves only in pauses, each of which takes `extra` seconds more. Other threads keep the real one."""
    clock, own = SimpleNamespace(now=0.0, extra=0.0), threading.current_thread()

    def monotonic():
        return clock.now if threading.current_thread() is own else time.monotonic()

    def sleep(seconds):
        if threading.current_thread() is own:
            clock.now += seconds + clock.extra
        else:
            time.sleep(seconds)

    for module in ("_service.outages", "_core.deadline"):
        monkeypatch.setattr(f"feedline.{module}.time", SimpleNamespace(monotonic=monotonic, sleep=sleep))
    return clock


@pytest.fixture
def refusing():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"


@contextlib.contextmanager
def answering(*answers):
    """A server that gives these answers in turn. It yields its address and the calls, without those of /readyz."""
    calls, left = [], list(answers)

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            if self.path != "/readyz":
                calls.append(self.command)
            if (answer := (200, "{}", {}) if self.path == "/readyz" else left.pop(0)) != CUT:
                self.send_response(answer[0])
                for header in answer[2].items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(answer[1].encode())

        do_GET = do_DELETE = answer

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", calls
        server.shutdown()


@pytest.mark.parametrize(
    ("sign", "seconds"), [("none", 3), ("known", 600), ("kubernetes", 600), ("client", 40), ("loader", 50)]
)
def test_an_address_is_waited_for_if_something_speaks_for_it(sign, seconds, clock, refusing, monkeypatch, caplog):
    if sign == "known":
        outages.known.add(refusing)
    if sign == "kubernetes":
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    client = feedline.connect(refusing, timeout=40 if sign == "client" else None)
    with pytest.raises(feedline.UnavailableError, match=r"cannot reach the service .*refused"):
        client.loader("train", timeout=50 if sign == "loader" else None)
    assert seconds - 1 < clock.now <= seconds
    assert caplog.text.count("more for the control plane") == {3: 0, 600: 10}.get(seconds, 1)


def test_a_process_that_is_paused_between_two_tries_gets_the_usual_error(clock, refusing):
    clock.extra = 60
    with pytest.raises(feedline.UnavailableError, match=r"cannot reach the service .*refused"):
        feedline.connect(refusing, timeout=30).workers()
    assert clock.now > 60


@pytest.mark.parametrize("fault", [CUT, (502, "<html>", {}), (504, "", {}), (503, AWAY, {"retry-after": "1"})])
def test_a_call_is_sent_again_after_a_fault_that_passes(fault, clock):
    with answering((200, "[]", {}), fault, fault, (200, "[1]", {})) as (url, calls):
        assert [feedline.connect(url).workers() for _ in range(2)] == [[], [1]]
    assert len(calls) == 4


@pytest.mark.parametrize(
    ("faults", "message"), [([CUT] * 3, "cut this call off 3 times"), ([(503, AWAY, {})], "registry is away")]
)
def test_a_call_is_not_sent_again_and_again_in_vain(faults, message, clock):
    with answering((200, "[]", {}), *faults) as (url, calls):
        feedline.connect(url).workers()
        with pytest.raises(feedline.UnavailableError, match=message):
            feedline.connect(url).workers()
    assert len(calls) == 1 + len(faults)


def test_a_deletion_whose_answer_was_lost_is_no_error(clock):
    gone = 404, json.dumps({"error": "NotFoundError", "detail": "no such pipeline."}), {}
    with answering(gone, CUT, gone) as (url, _):
        with pytest.raises(feedline.NotFoundError):
            feedline.connect(url).delete("train")
        feedline.connect(url).delete("train")


def test_a_ranks_call_that_arrives_twice_takes_one_turn(client):
    version = client.describe("train")["version"]
    reading = {"pipeline": "train", "version": version, "digest": None, "stage": "open", "settings": {}}
    first, second = (claimant(0, 2, "sent twice") | reading for _ in range(2))
    turns = [client._control.json("POST", RANKS_PATH, json=call)["loader"] for call in (first, first, second, second)]
    assert turns == [0, 0, 1, 1]


@pytest.mark.slow
def test_loaders_open_and_register_through_a_restart(own_service, two_epochs, monkeypatch, caplog):
    monkeypatch.setattr(timing, "FIRST_CONTACT", 0.5)
    own_service.add_worker()
    own_service.client.register("train", recipe(size=96))
    own_service.control.kill()

    def epoch():
        with feedline.connect(own_service.url).loader("train") as loader:
            return contents(loader)

    with concurrent.futures.ThreadPoolExecutor() as threads:
        read = threads.submit(epoch)
        registered = threads.submit(feedline.connect(own_service.url).register, "other", recipe(size=32))
        eventually(lambda: caplog.text.count("more for the control plane") == 2)
        own_service.start_control(own_service.port)
        assert read.result() == two_epochs[0]
        assert registered.result()["status"] == "ready"
