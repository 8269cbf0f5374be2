"""Reads a serialized pipeline: Feedline's JSON, or what DALI wrote."""

import json
from typing import Any

from feedline._core.schema import brief
from feedline._graph.dali.translate import translate
from feedline._graph.dali.wire import is_dali_pipeline
from feedline.errors import ArgumentError

_NOR_FROM_DALI = "Nor is it what DALI's serialize() gives."


def load_pipeline_json(data: bytes | str) -> dict[str, Any]:
    """The JSON form, from its text or from a pipeline that DALI serialized."""
    if isinstance(data, str):
        data = data.removeprefix("\ufeff")  # json skips a byte order mark only in bytes
    elif is_dali_pipeline(data):
        return translate(bytes(data))
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        hint = "" if error.doc.lstrip().startswith("{") else f" {_NOR_FROM_DALI}"
        raise ArgumentError(f"the pipeline is not valid JSON: {error.msg} at {where}.{hint}") from None
    except UnicodeDecodeError as error:
        hint = "Save as UTF-8." if error.object.lstrip().startswith(b"{") else _NOR_FROM_DALI
        raise ArgumentError(f"the pipeline is not JSON text: byte {error.start} is not UTF-8. {hint}") from None
    except RecursionError:
        raise ArgumentError("the pipeline's JSON is nested too deeply.") from None
    except ValueError as error:
        raise ArgumentError(f"the pipeline is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ArgumentError(f"a pipeline is a JSON object with batch_size, nodes and outputs, not {brief(document)}.")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {brief(key)} appears twice in one object. Remove one.")
        result[key] = value
    return result
