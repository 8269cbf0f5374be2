import random
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline
from feedline_server.data.listing.comparison import have_one_layout
from feedline_server.data.listing.snapshot import load_snapshot
from tests.harness.stores import FakeStore, no_cloud  # noqa: F401
from tests.server.data.formats.table_formats.files import FORMATS, ONE_OF_EACH, save, strings
from tests.server.data.formats.tables import epoch, pipeline_of, reader_of
from tests.support import ROOT

PIECES = [
    "a cat",
    " ",
    "  ",
    '"',
    '""',
    '" ,',
    ",",
    ";",
    "\t",
    "\n",
    "\r\n",
    "\\",
    "\\u0041",
    "/",
    "é",
    "猫",
    "😀",
    "\u2028",
]
PIECES += ["\x85", "\x7f", "\b\f", "\u07ff\u0800", "\ufeff", "NA", "1"]


def texts_of(count, lengths, seed=0):
    chance = random.Random(seed)
    return ["".join(chance.choices(PIECES, k=chance.choice(lengths))) for _ in range(count)]


@pytest.mark.parametrize("name", FORMATS)
def test_any_text_comes_back_exactly_after_the_other_outputs(tmp_path, name):
    first, second = texts_of(60, [0, 1, 3, 50, 60, 400]), texts_of(60, [2, 100], seed=1)
    rows = [{"id": i, "a": first[i], "file": f"{i % 2}.bin", "b": second[i]} for i in range(60)]
    for i in range(2):
        (tmp_path / f"{i}.bin").write_bytes(b"%d" % i)
    paths = [save(tmp_path, name, rows[:25], "0"), save(tmp_path, name, rows[25:], "1")]
    options = {"text_columns": ["b", "a"], "label_columns": "id", "data_column": "file", "random_shuffle": True}
    files, ids, b, a = epoch(paths, **options)
    order = [int(one[0]) for one in ids]
    assert sorted(order) == list(range(60)) != order
    assert (a[0].dtype.name, a[0].ndim, strings(files)) == ("uint8", 1, [str(i % 2) for i in order])
    assert (strings(a), strings(b)) == ([first[i] for i in order], [second[i] for i in order])
    (chosen,) = epoch(paths, text_columns="b", indices=[59, 3, 30, 3], filters=[("id", ">=", 0)])
    assert strings(chosen) == [second[i] for i in (59, 3, 30, 3)]


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "t.jsonl.gz", "t.feather"])
def test_long_text_stays_in_its_file(tmp_path, name):
    chance = random.Random(0)
    texts = [chance.randbytes(size).hex() + '"é' for size in [300_000, *[8000] * 40]]
    path = save(tmp_path, name, [{"id": i, "text": text} for i, text in enumerate(texts)])
    listing = reader_of(tmp_path, path, text_columns="text").listing
    assert listing.nbytes < 60 * len(texts) and not listing.warnings
    ids, found = epoch(path, label_columns="id", text_columns="text", random_shuffle=True)
    assert strings(found) == [texts[one[0]] for one in ids]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_text_that_has_changed_is_a_bad_sample(tmp_path, name):
    text = random.Random(0).randbytes(200).hex()
    path = save(tmp_path, name, [{"text": "short"}, {"text": text}])
    pipeline = pipeline_of(path, 2, text_columns="text")
    pipeline.epoch_size("table")
    data = bytearray((tmp_path / name).read_bytes())
    data[len(data) // 2 if name.endswith(".gz") else data.index(text[40:44].encode())] ^= 1
    (tmp_path / name).write_bytes(data)
    with pytest.raises(feedline.DataError, match=rf"sample 1 .*{name}.*(text differs|as gzip)"):
        pipeline.run()


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_missing_text_is_empty(tmp_path, name):
    path = save(tmp_path, name, [{"id": 0}, {"id": 1, "text": None}, {"id": 2, "text": "NA"}])
    assert strings(epoch(path, text_columns="text")[0]) == ["", "", "NA"]
    assert strings(epoch(save(tmp_path, name, [{"text": ""}, {"text": "a"}]), text_columns="text")[0]) == ["", "a"]


LONG = "très long " * 20 + "fin"


@pytest.mark.parametrize(
    ("written", "options", "expected"),
    [
        (f'id, text \n1, a cat \n2, " b" \n3,  {LONG} \n', {}, ["a cat", " b", LONG]),
        (f"Title\n\nid,text\r1, a cat \r\r2,{LONG}", {}, [" a cat ", LONG]),
        (f'id\ttext\n1\t"open {LONG}\n2\t"a ""b"""\n3\t5" disk\n', {}, [f'"open {LONG}', 'a "b"', '5" disk']),
        (f'id,text\n"1,"a ""b"" {LONG}"\n', {"quoting": "none"}, [f'"a ""b"" {LONG}"']),
        (f'id  text\n"a b"   "{LONG}"\n2 cat\n', {}, [LONG, "cat"]),
        (f'id;text\né;"€ ""{LONG}"\n', {"encoding": "cp1252"}, [f'€ "{LONG}']),
        (f"id,text\n猫,{'犬a' * 90}\n猫,{'猫' * 90}\n", {"encoding": "shift_jis"}, ["犬a" * 90, "猫" * 90]),
        (f"id,text\n猫,{'犬a' * 90}\n猫,{'猫' * 90}\n", {"encoding": "iso2022_jp"}, ["犬a" * 90, "猫" * 90]),
    ],
    ids=range(8),
)
def test_text_in_csv_as_people_write_it(tmp_path, written, options, expected):
    (path := tmp_path / "t.csv").write_bytes(written.encode(options.get("encoding", "utf-8")))
    assert strings(epoch(path, text_columns="text", **options)[0]) == expected


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_table_of_one_column_loses_no_text(tmp_path, name):
    texts = [" ", "a", "", "text", "  ", " \n", "\t", "\u3000"]
    assert strings(epoch(save(tmp_path, name, [{"text": text} for text in texts]), text_columns="text")[0]) == texts


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_filter_is_exact_and_points_out_other_spellings(tmp_path, name):
    path = save(tmp_path, name, [{"lang": lang} for lang in ("en", "En.", "de")])
    listing = reader_of(tmp_path, path, text_columns="lang", filters=[("lang", "==", "en")]).listing
    assert len(listing) == 1 and "also has ['En.']" in listing.warnings[0]


def test_a_tsv_of_one_column_keeps_its_commas(tmp_path):
    (path := tmp_path / "t.tsv").write_text("text\nyes, it is\nno\n\t\t\n\nno\n")
    assert strings(epoch(path, text_columns="text")[0]) == ["yes, it is", "no", "no"]


def test_text_that_cannot_be_read_alone_is_kept_with_a_warning(tmp_path):
    texts, path = [LONG + "1", LONG + "2"], tmp_path / "t.parquet"
    pq.write_table(pa.table({"text": texts}), path, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY")
    assert strings(epoch(path, text_columns="text")[0]) == texts
    assert "kept in the listing" in reader_of(tmp_path, path, text_columns="text").listing.warnings[0]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("t.jsonl", 7, "line 1, column 'text': 7 is not text"),
        ("t.jsonl", ["a"], r"line 1, column 'text': \['a'\] is not text. Write a row for each"),
        ("t.jsonl", "a\ud83d", r"line 1, .*half a character, \\ud83d"),
        ("t.parquet", 7, "holds int64, not text"),
        ("t.arrow", ["a"], "holds list.*, not text. Write a row for each"),
        ("t.arrow", b"a", "holds bytes, not text. Give it as 'data_column'"),
    ],
    ids=range(6),
)
def test_what_is_no_text_is_refused(tmp_path, name, value, message):
    with pytest.raises(feedline.DataError, match=message):
        reader_of(tmp_path, save(tmp_path, name, [{"text": value}]), text_columns="text")


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_captions_as_labels_point_to_text_columns(tmp_path, name):
    path = save(tmp_path, name, [{"caption": f"a photo of {i} cats", "kind": f"kind {i}"} for i in range(5)])
    (warning,) = reader_of(tmp_path, path, label_columns=["caption", "kind"]).listing.warnings
    assert "'caption' looks like captions" in warning and "'text_columns'" in warning
    assert not reader_of(tmp_path, path, label_columns="caption", label_types="text").listing.warnings


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "t.feather"])
@pytest.mark.usefixtures("no_cloud")
def test_text_is_read_from_a_web_server(tmp_path, name):
    texts = texts_of(9, [1, 200])
    save(tmp_path, name, [{"id": i, "text": text} for i, text in enumerate(texts)])
    with FakeStore() as store:
        assert strings(epoch(f"{store.upload(tmp_path)}/{name}", text_columns="text")[0]) == texts


@pytest.mark.parametrize("name", ["t.jsonl.gz", "wide.csv", "t.feather"])
def test_a_stored_listing_is_still_what_its_table_gives(name):
    """They were made of these files, with these arguments."""
    root, options = ROOT / "tests/data/stored/texts-1", {"text_columns": "text", "filters": [("id", "!=", 1)]}
    (stored,) = load_snapshot((root / f"{name}.npz").read_bytes())
    reader = reader_of(root, name, **options)
    assert have_one_layout(stored, reader.listing)
    reader.learn(stored)
    assert strings(epoch(root / name, **options)[0]) == ['0"é\n', '2"é\n' * 41, '3"é\n' * 61]


def test_a_listing_whose_texts_lie_outside_it_is_refused(tmp_path):
    reader = reader_of(tmp_path, save(tmp_path, "t.csv", [{"text": "a"}, {"text": LONG}]), text_columns="text")
    listing = reader.listing
    for name, change in (("text.0.ends", 1), ("text.0.size", -1), ("text.0.offset", -1)):
        with pytest.raises(feedline.errors.StateError, match="damaged"):
            reader.learn(replace(listing, columns=listing.columns | {name: listing.columns[name] + change}))
