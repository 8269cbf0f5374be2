import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline
from feedline_server.data.formats.tables import runs, snappy
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from feedline_server.graph.ragged import Extents
from feedline_server.ops.readers.base import BYTES
from feedline_server.ops.readers.fetch import parquet_values
from tests.server.data.formats.tables import column, epoch, pipeline_of, reader_of
from tests.server.ops.readers.files import write


def save(folder, columns, name="t.parquet", **options):
    pq.write_table(pa.table(columns), folder / name, **options)
    return folder / name


def blobs(count, seed=0):
    """Noise, text, zeros, nothing and repeats, from a few bytes to several of Snappy's blocks."""
    random, made = np.random.default_rng(seed), []
    for number in range(count):
        size = int(2 ** random.uniform(0, 17.5))
        text = b" ".join(b"%d" % word for word in random.integers(0, 300, size // 4))
        made.append([random.bytes(size), text, bytes(size), b"", made[-3] if number > 3 else b"x"][number % 5])
    return made


BLOBS = blobs(60)


def assert_shuffled_epochs_are_exact(paths, written):
    pipeline = pipeline_of(paths, len(written), data_column="image", label_columns="id", random_shuffle=True)
    for _ in range(2):
        contents, ids = pipeline.run()
        ids = ids.as_array().ravel().tolist()
        assert sorted(ids) == list(range(len(written))) != ids
        assert [sample.tobytes() for sample in contents] == [written[i] for i in ids]


def layouts():
    plain = {"use_dictionary": False, "data_page_version": "1.0"}
    small = {"row_group_size": 25, "data_page_size": 50_000, "write_batch_size": 2}
    for compression in ("none", "snappy", "zstd", "gzip", "brotli", "lz4"):
        for name, options in {
            "default": {},
            "version 1": {"data_page_version": "1.0"},
            "dictionary, then plain": small | {"dictionary_pagesize_limit": 40_000},
            "plain": plain | small | {"write_page_checksum": True, "write_page_index": True},
            "version 2": plain | small | {"data_page_version": "2.0"},
            "lengths first": plain | {"column_encoding": {"image": "DELTA_LENGTH_BYTE_ARRAY"}},
        }.items():
            is_usual = compression in ("none", "snappy", "zstd") and name in ("version 1", "version 2")
            marks = () if is_usual else pytest.mark.slow
            yield pytest.param(options | {"compression": compression}, id=f"{compression}, {name}", marks=marks)


@pytest.mark.parametrize("options", list(layouts()))
def test_bytes_read_back_exactly_under_a_global_shuffle(tmp_path, options):
    parts = enumerate([range(41), range(0), range(41, 60)])
    tables = {
        n: {"image": pa.array([BLOBS[i] for i in ids], pa.binary()), "id": np.array(ids, int)} for n, ids in parts
    }
    for number, table in tables.items():
        save(tmp_path, table, f"{number}.parquet", **options)
    assert_shuffled_epochs_are_exact(tmp_path / "{0..2}.parquet", BLOBS)


@pytest.mark.parametrize("kind", [pa.large_binary(), pa.binary(3), pa.dictionary(pa.int8(), pa.binary())], ids=str)
def test_types_of_bytes(tmp_path, kind):
    written = [b"abc", b"def", b"abc", b"ghi", b"def", b"jkl"]
    assert_shuffled_epochs_are_exact(save(tmp_path, {"image": pa.array(written, kind), "id": range(6)}), written)


def test_a_value_in_snappy_needs_only_its_own_blocks(tmp_path):
    save(tmp_path, {"image": blobs(200)})
    listing = reader_of(tmp_path, "t.parquet", data_column="image").listing
    assert listing.sizes.sum() > 8 * snappy.BLOCK
    assert (listing.columns["run.size"] < listing.sizes + 2 * snappy.BLOCK).all()
    assert listing.nbytes < 40 * len(listing)


def test_snappy_that_reaches_across_blocks_is_not_cut():
    noise = np.random.default_rng(0).bytes(snappy.BLOCK)
    literal = b"\xf4\xff\xff" + noise
    for tail, starts in ((b"\x0c" + noise[-4:], [3, 65542, 65547]), (b"\x0e\x04\x00", [3, 65545])):
        stream = snappy.with_length(np.frombuffer(literal + tail, np.uint8), len(noise) + 4)
        assert pa.decompress(stream, len(noise) + 4, "snappy", asbytes=True) == noise + noise[-4:]
        assert snappy.block_starts(np.frombuffer(stream, np.uint8), len(noise) + 4).tolist() == starts


def test_a_layout_that_shuffles_slowly_is_reported(tmp_path, monkeypatch):
    def warnings(compression):
        save(tmp_path, {"image": [b"%09d" % i * 1000 for i in range(200)]}, compression=compression)
        return reader_of(tmp_path, "t.parquet", data_column="image").listing.warnings

    assert warnings("zstd") == []
    monkeypatch.setattr(runs, "PAGE_CACHE_BYTES", 1 << 20)
    assert warnings("snappy") == warnings("none") == []
    assert "will be slow" in (warning := warnings("zstd")[0]) and "compression='snappy'" in warning


def test_pages_that_do_not_fit_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_values, "_PAGES", cache := parquet_values.PageCache(500_000))
    assert_shuffled_epochs_are_exact(
        save(tmp_path, {"image": BLOBS, "id": range(60)}, compression="zstd", row_group_size=15), BLOBS
    )
    assert 0 < cache.nbytes <= 500_000


def test_threads_decompress_a_page_once_and_survive_a_failure():
    cache, loads, together = parquet_values.PageCache(10), [], threading.Barrier(4)

    def load():
        loads.append(1)
        if len(loads) == 1:
            raise OSError
        return np.zeros(20, np.uint8)

    with ThreadPoolExecutor(4) as pool:
        asked = [pool.submit(lambda: (together.wait(), cache.get("page", 20, load))) for _ in range(4)]
    assert (len(loads), sum(future.exception() is None for future in asked)) == (2, 3)


def test_values_in_the_workers_cache_are_not_read_again(tmp_path):
    path = save(tmp_path, {"image": [b"first", b"second"]})
    reader = reader_of(tmp_path, "t.parquet", data_column="image")
    reader.attach(Roots([tmp_path]))
    path.unlink()
    kept, contents = np.frombuffer(b"SECOND", np.uint8), Extents.of(BYTES, np.array([[6]])).on_host()
    reader._source.read(np.array([1]), np.array([kept.ctypes.data]), contents, slice(0, 1))
    assert contents[0].tobytes() == b"SECOND"


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd"])
def test_a_table_that_changed_after_the_listing(tmp_path, compression):
    paths = [save(tmp_path, {"image": BLOBS[:15]}, f"{n}.parquet", compression=compression) for n in (0, 1)]
    pipeline = pipeline_of(paths, 30, data_column="image")
    pipeline.build()
    save(tmp_path, {"image": BLOBS[:20]}, "1.parquet", compression=compression)
    with pytest.raises(
        feedline.DataError, match=r"sample (1[5-9]|2\d) \(.*1.parquet, row \d+\): .*Register the pipeline"
    ):
        pipeline.run()


def test_a_hugging_face_data_set(tmp_path):
    images = [{"bytes": b"one", "path": "1.jpg"}, {"bytes": b"two", "path": None}]
    objects = [{"bbox": [[1.5, 2, 3, 4], [5, 6, 7, 8]], "kind": ["dog", "cat"]}, {"bbox": [], "kind": []}]
    notes = {"info": {"features": {"label": {"names": ["no", "yes"], "_type": "ClassLabel"}}}}
    table = pa.table(
        {"image": images, "label": [1, 0], "objects": objects}, metadata={"huggingface": json.dumps(notes)}
    )
    options = {"data_column": "image", "label_columns": ["label", "objects.bbox", "objects.kind"]}
    contents, labels, boxes, kinds = epoch(save(tmp_path, table), **options)
    assert ([c.tobytes() for c in contents], np.ravel(labels).tolist()) == ([b"one", b"two"], [1, 0])
    assert (boxes[0].tolist(), boxes[1].shape, kinds[0].tolist()) == (objects[0]["bbox"], (0, 4), [1, 0])
    reader = reader_of(tmp_path, "t.parquet", **options)
    assert reader.listing.column_classes == {"label": ["no", "yes"], "objects.kind": ["cat", "dog"]}
    assert [spec.shape for spec in reader.infer()] == [(None,), (1,), (None, 4), (None,)]
    assert [reader.sample_name(i) for i in (0, 1)] == ["1.jpg", "t.parquet, row 1"]
    assert column(tmp_path / "t.parquet", "label", classes=["yes", "maybe", "no"]) == ("int32", [[0], [2]])


def test_paths(tmp_path):
    write(tmp_path / "set", "a/é.jpg", "b.jpg")
    save(tmp_path / "set", {"file": ["a\\e\u0301.jpg", "._b.jpg", "b.jpg"], "kind": ["dog", None, "cat"]})
    contents, kinds = epoch(str(tmp_path / "set/t.parquet"), data_column="File", label_columns="#1")
    assert ([c.tobytes().decode() for c in contents], np.ravel(kinds).tolist()) == (["a/é.jpg", "b.jpg"], [1, 0])


def test_labels_keep_their_types(tmp_path):
    whole = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
    written = {name: np.array([np.iinfo(name).min, np.iinfo(name).max, 1], name) for name in whole}
    written |= {name: np.array([0.1, np.nan, -np.inf], name) for name in ("float16", "float32", "float64")}
    written["bool"] = np.array([True, False, True])
    outputs = epoch(save(tmp_path, written, row_group_size=2), label_columns=list(written))
    for output, values in zip(outputs, written.values(), strict=True):
        np.testing.assert_array_equal(np.stack(output), values[:, None], strict=True)


@pytest.mark.parametrize(
    ("array", "options", "dtype", "values"),
    [
        (pa.DictionaryArray.from_arrays([2, 0, 2], ["z", "unused", "a"]), {}, "int32", [[0], [1], [0]]),
        (pa.array(["b", None, "a"], pa.large_string()), {"fill_value": -1}, "int32", [[1], [-1], [0]]),
        (pa.array([2**62 + 1, None]), {"fill_value": -1}, "int64", [[2**62 + 1], [-1]]),
        (pa.array([30, 10]), {"label_types": "text"}, "int32", [[1], [0]]),
        (pa.array([30, 10]), {"classes": ["10", "20", "30"]}, "int32", [[2], [0]]),
        (pa.array([3.0, 1.0]), {"label_types": "uint8"}, "uint8", [[3], [1]]),
        (pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int16(), 2)), {}, "int16", [[1, 2], [3, 4], [5, 6]]),
        (
            pa.array([[1], [], None, [2, None]], pa.large_list(pa.int8())),
            {"fill_value": 9},
            "int8",
            [[1], [], [], [2, 9]],
        ),
        (pa.array([[[1, 2]], [], [[3, 4], [5, 6]]]), {}, "int64", [[[1, 2]], [], [[3, 4], [5, 6]]]),
        (pa.array([[{"a": 1}, {"a": 2}], [{"a": 3}]]), {}, "int64", [[1, 2], [3]]),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(np.eye(2, dtype="f4")), {}, "float32", [[1, 0], [0, 1]]),
    ],
)
def test_kinds_of_label_columns(tmp_path, array, options, dtype, values):
    assert column(save(tmp_path, {"x": array}, row_group_size=2), "x", **options) == (dtype, values)


