"""Tiny tokenizers, and the library's own results. They are written as JSON, since 1.0 of the library trains none."""

import json
import string

import numpy as np

SPECIAL = ["[UNK]", "[CLS]", "[SEP]", "[PAD]"]
WORDS = ["a", "photo", "of", "cat", "dog", "red", "green", "blue", "##s", "é", "猫"]


def _document(model, special, **parts):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    added = [{"id": model["vocab"][token], "content": token} | flags for token in special]
    none = dict.fromkeys(["truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder"])
    return {"version": "1.0", "added_tokens": added, "model": model} | none | parts


def _numbered(tokens):
    return {token: number for number, token in enumerate(dict.fromkeys(tokens))}


def word_piece(words=WORDS):
    """As BERT's."""
    letters = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase + string.digits]
    model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    model |= {"max_input_chars_per_word": 100, "vocab": _numbered([*SPECIAL, *words, *letters])}
    around = {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]}
    return _document(model, SPECIAL, pre_tokenizer={"type": "BertPreTokenizer"}, post_processor=around)


def byte_pairs(**options):
    """As GPT-2's, it has no token for padding and adds none."""
    merges = [["c", "a"], ["ca", "t"], ["d", "o"], ["do", "g"], ["a", "a"], ["aa", "aa"]]
    vocabulary = _numbered([*string.ascii_lowercase, *map("".join, merges), "<unk>", "<end>"])
    model = {"type": "BPE", "unk_token": "<unk>", "vocab": vocabulary, "merges": merges} | options
    return _document(model, ["<unk>", "<end>"], pre_tokenizer={"type": "Whitespace"})


def write_tokenizer(folder, document, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(document))
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder / "tokenizer.json"


def padding(length, pad_id, direction="Right"):
    fixed = {"strategy": {"Fixed": length}, "pad_to_multiple_of": None, "pad_type_id": 0, "pad_token": "[PAD]"}
    return fixed | {"direction": direction, "pad_id": pad_id}


def truncation(length, direction="Right"):
    return {"direction": direction, "max_length": length, "strategy": "LongestFirst", "stride": 0}


def librarys_own(document, texts, length, pad_id, pads="Right", truncates="Right", **options):
    """The ids and the mask, with the library's padding and truncation."""
    import tokenizers

    settings = {"padding": padding(length, pad_id, pads), "truncation": truncation(length, truncates)}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(document | settings))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    encodings = [tokenizer.encode(text, **options) for text in texts]
    return np.array([[one.ids for one in encodings], [one.attention_mask for one in encodings]])
