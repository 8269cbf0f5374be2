import gzip
import json
import zlib

import numpy as np
import pytest

import feedline
from feedline import fn, tfrecord
from feedline.tfrecord import FixedLenFeature, VarLenFeature, float32, int64, string
from feedline_server.engine.compile.checked_graph import CheckedGraph
from tests.server.data.formats.shard_files import (
    example,
    field,
    floats,
    integers,
    listed,
    pipeline_of,
    samples_of,
    strings,
    varint,
    write_records,
)
from tests.support import assert_same

LABEL = {"n": FixedLenFeature([], int64, -1)}
ALL = {
    "z/image": FixedLenFeature((), string, "none"),
    "n": FixedLenFeature([1], int64, -1),
    "grid": FixedLenFeature([2, 2], float32, float("nan")),
    "ids": VarLenFeature(int64, 0),
    "boxes": VarLenFeature([2], float32, 0.0),
}


def numbered(path, numbers):
    return write_records(path, [example(n=integers(number)) for number in numbers])


def read(path, features=LABEL, **options):
    return samples_of(fn.readers.tfrecord(path=path, features=features, **options))


def numbers(path, **options):
    return [int(number) for (number,) in read(path, **options)]


@pytest.fixture
def shard(tmp_path):
    return tmp_path / "shard.tfrecord"


def test_the_call_returns_a_node_for_each_name():
    assert list(fn.readers.tfrecord(path="x", features=ALL)) == list(ALL)
    assert isinstance(fn.readers.tfrecord(path="x", features=LABEL)["n"], feedline.DataNode)


