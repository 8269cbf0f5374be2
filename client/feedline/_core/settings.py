"""Pipeline-wide settings and the JSON form, checked alike by the client and the server."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from feedline._core.schema import brief, check_value, refuse_unknown
from feedline._graph.dali.translate import translate
from feedline._graph.dali.wire import is_dali_pipeline
from feedline.errors import ArgumentError

MAX_BATCH_SIZE = 1 << 20
MAX_QUEUE_DEPTH = 64
PIPELINE_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"

_NOR_FROM_DALI = "Nor is it what DALI's serialize() gives."


class QueueDepth(NamedTuple):
    """How many batches may wait for the kernels (`cpu_size`) and for the consumer (`gpu_size`)."""

    cpu_size: int
    gpu_size: int

    @property
    def total(self) -> int:
        """How many batches may be under way at once."""
        return self.cpu_size + self.gpu_size


# For a pipeline that names none, except on a GPU worker.
DEFAULT_DEPTH = QueueDepth(2, 2)


def check_batch_size(value: Any) -> int:
    return check_value("batch_size", value, "int", minimum=1, maximum=MAX_BATCH_SIZE)


def check_seed(value: Any) -> int:
    return 0 if value is None else max(0, check_value("seed", value, "int", minimum=-1))


def check_queue_depth(value: Any) -> QueueDepth | None:
    def size(name: str, item: Any) -> int:
        return check_value(name, item, "int", minimum=1, maximum=MAX_QUEUE_DEPTH)

    if value is None:
        return None
    if not isinstance(value, Mapping):
        both = size("prefetch_queue_depth", value)
        return QueueDepth(both, both)
    refuse_unknown("key of prefetch_queue_depth", value, QueueDepth._fields)
    return QueueDepth(*(size(f"prefetch_queue_depth.{key}", value.get(key)) for key in QueueDepth._fields))


def check_pipeline_name(name: Any) -> str:
    if not isinstance(name, str) or not re.fullmatch(PIPELINE_NAME, name):
        raise ArgumentError(
            f"{brief(name)} cannot name a pipeline. Use up to 128 letters, digits, '_', '.' and '-', "
            "and start with a letter or a digit."
        )
    return name


def is_generated_name(name: str) -> bool:
    """Whether a plugin has made it from a digest of the graph."""
    return re.fullmatch("pipeline-[0-9a-f]{16}", name) is not None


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
