"""fn.tokenize, in-process."""

import json
import random
import sys

import numpy as np
import pytest

from feedline import fn
from feedline.errors import ArgumentError, DataError
from feedline_server.ops.text import encoder, tokenize
from tests.server.data.formats.shard_files import pipeline_of, write_tar
from tests.server.ops.readers.text.tokenizers_of_tests import (
    byte_pairs,
    librarys_own,
    padding,
    truncation,
    word_piece,
    write_tokenizer,
)

TEXTS = ["a photo of cats", "", " ", "é 猫 🐈\n", "dog " * 30, "[SEP] cat <end>", "a\0cat"]


def tokenized(texts, path, max_length=8, **options):
    samples = [text if isinstance(text, bytes) else text.encode() for text in texts]
    source = fn.external_source(lambda: samples)
    results = fn.tokenize(source, tokenizer=path, max_length=max_length, **options)
    return np.array([output.as_array() for output in pipeline_of(results, len(texts)).run()])


@pytest.mark.parametrize("adds", [True, False])
@pytest.mark.parametrize(("document", "pad_id"), [(word_piece(), 3), (byte_pairs(), 0)], ids=["pieces", "pairs"])
def test_ids_and_mask_are_the_librarys(tmp_path, monkeypatch, document, pad_id, adds):
    monkeypatch.setattr(tokenize, "_RUN_BYTES", 40)
    got = tokenized(TEXTS, write_tokenizer(tmp_path, document), add_special_tokens=adds)
    assert got.dtype == np.int64
    np.testing.assert_array_equal(got, librarys_own(document, TEXTS, 8, pad_id, add_special_tokens=adds))


