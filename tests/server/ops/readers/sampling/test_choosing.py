"""`split`, `indices` and `limit` give samples of the whole data set, as they are there."""

import json
import os
import random

import numpy as np
import pytest

import feedline
from feedline import fn
from feedline._core.order import Place, RowIterator, Schedule
from feedline_server.data.listing.comparison import contents_digest
from feedline_server.data.listing.snapshot import dump_snapshot, load_snapshot
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from feedline_server.engine.compile.program import task_for
from feedline_server.ops.readers.fetch import summing
from tests.harness.service import indices as indices_of
from tests.server.data.formats.shard_files import listed, pipeline_of, samples_of, write_tar
from tests.server.ops.readers.sampling.every_kind import COUNT, READERS, body, write_all
from tests.server.ops.readers.versions import LONG_AGO, Version, set_times
from tests.support import recipe

MIXED = [17, 2, -1, 9, 2, 0, 16]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    set_times(folder := write_all(tmp_path_factory.mktemp("data")), LONG_AGO)
    return folder


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("elsewhere"), COUNT + 12)


@pytest.fixture(autouse=True)
def in_root(root, monkeypatch):
    monkeypatch.chdir(root)


def places(kind, **choice):
    reader = listed(READERS[kind](**choice))
    return list(map(reader.sample_place, range(len(reader.listing))))


def described(kind, **choice):
    """Each sample's place and source, and the shape and the values of each of its outputs."""
    reader, samples = listed(READERS[kind](**choice)), samples_of(READERS[kind](**choice))
    sources = reader.source_infos(0, np.arange(len(samples)))
    values = [[(output.shape, output.tolist()) for output in sample] for sample in samples]
    return list(zip(map(reader.sample_place, range(len(samples))), sources, values, strict=True))


@pytest.mark.parametrize("kind", READERS)
def test_chosen_samples_keep_their_values_names_and_classes(kind):
    whole = described(kind)
    assert len(whole) == COUNT
    assert described(kind, indices=MIXED) == [whole[index] for index in MIXED]
    side = described(kind, split=(0.0, 0.5))
    assert side == [sample for sample in whole if sample in side] and 4 <= len(side) < COUNT
    assert described(kind, split=(0.0, 0.5), indices=[3, 1, -1], limit=2) == [side[3], side[1]]
    one, every = (listed(READERS[kind](limit=limit)).listing for limit in (1, COUNT + 1))
    assert (len(one), len(every)) == (1, COUNT)
    assert (one.classes, one.column_classes) == (every.classes, every.column_classes)


@pytest.mark.parametrize("kind", READERS)
def test_sides_are_disjoint_and_whole_and_stay_as_the_data_set_grows_elsewhere(kind, grown):
    whole, cuts = places(kind), [(0, 0.3), (0.1 + 0.2, np.float32(0.7)), (0.7, 1)]
    sides = [places(kind, split=cut, seed=seed) for seed, cut in enumerate(cuts)]
    assert sorted(name for side in sides for name in side) == sorted(whole)
    os.chdir(grown)
    later = [places(kind, split=cut) for cut in cuts]
    assert [[name for name in side if name in whole] for side in later] == sides
    assert sum(map(len, later)) == COUNT + 12


@pytest.mark.parametrize("kind", ["nemo", "sequence"])
def test_the_parts_of_a_recording_stay_together(kind):
    whole, side = places(kind), places(kind, split=(0.0, 0.5))
    assert [name in side for name in whole[::2]] == [name in side for name in whole[1::2]]