def test_ragged_labels_follow_the_shuffle(tmp_path):
    path = save(tmp_path, {"id": range(9), "boxes": [[[i, k] for k in range(i % 4)] for i in range(9)]})
    ids, boxes = epoch(path, label_columns=["id", "boxes"], random_shuffle=True)
    assert [box.tolist() for box in boxes] == [[[i, k] for k in range(i % 4)] for (i,) in ids]


LABEL, DATA = {"label_columns": "x"}, {"data_column": "x"}


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"x": [1, None]}, LABEL, ", row 1, column 'x': the value is missing"),
        ({"x": [[1, 2], [], [3, None]]}, LABEL, ", row 2, .*the value is missing"),
        ({"x": [[1], None]}, LABEL, ", row 1, .*a list is missing"),
        ({"x": [[[1, 2]], [[3, 4], [5]]]}, LABEL, ", row 1, .*an inner list has 1 items, and the first has 2"),
        ({"x": [1, None]}, LABEL | {"fill_value": float("nan")}, ", row 1, .*int64 cannot hold nan"),
        ({"x": [1, 2**31]}, LABEL | {"label_types": "int32"}, ", row 1, .*int32 cannot hold 2147483648"),
        ({"x": np.array([0], "datetime64[ms]")}, LABEL, ", row 0, .*timestamp.* cannot be labels"),
        ({"x": [b"a"]}, LABEL, ", row 0, .*'data_column'"),
        ({"x": [{"a": 1, "b": 2}]}, LABEL, ": the column 'x' has parts. Choose from 'x.a', 'x.b'"),
        ({"y": [1], "z": [{"a": 1}]}, LABEL, ": there is no column 'x'. The columns are 'y', 'z.a'"),
        (pa.table([[1], [2]], names=["x", "x"]), LABEL, ": 2 columns are named 'x'"),
        ({"x": [1], "w": [np.nan]}, LABEL | {"weight_column": "w"}, ", row 0, column 'w': the weight is nan"),
        ({"x": pa.array([], pa.int8())}, LABEL, " has no samples"),
        ({"x": [1]}, DATA, ": the column 'x' holds int64, not paths"),
        ({"x": ["t.parquet", None]}, DATA, ", row 1, .*the path is missing"),
        ({"x": ["t.parquet", "gone.jpg"]}, DATA, ", row 1: cannot read .*gone.jpg"),
        ({"x": [b"a", None]}, DATA, ", row 1, .*the bytes are missing"),
        ({"x": [{"bytes": b"a", "path": "a"}, {"path": "b"}]}, DATA, ", row 1, .*data_column='x.path'"),
    ],
)
def test_a_bad_table_names_its_row(tmp_path, columns, options, message):
    save(tmp_path, columns)
    with pytest.raises(feedline.DataError, match=rf"t.parquet{message}"):
        reader_of(tmp_path, "t.parquet", **options)


