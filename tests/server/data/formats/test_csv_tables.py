import math
import subprocess
import sys
import unicodedata
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

import feedline
from feedline import fn
from feedline_server.engine.compile.checked_graph import CheckedGraph
from tests.server.data.formats.tables import column, epoch, reader_of
from tests.server.ops.readers.files import write
from tests.support import ROOT

NAMES = ["cat/a.jpg", "sea lion/pup, 2.jpg", "café/crème.jpg"]
HEADER = "path,label,score,kind\n"
BODY = 'cat/a.jpg,3,0.5,cat\n"sea lion/pup, 2.jpg",1200,-1.75,sea lion\ncafé/crème.jpg,2,3,café\n'
BY_NAME = {"data_column": "path", "label_columns": ["label", "score", "kind"]}
BY_POSITION = {"data_column": "#0", "label_columns": ["#1", "#2", "#3"]}


def divided_by(mark, text):
    return text.replace(",", mark).replace(f"pup{mark}", "pup,")


def each_line(text, change):
    return "".join(change(line) + "\n" for line in text.splitlines())


SAVED = {
    "clean": lambda text: text,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: divided_by("\t", text).replace("\n", "\r\n").encode("utf-16"),
    "utf-16, big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "cr": lambda text: text.replace("\n", "\r").rstrip(),
    "semicolons": lambda text: divided_by(";", text).replace('"', ""),
    "bars": lambda text: divided_by("|", text),
    "sep line": lambda text: "sep=;\r\n" + divided_by(";", text),
    "quotes": lambda text: each_line(divided_by('","', text.replace('"', "")), lambda line: f'"{line}"'),
    "padding": lambda text: each_line(divided_by(" , ", text), lambda line: f"  {line} "),
    "blank rows": lambda text: "\n,,,\n" + text.replace("\n", "\n \n", 2) + ",,,\n\n",
    "empty columns": lambda text: each_line(text, lambda line: line + ",,"),
    "title": lambda text: "Photos from labels.xlsx,,,\nExported,01/02/2024\n,,,\n" + text,
    "title of two lines": lambda text: '"Photos,\nall of them"\n' + text,
    "notes": lambda text: each_line(text, lambda line: line + ',"say ""hi"",\r\nthen go"'),
    "a long note": lambda text: each_line(text, lambda line: line + "," + "x" * 140_000),
    "nfd": lambda text: unicodedata.normalize("NFD", text),
    "backslashes": lambda text: text.replace("/", "\\"),
    "exponents": lambda text: text.replace("0.5", "5.0E-01").replace("-1.75", "\u22121.75"),
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write(tmp_path_factory.mktemp("photos"), *NAMES)


def save(folder, text):
    (folder / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / "t.csv"


def assert_clean(folder, text, **options):
    save(folder, text)
    listing = reader_of(folder, "t.csv", **options).listing
    assert [listing.name(i) for i in range(len(listing))] == NAMES
    labels = [listing.columns[f"label.{i}"] for i in range(3)]
    assert [label.tolist() for label in labels] == [[3, 1200, 2], [0.5, -1.75, 3], [1, 2, 0]]
    assert [label.dtype for label in labels] == [np.int64, np.float64, np.int32]
    assert list(listing.column_classes.values()) == [["café", "cat", "sea lion"]]
    return listing


@pytest.mark.parametrize("form", SAVED)
def test_tables_as_people_save_them(photos, form):
    assert_clean(photos, SAVED[form](HEADER + BODY), **BY_NAME)
    assert_clean(photos, SAVED[form](HEADER + BODY), **BY_POSITION)
    assert_clean(photos, SAVED[form](BODY), **BY_POSITION)


@pytest.mark.parametrize(
    "text",
    [
        " Path ,LABEL,Score\xa0,kind\n" + BODY,
        "label\n" + HEADER + BODY,
        "# " + HEADER + BODY,
        "," + HEADER + "".join(f"{i},{line}\n" for i, line in enumerate(BODY.splitlines())),
        "File,Labels,,\n" + HEADER + BODY,
        HEADER + BODY.replace("cat\n", f"cat\n\ufeff{HEADER}"),
    ],
)
def test_headers(photos, text):
    assert_clean(photos, text, **BY_NAME)


def test_options_settle_what_is_ambiguous(photos):
    german = divided_by(";", HEADER + BODY).replace("0.5", "0,5").replace("1.75", "1,75").replace("1200", "1.200")
    assert_clean(photos, german.encode("cp1252"), **BY_NAME, decimal=",", encoding="cp1252")
    assert_clean(photos, HEADER + BODY.replace("1200", "1\u202f200"), **BY_NAME, decimal=".")
    assert_clean(photos, HEADER + BODY.replace("1200", '"1,200"'), **BY_NAME, decimal=".")
    assert_clean(photos, divided_by(":", HEADER + BODY), **BY_NAME, delimiter=":")
    assert_clean(photos, "old/a.jpg,1,1,cat\n" + BODY, **BY_POSITION, skip_lines=1)


def test_hidden_rows_are_neither_samples_nor_classes(photos):
    hidden = "cat/._a.jpg,,,cat\n.ipynb_checkpoints/a.jpg,9,9,.ipynb_checkpoints\n"
    (warning,) = assert_clean(photos, HEADER + hidden + BODY, **BY_NAME).warnings
    assert warning.endswith("t.csv are left out: cat/._a.jpg, .ipynb_checkpoints/a.jpg")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (HEADER + BODY + "cat/a.jpg,3\n", {}, "line 5: the row has 2 cells and line 1 has 4"),
        (HEADER + "cat/a.jpg,3,0,5,cat\n", {}, "line 2: the row has 5 cells"),
        ("path,label,score,kind,\ncat/a.jpg,3,0,5,cat,\n", {}, "line 2: the row has 6 cells"),
        (HEADER + 'cat/a.jpg,3,1,"cat\n' + BODY, {}, "line 2: a quote is not closed"),
        (HEADER + BODY + 'cat/a.jpg,3,1,"cat\ncat/a.jpg,3,1,cat\n', {}, "line 5: a quote is not closed"),
        (HEADER + 'cat/a.jpg,3,1,"c\nat"\nTotal,5,1,x\n', {}, "line 4: cannot read .*Total"),
        ('"Cats" and dogs\n' + HEADER + BODY, {}, "line 1: a quote is not closed.*'skip_lines'"),
        (HEADER + ",3,1,cat\n", {}, "line 2, column 'path': the path is missing"),
        ("Photos\nfile;label;score\na;1;2", {}, "line 2: there is no column 'path'. .* 'file', 'label', 'score'"),
        ("path,label,label,score,kind\n", {}, "line 1: 2 columns are named 'label'. .* '#1' and '#2'"),
        (BODY + HEADER + BODY, {}, "line 1: a sample stands above the header, line 4"),
        (BODY, {}, "line 1: there is no column 'path'.* a position such as '#0'"),
        ((HEADER + BODY).encode("cp1252"), {}, "line 4: this is not UTF-8 text. .*'encoding'"),
        (HEADER.encode("utf-16-le"), {}, "line 1: it holds zero bytes.*'encoding'"),
        (b"PK\3\4", {}, "is a workbook"),
        (HEADER, {}, "has no samples"),
        ("", {}, "has no rows"),
        ("gone.jpg,1,1,cat\n" + BODY, BY_POSITION, "line 1: cannot read .*gone.jpg"),
        ("gone.jpg\n" + BODY, BY_POSITION, "line 1: "),
        (",1,1,cat\n" + BODY, BY_POSITION, "line 1, column '#0': the path is missing"),
        ("gone,1,1,cat\n" + BODY, BY_POSITION, "line 1: cannot read .*gone"),
        ("1,2\n3,4", {"label_columns": ["#0"]}, "whether line 1 is a header. Give skip_lines=0"),
        ("1,5;2\n3,5;4", {"label_columns": ["#0"], "skip_lines": 0}, "',' or ';'. Give 'delimiter'"),
        ("x\n1,5\n2,5", {"label_columns": ["x"]}, "line 2, column 'x': '1,5' is not a plain number"),
    ],
)
def test_a_bad_table_names_its_line(photos, text, options, message):
    save(photos, text)
    with pytest.raises(feedline.DataError, match=rf"t.csv.*{message}"):
        reader_of(photos, "t.csv", **(options or BY_NAME))


