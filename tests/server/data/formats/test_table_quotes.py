"""Tables whose quotes are plain text, beside those that a program really quoted."""

import csv
import itertools
import random

import pytest

import feedline
from tests.server.data.formats.tables import reader_of
from tests.server.ops.readers.files import entries, listing_of, write

STRAY = [
    ["one", '"Wait here', "three", 'and so it ended."', "five"],
    ['"Wait here', 'and so it ended."', "three", "four", "five"],
    ["one", '"Go," she said.', "three", 'a 5" disk', '"Yes"'],
    ['"never closed', "two", "three", "four", "five"],
    ["one", '"', "three", '"', ""],
]
ORDERS = [" ".join(order) for order in itertools.permutations(["path", "text", "votes"])]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return write(tmp_path_factory.mktemp("clips"), *(f"{n}.wav" for n in range(5)))


def rows_of(texts, order):
    rows = [{"path": f"{n}.wav", "text": text, "votes": str(n)} for n, text in enumerate(texts)]
    return [order.split(), *([row[name] for name in order.split()] for row in rows)]


def save_plainly(folder, rows, mark="\t"):
    (folder / "t.txt").write_text("".join(mark.join(row) + "\n" for row in rows))


def listed(folder, **options):
    return reader_of(folder, "t.txt", **{"data_column": "path", "label_columns": ["votes"]} | options).listing


def clean(count=5):
    return [[f"{n}.wav", n] for n in range(count)]


@pytest.mark.parametrize("order", ORDERS)
def test_a_tsv_with_stray_quotes_is_read_a_row_a_line(clips, order):
    places = {"data_column": f"#{order.split().index('path')}", "label_columns": f"#{order.split().index('votes')}"}
    for texts in STRAY:
        save_plainly(clips, rows_of(texts, order))
        assert (entries(listing := listed(clips)), listing.warnings) == (clean(), [])
        assert listed(clips, data_column=None).labels.tolist() == list(range(5))
        save_plainly(clips, rows_of(texts, order)[1:])
        assert entries(listed(clips, **places)) == clean()


def test_stray_quotes_among_the_captions_of_one_file(clips):
    save_plainly(clips, [["path", "text", "votes"], ["0.wav", '"Wait', "1"], ["0.wav", 'here"', "2"]])
    assert entries(listed(clips)) == [["0.wav", 1], ["0.wav", 2]]


def test_stray_quotes_in_a_list_with_more_columns(clips):
    for texts in STRAY:
        save_plainly(clips, [["path", "text", "label"], *rows_of(texts, "path text votes")[1:]])
        assert entries(listing_of(clips, file_list="t.txt")) == clean()


def test_a_quote_that_opens_in_one_column_and_closes_in_the_next(clips):
    save_plainly(clips, [["path", "a", "b", "votes"], ["0.wav", '"Wait', 'here"', "0"]])
    assert entries(listed(clips)) == clean(1)


@pytest.mark.parametrize("mark", ["\t", ",", ";"])
@pytest.mark.parametrize("style", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_what_was_really_quoted_gives_what_it_held(clips, mark, style):
    pick = random.Random(0)
    for order in ORDERS * 10:
        texts = [f"x{''.join(pick.choices(['a', ' b', mark, mark, chr(10), chr(34)], k=5))}y" for _ in range(2)]
        with open(clips / "t.txt", "w", newline="") as file:
            csv.writer(file, delimiter=mark, quoting=style).writerows(rows_of(texts, order))
        listing = listed(clips, label_columns=["votes", "text"], label_types=["auto", "text"])
        assert (entries(listing), listing.warnings) == (clean(2), [])
        assert [listing.column_classes["text"][label] for label in listing.columns["label.1"]] == texts


def test_a_quoted_tsv_whose_lines_happen_to_have_the_headers_cells(clips):
    save_plainly(clips, rows_of(['"one\n7\t8\ttwo"', "three"], "path votes text"))
    assert (entries(listing := listed(clips)), listing.warnings) == (clean(2), [])
    (warning,) = listed(clips, data_column=None).warnings
    assert "line 2: each line is read as a row" in warning
    assert listed(clips, data_column=None, quoting="csv").labels.tolist() == [0, 1]


@pytest.mark.parametrize("order", ORDERS)
def test_stray_quotes_in_csv_are_refused_until_quoting_settles_it(clips, order):
    save_plainly(clips, rows_of(STRAY[0], order), ",")
    for data in ("path", None):
        with pytest.raises(feedline.DataError, match=r'line 3: quotes join lines 3 to 5 .*quoting="none"'):
            listed(clips, data_column=data)
    assert entries(listed(clips, quoting="none")) == clean()
    assert len(listed(clips, quoting="csv")) == 3


def test_stray_quotes_do_not_hide_a_broken_line(clips):
    rows = rows_of(STRAY[0], "path text votes")
    rows[3].pop()
    save_plainly(clips, rows)
    with pytest.raises(feedline.DataError, match="quotes join lines 3 to 5"):
        listed(clips)
    with pytest.raises(feedline.DataError, match="line 4: the row has 2 cells"):
        listed(clips, quoting="none")


def test_a_label_that_is_quoted_from_end_to_end(clips):
    save_plainly(clips, rows_of(['"Go," she said.', '"Yes"'], "path text votes"))
    found, plain = (listed(clips, label_columns="text", quoting=quoting) for quoting in ("auto", "none"))
    assert (plain.classes, plain.warnings) == (['"Go," she said.', '"Yes"'], [])
    assert found.classes == ['"Go," she said.', "Yes"]
    assert """line 3: '"Yes"' loses its quotes""" in found.warnings[0]
    with pytest.raises(feedline.DataError, match="line 2: a quote is not closed"):
        listed(clips, quoting="csv")
