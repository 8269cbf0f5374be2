import random

import pytest

import feedline
from feedline_server.data.formats.recordio import parse_records
from feedline_server.graph.context import SampleError
from tests.server.ops.readers.formats.written import MAGIC, batch_of, damaged, read, record, write_records

PLAIN = [record(b"abc" * number, float(number)) for number in range(6)]


def test_any_records_are_read_as_written(tmp_path):
    draw = random.Random(0)
    payloads = [b"".join(draw.choices([MAGIC, b"abcd", b"x"], [4, 4, 1], k=draw.randrange(9))) for _ in range(200)]
    labels = [draw.choice([3.5, [1.0], [2.0, -7.0, 0.5]]) for _ in payloads]
    records = list(map(record, payloads, labels))
    arguments = write_records(tmp_path, records[:70], [], records[70:])
    contents, found = read(lambda fn: fn.readers.mxnet(**arguments), 200)
    assert [one.tobytes() for one in contents] == payloads
    assert [one.tolist() for one in found] == [one if isinstance(one, list) else [one] for one in labels]


def test_any_damage_gives_a_bad_sample_or_bytes_of_that_record_alone():
    outcomes = set()
    for wrong in damaged(record(b"ab" * 6 + MAGIC + b"abab" + MAGIC + b"a", [1.0, 2.0]), 1500):
        try:
            payloads, labels = parse_records(batch_of(PLAIN[1], wrong, PLAIN[2]))
            assert payloads.counts[1] + 4 * labels.counts[1] < len(wrong) and payloads[2].tobytes() == b"abcabc"
        except SampleError as error:
            assert error.row == 1
            outcomes.add(str(error))
    assert len(outcomes) == 4


def test_an_index_chooses_records_however_it_was_saved(tmp_path):
    arguments = write_records(tmp_path, PLAIN)
    lines = (tmp_path / "all.idx").read_text().splitlines()
    (tmp_path / "all.idx").write_text("\r\n".join([lines[4], "", f" {lines[1]} ", lines[4], lines[2]]), "utf-8-sig")
    contents, labels = read(lambda fn: fn.mxnet_reader(**arguments), 4)
    assert [(len(one), *label) for one, label in zip(contents, labels, strict=True)] == [
        (3, 1),
        (6, 2),
        (12, 4),
        (3, 1),
    ]


@pytest.mark.parametrize(
    "text, message",
    [
        ("0\t0\n\n1\t0.0\ta.jpg\n", r"all.idx, line 3: .* is not a key and an offset"),
        ("0\t0\n" * 20_000 + "1\t-4\n", r"all.idx, line 20001: .* is not a key and an offset"),
        ("0\t0\n1\t4000\n", r"all.idx, line 2: no record begins at byte 4,000 of the"),
        ("0\t0\n1\t8\n2\t40\n", r"all.idx, line 2: no record begins at byte 8 "),
        ("\n", r"all.idx is empty"),
        ("\n#\0\0", r"all.idx, line 2: it holds zero bytes"),
    ],
    ids=["list", "negative", "beyond", "of another file", "empty", "binary"],
)
def test_a_wrong_index_is_refused_with_its_line(tmp_path, text, message):
    arguments = write_records(tmp_path, PLAIN)
    (tmp_path / "all.idx").write_text(text)
    with pytest.raises(feedline.DataError, match=message):
        read(lambda fn: fn.readers.mxnet(**arguments), 1)


def test_a_file_that_was_cut_within_a_record_is_refused(tmp_path):
    arguments = write_records(tmp_path, [PLAIN[5][:12]], [PLAIN[5][12:]])
    with pytest.raises(feedline.DataError, match=r"1.rec does not begin with a record.*join them"):
        read(lambda fn: fn.readers.mxnet(**arguments), 1)