def cells(folder, written):
    return save(folder, "id;x\n" + "".join(f"{i};{cell}\n" for i, cell in enumerate(written.split("|"))))


@pytest.mark.parametrize(
    ("written", "options", "dtype", "values"),
    [
        ("9007199254740993|-9223372036854775808|+1", {}, "int64", [2**53 + 1, -(2**63), 1]),
        ("1|0.1|-2.500|-inf|1e-320", {}, "float64", [1, 0.1, -2.5, -math.inf, 1e-320]),
        ("1.500|0.25", {}, "float64", [1.5, 0.25]),
        ("1.500|2", {"decimal": "."}, "float64", [1.5, 2]),
        ("1.500|2", {"decimal": ","}, "int64", [1500, 2]),
        ("3.0|1e3", {}, "int64", [3, 1000]),
        ("3.0|1e30", {}, "float64", [3, 1e30]),
        ("TRUE|false", {}, "bool", [True, False]),
        ("TRUE||false", {"fill_value": -1}, "int64", [1, -1, 0]),
        ("None|NA|dog|true", {}, "int32", [1, 0, 2, 3]),
        ("007|7|B", {"label_types": "text"}, "int32", [0, 1, 2]),
        ("007|3.0|9007199254740993.0", {"label_types": "int64"}, "int64", [7, 3, 2**53 + 1]),
        ("0.1|16777217", {"label_types": "float32"}, "float32", [np.float32(0.1), 2**24]),
        ("1||n/a|NaN", {"fill_value": 16777217}, "int64", [1, *[16777217] * 3]),
        ("1|", {"fill_value": 0.1}, "float64", [1, 0.1]),
        ("dog||cat", {"fill_value": -1}, "int32", [1, -1, 0]),
        ("dog|cat", {"classes": ["dog", "ant", "cat"]}, "int32", [0, 2]),
        ("10|2", {"classes": ["2", "10"]}, "int32", [1, 0]),
        ("1|0", {"classes": ["dog", "cat"]}, "int64", [1, 0]),
        ("None|None", {"classes": ["Some", "None"]}, "int32", [1, 1]),
        ("True|False", {"classes": ["True", "False"]}, "int32", [0, 1]),
    ],
)
def test_values_are_exact(tmp_path, written, options, dtype, values):
    cells(tmp_path, written)
    labels = reader_of(tmp_path, "t.csv", label_columns=["x"], **options).listing.columns["label.0"]
    assert (labels.dtype.name, labels.tolist()) == (dtype, values)


