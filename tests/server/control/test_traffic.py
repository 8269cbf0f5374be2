"""Large requests and answers take turns, and equal ones share their memory."""

import asyncio
import concurrent.futures
import contextlib
import json
import re
import socket
import threading
from pathlib import Path

import httpx
import pytest
import uvicorn
from fastapi import FastAPI, Request

from feedline_server.control.routes import lanes, traffic
from tests.harness.rest import GRAPH, changed, http_for
from tests.harness.service import Service, eventually

MIB = 1 << 20


class Server(contextlib.ExitStack):
    """A Traffic on a real socket, whose work lasts until `proceed` is set."""

    def __init__(self):
        super().__init__()
        self.traffic, app = traffic.Traffic(), FastAPI()
        self.prepared, self.loads, self.proceed = [], [], threading.Event()
        self.proceed.set()

        def prepare(body):
            self.prepared.append(body[:1])
            assert len(body) < MIB or self.proceed.wait(60)
            return len(body)

        def load(key):
            self.loads.append(key)
            return key.encode() * 40 * MIB

        @app.put("/")
        async def put(request: Request):
            try:
                return await self.traffic.receive(request, 100 * MIB, "", prepare, finish=int)
            except lanes.TooSlowError:
                return "too slow"

        @app.get("/{key}")
        def get(key: str):
            return self.traffic.answer(key, 40 * MIB, lambda: load(key))

        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.address = listener.getsockname()
        server = uvicorn.Server(uvicorn.Config(app, http="h11", log_config=None, lifespan="off"))
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        self.callback(thread.join)
        self.callback(setattr, server, "should_exit", True)
        self.pool = self.enter_context(concurrent.futures.ThreadPoolExecutor(8))
        self.callback(self.proceed.set)

    def call(self, method, path="", **options):
        return httpx.request(
            method, f"http://127.0.0.1:{self.address[1]}/{path}", trust_env=False, timeout=60, **options
        )

    def put(self, letter, mebibytes):
        length = {"content-length": str(mebibytes * MIB)}
        return self.call("PUT", content=[letter * MIB] * mebibytes, headers=length).json()

    def stalled(self, text):
        connection = self.enter_context(socket.create_connection(self.address, timeout=60))
        connection.sendall(text)
        return connection


@pytest.fixture
def server(monkeypatch):
    """Room for 50 MiB of large requests."""
    monkeypatch.setattr(traffic, "MAX_PIPELINE_BYTES", 50 * MIB)
    monkeypatch.setattr(lanes.gc, "collect", lambda: None)
    with Server() as server:
        yield server


def test_equal_bodies_are_prepared_once_and_give_up_their_room(server):
    server.proceed.clear()
    answers = [server.pool.submit(server.put, b"a", 20) for _ in range(6)]
    eventually(lambda: [shared.users for shared in server.traffic._shared.copy().values()] == [6])
    server.proceed.set()
    assert [answer.result() for answer in answers] == [20 * MIB] * 6 and server.prepared == [b"a"]
    assert server.put(b"a", 20) == 20 * MIB and server.prepared == [b"a"]


def test_excess_bodies_wait_unread_and_small_ones_pass(server):
    server.proceed.clear()
    answers = [server.pool.submit(server.put, letter, 20) for letter in (b"a", b"b", b"c", b"d")]
    eventually(lambda: (len(server.traffic._shared), len(server.traffic._incoming._large._waiting)) == (2, 2))
    assert server.call("PUT", content=b"small").json() == server.call("PUT", content=iter([b"chunk"])).json() == 5
    assert len(server.call("GET", "x").content) == 40 * MIB
    server.proceed.set()
    assert [answer.result() for answer in answers] == [20 * MIB] * 4
    assert server.put(b"e", 60) == 60 * MIB  # more than all the room


def test_a_stalled_sender_loses_its_place_to_one_that_waits(server, monkeypatch):
    monkeypatch.setattr(lanes, "_PACE_SECONDS", 1)
    stalled = server.stalled(b"PUT / HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n" % (50 * MIB) + bytes(MIB))
    eventually(lambda: server.traffic._incoming._large._taken)
    assert server.put(b"a", 17) == 17 * MIB
    assert b"too slow" in b"".join(iter(lambda: stalled.recv(1), b"w")) + b"w"


def test_readers_share_an_answer_and_a_stalled_one_loses_its_place(server, monkeypatch):
    monkeypatch.setattr(lanes, "_PACE_SECONDS", 1)
    stalled = server.stalled(b"GET /a HTTP/1.1\r\nhost: x\r\n\r\n")
    assert stalled.recv(12) == b"HTTP/1.1 200"
    assert server.call("GET", "a").content == b"a" * 40 * MIB and server.loads == ["a"]
    assert server.call("GET", "b").content == b"b" * 40 * MIB
    assert sum(map(len, iter(lambda: stalled.recv(MIB), b""))) < 40 * MIB


def test_a_slow_transfer_that_holds_nobody_up_goes_on(monkeypatch):
    monkeypatch.setattr(lanes, "_PACE_SECONDS", 1)

    async def idle():
        async with lanes.Lane(1).pacing(lambda: 0):
            return await asyncio.sleep(1.5, "done")

    assert asyncio.run(idle()) == "done"


def test_a_large_graph_comes_back_whole_or_not_at_all(service):
    graph = changed(2, source="x" * 3 * MIB)
    with http_for(service) as http:
        created = http.put("/v1/pipelines/long", json=graph).json()
        assert created["graph"]["nodes"][2]["source"] == graph["nodes"][2]["source"]
        assert service.client.describe("long") == created
        del created["graph"]
        assert http.put("/v1/pipelines/long", json=graph, params={"graph": False}).json() == created
    service.client.delete("long")


@pytest.mark.slow
def test_sixteen_large_registrations_take_no_more_memory_than_a_few(data_root):
    def megabytes(key):
        return (
            int(re.search(rf"{key}:\s+(\d+)", Path(f"/proc/{service.control.process.pid}/status").read_text())[1]) >> 10
        )

    def register(seed):
        body = json.dumps(GRAPH | {"seed": seed, "nodes": nodes}).encode()
        with http_for(service) as http:
            return http.put("/v1/pipelines/ranks", content=body).status_code

    nodes = changed(0, args={"files": [f"train/{i:020}.jpg" for i in range(100_000)]})["nodes"]
    with Service(data_root, fresh=True) as service, concurrent.futures.ThreadPoolExecutor(16) as ranks:
        at_rest = megabytes("VmRSS")
        assert set(ranks.map(register, range(16))) == {202}
        # Each body has 3 MiB, and takes over 20 while it is parsed.
        assert megabytes("VmHWM") - at_rest < 150
