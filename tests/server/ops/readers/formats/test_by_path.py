"""io.file.read, and what it is used with: decoders.numpy and get_property."""

import random

import numpy as np
import pytest

import feedline
from feedline import fn, types
from feedline._core.order import Rows
from feedline_server.data.formats.npy import parse_header, plain_arrays
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from feedline_server.engine.compile.program import Program, task_for
from feedline_server.engine.core import Engine
from feedline_server.graph.ragged import Ragged
from tests.server.data.formats.shard_files import write_tar
from tests.server.ops.readers.formats.written import as_bytes, png, read, saved, texts
from tests.support import assert_same, compute, pipeline_of, spread


def test_files_are_read_whole_or_in_part(tmp_path, loop):
    for name in ("a", "é b", "empty"):
        (tmp_path / name).write_text("" if name == "empty" else f"0123{name}")
    paths = [as_bytes(f"{tmp_path}/{name}") for name in ("é b", "a\0\0", "empty")]
    assert texts(compute("cpu", fn.io.file.read, paths)) == ["0123é b", "0123a", ""]

    def in_part(paths, offsets, sizes):
        return fn.io.file.read(paths, offset=offsets, size=sizes)

    assert texts(compute("cpu", in_part, paths, np.int64([1, 3, 0]), np.int64([2, -1, 0]))) == ["12", "3a", ""]
    with pytest.raises(
        feedline.DataError, match=r"sample 1 .*/a has 5 bytes, too few for the 'offset' 3 and the 'size' 3"
    ):
        compute("cpu", in_part, paths, np.int64([1, 3, 0]), np.int64([2, 3, 0]))


@pytest.mark.parametrize(
    "path, message",
    [
        ("inner/../ours", None),
        ("inside", None),
        ("missing", "cannot read .*root/missing: No such file"),
        ("inner", "is not a file"),
        ("", "the path is empty"),
        ("ours\0x", "a zero byte"),
        *[(path, "leads outside") for path in ("../theirs", "../missing", "outside", "above/theirs", "{}/theirs")],
    ],
)
def test_only_files_in_the_data_roots_are_read(tmp_path, path, message):
    root = tmp_path / "root"
    (root / "inner").mkdir(parents=True)
    (root / "ours").write_text("ours")
    (tmp_path / "theirs").write_text("theirs")
    for link, target in (("inside", "ours"), ("outside", "../theirs"), ("above", "..")):
        (root / link).symlink_to(target)
    (root / "name.txt").write_text(path.format(tmp_path))
    graph = CheckedGraph(pipeline_of(fn.io.file.read(fn.readers.file(files="name.txt")[0]), 1).to_dict())
    list_dataset(graph, Roots([root]))

    def contents():
        batch = Engine(None, 1).prepare(Program(graph, False), task_for([Rows(0, 0, 0, 1, 0, 0)]))
        return batch.places[0].value[0].tobytes()

    if message is None:
        assert contents() == b"ours"
    else:
        with pytest.raises(feedline.DataError, match=rf"io.file.read.*sample 0 \(name.txt\): .*{message}"):
            contents()


@pytest.mark.parametrize("ndim, dtype", [(0, "float64"), (1, "bool"), (2, "int16"), (3, "float16")])
def test_any_arrays_are_decoded_as_numpy_loads_them(ndim, dtype):
    draw, values = random.Random(0), np.random.default_rng(0)
    arrays = [spread(values, [draw.randrange(4) for _ in range(ndim)], dtype) for _ in range(30)]
    files = [saved(one.astype(one.dtype.newbyteorder(draw.choice("<>")), draw.choice("CF"))) for one in arrays]
    assert_same(compute("cpu", fn.decoders.numpy, files), arrays)


