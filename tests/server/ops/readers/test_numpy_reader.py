import gzip
import json
import pickle
import random
import struct
from dataclasses import replace

import numpy as np
import pytest

import feedline
from feedline import fn, types
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from tests.server.ops.readers.npy_files import in_every_storage, saved, store
from tests.support import DATA, assert_same, outputs_of, spread

FIELD = DATA / "field-inputs"
CASES = [case for case in json.loads((FIELD / "expected.json").read_bytes())["cases"] if case["kind"] == "numpy"]
TYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
GRID = np.arange(35, dtype=np.int16).reshape(5, 7)


def by_hand(header, data=b""):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode() + data


def reader(batch_size=1, **options):
    pipeline = feedline.Pipeline(batch_size, seed=0)
    pipeline.set_outputs(fn.readers.numpy(**options))
    return pipeline


def read(batch_size=1, **options):
    return list(reader(batch_size, **options).run()[0])


def listing_of(root, **options):
    return list_dataset(CheckedGraph(reader(**options).to_dict()), Roots([root]))[0]


def names(listing):
    return [listing.name(index) for index in range(len(listing))]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_arrays_as_people_save_them(case):
    (got,) = read(files=[FIELD / case["path"]])
    assert (list(got.shape), got.dtype) == (case["shape"], np.dtype(case["dtype"]))
    np.testing.assert_array_equal(got, np.load(FIELD / "expected.npz")[case["array"]])


@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_in_either_order_of_axes_and_bytes(tmp_path, dtype):
    draws = np.random.default_rng(0)
    for number, shapes in enumerate([[()], [(0,), (5,)], [(2, 3, 4), (3, 0, 2), (1, 7, 1)]]):
        arrays = [spread(draws, shape, dtype) for shape in shapes]
        folder = store(tmp_path / str(number), [form for array in arrays for form in in_every_storage(array)])
        assert_same(read(4 * len(arrays), file_root=folder), [array for array in arrays for _ in range(4)])


@pytest.mark.filterwarnings("error")
def test_every_writer_and_version_in_one_batch(tmp_path):
    files = [saved(GRID, np.lib.format.write_array, version=(major, 0)) for major in (1, 2, 3)]
    files += [
        by_hand("{'descr': '<i2', 'fortran_order': False, 'shape': (5L, 7L), }     \n", GRID.tobytes()),
        by_hand('{"shape":(5,7,),"fortran_order":True,"descr":"<i2"}', GRID.T.tobytes()),  # at an odd offset
        by_hand("{'descr': '<i2', 'fortran_order': False, 'shape': (5, 7)}".ljust(4085) + "\n", GRID.tobytes()),
        saved(GRID) + b"x",
    ]
    mapped = np.lib.format.open_memmap(store(tmp_path, files) / "mapped.npy", "w+", ">i2", GRID.shape, True)
    mapped[:] = GRID
    mapped.flush()
    assert_same(read(8, file_root=tmp_path), [GRID] * 8)


@pytest.mark.slow
def test_a_batch_that_several_threads_copy(tmp_path):
    volumes = [spread(np.random.default_rng(n), (100 + n, 128, 128), "i4") for n in range(4)]
    store(tmp_path, [in_every_storage(volume)[n] for n, volume in enumerate(volumes)])
    assert_same(read(4, file_root=tmp_path), volumes)


