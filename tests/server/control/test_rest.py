import concurrent.futures
import json
import shutil
import socket

import pytest

import feedline
from feedline._service import readiness
from tests.harness.rest import GRAPH, changed, http_for
from tests.harness.service import contents, eventually, indices
from tests.support import recipe


@pytest.fixture
def http(service):
    with http_for(service) as connection:
        yield connection


def test_a_pipeline_from_put_to_delete(http, client):
    created, again = (http.put("/v1/pipelines/life", json=graph) for graph in (GRAPH, changed(1, source="a.py:1")))
    assert (created.status_code, again.status_code) == (201, 200)
    found = http.get("/v1/pipelines/life").json()
    assert found == created.json() and found["version"] == again.json()["version"]
    assert (found["status"], found["samples"]) == ("ready", 53)
    assert found["classes"] == ["astronaut", "chelsea", "coffee", "rocket"]
    assert found["outputs"] == [
        {"name": "images", "dtype": "float16", "layout": "CHW", "shape": [3, 224, 224]},
        {"name": "labels", "dtype": "int32", "layout": "", "shape": [1]},
    ]
    assert http.put("/v1/pipelines/life", json=found["graph"]).status_code == 200
    with client.loader("life") as loader:
        assert 0.9 < next(iter(loader))["images"].max() <= 1

    second = http.put("/v1/pipelines/life", json=GRAPH | {"seed": 8}).json()["version"]
    assert [item["version"] for item in http.get("/v1/pipelines/life/versions").json()] == [second, found["version"]]
    assert [item["version"] for item in client.pipelines() if item["name"] == "life"] == [second]
    assert client.describe("life", found["version"]) == found
    assert [http.delete("/v1/pipelines/life").status_code for _ in range(2)] == [204, 404]
    assert http.put("/v1/pipelines/life", json=GRAPH).json()["version"] not in (second, found["version"])


def test_registering_lists_again_and_keeps_the_version_until_that_finds_a_change(client, data_root):
    folder = shutil.copytree(data_root / "train" / "rocket", data_root / "growing")
    first = client.register("growing", recipe("growing"))
    assert client.register("growing", recipe("growing")) == first
    shutil.copy(next(folder.iterdir()), folder / "new.jpg")
    assert client.register("growing", recipe("growing"), refresh=False) == first
    assert client.register("growing", recipe("growing"))["samples"] == first["samples"] + 1
    with client.loader("growing", version=first["version"]) as loader:
        assert len(indices(loader)) == first["samples"]