@pytest.mark.parametrize(
    ("written", "options", "message"),
    [
        ("1||2", {}, "line 3, column 'x': the value is missing.*'fill_value'"),
        ("0.5|NaN", {}, "line 3, .*missing"),
        ("cat|", {}, "line 3, .*missing"),
        ("1|2|about 3", {}, "line 4, .*'about 3' is not a number, unlike .*line 2.*'label_types'"),
        ("#DIV/0!|2", {}, "line 2, .*'#DIV/0!' is not a number, unlike .*line 3"),
        ("1,5|2,5", {}, "line 2, .*'1,5' is not a plain number.*'decimal'"),
        ("1 000|2 000", {}, "line 2, .*'1 000' is not a plain number"),
        ("5%|(3)", {}, "line 2, .*'5%' is not a plain number"),
        ("1,5|2.5", {"decimal": ","}, "line 3, .*'2.5' is not a plain number"),
        ("2|1.500", {}, "line 3, .*decimal='.' if it means 1.5, or decimal=',' if it means 1500"),
        ("1|007", {}, "line 3, .*'007' starts with a zero"),
        ("9007199254740993|0.5", {}, "line 2, .*would round 9007199254740993"),
        ("0.5|9007199254740993", {}, "line 3, .*would round"),
        ("9223372036854775808", {}, "line 2, .*does not fit in 64 bits"),
        ("1e999", {}, "line 2, .*too large"),
        ("1|1.5", {"label_types": "int32"}, "line 3, .*int32 cannot hold 1.5"),
        ("1|-1", {"label_types": "uint64"}, "line 3, .*uint64 cannot hold -1"),
        ("1|2", {"label_types": "bool"}, "line 3, .*bool cannot hold 2"),
        ("1|70000", {"label_types": "float16"}, "line 3, .*float16 cannot hold"),
        ("cat|dog", {"label_types": "int32"}, "line 2, .*'cat' is not a number"),
        ("1|", {"label_types": "uint8", "fill_value": -1}, "line 3, .*uint8 cannot hold -1"),
        ("cat|dgo", {"classes": ["cat", "dog"]}, "line 3, .*'dgo' is not one of 'classes'. Did you mean 'dog'"),
        ("0|2", {"classes": ["cat", "dog"]}, "line 3, .*the label is 2"),
        ("1|-1", {"weight_column": "x"}, "line 3, .*the weight is -1"),
        ("1|inf", {"weight_column": "x"}, "line 3, .*the weight is inf"),
        ("1|", {"weight_column": "x", "fill_value": 0}, "line 3, .*the weight is missing"),
    ],
)
def test_a_doubtful_value_names_its_line(tmp_path, written, options, message):
    cells(tmp_path, written)
    with pytest.raises(feedline.DataError, match=rf"t.csv, {message}"):
        reader_of(tmp_path, "t.csv", label_columns=["x"], **options)