BAD_FILES = {
    "the file is empty": b"",
    "it begins with b'<html>'": b"<html>",
    "such as .npz": saved(GRID, np.savez),
    "gzip": gzip.compress(saved(GRID), mtime=0),
    "a pickle": pickle.dumps(GRID),
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
    "Python objects": np.array([{}, 1]),
    "records": np.zeros(2, [("a", "i4"), ("b", "f4")]),
    "strings": np.array(["a"]),
    "complex": GRID * 1j,
    "dates": np.zeros(2, "M8[s]"),
    "version 4.0": saved(GRID).replace(b"NUMPY\x01", b"NUMPY\x04"),
    "damaged or cut short": saved(GRID)[:40],
    "header is damaged": by_hand("{'descr': __import__('os').getpid(), 'shape': ("),
    r"shape \(-5, -7\) is negative": by_hand("{'descr': '<i2', 'fortran_order': False, 'shape': (-5, -7)}", bytes(70)),
    "more than 32 GiB": by_hand(f"{{'descr': '<i2', 'fortran_order': False, 'shape': (0, {2**70})}}"),
    "it has 197 bytes, and .* needs 198": saved(GRID)[:-1],
    r"float32 of shape \[5, 7\], but .* int16 with ndim 2": GRID.astype(np.float32),
    r"int16 of shape \[35\], but .* int16 with ndim 2": GRID.ravel(),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_fails_only_when_it_is_read(tmp_path, cause):
    store(tmp_path, [BAD_FILES[cause], GRID, GRID, GRID])
    assert_same(read(2, file_root=tmp_path, shard_id=1, num_shards=2), [GRID] * 2)
    with pytest.raises(feedline.DataError, match=rf"sample 2 \(000.npy\): .*{cause}"):
        read(3, file_root=tmp_path, files=["001.npy", "002.npy", "000.npy"])


@pytest.mark.slow
def test_a_header_cut_anywhere_names_the_file(tmp_path):
    for length in range(14):
        with pytest.raises(feedline.DataError, match=r"sample 0 \(000.npy\)"):
            read(file_root=store(tmp_path, [saved(GRID)[:length], GRID]))


def test_a_data_set_without_one_good_array_is_refused_when_listed(tmp_path):
    with pytest.raises(feedline.DataError, match=r"none of the 2 files .*000.npy: .*Python objects"):
        listing_of(store(tmp_path, [np.array([{}])] * 2), file_root=".")


TREE = ["a.npy", "z.npy", "B/y.npy", "a/q.npy", "a-b/q.npy", "b/x.npy"]


@pytest.fixture
def tree(tmp_path):
    return store(tmp_path, {name: np.array(n) for n, name in enumerate([*TREE, "b/c/deep.npy", "b/UP.NPY"])})


def test_a_folder_is_read_before_its_sub_folders(tree):
    listing = listing_of(store(tree, {"._a.npy": b"", ".cache/a.npy": GRID}), file_root=".")
    assert names(listing) == TREE
    assert listing.warnings == [
        "folders inside sub-folders are not read: ['b/c']",
        "files that the default 'file_filter' (*.npy) does not match are left out: 1 x .NPY",
    ]
    assert names(listing_of(tree, file_root=".", file_filter="[qz]*")) == ["z.npy", "a/q.npy", "a-b/q.npy"]
    with pytest.raises(feedline.DataError, match=r"'\*.npz'\) matches. They hold \['a.npy', .* such as b/c"):
        listing_of(tree, file_root=".", file_filter="*.npz")


def test_files_by_name_and_from_a_list(tree):
    (tree / "b/list.txt").write_text("x.npy\r\n\r\nc\\deep.npy\r\n", encoding="utf-8-sig")
    assert read(2, file_list=tree / "b/list.txt") == [5, 6]
    assert read(3, file_root=tree, files=["z.npy", "a.npy", "z.npy"]) == [1, 0, 1]
    with pytest.raises(feedline.DataError, match=r"list.txt, line 1: cannot read .*x.npy"):
        read(file_root=tree, file_list=tree / "b/list.txt")


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({"roi_start": [1, 2]}, GRID[1:, 2:]),
        ({"roi_start": 1, "roi_end": 3}, GRID[1:3, 1:3]),
        ({"roi_start": [4, 1], "roi_shape": [2, 3], "roi_axes": [-1, 0]}, GRID[1:4, 4:6]),
        ({"rel_roi_start": [0.3, 0.5], "rel_roi_shape": [0.5, 0.5]}, GRID[2:4, 4:]),
        ({"rel_roi_end": [0.4], "roi_axes": [0]}, GRID[:2]),
        ({"roi_start": [-1, 5], "roi_shape": [3, 9], "out_of_bounds_policy": "trim_to_shape"}, GRID[:2, 5:]),
        (
            {"roi_start": [-1, 5], "roi_shape": [3, 3], "out_of_bounds_policy": "pad", "fill_value": 2.5},
            np.pad(GRID[:2, 5:], [(1, 0), (0, 1)], constant_values=3),
        ),
    ],
)
def test_regions(tmp_path, options, want):
    assert_same(read(4, file_root=store(tmp_path, in_every_storage(GRID)), **options), [want] * 4)