def test_files_that_disagree_or_are_damaged(tmp_path):
    whole = save(tmp_path, {"x": [1, 2]}).read_bytes()
    save(tmp_path, {"x": ["a"]}, "text.parquet")
    save(
        tmp_path, {"x": [b"abcd", b"abce"]}, "pieces.parquet", use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY"
    )
    (tmp_path / "cut.parquet").write_bytes(whole[:-9])
    (tmp_path / "pointer.parquet").write_text("version https://git-lfs.github.com/spec/v1\n")
    for paths, options, message in [
        (["t.parquet", "text.parquet"], LABEL, r"text.parquet, row 0, .*text here, but int64 at .*t.parquet"),
        (["t.parquet", "cut.parquet"], LABEL, "cut.parquet cannot be read as Parquet"),
        (["pointer.parquet"], LABEL, "pointer.parquet cannot be read as Parquet"),
        (["pieces.parquet"], DATA, "pieces.parquet, row 1, .*DELTA_BYTE_ARRAY"),
    ]:
        with pytest.raises(feedline.DataError, match=message):
            reader_of(tmp_path, paths, **options)


def test_a_listing_whose_value_lies_outside_its_run_is_refused(tmp_path):
    save(tmp_path, {"x": [b"abc"]})
    reader = reader_of(tmp_path, "t.parquet", **DATA)
    with pytest.raises(feedline.StateError, match="damaged"):
        reader.learn(replace(reader.listing, columns=reader.listing.columns | {"run.start": np.int32([1000])}))


@pytest.mark.slow
def test_damage_to_any_byte_is_refused_or_harmless_to_the_process(tmp_path):
    whole = save(tmp_path, {"x": [{"bytes": b"abc" * 9}] * 2, "y": [[1.5]] * 2}, store_schema=False).read_bytes()
    graph, refused = CheckedGraph(pipeline_of("t.parquet", data_column="x", label_columns="y").to_dict()), 0
    for place, change in itertools.product(range(len(whole)), (2, 16)):
        (tmp_path / "t.parquet").write_bytes(whole[:place] + bytes([whole[place] ^ change]) + whole[place + 1 :])
        try:
            list_dataset(graph, Roots([tmp_path]))
        except feedline.DataError as error:
            assert "t.parquet" in str(error)
            refused += 1
    assert refused > len(whole) // 4
