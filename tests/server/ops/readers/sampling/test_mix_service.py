"""readers.mix, through a service."""

import functools
import itertools
import random
import shutil

import numpy as np
import pytest
from PIL import Image

import feedline
from feedline import fn
from feedline._core.order import Rows
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.bad_samples.skipping import NoStandInError, StandIns
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from feedline_server.engine.compile.program import BadSampleError, Program, task_for
from feedline_server.engine.core import Engine
from tests.harness.service import Service, contents, feedline_says
from tests.server.control.preview.tiles import tiles_of
from tests.server.data.formats.shard_files import pipeline_of
from tests.server.ops.readers.sampling.mix_sources import Numbers, folder, records, tar
from tests.support import DATA

pytestmark = pytest.mark.filterwarnings("ignore:.*(without names|matched by name)")

TOKEN = "t" * 32
TEXTS = [f"{name} {number}" for name, count in (("a", 20), ("tar", 3), ("b", 9)) for number in range(count)]
SOURCES = [0] * 20 + [1] * 3 + [2] * 9


@pytest.fixture(scope="module")
def mixing(tmp_path_factory):
    root = tmp_path_factory.mktemp("mix")
    shutil.copytree(DATA / "stored" / "readers-1" / "data", root, dirs_exist_ok=True)
    with Service(root) as service:
        service.add_worker("cpu", "--file-cache", "1MiB")
        sources = [folder(root, "a", 20, name="photos"), tar(root, 3), folder(root, "b", 9)]
        data, labels = fn.readers.mix(sources, [5, 3, 2], 23, name="Reader")
        service.pipeline = lambda: pipeline_of([data, labels, fn.random.uniform()], 4, seed=3)
        service.client.register("mixed", service.pipeline())
        service.client.register("damaged", damaged([1, 3, 0], 8))
        yield service


def damaged(weights, epoch_size):
    """Of 12 pictures in each source, whose pixels are their number, number 7 is damaged."""
    sources = [
        fn.readers.table(path="table.csv", data_column="file", label_columns=["kind"]),
        fn.readers.table(path="{0,1}.parquet", data_column="image", label_columns=["kind"], name="embedded"),
        fn.readers.webdataset(paths="{0..1}.tar", ext=["png", "cls"], numbers=["cls"]),
    ]
    images, labels = fn.readers.mix(sources, weights, epoch_size)
    return pipeline_of([fn.decoders.image(images, output_type="gray"), labels], 4)


def rows(*loaders, steps=None):
    """Each real row's index and draw, in the order of positions, once its outputs are found to be that sample's."""
    found = []
    for batch in itertools.chain(*itertools.islice(zip(*loaders, strict=True), steps)):
        assert batch.sources.tolist() == [SOURCES[index] if index >= 0 else -1 for index in batch.indices]
        for row in np.flatnonzero(batch.mask):
            assert batch[0][row].tobytes().decode() == TEXTS[batch.indices[row]]
            found.append((int(batch.indices[row]), float(batch[2][row])))
    return found


def test_a_description_tells_the_epoch_and_the_sources(mixing):
    described = mixing.client.describe("mixed")
    assert (described["samples"], described["classes"]) == (23, ["cat", "dog"])
    sources = [("photos", 20, 0.5), (None, 3, 0.3), (None, 9, 0.2)]
    assert [(one["name"], one["samples"], one["share"]) for one in described["sources"]] == sources
    assert ["labels without names" in warning for warning in described["warnings"]] == [True]
    assert mixing.client.register("mixed", mixing.pipeline())["version"] == described["version"]


def test_indices_are_named_beyond_the_epochs_length(mixing):
    assert mixing.client.samples("mixed", [31, 21, -1]) == [
        {"index": 31, "name": "dog/008.jpg", "file": None, "label": 1, "source": 2},
        {"index": 21, "name": "001", "file": f"{mixing.data_root}/shard.tar", "label": 1, "source": 1},
        None,
    ]
    with pytest.raises(feedline.NotFoundError, match="has 32 samples, and so no index 32"):
        mixing.client.samples("mixed", [32])


@pytest.fixture(scope="module")
def epochs(mixing):
    with mixing.client.loader("mixed", ragged=[0]) as loader:
        return [rows(loader) for _ in range(3)]


