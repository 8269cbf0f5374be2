"""What users have stored must open in every later release. Add fixtures here; never change one."""

import contextlib
import json
import os
import shutil
import sqlite3

import psycopg
import pytest

import feedline
from feedline_server.control.db.database import Database
from tests.harness.service import Service
from tests.support import DATA

STORED = DATA / "stored" / "format-1"
STORED_IN_POSTGRES = DATA / "stored" / "postgres-1"
READERS = DATA / "stored" / "readers-1"
REGISTRY_2 = DATA / "stored" / "registry-2"
PHOTOS = DATA / "field-inputs"
ARRAYS = "numpy"


def summary(images, draws):
    return [[list(image.shape), int(image.sum()), *draw.tolist()] for image, draw in zip(images, draws, strict=True)]


def assert_resumes(service, checkpoint):
    service.add_worker()
    with service.client.loader("stored", ragged=[0]) as loader:
        loader.load_state_dict(json.loads(checkpoint.read_text()))
        seen = [[b.indices.tolist(), summary(b[0], b[1]), b[2].tolist(), b[3].tolist()] for b in loader]
    assert service.client.register("stored", (STORED / "pipeline.json").read_bytes())["version"] == loader.version
    assert seen == json.loads((STORED / "batches.json").read_text())


@pytest.fixture
def restored(postgres):
    """The URL of a database made from what `pg_dump --inserts --no-owner` wrote."""
    url = postgres.new_database()
    with psycopg.connect(url) as connection:
        connection.execute((STORED_IN_POSTGRES / "registry.sql").read_text())
    return url


def test_a_registry_and_a_checkpoint_resume_with_the_same_order_and_draws():
    with Service(PHOTOS, state_from=STORED / "registry.sqlite") as service:
        assert_resumes(service, STORED / "checkpoint.json")


@pytest.mark.slow
def test_a_version_without_checksums_gains_them_or_gives_way_to_a_rewrite(tmp_path):
    pipelines = json.loads((READERS / "pipelines.json").read_text())
    data = shutil.copytree(READERS / "data", tmp_path / "data")
    with Service(data, state_from=READERS / "registry.sqlite") as service:
        service.add_worker()
        client, (file, *_) = service.client, sorted((data / "arrays").rglob("*.npy"))
        name = next(name for name, graph in pipelines.items() if graph["nodes"][0]["op"] == "readers.numpy")
        stored, original = client.describe(name), file.read_bytes()
        shutil.copy2(file, spare := tmp_path / "spare")
        file.write_bytes(rewritten := original[:-1] + bytes([original[-1] ^ 1]))
        assert client.register(name, pipelines[name])["version"] != stored["version"]

        client.delete(name, client.describe(name)["version"])
        shutil.copy2(spare, file)
        kept = client.register(name, pipelines[name])
        assert kept["version"] == stored["version"] and kept["digest"] and not stored["digest"]
        damaged = [sample.name for sample in client.check(name)]
        file.write_bytes(rewritten)
        assert [sample.name for sample in client.check(name)] == [file.name, *damaged]


@pytest.mark.slow
def test_a_version_without_checksums_refuses_a_file_that_is_newer_than_it_and_the_others(tmp_path):
    data, registry = (
        shutil.copytree(READERS / "data", tmp_path / "data"),
        shutil.copy(READERS / "registry.sqlite", tmp_path),
    )
    with contextlib.closing(sqlite3.connect(registry, isolation_level=None)) as db:
        db.execute("UPDATE versions SET created = 1000")
    for file in (data / "arrays").iterdir():
        os.utime(file, (0, 2000 if file.name == "00.npy" else 1000))
    with Service(data, state_from=registry) as service:
        service.add_worker()
        modified = [sample.name for sample in service.client.check(ARRAYS) if "modified since" in sample.reason]
        assert modified == ["00.npy"]


def listed(loader):
    outputs = ((b, ([sample.tolist() for sample in output] for output in b)) for b in loader)
    return [[b.indices.tolist(), b.mask.tolist(), *lists] for b, lists in outputs]


@pytest.mark.slow
@pytest.mark.parametrize("stored", [READERS, REGISTRY_2], ids=["1", "2"])
def test_each_readers_snapshot_gives_the_same_batches_weights_and_stand_ins(stored):
    with Service(READERS / "data", state_from=stored / "registry.sqlite") as service:
        service.add_worker()
        for name, want in json.loads((READERS / "batches.json").read_text()).items():
            with service.client.loader(name, on_error="skip", ragged=True) as loader:
                assert listed(loader) == want


@pytest.mark.filterwarnings("ignore:pipeline")
def test_registry_2_and_its_checkpoint_hold_for_a_copy_and_not_for_a_rewrite(tmp_path):
    data = shutil.copytree(READERS / "data", tmp_path / "data", copy_function=shutil.copyfile)
    graph, want = (json.loads((READERS / f"{part}.json").read_text())[ARRAYS] for part in ("pipelines", "batches"))
    state = json.loads((REGISTRY_2 / "checkpoint.json").read_text())
    with Service(data, state_from=REGISTRY_2 / "registry.sqlite") as service:
        service.add_worker()
        client, file = service.client, data / "arrays/00.npy"
        original = file.read_bytes()
        file.write_bytes(original[:-1] + bytes([original[-1] ^ 1]))
        assert [sample.name for sample in client.check(ARRAYS) if "bytes differ" in sample.reason] == [file.name]
        file.write_bytes(original)
        for is_kept in (True, False):
            assert (client.register(ARRAYS, graph)["version"] == state["version"]) == is_kept
            with client.loader(ARRAYS, on_error="skip", ragged=True) as loader:
                loader.load_state_dict(state)
                assert listed(loader) == want[1:]
            client.delete(ARRAYS)


@pytest.mark.slow
def test_a_registry_in_postgres_resumes_alike_and_takes_new_versions(restored):
    with Service(PHOTOS, control_arguments=["--database-url", restored]) as service:
        assert_resumes(service, STORED_IN_POSTGRES / "checkpoint.json")
        newer = service.client.register("stored", json.loads((STORED / "pipeline.json").read_text()) | {"seed": 12})
        assert service.client.describe("stored") == newer


@pytest.mark.slow
def test_a_registry_in_postgres_from_a_later_release_is_refused_untouched(restored, tmp_path):
    with psycopg.connect(restored, autocommit=True) as connection:
        connection.execute("UPDATE alembic_version SET version_num = '999'")
        with pytest.raises(feedline.StateError, match="later release"):
            Database(tmp_path, restored)
        assert connection.execute("SELECT version_num FROM alembic_version, versions").fetchall() == [("999",)]


def test_a_serialized_pipeline_runs(monkeypatch):
    monkeypatch.chdir(PHOTOS)
    images, draws, *_ = feedline.Pipeline.deserialize(filename=STORED / "pipeline.json").run()
    assert summary(images, draws) == json.loads((STORED / "first-run.json").read_text())


def test_a_registry_from_a_later_release_is_refused_untouched(tmp_path):
    path = shutil.copy(STORED / "registry.sqlite", tmp_path)
    with sqlite3.connect(path) as connection:
        connection.execute("UPDATE alembic_version SET version_num = '999'")
    with pytest.raises(feedline.StateError, match="later release"):
        Database(tmp_path)
    assert connection.execute("SELECT count(*) FROM versions").fetchone() == (1,)


def test_a_damaged_registry_is_named(tmp_path):
    (tmp_path / "registry.sqlite").write_bytes(b"not a database" * 100)
    with pytest.raises(feedline.StateError, match=r"registry\.sqlite: file is not a database"):
        Database(tmp_path)
