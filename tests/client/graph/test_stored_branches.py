"""A stored pipeline with branches, RandAugment's draws, mixing and a user's function, and its snapshot."""

import json

import numpy as np
import pytest

import tests
from feedline._core.order import Rows
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.program import Program, task_for
from feedline_server.engine.core import Engine
from feedline_server.engine.user_code import restore_code
from feedline_server.user_code.packages import Packages
from tests.support import DATA

FOLDER = DATA / "stored/branches-1"


@pytest.fixture
def users_module(tmp_path, monkeypatch):
    """The stored graph names its function as "tests.unit.test_stored_branches:total"."""
    (tmp_path / "unit").mkdir()
    (tmp_path / "unit/test_stored_branches.py").write_text("def total(values): return values.sum(dtype='float64')")
    monkeypatch.setattr(tests, "__path__", [*tests.__path__, str(tmp_path)])


def computed():
    graph, engine = CheckedGraph(json.loads((FOLDER / "pipeline.json").read_text())), Engine(None)
    restore_code(graph, Packages(["tests"]), (FOLDER / "snapshot.npz").read_bytes(), pool=None)
    batch = engine.prepare(Program(graph, False), task_for([Rows(7, 2, 100, 8)]))
    engine.start(batch, memory := np.empty(batch.nbytes, np.uint8)).wait()
    return [value.on_host(memory[offset:]).data.tolist() for _, value, offset in batch.places]


@pytest.mark.slow
def test_it_gives_what_it_gave_when_it_was_stored(users_module):
    for got, want in zip(computed(), json.loads((FOLDER / "outputs.json").read_text()), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6)