def test_a_loader_gets_what_a_pipeline_computes(mixing, epochs):
    pipeline = mixing.pipeline()
    local = [np.array(sample).tobytes().decode() for _ in range(17) for sample in pipeline.run()[0]]
    assert local == [TEXTS[index] for epoch in epochs for index, _ in epoch][:68]
    assert [len(epoch) for epoch in epochs] == [23] * 3


@pytest.mark.parametrize("case", range(6))
def test_any_ranks_and_batch_sizes_and_a_resume_on_others_give_the_same_epochs(mixing, epochs, case):
    def ranks(count):
        options = {"batch_size": pick.randint(1, 4), "last_batch": pick.choice(["partial", "pad"]), "ragged": [0]}
        return [mixing.client.loader("mixed", rank=rank, world_size=count, **options) for rank in range(count)]

    pick = random.Random(case)
    before = ranks(1 + case % 3)
    first, begun, state = rows(*before), rows(*before, steps=1), before[0].state_dict()
    for loader in before:
        loader.close()
    for loader in (after := ranks(1 + (case + 1 + case // 3) % 3)):
        loader.load_state_dict(state)
    assert [first, begun + rows(*after), rows(*after)] == epochs
    for loader in after:
        loader.close()


def test_a_stand_in_comes_from_the_bad_samples_source(mixing):
    with mixing.client.loader("damaged", on_error="skip", ragged=True) as loader:
        stand_ins = []
        for _ in range(6):
            batches = list(loader)
            assert np.bincount(np.concatenate([batch.sources for batch in batches])).tolist() == [2, 6]
            assert all(b[0][row][1, 1, 0] == b.indices[row] % 12 for b in batches for row in range(4))
            stand_ins += [index for batch in batches for index in batch.indices[~batch.mask].tolist()]
        found = sorted((sample.index, sample.source, sample.name) for sample in loader.bad_samples)
    assert found == [(7, 0, "images/07.png"), (19, 1, "07.png")]
    assert stand_ins == [15, 21, 12, 11]  # checkpoints depend on these


def test_a_source_with_one_row_in_an_epoch_has_a_stand_in_too(mixing):
    mixing.client.register("rare", damaged([0, 0, 1], 1))
    with mixing.client.loader("rare", on_error="skip", ragged=True, max_bad_share=1) as loader:
        batches = [batch for _ in range(12) for batch in loader]
    assert sorted(b.indices[0] for b in batches if b.mask[0]) == [24 + number for number in range(12) if number != 7]
    assert [batch.sources.tolist() for batch in batches] == [[2]] * 12


def test_a_batch_that_spans_epochs_has_stand_ins_only_for_its_bad_rows(mixing):
    graph = CheckedGraph(damaged([0, 0, 1], 5).to_dict())
    list_dataset(graph, Roots([str(mixing.data_root)]))
    program, engine = Program(graph, False), Engine(None, 1)
    asked = task_for([Rows(0, epoch, 0, 5) for epoch in range(5)])
    stand_ins, is_bad = StandIns(program, asked), graph.mix.indices(asked) == 31
    for _ in range(2):
        with pytest.raises(BadSampleError) as error:
            engine.prepare(program, stand_ins.task())
        stand_ins.add(error.value, functools.partial(engine.prepare, program))
    task = engine.prepare(program, stand_ins.task()).task
    assert [one.row for one in task.skipped] == np.flatnonzero(is_bad).tolist()
    assert (task.positions == asked.positions)[~is_bad].all()
    # A mount may go between a stand-in's trial and its use. The loader must then be able to ask another worker.
    with pytest.raises(NoStandInError, match="stood in") as error:
        stand_ins.add(BadSampleError("gone.", task.skipped[0].row, 25, [25]), None)
    assert error.value.mismatches == [25]


def test_a_check_tries_all_of_every_source_and_says_what_a_loader_would(mixing):
    found = list(mixing.client.check("damaged"))
    assert [(sample.index, sample.source) for sample in found] == [(7, 0), (19, 1), (31, 2)]
    assert ", sample 19 (07.png in 1.parquet, row 1 of source 1 'embedded'): " in found[1].reason
    with mixing.client.loader("damaged", ragged=True) as loader, pytest.raises(feedline.DataError) as error:
        list(loader), list(loader)
    assert str(error.value) in [sample.reason for sample in found]


def test_a_preview_names_each_tile_and_its_class(mixing):
    mixing.client.register("shown", damaged([1, 1, 0], 24))
    tiles = {tile["index"]: tile for tile in tiles_of(mixing, "shown", count=24)}
    told = [(tiles[index]["source"], tiles[index]["name"], tiles[index]["label"]) for index in (0, 23)]
    assert told == [(0, "images/00.png", "ant"), (1, "11.png", "cat")] and tiles[19]["label"].startswith("bad sample")


def test_a_file_that_changes_is_a_bad_sample_and_labels_are_the_mixs(mixing):
    root = mixing.data_root
    mixing.client.register("edited", pipeline_of(fn.readers.mix([folder(root, "c", 4), folder(root, "d", 4, "xy")]), 8))
    assert [sample["label"] for sample in mixing.client.samples("edited", range(8))] == [0, 0, 1, 1, 2, 2, 3, 3]
    (root / "d" / "y" / "003.jpg").write_text("D 3")
    with mixing.client.loader("edited", on_error="skip") as loader:
        (batch,) = loader
        assert [(sample.index, sample.source, sample.name) for sample in loader.bad_samples] == [(7, 1, "y/003.jpg")]
        assert loader.class_names(batch[1]) == [["cat", "dog", "x", "y"][index // 2] for index in batch.indices]


def test_sources_that_differ_are_refused_at_registration(mixing):
    (mixing.data_root / "scores.csv").write_text("score\n0.5\n")
    sources = [records(mixing.data_root, "x", 1)["label"], fn.readers.table(path="scores.csv", label_columns=["score"])]
    with pytest.raises(feedline.ArgumentError, match=r"output 0 of source 1, fn.readers.table .* is float64"):
        mixing.client.register("unlike", pipeline_of(fn.readers.mix(sources)))


@pytest.mark.slow
def test_a_python_data_set_is_a_source(tmp_path):
    mixed = fn.readers.mix([folder(tmp_path, "a", 20), fn.readers.dataset(Numbers(), [0, 1])], [1, 1], 10)
    with Service(tmp_path, env={"FEEDLINE_TOKEN": TOKEN}, token=TOKEN) as service:
        service.add_worker("cpu", "--allow-code", "--processes", 1)
        service.client.register("python", pipeline_of(mixed, 10))
        with service.client.loader("python", ragged=[0]) as loader:
            (batch,) = loader
    texts = [sample.tobytes().decode() for sample in batch[0]]
    assert texts == [f"a {index}" if index < 20 else f"python {index - 20}" for index in batch.indices]
    assert sorted(batch.indices[batch.sources == 1]) == [20, 21, 22, 23, 24]


@pytest.mark.slow
def test_the_command_line_counts_the_samples_of_all_sources(mixing):
    assert "3 of 36 samples are bad." in feedline_says("check", "damaged", status=3, FEEDLINE_CONTROL=mixing.url)


@pytest.mark.slow
def test_a_lost_worker_changes_nothing(mixing):
    with Service(mixing.data_root) as service:
        workers = {worker.address: worker for worker in (service.add_worker(), service.add_worker())}
        service.client.register("damaged", damaged([1, 2, 3], 120))
        with service.client.loader("damaged", on_error="skip", workers=1) as loader:
            want = contents(loader)
            loader.set_epoch(0)
            begun = contents(itertools.islice(batches := iter(loader), 3))
            workers[max(counts := loader.stats()["workers"], key=counts.get)].kill()
            assert begun + contents(batches) == want


@pytest.mark.slow
def test_a_sample_that_is_too_large_is_skipped(tmp_path):
    for name, number in itertools.product("ab", range(8)):
        (tmp_path / name).mkdir(exist_ok=True)
        Image.new("1", (6000, 6000) if (name, number) == ("b", 5) else (4, 4)).save(tmp_path / name / f"{number}.png")
    files, _ = fn.readers.mix([fn.readers.file(file_root=name) for name in "ab"], [1, 4], 10)
    with Service(tmp_path) as service:
        service.add_worker("cpu", "--memory", "64MiB")
        service.client.register("large", pipeline_of(fn.decoders.image(files), 5))
        with service.client.loader("large", on_error="skip") as loader:
            assert [batch.sources.sum() for batch in loader] == [4, 4]
            (bad,) = loader.bad_samples
    assert (bad.index, bad.source) == (13, 1) and "(5.png of source 1): it is too large" in bad.reason
