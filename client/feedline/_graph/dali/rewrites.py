"""The operators that DALI serializes in another form than Feedline's JSON has.

A rewrite takes the arguments that it understands out of `step.args`. Whatever it leaves is checked like any other.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from feedline import tfrecord
from feedline._core.enums import DALIDataType
from feedline._core.schema import ENUMS, Ref, brief, check_value
from feedline._graph.constants import promoted, require_fit
from feedline.errors import ArgumentError

_MOST_SUBSCRIPTS = 32
# Constants of DALI's enumerations have types of their own. Feedline's operators take such values as integers.
_ENUMERATION_TYPES = (20, 21, 22)
_EXPRESSION = re.compile(r"(\w{1,20})\(([^()]{0,200})\)")
_OPERAND = re.compile(r"&([0-9]+)|\$([0-9]+):(\w+)")


@dataclass
class DaliStep:
    """A node whose values still have the names of DALI's edges."""

    op: str
    inputs: list[str]
    args: dict[str, Any]  # a per-sample one is a Ref
    outputs: list[str]
    source: str
    name: str | None = None
    device: str | None = None
    origin: int | None = None  # shared by the steps of one call with lists of inputs
    helpers: list["DaliStep"] = field(default_factory=list)  # the steps that a rewrite has put before it

    def add_helper(self, op: str, inputs: list[str], args: dict[str, Any]) -> str:
        result = f"{self.outputs[0]}\0{len(self.helpers)}"
        self.helpers.append(DaliStep(op, inputs, args, [result], self.source))
        return result


def _arithmetic(step: DaliStep) -> None:
    expression = step.args.pop("expression_desc", None)
    integers, reals = (_as_list(step.args.pop(key, [])) for key in ("integer_constants", "real_constants"))

    def operand(word: str) -> str:
        found = _OPERAND.fullmatch(word)
        if found and found[1] and int(found[1]) < len(step.inputs):
            return step.inputs[int(found[1])]
        if found and (dtype := found[3]) in ENUMS["dtype"]:
            numbers = reals if dtype.startswith("float") else integers
            if int(found[2]) < len(numbers):
                return _add_number(step, numbers[int(found[2])], dtype)
        raise ArgumentError(f"{brief(word)} in {brief(expression)} stands for nothing.")

    if not (call := isinstance(expression, str) and _EXPRESSION.fullmatch(expression)):
        raise ArgumentError(f"{brief(expression)} is not one arithmetic operation.")
    step.op, step.inputs = f"math.{call[1]}", list(map(operand, call[2].split()))


def _add_number(step: DaliStep, number: Any, dtype: str) -> str:
    if dtype == "float64":  # no constant is float64, but an operand may be
        return step.add_helper("cast", [_add_number(step, number, "float32")], {"dtype": dtype})
    if "int" in dtype:
        number = check_value("a constant", number, "int")
        require_fit(number, number, dtype)
    return step.add_helper("constant", [], promoted(number, dtype, None))


def _subscript(step: DaliStep) -> None:
    def part(key: str) -> str:
        if (value := step.args.pop(key, None)) is None:
            return ""
        if not isinstance(value, Ref):
            return str(check_value(key, value, "int"))
        step.inputs.append(value.name)
        return f"${len(step.inputs) - 1}"

    def item(axis: int) -> str:
        return part(f"at_{axis}") or ":".join(part(f"{key}_{axis}") for key in ("lo", "hi", "step")).removesuffix(":")

    count = step.args.pop("num_subscripts", None)
    count = check_value("num_subscripts", count, "int", minimum=1, maximum=_MOST_SUBSCRIPTS)
    step.args["index"] = ", ".join(map(item, range(count)))


def _constant(step: DaliStep) -> None:
    if step.args.get("dtype") in _ENUMERATION_TYPES:
        step.args["dtype"] = DALIDataType.INT32


def _tfrecord(step: DaliStep) -> None:
    names, features = (_as_list(step.args.pop(key, [])) for key in ("feature_names", "features"))
    try:
        step.args["features"] = [_feature(name, **parts) for name, parts in zip(names, features, strict=True)]
    except (IndexError, TypeError, ValueError):
        raise ArgumentError("its features cannot be read.") from None


def _feature(
    name: str, type: list[int], has_shape: list[bool], shape: list[int], default_value: list[Any]
) -> dict[str, Any]:
    # DALI does not write the shape of a row of a VarLenFeature.
    dtype, shape = tfrecord.FeatureType(type[0]).name, shape if has_shape[0] else [-1]
    return {"name": name, "dtype": dtype, "shape": shape, "default": default_value[0]}


def _split(step: DaliStep) -> None:
    step.args.pop("_if_stmt", None)  # for DALI's messages


def _batch_permutation(step: DaliStep) -> None:
    if isinstance(step.args.get("_scope"), Ref):  # a value of the branch that it lies in
        step.inputs.append(step.args.pop("_scope").name)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


REWRITES: dict[str, Callable[[DaliStep], None]] = {
    "batch_permutation": _batch_permutation,
    "conditional.split": _split,
    "constant": _constant,
    "math": _arithmetic,
    "readers.tfrecord": _tfrecord,
    "subscript": _subscript,
}
