"""What users have stored must open in every later release. Add fixtures here; never change one."""

import json
import shutil
import sqlite3

import pytest

import feedline
from feedline_server.control.database import Database
from tests.service.harness import Service
from tests.support import DATA

STORED = DATA / "stored" / "format-1"
PHOTOS = DATA / "field-inputs"


def summary(images, draws):
    return [[list(image.shape), int(image.sum()), *draw.tolist()] for image, draw in zip(images, draws, strict=True)]


def test_a_registry_and_a_checkpoint_resume_with_the_same_order_and_draws():
    with Service(PHOTOS, state_from=STORED / "registry.sqlite") as service:
        service.add_worker()
        with service.client.loader("stored", ragged=[0]) as loader:
            loader.load_state_dict(json.loads((STORED / "checkpoint.json").read_text()))
            seen = [[b.indices.tolist(), summary(b[0], b[1]), b[2].tolist(), b[3].tolist()] for b in loader]
        assert service.client.register("stored", (STORED / "pipeline.json").read_bytes())["version"] == loader.version
    assert seen == json.loads((STORED / "batches.json").read_text())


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
