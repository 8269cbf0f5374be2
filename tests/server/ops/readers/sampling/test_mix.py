"""readers.mix, in this process."""

import collections
import json
import logging
import re
import shutil
import threading

import numpy as np
import pytest

import feedline
from feedline import ArgumentError, DataError, fn, pipeline_def
from feedline._core.order import Rows
from feedline._graph.nodes import add_node
from feedline.plugin.base_iterator import LastBatchPolicy
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from feedline_server.engine.compile.program import Program, task_for
from feedline_server.engine.core import Engine
from feedline_server.ops.readers.fetch.sources import CheckedSource
from tests.harness.numbered import write_arrays
from tests.harness.stores import no_cloud, store  # noqa: F401
from tests.server.data.formats.shard_files import pipeline_of
from tests.server.ops.readers.sampling.mix_sources import Numbers, folder, records, tar
from tests.support import DATA, outputs_of


def texts(output):
    return [np.array(sample).tobytes().decode() for sample in output]


def numbers(output):
    return output.as_array().ravel().tolist()


def names(name, count):
    return [f"{name} {number}" for number in range(count)]


def test_each_row_has_its_own_sources_outputs_and_origin(tmp_path):
    python = fn.readers.dataset(Numbers(), keys=[0, 1])
    data, labels, ids = fn.readers.mix([folder(tmp_path, "a", 6), tar(tmp_path, 4), python], source_ids=True)
    data, labels, ids, told = pipeline_of([data, labels, ids, data.source_info()], 15, py_num_workers=1).run()
    want = {f"a {n}": (n // 3, 0, f"{['cat', 'dog'][n // 3]}/00{n}.jpg") for n in range(6)}
    want |= {f"tar {n}": (n % 2, 1, f"{tmp_path}/shard.tar:0:00{n}.bin") for n in range(4)}
    want |= {f"python {n}": (n % 2, 2, f"Numbers[{n}]") for n in range(5)}
    assert dict(zip(texts(data), zip(numbers(labels), numbers(ids), texts(told), strict=True), strict=True)) == want
    assert [sample.source_info() for sample in data] == texts(told)


def test_only_a_rows_own_source_is_read(tmp_path, monkeypatch):
    counts, read = collections.Counter(), CheckedSource.read

    def counting(self, indices, copies, contents, rows):
        counts[self] += len(indices[rows])
        return read(self, indices, copies, contents, rows)

    monkeypatch.setattr(CheckedSource, "read", counting)
    sources = [folder(tmp_path, name, 40) for name in "abc"]
    graph = CheckedGraph(pipeline_of(fn.readers.mix(sources, [3, 1, 0])).to_dict())
    list_dataset(graph, Roots())
    Engine(None, 1).prepare(Program(graph, False), task_for([Rows(0, 0, 0, 80)]))
    assert sorted(counts.values()) == [20, 60]


def test_sources_in_a_store_are_read_side_by_side(tmp_path, store):  # noqa: F811
    url = store.put({f"{name}.bin": f"{name} 0".encode() for name in "abc"})
    sources = [folder(tmp_path, "near", 1), *(fn.readers.file(files=[f"{url}/{name}.bin"]) for name in "abc")]
    graph = CheckedGraph(pipeline_of(fn.readers.mix(sources)[0]).to_dict())
    list_dataset(graph, Roots())
    together = threading.Barrier(3, timeout=30)
    for name in "abc":
        store.fail(f"{name}.bin", lambda handler: (together.wait(), handler.normal()))
    batch = Engine(None, 1).prepare(program := Program(graph, False), task := task_for([Rows(0, 0, 0, 4)] * 6))
    want = [["near 0", "a 0", "b 0", "c 0"][index] for index in graph.mix.indices(task)]
    assert [batch.values[program.outputs[0]][row].tobytes().decode() for row in range(24)] == want
    assert not together.broken


def test_what_it_returns_is_what_a_source_is(tmp_path):
    first, second = records(tmp_path, "x", 2), records(tmp_path, "y", 3, keys=("label", "data"))
    mixed = fn.readers.mix([first, second], source_ids=True)
    assert list(mixed) == ["data", "label", "source_id"]
    assert sorted(texts(pipeline_of(mixed, 5).run()[0])) == names("x", 2) + names("y", 3)
    single = fn.readers.mix([first["data"], folder(tmp_path, "a", 2)[0]])
    assert sorted(texts(pipeline_of(single, 4).run()[0])) == names("a", 2) + names("x", 2)
    labels, data = fn.readers.mix([folder(tmp_path, "a", 2)[::-1], tar(tmp_path, 1)[::-1]])
    labels, data = pipeline_of([labels, data], 3).run()
    assert dict(zip(texts(data), numbers(labels), strict=True)) == {"a 0": 0, "a 1": 1, "tar 0": 0}


def test_sources_choose_their_samples_and_readers_in_step_are_one_source(tmp_path):
    a = folder(tmp_path, "a", 9, limit=3, random_shuffle=True)[0], folder(tmp_path, "A", 9)[0]
    b = folder(tmp_path, "b", 5)[0], folder(tmp_path, "B", 5, indices=[4, 1])[0]
    pipeline = pipeline_of(fn.readers.mix([a, b], name="Reader"), 5)
    small, large = map(texts, pipeline.run())
    assert sorted(small) == [*names("a", 3), "b 1", "b 4"] and large == [text.upper() for text in small]
    assert pipeline.epoch_size() == {"Reader": 5}


def test_shards_with_seeds_of_their_own_share_each_epoch(tmp_path):
    def epochs(seed, **shard):
        mixed = fn.readers.mix([folder(tmp_path, "a", 7), tar(tmp_path, 5)], [2, 1], 12, **shard)
        pipeline = pipeline_of(mixed, 12 // shard.get("num_shards", 1), seed=seed)
        return [texts(pipeline.run()[0]) for _ in range(3)]

    shards = [epochs(10 + shard, shard_id=shard, num_shards=3, stick_to_shard=True) for shard in range(3)]
    assert [first + second + third for first, second, third in zip(*shards, strict=True)] == epochs(0) != epochs(1)
    assert epochs(1) == epochs(2, shuffle_after_epoch_seed=1)


def test_a_pipeline_resumes(tmp_path):
    def pipeline(**settings):
        return pipeline_of(
            fn.readers.mix([folder(tmp_path, "a", 7), folder(tmp_path, "b", 3)], [1, 2], 6), 4, **settings
        )

    first = pipeline(enable_checkpointing=True)
    first.run(), first.run()
    resumed = pipeline(checkpoint=first.checkpoint())
    assert [texts(resumed.run()[0]) for _ in range(3)] == [texts(first.run()[0]) for _ in range(3)]


def test_an_iterator_ends_with_the_mixs_epoch(tmp_path):
    pytest.importorskip("torch")
    from feedline.plugin.pytorch import DALIGenericIterator

    ids = fn.readers.mix([folder(tmp_path, "a", 9), tar(tmp_path, 4)], [7, 3], 10, source_ids=True, name="Reader")[2]
    policy = LastBatchPolicy.PARTIAL
    batches = DALIGenericIterator(pipeline_of(ids, 4), ["ids"], reader_name="Reader", last_batch_policy=policy)
    assert sorted(row.item() for (batch,) in batches for row in batch["ids"]) == [0] * 7 + [1] * 3


def test_each_source_is_treated_in_its_own_way(tmp_path):
    @pipeline_def(batch_size=8, enable_conditionals=True)
    def pipeline():
        _, labels, ids = fn.readers.mix([folder(tmp_path, "a", 4), folder(tmp_path, "b", 4)], source_ids=True)
        return labels + 10 if ids == 1 else labels

    assert sorted(numbers(pipeline().run()[0])) == [0, 0, 1, 1, 10, 10, 11, 11]


def test_a_source_has_arguments_for_each_sample_and_a_gpu_gets_the_same(tmp_path, device):
    write_arrays(tmp_path / "a", 5), write_arrays(tmp_path / "b", 4, base=100)
    ends = fn.random.uniform(values=[1, 2, 3], dtype="int32")
    sources = [fn.readers.numpy(file_root=tmp_path / "a", roi_end=ends), fn.readers.numpy(file_root=tmp_path / "b")]
    arrays, ends = (output.as_cpu() for output in outputs_of(device, (fn.readers.mix(sources), ends), 9))
    rows = [np.array(sample).tolist() for sample in arrays]
    assert sorted(row[0] for row in rows) == [0, 1, 2, 3, 4, 100, 101, 102, 103]
    assert rows == [[row[0]] * (end if row[0] < 100 else 4) for row, end in zip(rows, numbers(ends), strict=True)]


def test_a_reader_sees_the_decoder_behind_the_mix_and_that_is_fused(tmp_path, data_root):
    shutil.copytree(data_root / "train", tmp_path / "a")
    (tmp_path / "a" / "rocket" / "launch.wav").write_bytes(b"no picture")
    jpegs, _ = fn.readers.mix([fn.readers.file(file_root=root) for root in (tmp_path / "a", data_root / "train")])
    pipeline = pipeline_of(add_node("torchvision.random_crop", [fn.decoders.image(jpegs)], {"size": [8, 8]}))
    assert list(pipeline.epoch_size().values()) == [106]
    assert [op.node.op for op in Program(CheckedGraph(pipeline.to_dict()), False).operators] == [
        "readers.mix",
        "decoders.image",
    ]


def test_a_bad_sample_is_named_with_its_source(tmp_path):
    pipeline = pipeline_of(fn.readers.mix([tar(tmp_path, 4), folder(tmp_path, "a", 4, name="pets")]), 8)
    pipeline.build()
    (tmp_path / "a" / "dog" / "002.jpg").unlink()
    with pytest.raises(DataError, match=r"^fn.readers.file 'pets' .*, sample 6 \(dog/002.jpg of source 1 'pets'\): "):
        for _ in range(9):  # some batches were made ahead
            pipeline.run()


def test_types_are_widened_on_request(tmp_path):
    sources = [folder(tmp_path, "a", 2), records(tmp_path, "x", 2)]
    advice = "source 1, fn.readers.tfrecord .* is int64 of shape .1., and source 0 gives int32.*"
    with pytest.raises(ArgumentError, match=advice + re.escape("output_dtypes=['uint8', 'int64']")):
        pipeline_of(fn.readers.mix(sources)).build()
    data, labels = pipeline_of(fn.readers.mix(sources, output_dtypes=["uint8", "int64"]), 4).run()
    assert labels.as_array().dtype == np.int64
    assert dict(zip(texts(data), numbers(labels), strict=True)) == {"a 0": 0, "a 1": 1, "x 0": 0, "x 1": 1}


def named_labels(sources):
    pipeline = pipeline_of(fn.readers.mix(sources), 8)
    data, labels = pipeline.run()
    classes = pipeline._built()._engine.describe()["classes"]
    return classes, {text: classes[label] for text, label in zip(texts(data), numbers(labels), strict=True)}


@pytest.mark.parametrize(
    ("first", "second", "want", "warns"),
    [
        ({}, {}, ["ant", "cat", "dog"], True),
        ({"classes": ["dog", "cat"]}, {}, ["dog", "cat", "ant"], True),
        ({}, {"classes": ["ant", "dog"]}, ["ant", "dog", "cat"], True),
        ({"classes": ["dog", "ant", "cat"]}, {"classes": ["dog", "ant"]}, ["dog", "ant", "cat"], False),
    ],
)
def test_classes_are_matched_by_name(tmp_path, caplog, first, second, want, warns):
    with caplog.at_level(logging.WARNING):
        found = named_labels([folder(tmp_path, "a", 2, **first), folder(tmp_path, "b", 2, ("ant", "dog"), **second)])
    assert found == (want, {"a 0": "cat", "a 1": "dog", "b 0": "ant", "b 1": "dog"})
    assert ("matched by name" in caplog.text) == warns


def test_each_column_of_a_table_has_its_own_classes(tmp_path):
    (tmp_path / "a.csv").write_text("id,kind,size\n0,dog,small\n1,fox,\n")
    (tmp_path / "b.csv").write_text("id,kind,size\n2,cat,large\n3,dog,small\n")
    columns = {"label_columns": ["id", "kind", "size"], "fill_value": -1}
    pipeline = pipeline_of(fn.readers.mix([fn.readers.table(path=tmp_path / f"{n}.csv", **columns) for n in "ab"]), 4)
    assert sorted(zip(*map(numbers, pipeline.run()), strict=True)) == [(0, 1, 1), (1, 2, -1), (2, 0, 0), (3, 1, 1)]
    described = pipeline._built()._engine.describe()
    assert described["column_classes"] == {"kind": ["cat", "dog", "fox"], "size": ["large", "small"]}


def test_labels_that_cannot_be_matched_are_refused_unless_nothing_uses_them(tmp_path, caplog):
    a, b = folder(tmp_path, "a", 2, classes=["cat", "dog"]), folder(tmp_path, "b", 2, classes=["dog", "cat"])
    with pytest.raises(DataError, match=r"the label 0 is 'dog' in source 1, .* 'cat' in source 0. Give .* 'classes'"):
        pipeline_of(fn.readers.mix([a, b])).build()
    three = [folder(tmp_path, "a", 2), folder(tmp_path, "c", 2, ("ant", "dog")), tar(tmp_path, 2)]
    with pytest.raises(DataError, match=r"classes differ.* source 2, .* has labels without names"):
        pipeline_of(fn.readers.mix(three)).build()
    for sources in ([a, b], three):
        pipeline_of(fn.readers.mix(sources)[0]).build()
    pipeline_of(fn.readers.mix([a, three[2]])).build()  # 'classes' says what the numbers mean
    assert not caplog.text
    pipeline_of(fn.readers.mix(three[::2])).build()
    assert "has labels without names. They are taken to mean the classes of source 0" in caplog.text


def test_coco_files_must_agree_in_their_labels(tmp_path):
    root = DATA / "stored" / "readers-1" / "data"
    other = json.loads((root / "coco.json").read_text())
    other["categories"].reverse()
    (tmp_path / "other.json").write_text(json.dumps(other))

    def mixed(**both):
        files = root / "coco.json", tmp_path / "other.json"
        sources = [fn.readers.coco(annotations_file=one, file_root=root, image_ids=True, **both) for one in files]
        return pipeline_of(fn.readers.mix(sources)[2:], 24).run()

    with pytest.raises(DataError, match="Give each source the same 'classes'"):
        mixed()
    labels, ids = mixed(classes=[category["name"] for category in other["categories"]])
    assert len({(own, np.array(sample).tobytes()) for own, sample in zip(numbers(ids), labels, strict=True)}) == 12


def test_one_hot_is_checked_against_the_mixs_labels(tmp_path, caplog):
    _, labels = fn.readers.mix([folder(tmp_path, "a", 2), folder(tmp_path, "b", 2, ("ant", "dog"))])
    pipeline_of(fn.one_hot(labels, num_classes=2)).build()
    assert "2 of the labels of fn.readers.mix" in caplog.text


def pair(root, **first):
    return [folder(root, "a", 4, **first), folder(root, "b", 4)]


def used_outside(root):
    sources = pair(root)
    return [*fn.readers.mix(sources), sources[1][1] + 1]


def twice(root):
    return fn.readers.mix([folder(root, "a", 4)] * 2)


REFUSED = {
    "must be a list of what readers returned": lambda root: fn.readers.mix([]),
    "source 1 must be what a reader returned": lambda root: fn.readers.mix([tar(root, 1), "train"]),
    "source 1 has 1 outputs, and source 0 has 2": lambda root: fn.readers.mix([tar(root, 1), tar(root, 1)[0]]),
    "source 1 has the keys": lambda root: fn.readers.mix([records(root, "x", 1), records(root, "y", 1, ["data"])]),
    "Give one for each of the 2 sources": lambda root: fn.readers.mix(pair(root), [1]),
    "every source has the weight 0": lambda root: fn.readers.mix(pair(root), [0, 0]),
    "each item of 'weights' must be": lambda root: fn.readers.mix(pair(root), [1, -1]),
    "'epoch_size' must be": lambda root: fn.readers.mix(pair(root), epoch_size=0),
    "too few for 3 shards": lambda root: fn.readers.mix(pair(root), epoch_size=2, num_shards=3),
    "'limit' is an argument of a source's reader": lambda root: fn.readers.mix(pair(root), limit=3),
    "source 0, .* has 'num_shards'. Give it to fn.readers.mix": lambda root: fn.readers.mix(pair(root, num_shards=2)),
    "source 0, .* has 'seed'": lambda root: fn.readers.mix(pair(root, seed=2)),
    "has 'balance_classes'. A mix goes through": lambda root: fn.readers.mix(pair(root, balance_classes=True)),
    "source 1, .* also goes to math.add": used_outside,
    "is in the sources 0 and 1": twice,
    "fn.readers.webdataset .* is not among its sources": lambda root: [*fn.readers.mix(pair(root)), tar(root, 8)[0]],
    "fn.readers.mix .* is not among its sources": lambda root: fn.readers.mix(pair(root)) + fn.readers.mix(pair(root)),
    "source 1 is itself a mix": lambda root: fn.readers.mix([tar(root, 1), fn.readers.mix(pair(root))]),
    "source 0 has a result of fn.copy": lambda root: fn.readers.mix([fn.copy(tar(root, 1)[0]), tar(root, 1)[0]]),
    "output 0 of source 1, .* same order": lambda root: fn.readers.mix([tar(root, 1), tar(root, 1)[::-1]]),
    "which int8 cannot hold": lambda root: fn.readers.mix(pair(root), output_dtypes=["uint8", "int8"]),
    "which float64 cannot hold": lambda root: fn.readers.mix([records(root, "x", 1)["label"]], output_dtypes="float64"),
    r"shape \[\], and source 0 gives int64 of shape \[1\]": lambda root: fn.readers.mix(
        [records(root, "x", 1), records(root, "y", 1, label_shape=[])]
    ),
    "must have equally many": lambda root: fn.readers.mix([(tar(root, 3)[0], folder(root, "a", 4)[0])]),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_work_is_refused(tmp_path, message):
    with pytest.raises(feedline.FeedlineError, match=message):
        pipeline_of(REFUSED[message](tmp_path)).build()
