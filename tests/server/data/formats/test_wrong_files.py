"""Files that are not the list, table, index or annotations that a reader takes them for."""

import base64
import errno
import gzip
import io
import json
import tarfile

import numpy as np
import pytest

from feedline import DataError, fn, tfrecord
from feedline_server.data.storage.roots import Roots
from tests.server.data.formats.shard_files import example, integers, listed, write_records, write_tar

SIZE = 1 << 40  # of holes. No test could read them all.
READERS = {
    "file": lambda: fn.readers.file(file_list="wrong"),
    "numpy": lambda: fn.readers.numpy(file_list="wrong"),
    "table": lambda: fn.readers.table(path="wrong", data_column="path", label_columns=["label"]),
    "coco": lambda: fn.readers.coco(annotations_file="wrong", file_root="."),
    "webdataset": lambda: fn.readers.webdataset(paths="a.tar", index_paths="wrong", ext=["jpg"]),
    "tfrecord": lambda: fn.readers.tfrecord(path="a.tfrecord", index_path="wrong", features=FEATURES)["n"],
}
FEATURES = {"n": tfrecord.FixedLenFeature([], tfrecord.int64, 0)}
STARTS = {
    "zeros": (b"", "zero bytes|not valid JSON"),
    "tar": (tarfile.TarInfo("a.jpg").tobuf(), "is a tar archive"),
    "gzip": (gzip.compress(b"a.jpg 0\n"), "gzip"),
    "noise": (np.random.default_rng(0).bytes(1 << 17), "wrong"),
    "JSON lines": (b'{"text": "some words"}\n' * 10**5, "line [12]"),
}


@pytest.fixture
def refusal(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"a")
    write_tar(tmp_path / "a.tar", {"a.jpg": b"a"})
    write_records(tmp_path / "a.tfrecord", [example(n=integers(1))])

    def refusal(reader, start, size=None):
        with open(tmp_path / "wrong", "wb") as file:
            file.write(start)
            file.truncate(size)
        with pytest.raises(DataError) as raised:
            listed(READERS[reader](), Roots([tmp_path]))
        assert "wrong" in str(raised.value) and len(str(raised.value)) < 2000
        return raised

    return refusal


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("kind", STARTS)
def test_a_huge_wrong_file_is_refused_from_its_start(refusal, reader, kind):
    start, message = STARTS[kind]
    assert refusal(reader, start, SIZE).match(message)


def test_a_huge_json_array_is_no_annotation_file(refusal):
    assert refusal("coco", b"[" + b'{"image_id": 1},' * 10**4, SIZE).match("is not an object")


@pytest.mark.parametrize(("reader", "limit"), [("file", 1 << 16), ("table", 1 << 24), ("webdataset", 1 << 24)])
def test_a_line_has_a_limit(refusal, reader, limit):
    assert refusal(reader, b"x" * (limit + 1) + b"\n").match(f"line 1: .* limit of {limit:,} characters for a line")


def test_long_cells_take_no_more_than_their_length(refusal, tmp_path):
    """Each would take an hour in a pattern that starts again at every slash or digit."""
    image = base64.b64encode(np.random.default_rng(0).bytes(1 << 20))
    assert refusal("table", b"path,label\n" + image + b",1\n").match("line 2: .* limit of 4,096 characters for a path")
    (tmp_path / "wrong").write_bytes(image + b" x\t1\na.jpg\t1\n")
    with pytest.raises(DataError, match=r"line 1: .* for a path"):  # once it is known to be no heading
        listed(fn.readers.table(path="wrong", data_column="#0", label_columns=["#1"]), Roots([tmp_path]))
    assert refusal("table", b"path,label\na.jpg,1\na.jpg," + b"1" * (1 << 20) + b"x\n").match("line 3")


@pytest.mark.parametrize("cut", range(0, 60, 4))
def test_annotations_are_read_wherever_their_first_bytes_end(tmp_path, cut):
    (tmp_path / "a.jpg").write_bytes(b"a")
    rest = '["\\ud83d\\ude00 ééé", -Infinity, 1.5e-3, false], "images": ' + json.dumps(
        [{"id": 1, "file_name": "a.jpg"}]
    )
    (tmp_path / "wrong").write_bytes(('{"x":'.ljust((64 << 10) - cut) + rest + "}").encode())
    assert len(listed(READERS["coco"](), Roots([tmp_path])).listing) == 1


@pytest.mark.parametrize("grows", [False, True])
def test_a_list_is_read_on_after_its_mount_comes_back(tmp_path, monkeypatch, grows):
    class Stale(io.FileIO):
        def read(self, size):
            if self.tell() and not failures:
                failures.append(self)
                (tmp_path / "wrong").write_bytes(lines * (1 + grows))
                raise OSError(errno.ESTALE, "Stale file handle")
            return super().read(size)

    failures, lines = [], b"".join(b"a.jpg %d\n" % label for label in range(10**4))
    (tmp_path / "a.jpg").write_bytes(b"a")
    (tmp_path / "wrong").write_bytes(lines)
    monkeypatch.setattr("feedline_server.data.storage.roots.FileIO", Stale)
    if grows:
        with pytest.raises(DataError, match="changed while it was being read"):
            listed(READERS["file"](), Roots([tmp_path]))
    else:
        assert listed(READERS["file"](), Roots([tmp_path])).listing.labels.tolist() == list(range(10**4))
    assert failures