@pytest.mark.many_kernels
def test_a_region_for_each_sample_goes_on_to_later_operators(tmp_path, device):
    starts = [np.int32([n, 2 * n]) for n in range(3)]
    start = fn.external_source(lambda: starts) + 1
    store(tmp_path, in_every_storage(GRID))
    arrays = fn.readers.numpy(file_root=tmp_path, roi_start=start, roi_shape=[2, 2], device="gpu")
    (got,) = outputs_of(device, fn.transpose(arrays), 3)
    assert_same(list(got), [GRID[y + 1 : y + 3, x + 1 : x + 3].T for y, x in starts])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"roi_end": [5, 7]}, feedline.DataError, r"sample 1 \(001.npy\): .* leaves a sample of shape \[3, 7\]"),
        ({"roi_end": [1, 2, 3]}, feedline.ArgumentError, "'roi_end' has 3 values"),
        ({"roi_end": 1, "roi_axes": 2}, feedline.ArgumentError, "'roi_axes' gives the axis 2"),
        ({"roi_end": 1, "rel_roi_shape": 1}, feedline.ArgumentError, "exclude each other"),
        ({"roi_start": 1, "rel_roi_start": 1}, feedline.ArgumentError, "exclude each other"),
        ({"files": "a", "file_list": "b"}, feedline.ArgumentError, "exclude each other"),
        ({"files": []}, feedline.ArgumentError, "'files' is empty"),
        ({"file_root": None}, feedline.ArgumentError, "nothing says what to read"),
    ],
)
def test_refusals(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        read(2, **{"file_root": store(tmp_path, [GRID, GRID[:3]])} | options)


def test_volumes_and_masks_stay_aligned_through_shuffled_epochs(tmp_path):
    store(tmp_path, {f"{n:02}_x.npy": np.full((2, 1 + n % 3, 2), n, np.float32) for n in range(24)})
    store(tmp_path, {f"{n:02}_y.npy": np.full((1 + n % 3, 2), n, np.uint8) for n in range(24)})
    pipeline = feedline.Pipeline(8, seed=3)
    pipeline.set_outputs(
        *(fn.readers.numpy(file_root=tmp_path, file_filter=f"*_{k}.npy", random_shuffle=True) for k in "xy")
    )
    pairs = [pair for _ in range(6) for pair in zip(*pipeline.run(), strict=True)]
    assert all(np.array_equal(volume[0], mask) for volume, mask in pairs)
    first, second = np.reshape([mask[0, 0] for _, mask in pairs], (2, 24)).tolist()
    assert sorted(first) == sorted(second) == list(range(24))
    assert len({tuple(first), tuple(second), tuple(range(24))}) == 3


def test_the_listing_alone_gives_the_types(tmp_path):
    listing = listing_of(store(tmp_path, [GRID]), file_root=".")
    pipeline = feedline.Pipeline(1)
    arrays = fn.readers.numpy(file_root="elsewhere", roi_shape=4, roi_axes=1)
    pipeline.set_outputs(arrays, fn.cast(arrays, dtype=types.FLOAT))
    graph = CheckedGraph(pipeline.to_dict())
    with pytest.raises(feedline.StateError, match="snapshot is damaged"):
        graph.learn([replace(listing, facts={"dtype": "object", "ndim": 2})])
    graph.learn([listing])
    described = [(output["dtype"], output["shape"]) for output in graph.describe_outputs()]
    assert described == [("int16", [None, 4]), ("float32", [None, 4])]


def read_with(package, batch_size, per_sample=(), **options):
    pipeline = package.Pipeline(batch_size, 1, None)
    with pipeline:
        for name in per_sample:
            options[name] = package.fn.external_source([options[name]], cycle=True)
        pipeline.set_outputs(package.fn.readers.numpy(**options))
    (output,) = pipeline.run()
    return [np.array(output.at(row)) for row in range(batch_size)]


@pytest.mark.dali
def test_the_order_of_a_folder_is_dalis(tree):
    import nvidia.dali

    assert_same(*(read_with(package, 9, file_root=str(tree)) for package in (feedline, nvidia.dali)))


@pytest.mark.dali
@pytest.mark.parametrize("seed", range(60))
def test_random_regions_against_dali(tmp_path, seed):
    import nvidia.dali

    pick, draws = random.Random(seed), np.random.default_rng(seed)
    ndim, dtype = pick.randint(1, 4), pick.choice(TYPES)
    arrays = [np.array(spread(draws, draws.integers(6, 12, ndim), dtype), order=order) for order in "CFC"]
    axes = pick.sample(range(-ndim, 0) if seed % 2 else range(ndim), pick.randint(0, ndim))
    policy = pick.choice(["error", "pad", "trim_to_shape"])
    options = {"out_of_bounds_policy": policy, "fill_value": pick.choice([0.0, 0.4, 2.5, -1.0, 300.0])}
    options |= {"roi_axes": axes} if axes else {}
    low, reach = (0, 1) if policy == "error" else (-1, 3)
    ranges = {
        "roi_start": (2 * low, 2),
        "rel_roi_start": (0.3 * low, 0.2),
        "roi_end": (3, 6 * reach),
        "rel_roi_end": (0.5, reach),
        "roi_shape": (1, 4 * reach),
        "rel_roi_shape": (0.2, 0.6 * reach),
    }
    per_sample = []
    for name in pick.choice(list(ranges)[:2]), pick.choice(list(ranges)[2:]):
        values = draws.uniform(*ranges[name], (3, len(axes) or ndim)).round(1)
        values = values.astype(np.float32 if name.startswith("rel") else np.int32)
        per_sample += [name] * (pick.random() < 0.5)
        options[name] = list(values) if name in per_sample else values[0].tolist()
    folder = str(store(tmp_path, arrays))
    assert_same(*(read_with(one, 3, per_sample, file_root=folder, **options) for one in (feedline, nvidia.dali)))