@pytest.mark.parametrize("dtype, ndim", [("uint8", 0), ("float32", 1), ("int64", 3)])
def test_plain_headers_are_read_as_numpy_reads_them_or_left_to_it(dtype, ndim):
    draw, values = random.Random(0), np.random.default_rng(0)
    arrays = [spread(values, [draw.choice([1, 3, 10, 21]) for _ in range(ndim)], dtype) for _ in range(20)]
    files = list(map(saved, arrays))
    assert_same(compute("cpu", fn.decoders.numpy, files), arrays)
    assert plain_arrays(Ragged.from_samples(files, ""), np.dtype(dtype), ndim)
    for _ in range(2000):
        file = draw.choice(files).copy()
        file[draw.randrange(128) if draw.random() < 0.3 else draw.randrange(58, 76)] = draw.choice(b"\0\n 019,()}L-")
        file = file[: draw.choice([None, None, None, -1, draw.randrange(128)])]
        if plain := plain_arrays(Ragged.from_dense(file[None]), np.dtype(dtype), ndim):
            header = parse_header(file[:200].tobytes())
            assert header[:5] == (dtype, tuple(plain[0][0]), False, False, plain[1][0])
            assert header.data_end <= len(file)


def test_the_type_of_a_readers_arrays_is_learnt(tmp_path):
    np.save(tmp_path / "a.npy", array := np.float32([[1, 2]]))
    (got,) = read(lambda fn: fn.decoders.numpy(fn.readers.file(files=str(tmp_path / "a.npy"))[0]), 1)
    assert_same(got, [array])


def test_arrays_of_several_types_are_converted_and_go_on_to_kernels(device):
    files = [saved(np.float32([[1.5, 300]])), saved(np.uint8([[3], [4]])), saved(np.int64([[-1]]))]
    got = compute(device, lambda files: fn.decoders.numpy(files, dtype=types.UINT8) + np.int32(1), files)
    assert [one.tolist() for one in got] == [[[3, 256]], [[4], [5]], [[1]]]


@pytest.mark.parametrize(
    "file, message",
    [
        (saved(np.int8([[1]])), r"is int8 of shape \[1, 1\], but the first ones gave int8 with ndim 1"),
        (saved(np.int16([1])), "give 'dtype'"),
        (saved(np.int8([1, 2]))[:-1], "cut short"),
        (saved(np.array([None])), "never unpickled"),
        (as_bytes("text"), "not a .npy file"),
    ],
)
def test_a_bad_array_is_named(file, message):
    with pytest.raises(feedline.DataError, match=f"sample 0 .*{message}"):
        compute("cpu", fn.decoders.numpy, [file, *[saved(np.int8([1]))] * 2])


def test_properties_follow_first_inputs_to_their_reader(tmp_path):
    write_tar(path := tmp_path / "s.tar", {"a.png": png(0), "a.cls": b"1", "b.JPG": png(1), "b.cls": b"2"})

    def graph(fn):
        files, labels = fn.readers.webdataset(paths=str(path), ext=["jpg;png", "cls"], case_sensitive_extensions=False)
        images = fn.flip(fn.decoders.image(files))
        sources = [one.source_info() for one in (images, labels, fn.random.uniform())]
        return *sources, fn.get_property(images, key="layout"), files.property("layout")

    assert list(map(texts, read(graph, 2))) == [
        [f"{path}:512:a.png", f"{path}:2560:b.JPG"],
        [f"{path}:0:a.cls", f"{path}:0:b.cls"],
        ["", ""],
        ["HWC", "HWC"],
        ["", ""],
    ]
    with pytest.raises(feedline.ArgumentError, match="'key' must be one of"):
        fn.get_property(fn.random.uniform(), key="shape")


def test_a_missing_file_is_blamed_on_its_own_row(tmp_path, loop):
    (tmp_path / "there").write_text("there")
    with pytest.raises(feedline.DataError, match=r"sample 2.*cannot read .*/missing: No such file"):
        compute("cpu", fn.io.file.read, [as_bytes(f"{tmp_path}/{name}") for name in ("there", "there", "missing")])
