import json
import os

import pytest

import feedline
from feedline_server.data.formats.file_list import FileList
from feedline_server.data.storage.roots import Roots
from tests.server.ops.readers.files import entries, listing_of, reader, write
from tests.support import DATA

FIELD = DATA / "field-inputs"
CASES = json.loads((FIELD / "expected.json").read_bytes())["cases"]


def labels(pipeline, runs):
    return [pipeline.run()[1].as_array().ravel().tolist() for _ in range(runs)]


@pytest.fixture
def ten(tmp_path):
    names = [f"{number}.jpg" for number in range(10)]
    return {"file_root": write(tmp_path, *names), "files": names}


@pytest.mark.parametrize("case", [case for case in CASES if case["kind"] == "folder"], ids=lambda case: case["name"])
def test_folders_as_people_keep_them(case):
    listing = listing_of(FIELD, file_root=case["path"])
    assert (listing.classes, entries(listing), listing.warnings) == (case["classes"], sorted(case["samples"]), [])


@pytest.mark.parametrize("case", [case for case in CASES if case["kind"] == "file_list"], ids=lambda case: case["name"])
def test_lists_as_people_save_them(case):
    assert entries(listing_of(FIELD, file_root=case["root"], file_list=case["path"])) == case["samples"]


@pytest.mark.parametrize(
    "text",
    [
        "a, b.jpg 1\nc.jpg -2".encode("utf-16"),
        b'"a, b.jpg","1"\r"c.jpg","-2"\r',
        b"My list;;\n;;\nfile;class;\na, b.jpg;1.0;\nc.jpg;-2;\n;;\n",
        b"a, b.jpg 1.000000e+00\nc.jpg -2E+00",
        b'Summer 2024\n"Photos,\nall",\npath label\na, b.jpg 1\n\xef\xbb\xbfc.jpg -2',
        b"sep=;\nfile;n\na, b.jpg;1\nc.jpg;-2",
        b',0,1\n0,"a, b.jpg",1\n1,c.jpg,-2',
        b'"","path","label"\n"1","a, b.jpg",1\n"2","c.jpg",-2',
        b"Label;File name\n1;a, b.jpg\n-2;c.jpg",
        b'Photos\npath,class_id,width\n"a, b.jpg",1,640\nc.jpg,-2,480',
        b"# made by a script\n  a, b.jpg \t 1  \nc.jpg    -2\n",
    ],
)
def test_more_forms_of_a_list(tmp_path, text):
    (write(tmp_path / "set", "a, b.jpg", "c.jpg") / "list.txt").write_bytes(text)
    assert entries(listing_of(tmp_path, file_list="set/list.txt")) == [["a, b.jpg", 1], ["c.jpg", -2]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"a.jpg cat\na.jpg 1", "line 1: expected a path and then an integer"),
        (b"a.jpg 1\na.jpg", "line 2: expected a path"),
        (b"a.jpg;1.000", "line 1: expected a path"),
        (b"a.jpg 1.5", "line 1: expected a path"),
        (b"a.jpg 1\n\ngone.jpg 2", "line 3: cannot read .*gone.jpg"),
        (b"a.jpg 99999999999", "line 1: .* 32 bits"),
        (b"a.jpg 1\ncaf\xe9.jpg 1", "line 2: this is not UTF-8"),
        (b"gone.jpg 1\na.jpg 1", "line 1: cannot read"),
        (b"cat/gone 1\na.jpg 1", "line 1: cannot read"),
        (b"gone 1\nplain 1", "line 1: cannot read"),
        (b'a.jpg 1\n"a.jpg 1\na.jpg 1', "line 2: a quote is not closed"),
        (b"label,path\ncat,a.jpg", "line 2: expected .* use readers.table"),
        (b"._a.jpg 1", "lists no samples but hidden files"),
        (b"\n\n", "lists no samples"),
    ],
)
def test_a_bad_list_names_its_line(tmp_path, text, message):
    (write(tmp_path, "a.jpg", "plain") / "list.txt").write_bytes(text)
    with pytest.raises(feedline.DataError, match=rf"list.txt,? {message}"):
        listing_of(tmp_path, file_list="list.txt")