@pytest.mark.slow
class TestReading:
    """The loops take some seconds to compile."""

    def test_features_and_defaults(self, shard):
        extremes = [0, 127, 128, -1, 2**63 - 1, -(2**63)]
        full = {"z/image": strings(b"\xff\0jpeg", b"more"), "n": integers(5), "grid": floats(1, 2, 3, 4)}
        full |= {"other": strings(b"x"), "ids": integers(*extremes), "boxes": floats(1, 2, 3, 4, 5, 6)}
        bare = {"z/image": strings(), "n": b"", "ids": integers(), "boxes": field(2, b"")}
        first, *others = read(write_records(shard, [example(**full), example(**bare), b""]), ALL)
        want = [np.uint8(list(b"\xff\0jpeg")), np.int64([5]), np.float32([[1, 2], [3, 4]]), np.int64(extremes)]
        assert_same(first, [*want, np.float32([[1, 2], [3, 4], [5, 6]])])
        want = [np.uint8(list(b"none")), np.int64([-1]), np.full((2, 2), np.nan, np.float32), np.int64([])]
        for other in others:
            assert_same(other, [*want, np.zeros((0, 2), np.float32)])

    def test_other_ways_to_write_the_same_message(self, shard):
        unpacked = field(3, b"\x08" + varint(-3) + field(1, b"\1\2") + b"\x08\x09")
        singly = field(2, b"".join(b"\x0d" + np.float32(one).tobytes() for one in (1.5, 2.5)))
        value_first = field(1, field(1, field(2, unpacked) + field(1, b"i")))
        records = [
            example(i=unpacked, f=singly),
            example(i=integers(7), f=floats(1.5) + floats(2.5)) + b"\x10\1" + value_first + field(2, b"\xff"),
            example(i=floats(1) + unpacked, f=singly),
        ]
        for sample in read(write_records(shard, records), {"i": VarLenFeature(int64), "f": VarLenFeature(float32)}):
            assert_same(sample, [np.int64([-3, 1, 2, 9]), np.float32([1.5, 2.5])])

    @pytest.mark.parametrize(
        ("feature", "record", "message"),
        [
            (FixedLenFeature([2], int64, 0), example(n=floats(1, 2)), "'n' holds float32, but 'features' says int64"),
            (FixedLenFeature([2], int64, 0), example(n=integers(1)), r"'n' has 1 values, but the shape \[2\] needs 2"),
            (FixedLenFeature([2], int64, 0), example(n=integers(1, 2, 3)), "has 3 values"),
            (VarLenFeature([2], int64, 0), example(n=integers(1, 2, 3)), "needs a multiple of 2"),
            (FixedLenFeature([2], int64), example(), "lacks the feature 'n', which has no default"),
            (VarLenFeature(int64, 0), b"plain text", "not a tf.train.Example"),
            (VarLenFeature(int64, 0), example(n=field(3, field(1, b"\x80"))), "not a tf.train.Example"),
        ],
    )
    def test_a_bad_record_is_named(self, tmp_path, shard, feature, record, message):
        good = example(n=integers(1, 2))
        paths = [write_records(tmp_path / "first", [good] * 3), write_records(shard, [good, record])]
        with pytest.raises(feedline.DataError, match=rf"sample 4 \(record 1 in .*shard\.tfrecord\): .*{message}"):
            read(paths, {"n": feature})

    def test_damaged_data_is_found_when_it_is_read(self, shard):
        data = bytearray(numbered(shard, [1, 2]).read_bytes())
        data[len(data) // 2 - 5] ^= 4
        shard.write_bytes(data)
        assert len(listed(fn.readers.tfrecord(path=shard, features=LABEL)).listing) == 2
        with pytest.raises(feedline.DataError, match=r"record 0 in .*checksum is wrong"):
            read(shard)

    @pytest.mark.parametrize(
        ("spoil", "message"),
        [
            (gzip.compress, "compressed with gzip"),
            (zlib.compress, "compressed with zlib"),
            (lambda data: b"0 31\n31 31\n62 31\n", "not a TFRecord file"),
            (lambda data: data[:-1], "cut short: record 2"),
            (lambda data: data[:35], "cut short: record 1"),
            (lambda data: data[:30] + b"\1" + data[31:], "length of record 1, at byte 30, is damaged"),
        ],
    )
    def test_a_bad_file_is_named(self, shard, spoil, message):
        shard.write_bytes(spoil(numbered(shard, range(3)).read_bytes()))
        with pytest.raises(feedline.DataError, match=rf"shard\.tfrecord: .*{message}"):
            read(shard)

    def test_a_first_length_that_looks_like_compression(self, shard):
        records = (example(n=integers(1), pad=strings(bytes(size))) for size in range(0x9C00, 0x9C78))
        write_records(shard, [next(record for record in records if len(record) == 0x9C78)])
        assert shard.read_bytes()[:2] == zlib.compress(b"")[:2] and numbers(shard) == [1]

    def test_empty_files(self, tmp_path, shard):
        empty = numbered(tmp_path / "empty", [])
        assert numbers([empty, numbered(shard, [4]), empty]) == [4]
        with pytest.raises(feedline.DataError, match="no records"):
            read(empty)

    def test_a_wrong_name_or_type_is_refused_at_listing(self, shard):
        write_records(shard, [example(label=integers(1), image=strings(b""))] * 2 + [example(rare=floats(1))])
        with pytest.raises(feedline.DataError, match=r"Did you mean 'label'\? They have: image \(string\), label"):
            listed(fn.readers.tfrecord(path=shard, features={"lable": LABEL["n"]}))
        with pytest.raises(feedline.DataError, match="'image' holds string in the first 3 records"):
            listed(fn.readers.tfrecord(path=shard, features={"image": LABEL["n"]}))
        assert len(read(shard, {"rare": VarLenFeature(float32)})) == 3
        assert numbers(shard, optional_features="n") == [-1] * 3
        with pytest.raises(feedline.DataError, match=r"is a tf\.train\.Example"):
            read(write_records(shard, [b"plain text"]))

    def test_a_feature_that_nothing_uses_may_be_absent(self, shard):
        features = LABEL | {"format": FixedLenFeature((), string, "jpeg"), "class": LABEL["n"]}
        assert samples_of(fn.readers.tfrecord(path=numbered(shard, [4, 5]), features=features)["n"]) == [(4,), (5,)]
        with pytest.raises(feedline.DataError, match="has the feature 'class'"):
            listed(fn.readers.tfrecord(path=shard, features=features, label_feature="class")["n"])
        with pytest.raises(feedline.DataError, match="has the feature 'class'"):
            listed(fn.reshape(fn.readers.tfrecord(path=shard, features=features)["class"], shape=[1]) + 1)

    def test_an_index_chooses_records(self, shard):
        numbered(shard, [5, 6, 7])
        (index := shard.with_suffix(".idx")).write_bytes(b"\xef\xbb\xbf60 30\r\n0 30\r\n\r\n")
        assert numbers(shard, index_path=index) == [7, 5]
        (warning,) = listed(fn.readers.tfrecord(path=shard, index_path=index, features=LABEL)).listing.warnings
        assert "leaves records out: record 1" in warning
        for text, message in [("0 30\n30 31\n", ", line 2: '30 31' is not"), ("\n", " is empty")]:
            index.write_text(text)
            with pytest.raises(feedline.DataError, match=rf"shard\.idx{message}"):
                read(shard, index_path=index)

    def test_a_feature_as_the_class_label(self, tmp_path, shard):
        write_records(shard, [example(n=integers(n), pad=strings(bytes(900_000))) for n in range(12)] + [b""])
        options = {"features": LABEL, "label_feature": "n"}
        listing = listed(fn.readers.tfrecord(path=[shard, numbered(tmp_path / "more", [3])], **options)).listing
        assert listing.labels.tolist() == [*range(12), -1, 3]
        with pytest.raises(feedline.DataError, match=r"record 1, .*32 bits"):
            listed(fn.readers.tfrecord(path=numbered(shard, [1, 2**31]), **options))

    def test_an_epoch_is_one_shuffle_of_all_records(self, tmp_path):
        numbered(tmp_path / "t-0", range(20_000))
        numbered(tmp_path / "t-1", range(20_000, 30_000))
        order = numbers(tmp_path / "t-*", random_shuffle=True)
        assert sorted(order) == list(range(30_000)) and {n // 10_000 for n in order[:50]} == {0, 1, 2}

    def test_the_json_form_keeps_which_output_is_which(self, shard):
        write_records(shard, [example(b=integers(1), a=integers(2))])
        pipeline = pipeline_of(fn.readers.tfrecord(path=shard, features={"b": LABEL["n"], "a": LABEL["n"]}))
        again = feedline.Pipeline.deserialize(json.dumps(json.loads(pipeline.serialize()), sort_keys=True))
        assert [output.as_array().tolist() for output in again.run()] == [[1], [2]]


def graph_with(features, outputs):
    node = {"op": "readers.tfrecord", "args": {"path": "x", "features": features}, "outputs": outputs}
    return CheckedGraph({"batch_size": 1, "nodes": [node], "outputs": outputs})


def test_python_and_written_json_give_one_graph():
    written = [
        {"name": "z/image", "dtype": "string", "default": "none"},
        {"default": -1, "shape": 1, "dtype": "int64", "name": "n"},
        {"name": "grid", "dtype": "float32", "shape": [2, 2], "default": "nan"},
        {"name": "ids", "dtype": "int64", "shape": [-1]},
        {"name": "boxes", "dtype": "float32", "shape": [-1, 2]},
    ]
    document = json.loads(pipeline_of(fn.readers.tfrecord(path="x", features=ALL)).serialize())
    graph, swapped = (graph_with(features, document["outputs"]) for features in (written, written[::-1]))
    assert CheckedGraph(document).document.fingerprint() == graph.document.fingerprint()
    assert swapped.document.fingerprint() != graph.document.fingerprint()
    assert [one["shape"] for one in graph.describe_outputs()] == [[None], [1], [2, 2], [None], [None, 2]]


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"n": {"dtype": "int64"}}, "in JSON, a list of objects"),
        (["n"], "in JSON, a list of objects"),
        ({}, "'features' is empty"),
        ([{"name": "n", "dtype": "int32"}], "'n': 'dtype' must be one of"),
        ([{"name": "n", "dtype": "int64", "shap": []}], "Did you mean 'shape'"),
        ([{"name": "n", "dtype": "int64", "shape": [2, -1]}], "positive numbers"),
        ([{"name": "n", "dtype": "int64"}] * 2, "given twice"),
        ({"n": FixedLenFeature([], int64, "")}, "'default' must be an integer"),
        ({"n": FixedLenFeature([], feedline.types.UINT8, 0)}, "'dtype' must be one of"),
        ({"n": FixedLenFeature([-1], int64, 0)}, "shape of n"),
        ({"n": VarLenFeature(tfrecord.string, "")}, "cannot hold several strings"),
    ],
)
def test_bad_features(features, message):
    with pytest.raises(feedline.ArgumentError, match=message):
        graph_with(features, ["n"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_feature": "ids"}, "must hold one int64"),
        ({"label_feature": "idz"}, "Did you mean 'ids'"),
        ({"optional_features": "idz"}, "Did you mean 'ids'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(feedline.ArgumentError, match=message):
        listed(fn.readers.tfrecord(path="x", features=ALL, **options))


@pytest.mark.frameworks
def test_what_tensorflow_writes(tmp_path, shard):
    import tensorflow as tf

    random, rows = np.random.default_rng(0), []
    for n in range(50):
        image, ids = random.integers(0, 256, n**3, np.uint8), random.integers(-(2**63), 2**63, n % 7)
        grid, boxes = random.random((2, 2), np.float32), random.random((n % 4, 2), np.float32)
        rows.append([image, np.int64([n]), grid, ids, boxes])

    def write(path, compression):
        with tf.io.TFRecordWriter(str(path), compression) as writer:
            for image, *arrays in rows:
                record = tf.train.Example()
                record.features.feature["z/image"].bytes_list.value.append(image.tobytes())
                for name, array in zip(list(ALL)[1:], arrays, strict=True):
                    feature = record.features.feature[name]
                    (feature.int64_list if array.dtype == np.int64 else feature.float_list).value.extend(array.flat)
                writer.write(record.SerializeToString())
        return path

    for got, want in zip(read(write(shard, ""), ALL), rows, strict=True):
        assert_same(got, want)
    for compression in ("GZIP", "ZLIB"):
        with pytest.raises(feedline.DataError, match=f"compressed with {compression.lower()}"):
            read(write(tmp_path / compression, compression), ALL)
