"""Snapshots that an earlier release made of these formats still give their samples."""

import json

import pytest

from feedline._core.order import Rows
from feedline_server.data.listing.comparison import contents_digest
from feedline_server.data.listing.snapshot import load_snapshot
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import attach_dataset, list_dataset
from feedline_server.engine.compile.program import Program, task_for
from feedline_server.engine.core import Engine
from tests.support import DATA

FOLDER = DATA / "stored" / "readers-2"


@pytest.mark.parametrize("kind", ["mxnet", "caffe", "caffe2", "nemo_asr", "sequence"])
def test_a_stored_listing_gives_its_samples_and_is_made_again(kind):
    stored, roots = json.loads((FOLDER / "expected.json").read_text())[kind], Roots([FOLDER / "data"])
    graph = CheckedGraph(stored["graph"])
    attach_dataset(graph, load_snapshot((FOLDER / f"{kind}.npz").read_bytes()), roots)
    batch = Engine(None, 1).prepare(Program(graph, False), task_for([Rows(0, 0, 0, 2, 0, 0)]))
    assert [place.value.data.tolist() for place in batch.places] == stored["outputs"]
    assert contents_digest(list_dataset(CheckedGraph(stored["graph"]), roots, earlier=[])) == stored["digest"]
