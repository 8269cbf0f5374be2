import json
import math
import queue
import shutil
import signal
import socket

import grpc
import httpx
import pytest

from feedline._fetch.bottleneck import ADVICE
from feedline.errors import DataError
from feedline.v1 import worker_pb2 as wire
from feedline.v1.worker_pb2_grpc import WorkerServiceStub
from tests.harness.locked import GRAPH, READ_TOKEN, TOKEN, WRONG_TOKEN, Locked, read
from tests.harness.monitoring import add_slow_worker, monitor_of, scrape, training, value
from tests.harness.ports import free_port
from tests.harness.service import Daemon, Service, eventually
from tests.support import recipe


def status(url):
    return httpx.get(url, trust_env=False, timeout=60).status_code


def listed(client, **wanted):
    return eventually(lambda: [loader for loader in client.loaders() if wanted.items() <= loader.items()])


def test_counters_hold_what_was_delivered(data_root, tmp_path):
    shutil.copytree(data_root / "train", tmp_path / "train")
    bad = sorted((tmp_path / "train").glob("*/*"))[3]
    bad.write_bytes(b"no image")
    with Service(tmp_path) as service:
        url = monitor_of(service.add_worker("cpu", "--metrics-port", 0, "--file-cache", "8MiB", "--memory", "1GiB"))
        version = service.client.register("train", recipe(size=96))["version"]
        with grpc.insecure_channel(service.address) as channel:
            for on_error, answer in ((wire.ON_ERROR_SKIP, "batch"), (wire.ON_ERROR_UNSPECIFIED, "failure")):
                requests, responses = feed(channel, version, on_error)
                requests.put(wire.FeedRequest(fetch=wire.Fetch(count=53, padding=3)))
                response = next(responses)
                assert response.HasField(answer)
                if answer == "batch":
                    batch = response.batch
                requests.put(None)
        samples = scrape(url)
        counted = ["batches", "samples", "bad_samples", "failed_batches", "delivered_bytes"]
        counts = [value(samples, f"feedline_{name}_total", pipeline="train") for name in counted]
        assert counts == [1, 52, 1, 1, batch.size]
        assert value(samples, "feedline_stage_seconds_total", stage="cpu") == batch.times.kernel_seconds > 0
        assert value(samples, "feedline_cache_lookups_total", cache="file", result="miss") == 56
        assert value(samples, "feedline_cache_lookups_total", cache="file", result="hit") >= 56
        assert value(samples, "feedline_memory_budget_bytes", memory="host") == 1 << 30
        assert 8 << 20 <= value(samples, "feedline_memory_used_bytes", memory="host") < 1 << 30
        assert service.client.loaders() == []


def feed(channel, version, on_error=wire.ON_ERROR_UNSPECIFIED):
    requests = queue.SimpleQueue()
    requests.put(wire.FeedRequest(open=wire.Open(pipeline="train", version=version, on_error=on_error)))
    requests.put(wire.FeedRequest(start=wire.Start(transport=wire.TRANSPORT_GRPC)))
    responses = WorkerServiceStub(channel).Feed(iter(requests.get, None))
    assert next(responses).HasField("opened")
    return requests, responses


def test_a_report_full_of_nonsense_does_not_cost_the_worker_its_place(service, client):
    report = wire.Report(
        loader="x" * 9999,
        host="\N{GRINNING FACE}" * 200_000,
        seconds=math.nan,
        samples_per_second=math.inf,
        wait_share=math.nan,
        queue_fill=-3,
        busy={"cpu": 7, "tea": 1},
        limit="tea",
    )
    with grpc.insecure_channel(service.address) as channel:
        requests, responses = feed(channel, client.describe("train")["version"])
        requests.put(wire.FeedRequest(fetch=wire.Fetch(count=1, report=report)))
        assert next(responses).HasField("batch")
        (loader,) = listed(client, id="x" * 32)
        requests.put(None)
    assert [loader[key] for key in ("wait_share", "queue_fill", "busy", "limit")] == [0, 0, {"cpu": 1}, None]
    assert "trainers" not in client.workers()[0]


def test_a_long_step_is_reported_as_it_ends_and_not_a_step_later(client, monkeypatch):
    monkeypatch.setattr("feedline._fetch.stats._WINDOW_SECONDS", 0)
    with client.loader("train", batch_size=3, zero_copy=False) as loader:
        batches = iter(loader)
        next(batches), next(batches)
        eventually(lambda: any(each["samples_per_second"] for each in client.loaders() if each["batch_size"] == 3))
    eventually(lambda: client.loaders() == [])


@pytest.mark.slow
def test_a_loader_is_listed_once_with_its_workers_until_it_closes(own_service):
    workers, client = [own_service.add_worker() for _ in range(2)], own_service.client
    version = client.register("train", recipe(size=96))["version"]
    with training(client, "train", 0.2, rank=1, world_size=2, batch_size=4, transport="grpc", helper=True):
        (loader,) = listed(client, limit="trainer", workers=sorted(worker.address for worker in workers))
        who = {"pipeline": "train", "version": version, "rank": 1, "world_size": 2, "batch_size": 4}
        assert (who | {"host": socket.gethostname(), "transport": "grpc"}).items() <= loader.items()
        assert 0 < loader["samples_per_second"] <= 4 / 0.2 and loader["advice"] == ADVICE["trainer"]
        assert 0 < loader["queue_fill"] <= 1
        samples = scrape(own_service.url)
        assert value(samples, "feedline_loaders") == 1
        assert value(samples, "feedline_loader_samples_per_second", loader=loader["id"], rank="1") > 0
        listed(client, epoch=2)
    eventually(lambda: client.loaders() == [])