def test_a_side_does_not_depend_on_how_the_data_is_reached(root, grown, tmp_path):
    def stems(results):
        reader = listed(results)
        return sorted(os.path.basename(reader.sample_name(index)) for index in range(len(reader.listing)))

    half, pets = {"split": (0.0, 0.5)}, sorted(path.relative_to(root) for path in root.glob("pets/*/*"))
    for mount in (root, grown):
        assert stems(fn.readers.file(files=[mount / pet for pet in pets], **half)) == stems(READERS["file"](**half))
    speech, keys = stems(READERS["nemo"](**half)), stems(READERS["tar"](**half))
    for shard in range(3):
        (tmp_path / f"{9 - shard}.tar").write_bytes((root / f"{shard}.tar").read_bytes())
    os.chdir(tmp_path)
    assert stems(READERS["tar"](**half)) == keys
    assert stems(fn.readers.nemo_asr(manifest_filepaths=str(root / "m.json"), **half)) == speech


@pytest.mark.parametrize(
    "pattern, options",
    [
        ("{n}.jpg", {}),
        ("c{half}/{rest}.jpg", {}),
        ("{n}/audio.wav", {"split_parts": 2}),
        ("{rest}/{half}.jpg", {"split_parts": 2}),
    ],
)
def test_a_file_has_one_side_however_it_is_spelled_and_wherever_it_is_moved(pattern, options, tmp_path, monkeypatch):
    names = [pattern.format(n=n, half=n % 2, rest=n // 2) for n in range(40)]
    for n, name in enumerate(names):
        (path := tmp_path / "pets" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(body(n))
    monkeypatch.chdir(tmp_path)

    def numbers(reader, bounds, **arguments):
        return {size - len(body(0)) for size in listed(reader(split=bounds, **arguments, **options)).listing.sizes}

    others = set(range(40)) - numbers(fn.readers.file, (0.0, 0.7), file_root="pets")
    assert 8 <= len(others) <= 16
    os.rename("pets", "moved")
    for prefix in ("moved/", "./moved//", f"{tmp_path}/moved/"):
        paths = [prefix + name for name in names]
        (tmp_path / "list.txt").write_text("".join(f"{path} 0\n" for path in paths))
        (tmp_path / "t.csv").write_text("path\n" + "\n".join(paths))
        assert numbers(fn.readers.file, (0.7, 1.0), files=paths) == others
        assert numbers(fn.readers.file, (0.7, 1.0), file_list="list.txt") == others
        assert numbers(fn.readers.table, (0.7, 1.0), path="t.csv", data_column="path") == others


def squares():
    class Squares:
        def __len__(self):
            return 2**40

        def __getitem__(self, index):
            return np.int64([index, index % 1000 * 2])

    return Squares()


def test_a_python_data_set_is_asked_by_its_own_indices():
    results = fn.readers.dataset(squares(), indices=[2**39, 7, -1], limit=2)
    with pipeline_of(results, 2) as pipeline:
        assert pipeline.run()[0].as_array().tolist() == [[2**39, 2**39 % 1000 * 2], [7, 14]]


def dataset_names(samples, **choice):
    node = {"op": "readers.dataset", "outputs": ["x"], "args": {"dataset": "a.b:c", "samples": samples}}
    node["args"] |= {"output_layouts": [""]} | choice
    graph = CheckedGraph({"format": 1, "batch_size": 1, "nodes": [node], "outputs": ["x"]})
    graph.learn(load_snapshot(dump_snapshot(list_dataset(graph, Roots()))))
    return [graph.readers[0].sample_name(index).partition("[")[2] for index in range(len(graph.readers[0].listing))]


def test_a_python_data_set_splits_by_index():
    assert dataset_names(2**48, limit=2) == ["0]", "1]"]
    small, large = (dataset_names(samples, split=[0.9, 1]) for samples in (1000, 2000))
    assert 70 < len(small) < 130 and large[: len(small)] == small
    with pytest.raises(feedline.LimitError, match="at most 268,435,456 samples"):
        dataset_names(2**48, split=[0.9, 1])


@pytest.mark.parametrize("indices", [np.array([4, 2, 0]), np.uint8([4, 2, 0]), range(4, -1, -2), (np.int64(4), 2, -24)])
def test_indices_come_in_any_sequence(indices):
    assert places("numpy", indices=indices) == ["04.npy", "02.npy", "00.npy"]


@pytest.mark.parametrize(
    "choice, message",
    [
        ({"limit": 0}, "'limit' must be an integer, 1 or more"),
        ({"indices": []}, "'indices' is empty"),
        ({"indices": np.arange(4) > 1}, r"For a mask, give numpy.flatnonzero"),
        ({"indices": [0.5]}, "each item of 'indices' must be an integer"),
        ({"indices": [0, 24]}, r"indices\[1\] is 24, and the data set has 24 samples\. Give indices from 0 to 23"),
        ({"indices": [-25]}, r"indices\[0\] is -25"),
        ({"indices": [23], "split": (0, 0.5)}, "samples after 'split'"),
        ({"split_parts": 2}, "'split_parts' needs 'split'"),
        ({"split": 0.9}, r"a start and a larger end, such as \(0.0, 0.9\)"),
        ({"split": (0.9, 0.1)}, "a start and a larger end"),
        ({"split": (0, 90)}, "from 0 to 1, not 90"),
        ({"split": (0.5, 0.500001)}, "chooses none of the 24 samples.*Widen the range"),
        ({"limit": 2, "num_shards": 3}, "2 samples, too few for 3 shards"),
        ({"limit": 2, "weights": [1, 2, 3]}, "each of the data set's 24 samples, or for each of the 2 that are chosen"),
    ],
)
def test_refusals(choice, message):
    with pytest.raises((feedline.ArgumentError, feedline.DataError), match=rf"(?s)fn\.readers\.numpy.*{message}"):
        listed(READERS["numpy"](**choice))


def pairs(ours, theirs):
    """The number of each sample of two readers whose names have nothing in common."""
    rows = samples_of([READERS["numpy"](**ours), READERS["tfrecord"](**theirs)])
    return [(int(array[-1]), int(record[0])) for array, record in rows]


@pytest.mark.parametrize("choice", [{"split": (0.2, 0.7)}, {"indices": MIXED}, {"limit": 5}])
def test_readers_stay_in_step_whichever_is_given_the_choice(choice):
    both, first, second = pairs(choice, choice), pairs(choice, {}), pairs({}, choice)
    assert all(one == other for one, other in both) and len(both) < COUNT
    assert both == first == second
    assert [one for one, _ in first] == [x[-1] for (x,) in samples_of(READERS["numpy"](**choice))]


@pytest.mark.parametrize("kinds, namer", [(["nemo", "numpy"], 0), (["numpy", "nemo"], 0), (["tfrecord", "numpy"], 1)])
def test_a_split_goes_by_the_first_reader_with_names_whichever_is_given_it(kinds, namer, root):
    def side(giver):
        results = [READERS[kind](split=(0.0, 0.5) if n == giver else None) for n, kind in enumerate(kinds)]
        listings = Version([own[0] if isinstance(own, list | tuple) else own for own in results], root).listings
        return listings[namer].sizes.tolist(), any("other sides" in warning for warning in listings[-1].warnings)

    alone = listed(READERS[kinds[namer]](split=(0.0, 0.5))).listing.sizes.tolist()
    assert side(namer) == (alone, False) and side(1 - namer) == (alone, True)


def test_conflicting_choices_and_unequal_data_sets_are_refused(grown):
    for name, one, other in [("split", (0, 0.5), (0.5, 1)), ("indices", [0, 1], [1, 0]), ("limit", 3, 4)]:
        with pytest.raises(feedline.ArgumentError, match=f"its '{name}' differs from"):
            pairs({name: one}, {name: other})
    with pytest.raises(feedline.DataError, match=r"it has 36 samples and .* has 24"):
        listed([READERS["numpy"](limit=3), fn.readers.numpy(file_root=grown / "arrays", limit=3)])


def test_pairs_out_of_step_are_noticed_beyond_the_choice():
    ours, theirs = ([f"{n:02}.npy" for n in range(start, start + 20)] for start in (0, 1))
    results = [fn.readers.numpy(file_root="arrays", files=files, limit=1) for files in (ours, theirs)]
    assert "sample 0 is 00.npy with 01.npy" in Version(results, os.getcwd()).listings[-1].warnings[0]


def test_readers_follow_each_other_s_filters_and_indices_count_in_what_they_leave(tmp_path):
    write_tar(tmp_path / "notes.tar", {f"{n}.json": b'{"n": %d}' % n for n in range(COUNT)})

    def numbers(*conditions, **options):
        notes = [fn.readers.webdataset(paths=str(tmp_path / "notes.tar"), ext="json", filters=[c]) for c in conditions]
        rows = samples_of([READERS["numpy"](**options), *notes])
        assert all(json.loads(bytes(note))["n"] == array[-1] for array, *others in rows for note in others)
        return [int(array[-1]) for array, *_ in rows]

    assert numbers(("n", ">", 19)) == [20, 21, 22, 23]
    assert numbers(("n", ">", 9), ("n", "in", [3, 11, 12, 20]), indices=[-1, 0]) == [20, 11]
    assert numbers(("n", ">", 20), weights=np.eye(COUNT)[22]) == [22] * 3
    half = [int(name[:2]) for name in places("numpy", split=(0.0, 0.5))]
    assert numbers(("n", ">", 9), split=(0.0, 0.5)) == [n for n in half if n > 9]
    with pytest.raises(feedline.DataError, match="no sample passes the 'filters' of both"):
        numbers(("n", ">", 9), ("n", "<", 9))


def test_a_choice_on_a_reader_that_nothing_uses_gets_a_warning(recwarn):
    @feedline.pipeline_def(batch_size=2)
    def define(own):
        READERS["tfrecord"](split=(0.0, 0.5))
        return READERS["numpy"](split=own)

    define((0.5, 1.0))
    assert not recwarn
    with pytest.warns(UserWarning, match=r"fn.readers.tfrecord \(.*no output depends on it, so its 'split' has no"):
        define(None)


def test_the_sources_of_a_mix_are_chosen_on_their_own():
    mixed = fn.readers.mix([READERS["numpy"](limit=3), READERS["numpy"](indices=[20, 10])])
    samples = pipeline_of(mixed, 5).run()[0]
    assert sorted(samples.at(row)[-1] for row in range(5)) == [0, 1, 2, 10, 20]


@pytest.mark.parametrize("kind, digest", [("csv", "14b7afbbd3153d28"), ("tfrecord", "f29964c9f7f27b2b")])
def test_the_stored_form_of_a_choice_is_frozen(kind, digest, root):
    listings = Version(READERS[kind](split=(0.0, 0.5), indices=[5, 0], weights=list(range(COUNT))), root).listings
    assert contents_digest(listings)[:16] == digest


def test_weights_are_those_of_the_chosen_samples():
    def drawn(kind, output, **options):
        return sorted(int(sample[output].flat[-1]) for sample in samples_of(READERS[kind](**options)))

    assert drawn("numpy", 0, indices=[9, 5, 3, 1], weights=np.isin(range(COUNT), [0, 3, 9]) * 1.0) == [3, 3, 9, 9]
    assert drawn("numpy", 0, indices=[9, 5, 3, 1], weights=[0, 3, 0, 1]) == [1, 5, 5, 5]
    assert drawn("csv", 1, indices=[0, 3, 6, 2], balance_classes=True) == [0, 0, 2, 2]
    assert drawn("csv", 1, indices=[0, 3, 6, 2], class_weights=[0, 5, 1]) == [2, 2, 2, 2]


def epoch_of(reader, draw, offset, steps=None):
    """The names that some ranks take from `offset` on, and the offset that they reach."""
    ranks, size = draw.randint(1, 4), draw.randint(1, 5)
    schedules = [Schedule(len(reader.listing), reader.sharding, size, rank, ranks) for rank in range(ranks)]
    each = [list(RowIterator(schedule, 5, Place(1, offset), 2))[:steps] for schedule in schedules]
    tasks = [task_for([rows]) for step in zip(*each, strict=True) for rows in step]
    names = [reader.sample_name(index) for task in tasks for index in reader.indices(task)[task.mask]]
    return names, offset + len(each[0]) * ranks * size


@pytest.mark.parametrize("seed", range(12))
def test_an_epoch_is_the_choice_on_any_ranks_and_after_a_resume(seed):
    draw, names = random.Random(seed), places("tar", split=(0.1, 0.9))
    indices, limit = draw.choices(range(-len(names), len(names)), k=draw.randint(1, 40)), draw.randint(1, 40)
    reader = listed(READERS["tar"](split=(0.1, 0.9), indices=indices, limit=limit, random_shuffle=True))
    whole, _ = epoch_of(reader, draw, 0)
    assert sorted(whole) == sorted(names[index].split()[0] for index in indices[:limit])
    before, offset = epoch_of(reader, draw, 0, draw.randint(0, 3))
    assert before + epoch_of(reader, draw, offset)[0] == whole


def test_shards_divide_the_choice():
    shards = [pipeline_of(READERS["numpy"](limit=6, num_shards=2, shard_id=n), 3).run()[0] for n in range(2)]
    assert [[shard.at(row)[-1] for row in range(3)] for shard in shards] == [[0, 1, 2], [3, 4, 5]]


@pytest.fixture
def summed(monkeypatch):
    """The sizes of the runs that are read for checksums, but not of those that are read again as a spot check."""
    sizes, weigh = [], summing.weigh_pieces
    monkeypatch.setattr(summing, "_SAMPLES_READ_AGAIN", 0)
    monkeypatch.setattr(summing, "weigh_pieces", lambda *args: (sizes.extend(args[1].tolist()), weigh(*args)))
    return sizes


@pytest.mark.parametrize("kind, runs", [("csv", 2), ("tfrecord", 2), ("nemo", 2), ("sequence", 6)])
def test_only_chosen_samples_are_read_for_checksums(kind, runs, root, summed):
    Version(READERS[kind](indices=[20, 3]), root)
    assert len(summed) == runs


def test_checksums_are_reused_for_the_right_samples_in_any_order(root, summed):
    earlier = Version(READERS["tfrecord"](indices=[16, 1, 9, 0, 17]), root).listings
    for indices, unknown in [([1, 16, 0, 17, 9], 0), ([9, 1, 8, 0], 2), ([16, 0, 17, 1], 2)]:
        summed.clear()
        later = Version(READERS["tfrecord"](indices=indices), root, earlier)
        assert len(summed) == unknown and later.on(root).each() == list(map(body, indices))


@pytest.mark.parametrize("kind", ["csv", "tar", "tfrecord", "sequence"])
def test_growth_outside_the_choice_leaves_the_digest(kind, root, grown):
    before, after = (Version(READERS[kind](limit=10), folder).listings for folder in (root, grown))
    assert contents_digest(before) == contents_digest(after)


def test_a_service_splits_names_and_resumes(client):
    whole = client.register("whole", recipe())
    sides = {}
    for name, bounds in {"most": (0.0, 0.7), "rest": (0.7, 1.0)}.items():
        description = client.register(name, recipe(split=bounds))
        assert description["classes"] == whole["classes"]
        with client.loader(name) as loader:
            first, state = indices_of([next(iter(loader))]), loader.state_dict()
            with client.loader(name, batch_size=3) as other:
                other.load_state_dict(state)
                order = first + indices_of(other)
            assert sorted(order) == list(range(description["samples"]))
            sides[name] = loader.sample_names(order)
    with client.loader("whole") as loader:
        assert sorted(sides["most"] + sides["rest"]) == sorted(loader.sample_names(range(whole["samples"])))
    with pytest.raises(feedline.DataError, match="chooses none of the"):
        client.register("none", recipe(split=(0.5, 0.500001)))
