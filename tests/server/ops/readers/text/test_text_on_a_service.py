"""Tokenizers as parts of versions, and outputs as strings."""

import numpy as np
import pytest

import feedline
from feedline import fn
from tests.server.data.formats.shard_files import pipeline_of, write_tar
from tests.server.ops.readers.text.tokenizers_of_tests import librarys_own, word_piece, write_tokenizer

CAPTIONS = ["a cat", "", "é 猫 🐈\r\n", "a dog", "red"]


def captions_of(path, tokenizer=None, **options):
    text = fn.readers.webdataset(paths=path, ext="txt", name="reader", **options)
    results = [text, *(fn.tokenize(text, tokenizer=tokenizer, max_length=6) if tokenizer else ())]
    return pipeline_of(results, 3, output_names=["text", "ids", "mask"][: len(results)])


@pytest.fixture(scope="module")
def shard(data_root):
    members = {f"{number}.txt": text.encode("utf-8-sig" if number else "utf-8") for number, text in enumerate(CAPTIONS)}
    return write_tar(data_root / "captions.tar", members | {"5.txt": "café".encode("latin-1")})


def test_a_version_keeps_its_tokenizer(client, data_root, shard):
    first, second = word_piece(), word_piece(["dog", "cat"])
    pipeline, path = (
        captions_of("captions.tar", "kept/tokenizer.json", limit=5),
        write_tokenizer(data_root / "kept", first),
    )
    old = client.register("tokens", pipeline)
    assert client.register("tokens", pipeline)["version"] == old["version"]
    write_tokenizer(path.parent, second)
    new = client.register("tokens", pipeline)
    assert new["version"] != old["version"] and new["digest"] != old["digest"]
    path.unlink()  # before any worker has loaded either
    with client.loader("tokens", version=old["version"], strings="text") as loader:
        text, *tokens = next(iter(loader))
        state = loader.state_dict()
    assert text == CAPTIONS[:3]
    np.testing.assert_array_equal(tokens, librarys_own(first, text, 6, 3))
    with client.loader("tokens", strings=True) as loader:
        np.testing.assert_array_equal(next(iter(loader))[1:], librarys_own(second, CAPTIONS[:3], 6, 3))
        loader.load_state_dict(state)
        np.testing.assert_array_equal(next(iter(loader))[1:], librarys_own(first, CAPTIONS[3:], 6, 3))
    client.delete("tokens")


def test_a_runner_tokenizes_without_a_reader(client, data_root, tmp_path):
    def pipeline(tokenizer):
        text = fn.external_source(name="text")
        return pipeline_of([text, *fn.tokenize(text, tokenizer=tokenizer, max_length=6)])

    with pytest.raises(feedline.DataError, match="leads outside the worker's data roots"):
        client.register("tokens", pipeline(write_tokenizer(tmp_path, word_piece())))
    for document in (word_piece(), word_piece(["dog", "cat"])):
        write_tokenizer(data_root / "served", document)
        client.register("tokens", pipeline("served"))
        with client.runner("tokens", strings=0) as run:
            text, *tokens = run(text=CAPTIONS)
            assert text == CAPTIONS and run(text="a cat")[0] == ["a cat"]
            np.testing.assert_array_equal(tokens, librarys_own(document, CAPTIONS, 6, 3))
            with pytest.raises(feedline.DataError, match="sample 1 of input 'text': its text is not UTF-8"):
                run(text=[b"cat", b"\xff"])
    client.delete("tokens")


@pytest.mark.parametrize("tokenizer", [None, "skipping"], ids=["found by the loader", "found by the worker"])
def test_text_that_is_not_utf8_is_a_bad_sample(client, data_root, shard, tokenizer):
    write_tokenizer(data_root / "skipping", word_piece())
    client.register("captions", captions_of("captions.tar", tokenizer))
    with (
        client.loader("captions", strings="text") as loader,
        pytest.raises(feedline.DataError, match=r"sample 5 \(5.*UTF-8"),
    ):
        list(loader)
    if not tokenizer:
        with client.loader("captions", strings=True) as loader, pytest.raises(feedline.DataError, match="is no text"):
            list(loader)
    with client.loader("captions", strings="text", on_error="skip") as loader:
        assert [text for batch in loader for text in np.array(batch["text"])[batch.mask]] == CAPTIONS
        assert [(bad.index, bad.name) for bad in loader.bad_samples] == [(5, "5")]
    client.delete("captions")


def test_strings_are_asked_for(client, data_root, shard):
    write_tokenizer(data_root / "asked", word_piece())
    client.register("captions", captions_of("captions.tar", "asked"))
    with client.loader("captions", ragged="text") as loader:
        assert next(iter(loader))["text"][0].tobytes() == b"a cat"
    for options, message in [
        ({}, r"For text, pass strings=\[0\]"),
        ({"strings": "caption"}, "'strings' lists 'caption', but the outputs are"),
        ({"strings": ["text", "ids"]}, "'ids' is int64 of shape .* only uint8 with one axis"),
    ]:
        with pytest.raises(feedline.FeedlineError, match=message), client.loader("captions", **options) as loader:
            next(iter(loader))
    client.delete("captions")


def test_strings_in_process(shard):
    pipeline = captions_of(shard)
    assert pipeline.run()[0].as_strings() == CAPTIONS[:3]
    with pytest.raises(feedline.DataError, match=r"sample 2 of the batch: .* not UTF-8 at byte 3"):
        pipeline.run()[0].as_strings()


@pytest.mark.parametrize("is_served", [False, True])
def test_strings_through_pytorch(client, shard, is_served):
    from feedline.plugin.pytorch import DALIGenericIterator, LastBatchPolicy

    options = {"reader_name": "reader", "last_batch_policy": LastBatchPolicy.PARTIAL, "strings": "words"}
    with DALIGenericIterator(
        captions_of(shard, limit=5), ["words"], service=client if is_served else None, **options
    ) as steps:
        assert [step[0]["words"] for step in steps] == [CAPTIONS[:3], CAPTIONS[3:]]
    if is_served:
        client.register("captions", captions_of(shard))
        with client.loader("captions", framework="torch", strings=True) as loader:
            assert next(iter(loader)).to("cpu")["text"] == CAPTIONS[:3]
        client.delete("captions")
