"""DALI 2.4.0's operators, as operators.json lists them, and the other spellings that it still takes."""

import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np

from feedline._core.schema import ArgSchema, OperatorSchema
from feedline.errors import ArgumentError

LACKING = "DALI has it, but Feedline does not. docs/reference/dali-operators.md lists what it has."

_RENAMED_ARGUMENTS = {
    "output_dtype": "dtype",
    "type": "dtype",
    "save_img_ids": "image_ids",
    "meta_files_path": "preprocessed_annotations",
    "dump_meta_files": "save_preprocessed_annotations",
    "dump_meta_files_path": "save_preprocessed_annotations_dir",
}
# Arguments that have no effect in DALI either, with how the names of the operators that take them start.
_RETIRED_ARGUMENTS = {
    "seed": ("",),  # of one that draws nothing
    "normalize_text": ("readers.nemo_asr",),
    "image_type": ("crop", "resize", "slice"),
    **dict.fromkeys(("memory_stats", "split_stages", "use_chunk_allocator"), ("decoders.image",)),
}
# Programs give these as seconds times a rate, and DALI drops the fraction. Of any other integer, one is likely a slip.
_LENGTHS_OF_SOUND = ("window_length", "window_step")


@dataclass(frozen=True)
class DaliOperator:
    name: str  # after `fn.`
    schema: str  # its name in serialized pipelines
    stands_for: str | None = None  # for a deprecated name, the current one, which has the arguments
    arguments: Sequence[str] = ()
    per_sample: Sequence[str] = ()


@functools.cache
def dali_operators() -> dict[str, DaliOperator]:
    listing = json.loads(resources.files("feedline._graph.dali").joinpath("operators.json").read_bytes())
    return {item["name"]: DaliOperator(**item) for item in listing}


def current_name(name: str) -> str:
    """The operator that a deprecated name stands for. Any other name stands for itself."""
    known = dali_operators().get(name)
    return (known and known.stands_for) or name


def current_arguments(schema: OperatorSchema, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with deprecated arguments renamed or left out. Unknown ones stay."""
    declared = {arg.name: arg for arg in schema.args}
    result = dict(given)
    for old in given:
        if old in declared:
            continue
        if schema.name.startswith(_RETIRED_ARGUMENTS.get(old, ())):
            del result[old]
        elif (new := _RENAMED_ARGUMENTS.get(old)) in declared:
            if declared[new].check(result.get(new)) not in (None, declared[new].default):
                raise ArgumentError(f"'{old}' is an older name for '{new}'. Give one of them.")
            result[new] = result.pop(old)
    return result


def with_numbers(schema: OperatorSchema, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with the numbers that DALI makes of it. Labels that were split from lines come as text, say."""
    result = dict(given)
    for arg in schema.args:
        value, convert = given.get(arg.name), {"int": int, "float": float}.get(arg.kind)
        if arg.name in _LENGTHS_OF_SOUND and isinstance(value, float | np.floating) and 1 <= value < math.inf:
            result[arg.name] = int(value)
        elif convert and isinstance(value, str):
            result[arg.name] = _number(value, convert)
        elif convert and isinstance(value, list | tuple) and {str, np.str_} & set(map(type, value)):
            result[arg.name] = [_number(item, convert) for item in value]
    return result


def _number(item: Any, convert: Callable[[str], Any]) -> Any:
    try:
        return convert(item) if isinstance(item, str) else item
    except ValueError:  # the argument's own check says what is wrong
        return item


def is_refused(arg: ArgSchema) -> bool:
    """Whether it is declared only so that its operator can say why it takes nothing but the default."""
    return arg.doc.startswith("Refused")