@pytest.mark.slow
def test_starvation_rises_only_where_another_worker_would_help(own_service, tmp_path):
    client, hang = own_service.client, tmp_path / "hang"
    url = monitor_of(add_slow_worker(own_service, hang))
    client.register("train", recipe(size=96))

    def starvation():
        return value(scrape(url), "feedline_trainer_starvation")

    assert starvation() == 0
    with training(client, "train", timeout=200):
        listed(client, limit="cpu")
        eventually(lambda: starvation() > 0.5)
        hang.touch()
        try:
            listed(client, limit=None, wait_share=1, samples_per_second=0)
            assert starvation() == 0
        finally:
            hang.unlink()
    eventually(lambda: client.loaders() == [])
    with training(client, "train", workers=1):
        assert listed(client, limit="cpu")[0]["wait_share"] > 0.5 and starvation() == 0
        with training(client, "train", workers=1, seed=1):
            eventually(lambda: starvation() > 0.5)
    eventually(lambda: client.loaders() == [])
    with client.loader("train") as paused:
        next(iter(paused))
        listed(client, limit="trainer", wait_share=0, samples_per_second=0)
        assert starvation() == 0


@pytest.mark.slow
def test_a_worker_is_busy_while_it_computes(own_service):
    url = monitor_of(own_service.add_worker("cpu", "--metrics-port", 0, "--threads", 1))
    own_service.client.register("train", recipe(size=512))
    with training(own_service.client, "train"):
        eventually(lambda: value(scrape(url), "feedline_worker_busy") > 0.3)
    eventually(lambda: value(scrape(url), "feedline_worker_busy") < 0.1)


@pytest.mark.slow
def test_a_worker_is_ready_from_joining_until_it_drains(own_service, data_root):
    own_service.control.kill()
    options = ["--control", own_service.url, "--data-root", data_root, "--device", "cpu", "--metrics-port", 0]
    with Daemon("worker", *options, "--drain-seconds", 100) as worker:
        url = monitor_of(worker)
        assert [status(f"{url}/{path}") for path in ("healthz", "readyz", "other")] == [200, 503, 404]
        worker.wait_for("will keep trying the control plane")  # a short outage is retried without a word
        assert status(f"{url}/readyz") == 503
        own_service.start_control(own_service.port)
        eventually(lambda: status(f"{url}/readyz") == 200)
        own_service.client.register("train", recipe(size=96))
        with training(own_service.client, "train", 0.01):
            listed(own_service.client)
            own_service.control.kill()
            eventually(lambda: worker.log.count("will keep trying the control plane") == 2)
            assert status(f"{url}/readyz") == 200
            worker.process.send_signal(signal.SIGTERM)
            eventually(lambda: status(f"{url}/readyz") == 503)
            assert status(f"{url}/healthz") == 200
        assert worker.process.wait() == 0


@pytest.mark.slow
def test_probes_are_open_and_metrics_are_locked_like_the_rest(tmp_path):
    site, port = Locked(tmp_path), free_port()
    locks = {"token": TOKEN, "read_token": READ_TOKEN, "client_ca": site.authority.path, **site.server, **site.tls}
    with site.serve(workers=2, metrics_port=port, **locks) as daemon:
        daemon.wait_for("serving at")
        for site.url in (f"https://127.0.0.1:{port}", f"https://127.0.0.1:{port + 1}"):
            with socket.create_connection(("127.0.0.1", port)), site.http(certified=False) as stranger:
                eventually(lambda: stranger.get("/readyz").status_code == 200)
                assert [stranger.get(path).status_code for path in ("/healthz", "/metrics")] == [200, 403]
            for token, code in ((None, 401), (WRONG_TOKEN, 401), (READ_TOKEN, 200), (TOKEN, 200)):
                with site.http(token) as http:
                    assert http.get("/metrics").status_code == code
        with pytest.raises(httpx.TransportError):
            status(f"http://127.0.0.1:{port}/healthz")
        assert "Traceback" not in daemon.log


@pytest.mark.slow
def test_json_logs_have_one_object_a_line_from_every_process(tmp_path):
    site = Locked(tmp_path)
    with site.serve(log_format="json") as daemon:
        site.url, site.tls = daemon.wait_for(r"serving at (\S+);")[1], {}
        client = site.connect()
        version = client.register("files", GRAPH)["version"]
        read(client)
        (site.data / "0.jpg").unlink()
        with pytest.raises(DataError):
            read(client)
        eventually(lambda: daemon.log.count("has left") == 2)
        client.delete("files")
        entries = [json.loads(line) for line in daemon.log.splitlines()]

    def has(**facts):
        return any(facts.items() <= entry.items() for entry in entries)

    assert all({"time", "level", "logger", "message"} <= entry.keys() for entry in entries)
    assert has(logger="feedline.control", pipeline="files", version=version, samples=6)
    assert has(logger="feedline.worker", pipeline="files", rank=0, transport="shm")
    assert has(level="warning", pipeline="files", error="DataError")
    assert has(message="every version of 'files' is deleted")


@pytest.mark.slow
def test_a_taken_metrics_port_is_named_also_in_json(data_root):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        options = ["--data-root", data_root, "--control", f"http://127.0.0.1:{port}", "--metrics-port", port]
        with Daemon("worker", *options, "--log-format", "json") as worker:
            assert worker.process.wait() == 1
            entry = json.loads(worker.log)
    assert entry["error"] == "ArgumentError" and "--metrics-port" in entry["message"]
