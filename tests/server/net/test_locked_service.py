"""`feedline serve` with both tokens and mutual TLS, as its owner, its trainers and strangers find it."""

import json
import logging
from pathlib import Path

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import feedline
from feedline._service.credentials import Credentials
from feedline._service.endpoint import Endpoint
from feedline.v1 import worker_pb2 as wire
from feedline.v1.worker_pb2_grpc import WorkerServiceStub
from tests.harness.certificates import variables
from tests.harness.locked import FILES, GRAPH, READ_TOKEN, TOKEN, WRONG_TOKEN, Locked, read
from tests.harness.service import feedline_says


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    locked = Locked(tmp_path_factory.mktemp("locked"))
    flags = "--token", TOKEN, "--read-token", READ_TOKEN
    with locked.serve(*flags, **locked.server, client_ca=locked.authority.path) as locked.daemon:
        locked.url = locked.daemon.wait_for(r"serving at (https://\S+);")[1]
        locked.connect().register("files", GRAPH)
        yield locked


@pytest.mark.parametrize(
    ("transport", "helper"), [("shm", False), ("tcp", False), ("tcp", True), ("grpc", False), ("grpc", True)]
)
def test_a_trainer_reads_with_the_read_only_token(locked, transport, helper):
    assert read(locked.connect(READ_TOKEN), transport=transport, helper=helper) == FILES


def test_the_read_only_token_changes_nothing(locked):
    trainer = locked.connect(READ_TOKEN)
    for change in (lambda: trainer.register("other", GRAPH), lambda: trainer.delete("files")):
        with pytest.raises(feedline.AccessError, match="read-only"):
            change()
    version = trainer.describe("files")["version"]
    with locked.http(READ_TOKEN) as http:
        assert http.put("/internal/v1/workers/mine", json={}).status_code == 403
        for path in ("/internal/v1", "/v1/%2e%2e/internal/v1", "/%69nternal/v1"):
            assert http.get(f"{path}/versions/{version}/snapshot").status_code in (403, 404)
        assert http.get("/metrics").status_code == 200
    assert [pipeline["name"] for pipeline in trainer.pipelines()] == ["files"]


@pytest.mark.parametrize(("token", "message"), [(None, "needs a token"), (WRONG_TOKEN, "does not accept this token")])
def test_the_control_plane_refuses_at_once(locked, token, message):
    client = locked.connect(token)
    large = json.dumps(GRAPH) + " " * (8 << 20)  # is refused while it is still being sent
    for call in (client.pipelines, lambda: client.loader("files"), lambda: client.register("other", large)):
        with pytest.raises(feedline.AccessError, match=message):
            call()


def test_every_route_but_the_probes_needs_a_token_and_says_so(locked):
    with locked.http() as http:
        paths = http.get("/openapi.json").json()["paths"]
        routes = {(method, path): spec["security"] for path in paths for method, spec in paths[path].items()}
        assert len(routes) >= 10
        assert {path for (_, path), security in routes.items() if not security} == {"/healthz", "/readyz"}
        routes[("put", "/internal/v1/workers/mine")] = routes[("get", "/unknown")] = True
        for (method, path), security in routes.items():
            answer = http.request(method, path.replace("{name}", "files"))
            wanted = (401, "Bearer") if security else (200, None)
            assert (answer.status_code, answer.headers.get("www-authenticate")) == wanted, (method, path)


def test_the_web_pages_files_are_open_and_its_data_takes_either_token(locked):
    data = ["/v1/pipelines", "/v1/pipelines/files", "/v1/pipelines/files/versions", "/v1/workers", "/v1/loaders"]
    with locked.http() as http:
        assert [http.get(path).status_code for path in ("/", "/page/main.js")] == [200, 200]
        assert {http.get(path).status_code for path in (*data, "/page/%2e%2e/v1/workers")} == {401}
        assert http.put("/").status_code == 401
    for token in (READ_TOKEN, TOKEN):
        with locked.http(token) as http:
            assert {http.get(path).status_code for path in data} == {200}
    with locked.http(TOKEN, certified=False) as http:
        assert http.get("/").status_code == 403