@pytest.mark.parametrize(
    "text",
    [
        b"a, b 1.npy\nc.npy",
        'My arrays;;\r\n;;\r\npath;\r\n"a, b 1.npy";\r\n c.npy ;\r\n'.encode("utf-16"),
        b"\xef\xbb\xbf# found\ra, b 1.npy\r._c.npy\r\rc.npy\r",
    ],
)
def test_a_list_of_bare_paths(tmp_path, text):
    (write(tmp_path, "a, b 1.npy", "c.npy") / "list.txt").write_bytes(text)
    found = FileList(Roots(), str(tmp_path / "list.txt"), str(tmp_path)).paths()
    assert [entry[1:] for entry in found] == [("a, b 1.npy", None), ("c.npy", None)]


@pytest.mark.parametrize("start", ["", "./", ".\\", "../set/", ".cache/"])
def test_hidden_entries_are_left_out_with_a_warning(tmp_path, start):
    hidden = [start + name for name in ("._a.jpg", "x/.ipynb_checkpoints/a.jpg", "__MACOSX\\a.jpg")]
    folder = write(tmp_path / "set", "a.jpg", "._a.jpg", ".cache/a.jpg")
    (folder / "list.txt").write_text("".join(f"{name} {i}\n" for i, name in enumerate([*hidden, f"{start}a.jpg"])))
    listing = listing_of(tmp_path, file_list="set/list.txt")
    assert listing.labels.tolist() == [3]
    assert listing.warnings == [f"hidden files in {folder}/list.txt are left out: {', '.join(hidden)}"]


@pytest.mark.parametrize(("on_disk", "in_list"), [("\xe9.jpg", "e\u0301.jpg"), ("e\u0301.jpg", "\xe9.jpg")])
def test_accents_composed_one_way_on_disk_and_another_in_the_list(tmp_path, on_disk, in_list):
    assert entries(listing_of(write(tmp_path, on_disk), files=[in_list])) == [[on_disk, 0]]


def test_bytes_and_labels(tmp_path):
    odd = os.fsdecode(b"b/caf\xe9.png")
    contents, labels = reader(2, file_root=write(tmp_path, "a/x.jpg", odd)).run()
    assert [sample.tobytes() for sample in contents] == [b"a/x.jpg", b"b/caf\xe9.png"]
    assert (labels.as_array().tolist(), labels.dtype) == ([[0], [1]], feedline.types.INT32)


def test_a_flat_folder(tmp_path):
    listing = listing_of(write(tmp_path, "b.jpg", "a.png", "notes.txt", "logs/run.txt"), file_root=".")
    assert (entries(listing), listing.classes) == ([["a.png", 0], ["b.jpg", 0]], [])


def test_what_is_left_out_is_reported(tmp_path):
    listing = listing_of(write(tmp_path, "a/1.jpg", "a/more/2.jpg", "b/notes.txt", "c/3.jpg", "4.jpg"), file_root=".")
    assert entries(listing) == [["a/1.jpg", 0], ["c/3.jpg", 2]]
    assert [warning.partition(": ")[2] for warning in listing.warnings] == ["4.jpg", "b", "a/more", "1 x .txt"]


def test_filters(tmp_path):
    write(tmp_path, "n1/a.bin", "n1/b.BIN", "n1/c.jpg", "other/d.bin")
    options = {"file_root": ".", "file_filters": "*.bin", "dir_filters": "n*"}
    assert entries(listing_of(tmp_path, **options)) == [["n1/a.bin", 0], ["n1/b.BIN", 0]]
    assert entries(listing_of(tmp_path, **options, case_sensitive_filter=True)) == [["n1/a.bin", 0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"file_root": "trian"}, "trian does not exist. Folders beside it: deep, empty, text, train"),
        ({"file_root": "empty"}, "empty has no samples. Put files in it"),
        ({"file_root": "text"}, "does not match: 1 x .txt"),
        ({"file_root": "deep"}, "not val/cat: point 'file_root' one level down"),
        ({"file_root": "train/a.jpg"}, "is a file"),
        ({"files": ["train"]}, r"files\[0\]: .* is not a file"),
        ({"file_root": "train", "num_shards": 2}, "too few for 2 shards"),
    ],
)
def test_a_data_set_that_cannot_be_read(tmp_path, options, message):
    (write(tmp_path, "train/a.jpg", "text/a.txt", "deep/val/cat/a.jpg") / "empty").mkdir()
    with pytest.raises(feedline.DataError, match=rf"fn.readers.file 'reader' \(files.py:\d+\): .*{message}"):
        listing_of(tmp_path, **options)


