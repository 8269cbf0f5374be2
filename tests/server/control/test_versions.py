"""Which version a registration makes or keeps, and which one a client then reads."""

import concurrent.futures
import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import threading

import httpx
import pytest

import feedline
from feedline import Pipeline, fn
from feedline_server.control.db.database import Database
from feedline_server.control.digests import version_digest
from feedline_server.control.registrar import Registrar
from feedline_server.control.registry import Registry
from feedline_server.control.submission import Submission
from feedline_server.data.listing.listing import ListingBuilder
from feedline_server.data.listing.snapshot import dump_snapshot
from feedline_server.engine.compile.checked_graph import CheckedGraph
from tests.harness.numbered import numbered, values, write_arrays
from tests.harness.service import FEEDLINE, Service, eventually
from tests.harness.stores import FakeStore
from tests.support import DATA


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("versions")) as running:
        write_arrays(running.data_root / "low", 40)
        write_arrays(running.data_root / "high", 40, base=9000)
        running.add_worker()
        yield running


def versions_of(service, name):
    return [
        each["version"] for each in httpx.get(f"{service.url}/v1/pipelines/{name}/versions", trust_env=False).json()
    ]


def test_each_client_of_a_sweep_reads_what_it_registered(service):
    low, high, stranger = (feedline.connect(service.url) for _ in range(3))
    low.register("sweep", numbered("low"))
    write_arrays(service.data_root / "uneven", 3, base=9000)
    high.register("sweep", numbered("uneven"))
    checked = []
    assert not list(low.check("sweep", progress=lambda done, total: checked.append(total))) and checked[0] == 40
    assert low.samples("sweep", [39])[0]["name"] == "00039.npy"
    for client, want in ((low, range(40)), (high, range(9000, 9003)), (stranger, range(9000, 9003))):
        with client.loader("sweep") as loader:
            assert sorted(values(loader)) == list(want)


def test_a_version_that_proves_unchanged_while_it_is_answered_still_has_its_graph(tmp_path):
    pipeline = Pipeline(1)
    pipeline.set_outputs(*fn.readers.file(file_root="train"))
    (listing := ListingBuilder()).add("0.jpg", 0, 100)
    graph, snapshot = pipeline.to_dict(), dump_snapshot([listing.finish()])
    with contextlib.closing(Database(tmp_path)) as database:
        registrar = Registrar(database, registry := Registry(database))
        kept = registrar.register("again", Submission.of(CheckedGraph(graph)), refresh=True).version
        registrar.complete(kept, snapshot)
        pending = registrar.register("again", Submission.of(CheckedGraph(graph)), refresh=True).version
        assert registry.describe("again", pending)["version"] == pending != kept
        registrar.complete(pending, snapshot)
        assert registry.describe("again", pending)["version"] == kept
        assert registry.graph_text(pending) == registry.graph_text(kept) and registry.graph(pending)
        registry.delete("again", kept)
        assert registry.graph(pending) is None


def test_a_kept_version_has_its_own_graph_however_long_the_listing_takes(service, monkeypatch):
    client, graph = feedline.connect(service.url), numbered("low").to_dict()
    first, ask = client.register("slow", graph), client._control.json
    graph["nodes"][0]["source"] = "moved.py:1"

    def answered_at_once(method, path, *timeout, params, **options):
        return ask(method, path, *timeout, params=params | ({"wait": 0} if method == "PUT" else {}), **options)

    monkeypatch.setattr(client._control, "json", answered_at_once)
    assert client.register("slow", graph) == first


def test_a_runner_runs_what_its_client_registered(service):
    clients = [feedline.connect(service.url) for _ in range(2)]
    for factor, client in enumerate(clients, 2):
        pipeline = Pipeline(1)
        pipeline.set_outputs(fn.external_source(name="x") * factor)
        client.register("scale", pipeline)
    assert [client.run("scale", x=b"\5")[0].item() for client in clients] == [10, 15]


def test_a_deleted_own_version_is_not_replaced_by_anothers(service):
    mine, other = (feedline.connect(service.url) for _ in range(2))
    version = mine.register("taken", numbered("low"))["version"]
    other.register("taken", numbered("high"))
    other.delete("taken", version)
    with pytest.raises(feedline.NotFoundError, match=version):
        mine.loader("taken")
    other.register("taken", numbered("low", seed=8).to_dict() | {"batch_size": 5})
    with mine.loader("taken") as loader:
        assert (loader.seed, loader.batch_size) == (7, 4)


