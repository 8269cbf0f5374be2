"""`filters` and `group_by` on a table's columns."""

import pytest

import feedline
from tests.server.data.formats.table_formats.files import ONE_OF_EACH, save, strings, values
from tests.server.data.formats.tables import epoch, reader_of

each_format = pytest.mark.parametrize("name", ONE_OF_EACH)
ROWS = [
    {"id": i, "score": i / 2 if i != 7 else None, "lang": ["de", "en", "fr"][i % 3], "ok": i < 9, "text": "é" * 20 * i}
    for i in range(12)
]


@each_format
def test_filters_keep_rows_and_the_classes_of_all(tmp_path, name):
    paths = [save(tmp_path, name, ROWS[:2], "0"), save(tmp_path, name, ROWS[2:], "1")]
    filters = [("score", ">", 1), ("lang", "in", ["en", "fr"]), ("ok", "==", True)]
    ids, langs, texts = epoch(paths, label_columns=["id", "lang"], text_columns="text", filters=filters)
    assert [[one[0] for one in output] for output in (ids, langs)] == [[4, 5, 8], [1, 2, 2]]
    assert strings(texts) == [ROWS[i]["text"] for i in (4, 5, 8)]
    reader = reader_of(tmp_path, paths, label_columns="lang", filters=[[("id", "==", 0)], [("id", ">", 10.5)]])
    assert reader.listing.classes == ["de", "en", "fr"]
    assert [reader.sample_name(i) for i in range(2)] == [f"{paths[0]}, row 0", f"{paths[1]}, row 9"]


@each_format
def test_only_the_rows_that_are_kept_must_be_sound(tmp_path, name):
    (tmp_path / "a").write_bytes(b"a")
    rows = [{"id": 0}, {"id": 1, "file": "gone", "kind": "ant"}, {"id": 2, "file": "a", "kind": "cat"}]
    path = save(tmp_path, name, [*rows, {"id": 3, "file": ".hidden", "kind": "bee"}, {"id": 4, "file": "a"}])
    options = {"data_column": "file", "label_columns": "kind"}
    assert values(path, **options, filters=[("id", "==", 2)]) == [[[97]], [[1]]]
    place = {"t.jsonl": "line 5", "t.csv": "line 6", "t.tsv.gz": "line 6"}.get(name, "row 4")
    with pytest.raises(feedline.DataError, match=f"{place}, column 'kind': the value is missing"):
        reader_of(tmp_path, path, **options, filters=[("id", ">", 1)])


@pytest.mark.parametrize("name", ["t.jsonl", "t.csv"])
def test_a_label_of_another_type_may_be_filtered_out(tmp_path, name):
    rows = [{"id": 0, "n": "?", "kind": 5, "x": 0.5}, {"id": 1, "n": 3, "kind": "cat", "x": 1}]
    outputs = epoch(save(tmp_path, name, rows), label_columns=["n", "x"], filters=[("id", "==", 1)])
    assert [(one.dtype.name, one[0]) for (one,) in outputs] == [("int64", 3), ("float64", 1)]


@pytest.mark.parametrize("name", ["t.parquet", "t.arrow", "t.feather"])
def test_filters_on_embedded_bytes(tmp_path, name):
    rows = [{"id": i, "image": {"bytes": b"%d" % i * 50 if i != 1 else None, "path": f"{i}.jpg"}} for i in range(9)]
    paths = [save(tmp_path, name, rows[start : start + 3], str(start)) for start in (0, 3, 6)]
    options = {"data_column": "image", "filters": [("id", "in", [2, 7, 8])]}
    assert strings(epoch(paths, **options)[0]) == [str(i) * 50 for i in (2, 7, 8)]
    assert reader_of(tmp_path, paths, **options).sample_place(1) == f"7.jpg in {paths[2]}, row 1"


@each_format
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"filters": [("scor", ">", 1)]}, "there is no column 'scor'. The columns are 'id', 'score'"),
        ({"filters": [("scor", "not in", [1])]}, "there is no column 'scor'"),
        ({"filters": [("score", "==", "1")]}, r"(line|row) \d: 'score' is 0.0, .* compares it with text"),
        ({"filters": [("lang", ">", 1)]}, r"(line|row) \d.*'lang'.*'de'.* with text"),
        ({"filters": [("score", ">", 99)]}, "'filters' keeps none of the 12 samples"),
        ({"group_by": "scor", "group_size": 2}, "there is no column 'scor'"),
    ],
    ids=range(6),
)
def test_a_wrong_choice_is_refused(tmp_path, name, options, message):
    with pytest.raises(feedline.DataError, match=message):
        reader_of(tmp_path, save(tmp_path, name, ROWS), label_columns="id", **options)


def test_csv_cells_are_compared_as_the_filter_needs(tmp_path):
    (path := tmp_path / "t.csv").write_text("id;zip;land;price\n0;007;NA;1,5\n1;7;DE;NA\n2;;de;2,5\n")
    for condition, ids in [
        (("zip", "==", "007"), [0]),
        (("zip", "==", 7), [0, 1]),
        (("land", "!=", "de"), [0, 1]),
        (("price", "!=", 1.5), [2]),
    ]:
        assert values(path, label_columns="id", decimal=",", filters=[condition]) == [[[i] for i in ids]]


@each_format
def test_a_column_gives_the_keys_to_group_by(tmp_path, name):
    def keys(rows, group_by, **options):
        options |= {"label_columns": "id", "group_by": group_by, "group_size": 2, "filters": [("id", "<", 7)]}
        return reader_of(tmp_path, save(tmp_path, name, rows), **options).listing.columns["group_keys"].tolist()

    lengths = [40 * i for i in range(7)]
    assert keys(ROWS, "score") == [i / 2 for i in range(7)]
    assert keys(ROWS[1:], "text") == lengths[1:]
    assert keys(ROWS, "text", text_columns="text") == keys(ROWS, "size", text_columns="text") == lengths
    assert keys([{"id": i, "size": 9 - i} for i in range(3)], "size") == [9, 8, 7]
