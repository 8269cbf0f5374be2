"""A lone CR ends rows only in a file where no LF does."""

import gzip

import pytest

from feedline import DataError, fn
from tests.server.data.formats.shard_files import listed
from tests.server.data.formats.table_formats.files import strings
from tests.server.data.formats.tables import epoch


def texts(path, written, encoding="utf-8", **options):
    contents = written.encode(encoding)
    path.write_bytes(gzip.compress(contents) if path.suffix == ".gz" else contents)
    return strings(epoch(str(path), **{"text_columns": "text"} | options)[0])


@pytest.mark.parametrize(
    "name, written, options, line",
    [
        ("t.csv", "text\none\na\rb\nlast\n", {}, 3),
        ("t.csv", "text\r\na\r\rb", {"encoding": "utf-16"}, 2),
        ("t.csv", "text\ra\nb\rc\r", {}, 1),
        ("t.csv", 'text\n"one\rtwo"\na\rb\n', {}, 4),
        ("t.csv", 'text\n"a\rb"\n', {"quoting": "none"}, 2),
        ("t.csv", "id,text\n1,a\rb\n", {}, 2),
        ("t.csv", "id,text\n1,a\rb, c\n", {}, 2),
        ("t.csv", "the\rtitle\na\nb\n", {"text_columns": "#0", "skip_lines": 1}, 1),
        ("t.tsv", 'id\ttext\n1\t"open\n2\ta\rb\tc\n', {}, 3),
        ("t.csv.gz", "text\n" + "one\n" * 5000 + "a\rb", {}, 5002),
        ("t.csv", "text\r" + "one\r" * 5000 + "a\nb", {}, 1),
        ("t.jsonl", '{"text": "one"}\n{"text": "a\rb"}\n', {}, 2),
    ],
    ids=range(12),
)
def test_a_table_that_mixes_them_is_refused(tmp_path, name, written, options, line):
    with pytest.raises(DataError, match=rf"{name}, line {line}: .*a lone carriage return \(CR\)"):
        texts(tmp_path / name, written, **options)


@pytest.mark.parametrize(
    "written, expected",
    [
        ("text\ra\r\rb\r", ["a", "b"]),
        ("text\ra\rb\n", ["a", "b"]),
        ("text\r\r\na\r\r\nb\r\r\n", ["a", "b"]),
        ("text\r\na\n\rb\r", ["a", "b"]),
        ('text\n"a\rb"\nc\n', ["a\rb", "c"]),
        ('id,text\r1,"a\nb"\r2,c\r', ["a\nb", "c"]),
        ('id\ttext\r\n1\t"a\rb"\r\n2\tc', ["a\rb", "c"]),
        ('{"text": "a"}\r{"text": "b"}\n{"text": "c\\r"}', ["a", "b", "c\r"]),
    ],
)
def test_ends_that_leave_no_doubt_are_taken(tmp_path, written, expected):
    assert texts(tmp_path / "table", written) == expected


def names(folder, written):
    for name in ("a.jpg", "b.jpg"):
        (folder / name).write_bytes(b"x")
    (folder / "list").write_bytes(written)
    listing = listed(fn.readers.file(file_list=folder / "list")).listing
    return list(map(listing.name, range(len(listing))))


@pytest.mark.parametrize("written", [b"old\ra.jpg 0\nb.jpg 1\n", b"# not\ra.jpg 0\nb.jpg 1", b"a.jpg\r 0\nb.jpg\r 1\n"])
def test_a_list_that_mixes_them_is_refused(tmp_path, written):
    with pytest.raises(DataError, match=r"list, line 1: a lone carriage return \(CR\) follows .*but line 2 ends in a"):
        names(tmp_path, written)


@pytest.mark.parametrize(
    "written", [b"a.jpg 0\r\r\nb.jpg 1\r\r\n", b"a.jpg 0\rb.jpg 1\n", b'"a\rtitle"\na.jpg 0\nb.jpg 1']
)
def test_a_list_that_leaves_no_doubt_is_taken(tmp_path, written):
    assert names(tmp_path, written) == ["a.jpg", "b.jpg"]