def test_corrected_labels_are_read_by_default_over_every_route(service, tmp_path):
    pipeline = Pipeline(8)
    pipeline.set_outputs(fn.readers.file(file_root="low", file_list="labels.txt")[1])
    pipeline.serialize(filename=(source := tmp_path / "labels.json"))

    def over_rest(**params):
        url = f"{service.url}/v1/pipelines/labels"
        httpx.put(url, content=source.read_bytes(), params={"wait": 60, **params}, trust_env=False).raise_for_status()

    def over_cli(*flags):
        subprocess.run([*FEEDLINE, "register", "labels", source, "--control", service.url, *flags], check=True)

    steps = [
        (lambda: feedline.connect(service.url).register("labels", pipeline), 0),
        (lambda: feedline.connect(service.url).register("labels", pipeline), 1),
        (lambda: over_rest(refresh=False), 1),
        (over_rest, 3),
        (lambda: over_cli("--no-refresh"), 3),
        (over_cli, 5),
    ]
    for label, (register, want) in enumerate(steps):
        (service.data_root / "labels.txt").write_text(f"00000.npy {label}\n")
        register()
        with feedline.connect(service.url).loader("labels") as loader:
            assert values(loader) == [want]


@pytest.mark.parametrize("refresh", [True, False])
def test_an_earlier_graph_gets_its_version_back_and_is_the_newest_again(service, refresh):
    name = f"back-{refresh}"
    first, second, third = (
        service.client.register(name, numbered(at), refresh=refresh) for at in ("low", "high", "low")
    )
    assert third["version"] == first["version"] == service.client.describe(name)["version"]
    assert versions_of(service, name) == [first["version"], second["version"]]


def test_registering_again_gets_past_a_damaged_snapshot(service):
    damaged = service.client.register("damaged", numbered("low"))["version"]
    with contextlib.closing(sqlite3.connect(f"{service.folder}/registry.sqlite", isolation_level=None)) as db:
        db.execute("UPDATE contents SET snapshot = substr(snapshot, 1, 100) WHERE version = ?", [damaged])
    with pytest.raises(feedline.StateError, match=r"damaged.*Register the pipeline again"):
        service.client.loader("damaged")
    service.client.register("damaged", numbered("low"))
    with service.client.loader("damaged") as loader:
        assert sorted(values(loader)) == list(range(40))


def test_a_sharded_job_that_starts_again_makes_no_versions(service):
    def start():
        return [service.client.register("shards", numbered("low", 12 + i, shard_id=i, num_shards=4)) for i in range(4)]

    assert start() == start() == start()
    assert len(versions_of(service, "shards")) == 4


def test_ranks_that_ask_together_share_one_listing(tmp_path):
    write_arrays(tmp_path / "set", 40)
    with Service(tmp_path) as service, concurrent.futures.ThreadPoolExecutor(8) as ranks:
        pipelines = [numbered("set", 12 + i % 4, shard_id=i % 4, num_shards=4) for i in range(8)]
        asked = [ranks.submit(service.client.register, "together", pipeline) for pipeline in pipelines]
        eventually(lambda: service.client.pipelines() and len(versions_of(service, "together")) == 4)
        service.add_worker()
        assert [future.result()["samples"] for future in asked] == [40] * 8
        assert len(versions_of(service, "together")) == 4
        assert service.worker.log.count("is listing") == 1

        service.worker.process.terminate()
        eventually(lambda: not service.client.workers())
        with pytest.raises(feedline.UnavailableError, match="no worker is up"):
            feedline.connect(service.url, timeout=0.5).register("together", pipelines[0])
        assert service.client.register("together", pipelines[0], refresh=False) == asked[0].result()


def test_another_pipeline_on_the_same_files_reuses_their_checksums(tmp_path):
    names = [f"{number}.bin" for number in range(40)]
    with FakeStore() as store, Service(store.put({name: name.encode() * 100 for name in names})) as service:
        service.add_worker()
        for name, output, samples_read in (("first", 0, 40), ("second", 1, 16)):
            pipeline = Pipeline(4)
            pipeline.set_outputs(fn.readers.file(files=names, random_shuffle=bool(output))[output])
            store.requests.clear()
            service.client.register(name, pipeline)
            assert sum(request.headers["Range"] != "bytes=0-0" for request in store.requests) == samples_read


@pytest.mark.slow
def test_long_summing_shows_outlasts_its_worker_and_ends_with_its_version(tmp_path):
    (tmp_path / "huge").touch()
    os.truncate(tmp_path / "huge", 200 * 10**9)  # of holes
    pipeline = Pipeline(1)
    pipeline.set_outputs(*fn.readers.file(files=["huge"]))
    with concurrent.futures.ThreadPoolExecutor() as pool, Service(tmp_path) as service:

        def is_summing():
            return any("of 200.0 GB" in each["reason"] for each in service.client.pipelines())

        registering = pool.submit(service.client.register, "huge", pipeline)
        service.add_worker()
        eventually(is_summing)
        service.worker.process.terminate()
        service.worker.process.wait()
        service.add_worker().wait_for("is listing")
        eventually(is_summing)
        service.client.delete("huge")
        service.worker.wait_for("no longer wanted")
        assert isinstance(registering.exception(), feedline.NotFoundError)