def test_special_tokens_survive_truncation_and_the_files_lengths_do_not_count(tmp_path):
    path = write_tokenizer(tmp_path, word_piece() | {"padding": padding(99, 3), "truncation": truncation(3)})
    ids, mask = tokenized(["a photo of cats", "dog"], path, 5)
    assert ids.tolist() == [[1, 4, 5, 6, 2], [1, 8, 2, 3, 3]]
    assert mask.tolist() == [[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]


@pytest.mark.parametrize(
    ("own", "settings", "options", "expected"),
    [
        ({}, {"pad_token": "<end>"}, {}, (33, "Right", "Right")),
        ({}, {"pad_token": {"content": "<end>"}, "padding_side": "left"}, {}, (33, "Left", "Right")),
        ({}, {"pad_token": None, "truncation_side": "left"}, {}, (0, "Right", "Left")),
        ({"padding": padding(4, 7, "Left"), "truncation": truncation(4, "Left")}, {}, {}, (7, "Left", "Left")),
        (
            {"padding": padding(4, 7), "truncation": truncation(4)},
            {"pad_token": "<end>", "padding_side": "left", "truncation_side": "left"},
            {},
            (33, "Left", "Left"),
        ),
        ({"padding": padding(4, 7, "Left")}, {}, {"pad_id": 0, "padding_side": "right"}, (0, "Right", "Right")),
    ],
)
def test_padding_follows_the_arguments_then_the_settings_then_the_file(tmp_path, own, settings, options, expected):
    write_tokenizer(tmp_path, byte_pairs() | own, **settings)
    np.testing.assert_array_equal(
        tokenized(TEXTS, tmp_path, **options), librarys_own(byte_pairs(), TEXTS, 8, *expected)
    )


def test_dropout_is_turned_off_and_what_was_assumed_is_said(tmp_path, caplog):
    texts = ["cat dog aaaa"] * 50
    got = tokenized(texts, write_tokenizer(tmp_path, byte_pairs(dropout=0.5)))
    np.testing.assert_array_equal(got, librarys_own(byte_pairs(), texts, 8, 0))
    assert "dropout" in caplog.text and "padded with 0" in caplog.text


def test_byte_order_marks_change_nothing(tmp_path):
    (tmp_path / "saved.json").write_text(json.dumps(byte_pairs(), indent=2), "utf-8-sig", newline="\r\n")
    got = tokenized(["cat".encode("utf-8-sig")], tmp_path / "saved.json")
    np.testing.assert_array_equal(got, librarys_own(byte_pairs(), ["cat"], 8, 0))


@pytest.mark.parametrize("side", ["Right", "Left"])
@pytest.mark.parametrize("document", [word_piece(), byte_pairs()], ids=["pieces", "pairs"])
def test_a_long_text_gives_the_tokens_of_all_of_it(tmp_path, monkeypatch, document, side):
    monkeypatch.setattr(encoder, "_SHORTEST_PART", 1)
    monkeypatch.setattr(encoder, "_PART_FOR_A_TOKEN", 1)
    rng = random.Random(0)
    parts = ["cat", "dogs", " ", " ", "猫", " " * 50, "a" * 61, "a" * 150]
    texts = ["".join(rng.choices(parts, k=rng.randrange(40))) for _ in range(300)]
    got = tokenized(texts, write_tokenizer(tmp_path, document | {"truncation": truncation(8, side)}), pad_id=3)
    np.testing.assert_array_equal(got, librarys_own(document, texts, 8, 3, truncates=side))


def test_the_library_sees_little_of_a_huge_text(tmp_path, monkeypatch):
    seen, ids_of = [], encoder.Encoder._ids
    monkeypatch.setattr(
        encoder.Encoder, "_ids", lambda self, texts, rows: (seen.extend(map(len, texts)), ids_of(self, texts, rows))[1]
    )
    path = write_tokenizer(tmp_path, word_piece())
    assert tokenized(["cat " * 2_000_000], path, 4)[0].tolist() == [[1, 7, 7, 2]]
    assert max(seen) < 10_000
    monkeypatch.setattr(encoder, "_LONGEST_PART", 10_000)
    with pytest.raises(DataError, match=r"sample 1 .* 8,000,003 characters, and 10,000 of them are too few"):
        tokenized(["cat", " " * 8_000_000 + "cat"], path)
    assert max(seen) == 20_000


def test_a_text_that_cannot_be_tokenized_is_named(tmp_path):
    shard = write_tar(tmp_path / "shard.tar", {"good.txt": b"cat", "bad.txt": "a café".encode("latin-1")})
    text = fn.readers.webdataset(paths=shard, ext="txt")
    results = fn.tokenize(text, tokenizer=write_tokenizer(tmp_path, word_piece()), max_length=8)
    with pytest.raises(DataError, match=r"fn.tokenize .* sample 1 \(bad in .*shard.tar\): .* not UTF-8 at byte 5"):
        pipeline_of(results, 2).run()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "neither a file nor a folder with a tokenizer.json.*Nothing is downloaded"),
        (b"", "not as JSON does"),
        (b"version https://git-lfs.github.com/spec/v1\n", "begins with b'version https://git-lfs"),
        (json.dumps(word_piece())[:-9].encode(), "is not valid JSON"),
        (b'{"cat": 0, "dog": 1}', "has no 'model', so it is not a tokenizer"),
        (b'{"model": {"type": "Other"}}', "cannot load .*tokenizer.json"),
    ],
    ids=range(6),
)
def test_a_file_that_is_no_tokenizer_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "tokenizer.json").write_bytes(content)
    with pytest.raises(DataError, match=message):
        tokenized(["cat"], tmp_path / "tokenizer.json")


def test_arguments_that_do_not_fit_are_refused(tmp_path, monkeypatch):
    path = write_tokenizer(tmp_path, word_piece(), pad_token="<none>")
    with pytest.raises(DataError, match=r"the pad_token '<none>', which it lacks. Give 'pad_id'"):
        tokenized(["cat"], path)
    with pytest.raises(ArgumentError, match=r"'max_length' is 2, and .* adds 2 special tokens"):
        tokenized(["cat"], path, 2, pad_id=0)
    with pytest.raises(ArgumentError, match=r"needs the bytes of text .* but got int32"):
        pipeline_of(fn.tokenize([1, 2], tokenizer=path, max_length=8)).run()
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(DataError, match=r"pip install 'feedline\[tokenizers\]'"):
        tokenized(["cat"], path)
