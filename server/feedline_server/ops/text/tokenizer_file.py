"""Reads a `tokenizer.json` and the settings beside it into a listing without samples.

So it is stored with a version, goes into its digest, and no worker reads a copy of its own. The listing's column
`tokenizer` has the JSON without padding, truncation or dropout. Its facts are `pad_id`, `padding_side` and
`truncation_side`. All are part of the stored format.
"""

import json
import posixpath
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.listing.globs import what_is_in
from feedline_server.data.listing.listing import Listing, ListingBuilder
from feedline_server.data.storage.contents import Contents
from feedline_server.data.storage.roots import Roots
from feedline_server.ops.text.encoder import load_tokenizer

_USUAL_NAME = "tokenizer.json"
# What transformers saves beside it. The first wins, and both win over the file, which keeps those of its last call.
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
# BERT's and RoBERTa's files name none, since transformers has these as its classes' defaults.
_USUAL_PAD_TOKENS = ("[PAD]", "<pad>", "<PAD>", "<|pad|>")
_LARGEST_FILE = 128 << 20
_HOW_TO_SAVE = "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER) writes a tokenizer.json."


def list_tokenizer(roots: Roots, path: str, pad_id: int | None, padding_side: str | None) -> Listing:
    path = _find(roots, path)
    document, settings = _read_object(roots, path), _settings_beside(roots, path)
    if not isinstance(document.get("model"), dict):
        raise DataError(f"{path} has no 'model', so it is not a tokenizer. {_HOW_TO_SAVE}")
    padding, truncation = (
        own if isinstance(own := document.get(key), dict) else {} for key in ("padding", "truncation")
    )
    warnings = []
    if document["model"].get("dropout"):  # the library draws from a generator that cannot be seeded
        document["model"]["dropout"] = None
        warnings.append(f"the BPE dropout of {path} is turned off, so that a text always gives the same tokens.")
    text = json.dumps(document | {"padding": None, "truncation": None})
    tokenizer = load_tokenizer(text, path)
    if pad_id is None and (pad_id := _pad_id(path, padding, settings, tokenizer.token_to_id)) is None:
        warnings.append(f"{path} names no padding token, so the ids are padded with 0. Give 'pad_id' to choose.")
    facts = {
        "pad_id": pad_id or 0,
        "padding_side": padding_side or _side(path, settings.get("padding_side") or padding.get("direction")),
        "truncation_side": _side(path, settings.get("truncation_side") or truncation.get("direction")),
    }
    columns = {"tokenizer": np.frombuffer(text.encode(), np.uint8)}
    return replace(ListingBuilder().finish(warnings=warnings), columns=columns, facts=facts)


def _find(roots: Roots, path: str) -> str:
    roots.resolve(path)  # to refuse one outside the roots
    for candidate in (path, posixpath.join(path, _USUAL_NAME)):
        if roots.is_file(candidate):
            return candidate
    raise DataError(
        f"{path} is neither a file nor a folder with a {_USUAL_NAME}.{what_is_in(roots, posixpath.dirname(path))} "
        f"Nothing is downloaded from a hub: {_HOW_TO_SAVE}"
    )


def _read_object(roots: Roots, path: str) -> dict[str, Any]:
    contents = Contents(roots, roots.resolve(path), "the tokenizer")
    try:
        # So that a model's weights are refused from their first bytes.
        is_json = contents.data.decode(json.detect_encoding(contents.data), "replace").lstrip().startswith("{")
        while is_json and len(contents.data) <= _LARGEST_FILE and contents.read_more():
            pass
        if len(contents.data) > _LARGEST_FILE:
            raise DataError(f"{path} is larger than the limit of {_LARGEST_FILE >> 20} MiB for a tokenizer.")
        if not is_json:
            raise DataError(f"{path} begins with {brief(bytes(contents.data[:40]))}, not as JSON does. {_HOW_TO_SAVE}")
        return json.loads(contents.data)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON ({error}). Copy or save it again.") from None


def _settings_beside(roots: Roots, path: str) -> dict[str, Any]:
    """Beside a file of another name, they would be another tokenizer's."""
    folder, name = posixpath.split(path)
    settings: dict[str, Any] = {}
    for other in (posixpath.join(folder, other) for other in _SETTINGS[::-1] if name == _USUAL_NAME):
        if roots.is_file(other):
            settings |= {key: value for key, value in _read_object(roots, other).items() if value is not None}
    return settings


def _pad_id(
    path: str, padding: dict[str, Any], settings: dict[str, Any], id_of: Callable[[str], int | None]
) -> int | None:
    if (token := settings.get("pad_token")) is None:
        if type(own := padding.get("pad_id")) is int and 0 <= own < 2**32:
            return own
        return next((found for found in map(id_of, _USUAL_PAD_TOKENS) if found is not None), None)
    token = token.get("content") if isinstance(token, dict) else token
    if not isinstance(token, str) or (found := id_of(token)) is None:
        raise DataError(f"the settings beside {path} have the pad_token {brief(token)}, which it lacks. Give 'pad_id'.")
    return found


def _side(path: str, written: Any) -> str:
    if (side := str(written or "right").lower()) not in ("left", "right"):
        raise DataError(f"{path} or its settings have the side {brief(written)}. Make it 'left' or 'right'.")
    return side