def test_the_first_label_column_gives_the_classes_and_another_the_weights(tmp_path):
    save(tmp_path, "kind,size,score,w\ndog,7,0.5,2\ncat,3,1.5,0\n")
    listing = reader_of(tmp_path, "t.csv", label_columns=["kind", "size"], weight_column="w").listing
    assert (listing.labels.tolist(), listing.classes) == ([1, 0], ["cat", "dog"])
    assert (listing.columns["weights"].tolist(), listing.columns["weights"].dtype) == ([2, 0], np.float64)
    assert reader_of(tmp_path, "t.csv", label_columns=["size", "kind"]).listing.labels.tolist() == [7, 3]
    assert not len(reader_of(tmp_path, "t.csv", label_columns=["score", "kind"]).listing.labels)


@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_what_pyarrow_writes_reads_back_exactly(tmp_path, delimiter):
    random = np.random.default_rng(0)
    words = ['say "hi"', "a,b;c\td", "two\nlines", "é"]
    written = {
        "whole": random.integers(-(2**63), 2**63 - 1, 40),
        "real": np.append(random.normal(size=39) * 10.0 ** random.integers(-300, 300, 39), np.nan),
        "truth": random.random(40) < 0.5,
        "word": random.choice(words, 40),
    }
    pyarrow.csv.write_csv(pa.table(written), tmp_path / "t.csv", pyarrow.csv.WriteOptions(delimiter=delimiter))
    outputs = epoch(tmp_path / "t.csv", label_columns=list(written), label_types=["auto", "float64", "auto", "auto"])
    written["word"] = np.searchsorted(sorted(words), written["word"]).astype(np.int32)
    for output, values in zip(outputs, written.values(), strict=True):
        np.testing.assert_array_equal(np.stack(output), values[:, None], strict=True)


def test_images_masks_and_labels_stay_aligned_in_shuffled_epochs(tmp_path):
    write(tmp_path, *(f"{kind}/{i}" for kind in ("images", "masks") for i in range(12)))
    path = save(tmp_path, "image,mask,id\n" + "".join(f"{i},masks/{i},{i}\n" for i in range(12)))
    shared = {"path": path, "random_shuffle": True}
    pipeline = feedline.Pipeline(12, seed=5)
    pipeline.set_outputs(
        fn.readers.table(**shared, data_column="image", file_root=tmp_path / "images"),
        fn.readers.table(**shared, data_column="mask"),
        fn.readers.table(**shared, label_columns="id"),
    )
    orders = []
    for _ in range(2):
        images, masks, ids = pipeline.run()
        orders.append(ids.as_array().ravel().tolist())
        assert [image.tobytes().decode() for image in images] == [f"images/{i}" for i in orders[-1]]
        assert [mask.tobytes().decode() for mask in masks] == [f"masks/{i}" for i in orders[-1]]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(12)) != orders[0] != orders[1]