@pytest.mark.parametrize("header", [TOKEN, f"Basic {TOKEN}", "Bearer", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}\xe9"])
def test_what_only_resembles_the_token(locked, header):
    with locked.http() as http:
        assert http.get("/v1/pipelines", headers={"authorization": header.encode("latin-1")}).status_code == 401


@pytest.mark.parametrize("token", [None, WRONG_TOKEN])
def test_a_worker_answers_only_health_checks_without_the_token(locked, token):
    metadata = Credentials(token).headers
    with locked.channel() as channel:
        stub = WorkerServiceStub(channel)
        for call in (
            lambda: next(stub.Feed(iter([]), metadata=metadata)),
            lambda: next(stub.Read(wire.ReadRequest(), metadata=metadata)),
            ProtoReflectionDescriptorDatabase(channel).get_services,
        ):
            with pytest.raises(grpc.RpcError) as caught:
                call()
            assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert answer.status == answer.SERVING


def test_the_control_plane_says_what_is_wrong_with_a_certificate(locked):
    for changes, message in (
        ({"ca_cert": locked.stranger.path}, "is not trusted"),
        ({"ca_cert": ""}, "is not trusted"),
        ({"client_cert": "", "client_key": ""}, "needs a client certificate"),
        (locked.stranger.for_client(), "refuses the client certificate"),
    ):
        with pytest.raises(feedline.AccessError, match=message):
            locked.connect(**changes).pipelines()
    with pytest.raises(feedline.AccessError, match="Hostname mismatch"):
        feedline.connect(locked.url.replace("127.0.0.1", "localhost"), **locked.tls).pipelines()
    with pytest.raises(feedline.UnavailableError, match="write https://"):
        feedline.connect(locked.url.replace("https", "http")).pipelines()


def test_probes_need_no_certificate(locked):
    with locked.http(TOKEN, certified=False) as http:
        assert [http.get(path).status_code for path in ("/healthz", "/readyz", "/metrics")] == [200, 200, 403]


def test_a_worker_needs_a_certificate_from_its_authority(locked):
    for changes in ({"client_cert": None, "client_key": None}, locked.stranger.for_client()):
        with locked.channel(**changes) as channel, pytest.raises(grpc.RpcError) as caught:
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE


def test_variables_stand_in_for_arguments(locked, monkeypatch):
    for name, value in variables(control=locked.url.removeprefix("https://"), token=f"{TOKEN}\n", **locked.tls).items():
        monkeypatch.setenv(name, value)
    assert read(feedline.connect()) == FILES
    with pytest.raises(feedline.AccessError, match="needs a token"):
        feedline.connect(token="").pipelines()


def test_the_systems_authorities_count_for_workers_too(locked, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", locked.authority.path)
    monkeypatch.setenv("no_proxy", "*")
    assert read(locked.connect(ca_cert="")) == FILES


def test_secrets_stay_out_of_logs_reprs_and_command_lines(locked, caplog):
    caplog.set_level(logging.DEBUG)
    with pytest.raises(feedline.AccessError) as refusal:
        locked.connect(WRONG_TOKEN).pipelines()
    client, before = locked.connect(), psutil.Process().children()
    with client.loader("files", transport="grpc", helper=True) as loader:
        next(iter(loader))
        (helper,) = set(psutil.Process().children()) - set(before)
        (worker,) = psutil.Process(locked.daemon.process.pid).children()
        shown = [helper.cmdline(), worker.cmdline(), loader, vars(loader), loader.stats(), loader.state_dict()]
    endpoint = Endpoint("worker:1", "worker", client._control.credentials)
    shown += [client, vars(client._control), endpoint, client.workers(), client.describe("files"), refusal.value]
    stored = b"".join(path.read_bytes() for path in locked.folder.glob("*.sqlite*"))
    text = repr(shown) + caplog.text + locked.daemon.log + stored.decode("latin-1")
    assert "HTTP Request" in caplog.text and stored
    key = Path(locked.tls["client_key"]).read_text().splitlines()[1]
    assert not [secret for secret in (TOKEN, READ_TOKEN, WRONG_TOKEN, key) if secret in text]


@pytest.mark.slow
def test_the_commands_take_credentials(locked, tmp_path):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in ({"control": locked.url} | locked.tls).items()]
    (tmp_path / "graph.json").write_text(json.dumps(GRAPH))
    register = "register", "files", tmp_path / "graph.json", *flags
    assert "6 samples" in feedline_says(*register, "--token", TOKEN)
    assert "read-only" in feedline_says(*register, status=1, FEEDLINE_TOKEN=READ_TOKEN)
    assert "needs a token" in feedline_says("list", *flags, status=1)
    trainer = variables(control=locked.url, token=READ_TOKEN, **locked.tls)
    assert "files" in feedline_says("list", **trainer)
    assert json.loads(feedline_says("bench", "files", "--seconds", 0, "--json", **trainer))


def _from_torch(service):
    from feedline.plugin.pytorch import FeedlineGenericIterator

    with FeedlineGenericIterator("files", ["bytes"], service=service) as batches:
        return [row.numpy().tobytes() for (batch,) in batches for row in batch["bytes"]]


def _from_jax(service):
    from feedline.plugin.jax import FeedlineGenericIterator

    with FeedlineGenericIterator("files", ["bytes"], service=service) as batches:
        return [bytes(row.tolist()) for batch in batches for row in batch["bytes"]]


def _from_tensorflow(service):
    from feedline.plugin.tf import FeedlineDataset

    dataset = FeedlineDataset("files", service=service).take(3)
    return [row.numpy().tobytes() for batch in dataset for row in batch]


@pytest.mark.frameworks
@pytest.mark.parametrize("read_with", [_from_torch, _from_jax, _from_tensorflow])
def test_the_plugins_take_a_client_or_the_variables(locked, monkeypatch, read_with):
    assert read_with(locked.connect(READ_TOKEN)) == FILES
    for name, value in variables(**locked.tls).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(feedline.AccessError, match="needs a token"):
        read_with(locked.url)
    monkeypatch.setenv("FEEDLINE_TOKEN", READ_TOKEN)
    assert read_with(locked.url) == FILES
