import gzip
import json

import pytest

import feedline
from feedline_server.data.formats.tables import json_lines
from tests.server.data.formats.table_formats.files import save, strings, values
from tests.server.data.formats.tables import column, epoch, reader_of

CLEAN = (
    '{"n": 1, "text": "a\u2028b", "kind": "cat"}\n{"kind": "dog", "n": 2.5, "text": "\\ud83d\\ude00\\n"}\n{"n": 3}\n'
)


@pytest.fixture(autouse=True)
def short_parts(monkeypatch):
    monkeypatch.setattr(json_lines, "_PART_LINES", 2)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("t.jsonl", CLEAN.encode()),
        ("t.json", CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("t.ndjson", CLEAN.replace("\n", "\r").encode("utf-16")),
        ("manifest", ("\n \n" + CLEAN.replace("\n", " \n\t\n ")).rstrip().encode()),
        ("joined.txt", b"".join(f"{line}\n".encode("utf-8-sig") for line in CLEAN.split("\n"))),
        ("zipped", gzip.compress(CLEAN.encode("utf-8-sig"), mtime=0)),
        ("plain.jsonl.gz", CLEAN.encode()),
    ],
    ids=range(7),
)
def test_lines_as_people_save_them(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    numbers, kinds, texts = epoch(tmp_path / name, label_columns=["n", "Kind"], fill_value=-1, text_columns="text")
    assert [[one[0] for one in output] for output in (numbers, kinds)] == [[1, 2.5, 3], [0, 1, -1]]
    assert strings(texts) == ["a\u2028b", "😀\n", ""]


@pytest.mark.parametrize("name", ["t.jsonl", "t.arrow", "t.feather"])
def test_nested_fields_and_lists(tmp_path, name):
    box = {"id": 4, "bbox": [1, 2.5]}
    rows = [{"meta": {"a": 0, "size": {"w": i}}, "objects": [box] * (i // 2), "tags": ["x", "b"][:i]} for i in range(5)]
    widths, boxes, tags = values(save(tmp_path, name, rows), label_columns=["meta.size.w", "objects.bbox", "tags"])
    assert widths == [[i] for i in range(5)]
    assert boxes == [[[1, 2.5]] * (i // 2) for i in range(5)]
    assert tags == [[1, 0][:i] for i in range(5)]


@pytest.mark.parametrize(
    ("written", "options", "expected"),
    [
        ([1, 2, 2**62 + 1], {}, ("int64", [1, 2, 2**62 + 1])),
        ([1, 2, 3.0], {}, ("float64", [1, 2, 3])),
        ([None, None, True], {"fill_value": 0}, ("bool", [False, False, True])),
        (["2024-01-02", "2024-01-01"], {}, ("int32", [1, 0])),
        ([10, "cat", 9], {"label_types": "text"}, ("int32", [0, 2, 1])),
    ],
)
def test_the_type_is_the_whole_columns(tmp_path, written, options, expected):
    path = save(tmp_path, "t.jsonl", [{"x": value} if value is not None else {} for value in written])
    assert column(path, "x", **options) == (expected[0], [[value] for value in expected[1]])


def test_a_folder_with_its_metadata(tmp_path):
    (tmp_path / "é.jpg").write_bytes(b"image")
    rows = [{"file_name": name, "image": {"bytes": None, "path": name}} for name in ("é.jpg", "._é.jpg")]
    for name in ("t.jsonl", "t.parquet"):
        for key in ("file_name", "image"):
            assert strings(epoch(save(tmp_path, name, rows), data_column=key)[0]) == ["image"]


def test_each_file_has_its_own_keys(tmp_path):
    rows = [{"text": "a", "id": 0}, {"id": 1, "Text": "b"}, {"id": 2, "caption": "c"}]
    paths = [save(tmp_path, "t.jsonl", [row], str(row["id"])) for row in rows]
    assert strings(epoch(paths, text_columns="text")[0]) == ["a", "b", ""]
    assert values(paths, label_columns="#1") == [[[0], [1], [2]]]
    (warning,) = reader_of(tmp_path, paths, text_columns="text").listing.warnings
    assert "2t.jsonl has the key 'text'" in warning and "'caption'" in warning


def test_a_speech_manifest_whose_offsets_would_be_ignored_points_to_its_reader(tmp_path):
    def warnings(offset, **options):
        path = save(tmp_path, "t.jsonl", [{"audio_filepath": "t.jsonl", "offset": offset}])
        return reader_of(tmp_path, path, data_column="audio_filepath", **options).listing.warnings

    assert "readers.nemo_asr" in warnings(1.5)[0]
    assert not warnings(0) and not warnings(1.5, label_columns="offset")


GOOD = '{"x": 1, "file": "t.json"}\n\n'


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (GOOD + '{"x": 1, "fi', ", line 3: .* is not a whole JSON object: Unterminated string.* on each line"),
        (GOOD + '{"x": 1,\n"file": 2}', ", line 3: .*it ends too soon"),
        (GOOD + "{'x': 1}", ", line 3: .*double quotes at character 2"),
        (GOOD + '{"x": 1},', ", line 3: .*Extra data at character 9"),
        (GOOD + "7", ", line 3: '7' is not a whole JSON object"),
        (GOOD + '{"x":' + "[" * 100_000, ", line 3: .* is not a whole JSON object"),
        (json.dumps([{"x": 1}]), " is one JSON array, not JSON Lines.*jq"),
        (json.dumps([{"x": 1}], indent=2), " is one JSON array"),
        (json.dumps({"x": 1}, indent=2), ", line 1: .*indented JSON"),
        ('{"x":{"0":1,"1":2},"file":{"0":"a","1":"b"}}', " has an object for each column.*orient='records'"),
        ("\n", " has no samples"),
        ('{"y": {"z": 1}, "file": "t.json"}', ", line 1: there is no column 'x'. The columns are 'y.z', 'file'"),
        ('{"x": 1}', ", line 1: there is no column 'file'"),
        (GOOD + '{"x": 1}', ", line 3, column 'file': the path is missing"),
        (GOOD + '{"x": 1, "file": 5}', ", line 3, column 'file': 5 is not a path"),
        (GOOD + '{"x": 1, "file": "\\ud800"}', ", line 3, column 'file': .* is not a path"),
        (GOOD + '{"x": 1, "file": "gone"}', ", line 3: cannot read .*gone"),
        (GOOD + '{"file": "t.json"}', ", line 3, column 'x': the value is missing"),
        (GOOD + GOOD.replace("1", '"a"'), ", line 3, column 'x': 'a' is unlike 1 at line 1"),
        (GOOD * 2 + GOOD.replace("1", '"a"'), ", line 5, column 'x': it holds text here, but int64"),
        (GOOD.replace("1", '"a"') + GOOD.replace("1", '"A "'), ", line 3, column 'x': 'A ' is almost 'a'"),
        (GOOD.replace("1", str(2**70)), ", line 1, column 'x': .* neither a number of 64 bits"),
        (GOOD.replace("1", '{"a": 1, "b": 2}'), ", line 1, .* has parts. Choose from 'x.a', 'x.b'"),
    ],
    ids=range(23),
)
def test_a_bad_line_is_named(tmp_path, written, message):
    (tmp_path / "t.json").write_text(written)
    with pytest.raises(feedline.DataError, match=f"t.json{message}"):
        reader_of(tmp_path, "t.json", data_column="file", label_columns="x")


def test_damaged_or_swollen_gzip_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("feedline_server.data.storage.gzipped._ALWAYS_ALLOWED", 1 << 20)
    whole = gzip.compress(b'{"x": 1}\n' * 50)
    for data, message in [
        (whole[:-9], "cannot be read as gzip: it is cut short"),
        (whole[:-5] + b"?" + whole[-4:], "cannot be read as gzip: .*incorrect data check"),
        (gzip.compress(b" " * (1 << 20)) * 10_000, "grows more than 100 times .* gunzip"),
        (gzip.compress(b"\n" * (1 << 20)) * 10_000, "grows more than 100 times"),
        (gzip.compress(b'{"x": 1}\n' * 9000 + b"\xe9"), "line 9001: this is not UTF-8"),
    ]:
        (tmp_path / "t.jsonl.gz").write_bytes(data)
        with pytest.raises(feedline.DataError, match=message):
            reader_of(tmp_path, "t.jsonl.gz", label_columns="x")


def test_files_of_two_formats_are_refused(tmp_path):
    paths = [save(tmp_path, name, [{"x": 1}]) for name in ("t.csv", "t.jsonl")]
    with pytest.raises(feedline.DataError, match=r"t.jsonl is a JSON Lines file, and .*t.csv a CSV file"):
        reader_of(tmp_path, paths, label_columns="x")