def test_a_table_of_several_files(tmp_path):
    write(tmp_path, "a.jpg", "more/a.jpg")
    (tmp_path / "1.csv").write_text("path,kind\na.jpg,dog\n")
    (tmp_path / "2.csv").write_text("path,kind\n")
    (tmp_path / "more/3.csv").write_text("kind;path\ncat;a.jpg\n")
    paths = [tmp_path / name for name in ("1.csv", "2.csv", "more/3.csv")]
    assert column(paths, "kind") == ("int32", [[1], [0]])
    assert (
        reader_of(tmp_path, ["1.csv", "2.csv", "more/3.csv"], label_columns="kind").sample_name(1)
        == "more/3.csv, row 0"
    )
    with pytest.raises(feedline.DataError, match=r"several folders. Give 'file_root'"):
        epoch(paths, data_column="path")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing says which columns"),
        ({"data_column": "a", "classes": ["x"]}, "'classes' is for labels"),
        ({"label_columns": ["a", ""]}, "name is empty"),
        ({"label_columns": ["a"], "classes": ["x", "x"]}, "'x' 2 times"),
        ({"label_columns": ["a", "b", "c"], "fill_value": [0, 1]}, "'fill_value' has 2 items"),
        ({"label_columns": ["a"], "delimiter": "\\t"}, "one character"),
        ({"label_columns": ["a"], "encoding": "base64"}, "'encoding' is 'base64'"),
    ],
)
def test_bad_arguments(options, message):
    node = {"op": "readers.table", "args": {"path": "t.csv", **options}}
    node["outputs"] = ["a", "b", "c"][: len(options.get("label_columns", ())) + ("data_column" in options)]
    with pytest.raises(feedline.ArgumentError, match=message):
        CheckedGraph({"batch_size": 1, "nodes": [node, {"op": "random.coin_flip", "outputs": ["z"]}], "outputs": ["z"]})


def test_a_damaged_or_newer_listing_is_refused(photos):
    save(photos, HEADER + BODY)
    reader = reader_of(photos, "t.csv", **BY_NAME)
    listing = reader.listing
    with pytest.raises(feedline.StateError, match="damaged"):
        reader.learn(replace(listing, columns=listing.columns | {"label.1": np.zeros(2)}))
    with pytest.raises(feedline.StateError, match="format 2"):
        reader.learn(replace(listing, facts=listing.facts | {"format": 2}))


@pytest.mark.slow
def test_only_parquet_needs_pyarrow(tmp_path):
    save(tmp_path, "x\n7\n")
    (tmp_path / "t.parquet").write_bytes(b"PAR1")
    script = f"""
import sys; sys.modules["pyarrow"] = None
from tests.server.data.formats.tables import column
for name in ("t.csv", "t.parquet"):
    print(column({str(tmp_path)!r} + "/" + name, "x"))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert result.stdout == "('int64', [[7]])\n"
    assert "t.parquet is a Parquet file, which needs pyarrow. Run pip install 'feedline[parquet]'" in result.stderr


@pytest.mark.parametrize("twin", ["Cat", "cat.", "\uff43\uff41\uff54"])
def test_a_class_that_is_almost_another_is_refused_unless_that_is_meant(tmp_path, twin):
    (path := tmp_path / "kinds.csv").write_text(f"kind,age\ncat,1\ndog,2\n{twin},3\n", encoding="utf-8")
    with pytest.raises(feedline.DataError, match=f"line 4, column 'kind': '{twin}' is almost 'cat'"):
        column(path, "kind")
    classes = sorted(["cat", "dog", twin])
    want = "int32", [[classes.index(name)] for name in ("cat", "dog", twin)]
    assert column(path, "kind", label_types="text") == column(path, "kind", classes=classes) == want


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_a_sibling_table_that_numbers_its_classes_otherwise_is_named(tmp_path, extension):
    save_as = pyarrow.csv.write_csv if extension == "csv" else pyarrow.parquet.write_table
    for split, kinds in (("train", ["ant", "bee", "cat"]), ("val", ["cat", "ant", "ant"])):
        save_as(pa.table({"kind": kinds, "size": ["big", "small", "big"]}), tmp_path / f"{split}.{extension}")
    (tmp_path / f"test.{extension}").write_text("id\n1\n")

    def warnings(**options):
        return reader_of(tmp_path, f"val.{extension}", **options).listing.warnings

    (warning,) = warnings(label_columns=["size", "kind"])
    assert f"train.{extension}: 'cat' is 1 here and 2 there (this lacks bee)" in warning and "'kind'" in warning
    assert warnings(label_columns=["kind", "size"], classes=["ant", "bee", "cat"]) == []