@pytest.mark.slow
def test_a_loader_and_its_checkpoint_outlive_a_deletion_and_the_registry(tmp_path):
    write_arrays(tmp_path / "set", 200)
    with Service(tmp_path) as service:

        def replace_worker():
            service.worker.kill()
            service.add_worker()

        service.add_worker()
        first = service.client.register("lasting", numbered("set"))
        with service.client.loader("lasting") as loader:
            want = values(loader)
        with service.client.loader("lasting") as running, service.client.loader("lasting", timeout=1) as hasty:
            batches = iter(running)
            seen, state = values([next(batches)]), json.loads(json.dumps(running.state_dict()))
            service.client.delete("lasting")
            replace_worker()
            with pytest.raises(feedline.NotFoundError, match="register it again"):
                values(hasty)
            service.client.register("lasting", numbered("set"))
            seen += values(next(batches) for _ in range(20))

            service.control.kill()
            service.worker.kill()
            for file in tmp_path.joinpath(service.folder).glob("registry.sqlite*"):
                file.unlink()
            shutil.move(tmp_path / "set", tmp_path / "old")
            shutil.copytree(tmp_path / "old", tmp_path / "set", copy_function=shutil.copyfile)
            service.start_control(service.port)
            service.add_worker()
            threading.Timer(0.5, service.client.register, ["lasting", numbered("set", seed=8)]).start()
            assert seen + values(batches) == want
            assert running.sample_names([3]) == ["00003.npy"]

        with service.client.loader("lasting") as loader:
            assert (loader.version != first["version"], loader.seed) == (True, 8)
            loader.load_state_dict(state)
            assert values(loader) == want[4:]
        write_arrays(tmp_path / "set", 201)
        service.client.delete("lasting")
        other = service.client.register("lasting", numbered("set"))["version"]
        with service.client.loader("lasting") as loader:
            with pytest.raises(feedline.NotFoundError, match=f"cannot be resumed.*'version': '{other}'"):
                loader.load_state_dict(state)
            loader.load_state_dict(state | {"version": other})
            assert len(values(loader)) == 197


def test_a_state_may_not_contradict_what_the_loader_was_told(service):
    old = service.client.register("told", numbered("low"))["version"]
    with service.client.loader("told") as loader:
        state = loader.state_dict()
    new = service.client.register("told", numbered("high"))["version"]
    for told, words in (({"version": new}, f"{old}.*{new}"), ({"seed": 99}, "seed 7.*seed=99")):
        with service.client.loader("told", **told) as loader:
            with pytest.raises(feedline.StateError, match=words):
                loader.load_state_dict(state)
            assert min(values(loader)) == 9000
    for told in ({}, {"version": old, "seed": 7}):
        with service.client.loader("told", **told) as loader:
            loader.load_state_dict(state)
            assert max(values(loader)) == 39


def test_a_job_resumes_with_the_batch_size_that_it_now_registers(service):
    service.client.register("resized", numbered("low"))
    with service.client.loader("resized") as loader:
        state, want = loader.state_dict() | {"offset": 4}, values(loader)[4:]
    service.client.register("resized", numbered("low").to_dict() | {"batch_size": 9})
    with service.client.loader("resized") as loader:
        loader.load_state_dict(state)
        batches = list(loader)
    assert [len(batch.mask) for batch in batches] == [9] * 4 and values(batches) == want


def test_the_digest_that_checkpoints_hold_never_changes():
    graph = CheckedGraph(json.loads((DATA / "stored" / "format-1" / "pipeline.json").read_text()))
    assert version_digest(graph.document, "0" * 64, {"acme.py": "1" * 64}) == "f70665d52558faa9ff2114f51a366883"


def test_threads_that_share_an_iterator_get_each_batch_once(service):
    write_arrays(service.data_root / "many", 400)
    service.client.register("shared", numbered("many"))
    with service.client.loader("shared") as loader, concurrent.futures.ThreadPoolExecutor(4) as threads:
        for _ in range(3):
            assert sorted(sum(threads.map(values, [iter(loader)] * 4), [])) == list(range(400))  # noqa: RUF017


def test_a_look_at_the_loader_within_a_loop_is_loud_unless_nothing_was_left(service):
    service.client.register("peek", numbered("low"))
    with service.client.loader("peek") as loader:
        state = loader.state_dict()
        for disturb in (lambda: next(iter(loader)), lambda: values(loader), lambda: loader.load_state_dict(state)):
            with pytest.raises(feedline.StateError, match="cannot finish its epoch"):
                for _ in loader:
                    disturb()
        assert len([batch.step == 9 and next(iter(loader)) for batch in loader]) == 10
        unstarted = iter(loader)
        loader.load_state_dict(state | {"offset": 36})
        assert len(values(unstarted)) == 4