@pytest.mark.parametrize("refresh", [False, True])
def test_ranks_that_register_at_once_get_one_version(client, refresh):
    with concurrent.futures.ThreadPoolExecutor(48) as ranks:
        found = ranks.map(lambda _: client.register(f"race-{refresh}", GRAPH, refresh=refresh), range(48))
        assert len({description["version"] for description in found}) == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b'{"batch_size": 1,\n "nodes": [}', "line 2, column 12"),
        (b"", "not valid JSON"),
        (b"\xff\xff\xff", "not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"seed": 1, "seed": 2}', "'seed' appears twice"),
        (b"[1]", "a pipeline is a JSON object"),
        (changed(2, op="resze"), "nodes[2]: unknown operator 'resze'. Did you mean 'resize'?"),
        (changed(2, args={"sise": 3}), "fn.resize (nodes[2]): unknown argument 'sise'. Did you mean 'size'?"),
        (changed(2, inputs=["images"]), "cycle"),
        (changed(0, args={"file_root": "missing"}), "missing does not exist"),
        (changed(0, args={"file_root": ".."}), "outside the worker's data roots"),
        (changed(0, args={"file_root": "\ud800"}), "fn.readers.file (nodes[0])"),
        (changed(0, args={"file_root": "a" * 5000}), "longer than the limit of 4,096 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_cause_and_keeps_the_version_before(http, body, message):
    version = http.put("/v1/pipelines/kept", json=GRAPH).json()["version"]
    response = http.put("/v1/pipelines/kept", content=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == 422
    assert message in response.json()["detail"] and "internal" not in response.json()["detail"]
    assert http.get("/v1/pipelines/kept").json()["version"] == version


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(client, encoding):
    text = json.dumps(GRAPH, indent=1).replace("\n", "\r\n")
    assert client.register("saved", text.encode(encoding))["version"] == client.register("saved", GRAPH)["version"]


def test_errors_reach_the_client_as_their_own_type(client):
    with pytest.raises(feedline.DataError, match=r"fn.readers.file \(support.py:\d+\): .*missing does not exist"):
        client.register("broken", recipe("missing"))
    with pytest.raises(feedline.NotFoundError, match="Did you mean 'train'"):
        client.loader("trian")
    with pytest.raises(feedline.ArgumentError, match="Call the function"):
        client.register("broken", recipe)
    with pytest.raises(feedline.ArgumentError, match="cannot name a pipeline"):
        client.register("../up", GRAPH)


def test_what_a_listing_leaves_out_is_a_warning(client, data_root):
    (shutil.copytree(data_root / "train", data_root / "untidy") / "unused").mkdir()
    with pytest.warns(UserWarning, match="no samples: unused"):
        client.register("untidy", recipe("untidy"))


def test_the_other_routes(http, service):
    assert [http.get(path).status_code for path in ("/healthz", "/readyz", "/docs", "/openapi.json")] == [200] * 4
    assert [(w["address"], w["device"]) for w in http.get("/v1/workers").json()] == [(service.address, "cpu")]
    resize = next(item for item in http.get("/v1/operators").json() if item["name"] == "resize")
    assert next(arg for arg in resize["args"] if arg["name"] == "size")["per_sample"]
    assert 'feedline_workers{device="cpu"} 1.0' in http.get("/metrics").text
    refusals = http.get("/v2"), http.post("/v1/pipelines/x"), http.put("/v1/pipelines/x", params={"refresh": "maybe"})
    assert [(r.status_code, sorted(r.json())) for r in refusals] == [(s, ["detail", "error"]) for s in (404, 405, 422)]
    assert refusals[1].headers["allow"] == "PUT, GET, DELETE"
    assert [http.post(path).status_code for path in ("/docs", "/internal/v1/workers/x")] == [405, 405]


def test_registrations_wait_for_a_worker(own_service):
    with http_for(own_service) as http:
        good = http.put("/v1/pipelines/good", json=GRAPH)
        bad = http.put("/v1/pipelines/bad", json=changed(0, args={"file_root": "missing"}))
    assert (good.status_code, bad.status_code, good.json()["status"]) == (202, 202, "pending")
    with pytest.raises(feedline.UnavailableError, match="no worker is up"):
        own_service.client.loader("good", timeout=1)
    own_service.add_worker()
    client = own_service.client
    eventually(lambda: [item["status"] for item in client.pipelines()] == ["failed", "ready"])
    assert "does not exist" in client.describe("bad")["reason"]
    with pytest.raises(feedline.DataError, match="does not exist"):
        client.loader("bad")


@pytest.mark.slow
def test_a_listing_shows_progress_and_moves_on_when_its_worker_falls_silent(own_service, monkeypatch, caplog):
    monkeypatch.setattr(readiness, "_REPORT_SECONDS", 0)
    status = {"address": "", "host": "", "device": "cpu", "device_reason": "", "gpu_uuid": None, "threads": 1}
    seen = []
    with concurrent.futures.ThreadPoolExecutor() as pool, http_for(own_service) as http:

        def beat(listing):
            return http.put("/internal/v1/workers/slow", json=status | {"loaders": 0, "listing": listing}).json()[
                "list"
            ]

        registering = pool.submit(own_service.client.register, "train", GRAPH, progress=seen.append)
        (job,) = eventually(lambda: beat({}))
        eventually(lambda: not beat({job["version"]: {"listed": 1234}}) and 1234 in seen)
        own_service.control.kill()
        own_service.start_control(own_service.port)
        summing = {job["version"]: {"listed": 1234, "summed": [2 * 10**9, 15 * 10**10]}}
        eventually(lambda: not beat(summing) and "checksums: 2.0 of 150.0 GB" in caplog.text)
        own_service.add_worker()
        assert registering.result()["samples"] == 53


def test_a_registration_survives_a_killed_control_plane_and_worker(own_service, two_epochs):
    worker = own_service.add_worker()
    before = own_service.client.register("train", recipe(size=96))
    with own_service.client.loader("train") as loader:
        own_service.control.kill()
        assert contents(loader) == two_epochs[0]
        own_service.start_control(own_service.port)
        assert own_service.client.describe("train") == before
        assert own_service.client.register("other", GRAPH)["status"] == "ready"  # so the worker has rejoined

        batches = iter(loader)
        seen = [next(batches)]
        worker.kill()
        own_service.add_worker()
        assert contents(seen) + contents(batches) == two_epochs[1]


@pytest.mark.parametrize("listening", [False, True])
def test_an_unreachable_service_is_named(listening):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listening:
            silent.listen()
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(feedline.UnavailableError, match=address):
            feedline.connect(f"http://{address}", timeout=0.5).register("train", GRAPH)
        with pytest.raises(feedline.UnavailableError, match=address):
            feedline.connect(address).loader("train", timeout=0.5)


def test_an_unreachable_worker_is_named(own_service):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        own_service.add_worker("cpu", "--advertise", address)
        own_service.client.register("train", GRAPH)
        with pytest.raises(feedline.UnavailableError, match=address):
            own_service.client.loader("train", timeout=1)