def test_nothing_outside_the_data_root_is_listed(tmp_path):
    root = write(tmp_path, "root/in/a.jpg", "root-2/secret.jpg") / "root"
    outside = tmp_path / "root-2"
    (root / "list.txt").write_text("../root-2/secret.jpg 0")
    for folder, link, target in (("by_file", "a.jpg", outside / "secret.jpg"), ("by_class", "cat", outside)):
        (root / folder).mkdir()
        (root / folder / link).symlink_to(target)
    for options in (
        *({"file_root": folder} for folder in ("../root-2", outside, "by_file", "by_class")),
        *({"files": [name]} for name in (outside / "secret.jpg", "by_file/a.jpg", "in/../../root-2/secret.jpg")),
        *({"file_list": name} for name in ("list.txt", outside / "secret.jpg")),
    ):
        with pytest.raises(feedline.DataError, match=r"outside the worker's data roots.*--data-root"):
            listing_of(root, **options)


def test_a_link_swapped_in_after_the_listing_is_not_followed(tmp_path):
    root = write(tmp_path, "root/x", "secret") / "root"
    (root / "a.jpg").symlink_to(tmp_path / "secret")
    with pytest.raises(feedline.DataError, match="outside"):
        Roots([root]).open(str(root / "a.jpg"))


@pytest.mark.parametrize(("content", "message"), [(b"x", "had 5 bytes"), (b"longer", "has 6 now"), (None, "No such")])
def test_a_file_that_changed_after_the_listing(ten, content, message):
    pipeline = reader(10, **ten)
    pipeline.build()
    path = ten["file_root"] / "7.jpg"
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(feedline.DataError, match=rf"sample 7 \(7.jpg\): .*{message}"):
        pipeline.run()


def test_batches_span_epochs_unless_the_last_is_padded(ten):
    assert labels(reader(4, **ten), 4)[2:] == [[8, 9, 0, 1], [2, 3, 4, 5]]
    assert labels(reader(4, **ten, pad_last_batch=True), 4)[2:] == [[8, 9, 9, 9], [0, 1, 2, 3]]


def test_shards_rotate_unless_they_stick(ten):
    shard = {**ten, "shard_id": 1, "num_shards": 3, "pad_last_batch": True}
    assert labels(reader(4, **shard), 3) == [[3, 4, 5, 5], [6, 7, 8, 9], [0, 1, 2, 2]]
    assert labels(reader(4, **shard, stick_to_shard=True), 2) == [[3, 4, 5, 5]] * 2
    meta = reader(4, **shard).reader_meta("reader")
    assert (meta["epoch_size"], meta["epoch_size_padded"], meta["shard_id"]) == (10, 12, 1)


def test_random_shuffle_stays_within_the_shard(ten):
    epochs = labels(reader(5, **ten, shard_id=1, num_shards=2, stick_to_shard=True, random_shuffle=True), 4)
    assert all(sorted(epoch) == [5, 6, 7, 8, 9] for epoch in epochs) and len(set(map(tuple, epochs))) > 1


def test_shards_with_different_seeds_still_cover_a_shuffled_epoch(ten):
    halves = [labels(reader(5, **ten, shard_id=i, num_shards=2, shuffle_after_epoch=True, seed=i), 3) for i in (0, 1)]
    assert all(sorted(one + other) == list(range(10)) for one, other in zip(*halves, strict=True))
    assert len({frozenset(epoch) for epoch in halves[0]}) == 3
