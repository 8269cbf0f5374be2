"""What an operator accepts, as plain data, and the checks that follow from it.

The server builds these from its declarations; the client loads a generated copy. Both run the same
checks, which also bring every value into its one JSON spelling so that equal graphs compare equal.
"""

import contextlib
import difflib
import enum
import math
import numbers
import os
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from feedline import tfrecord
from feedline._core.enums import DALIDataType, DALIImageType, DALIInterpType, to_numpy_type
from feedline._core.filters import spell_filters
from feedline.errors import ArgumentError

DEVICES = ("cpu", "gpu", "mixed")
# A "random" operator gives only draws. The result of a "measure" tells of its input, and is not a form of it.
Role = Literal["reader", "decoder", "random", "arithmetic", "conditional", "measure"]

ENUMS: dict[str, dict[str, enum.IntEnum]] = {
    "dtype": {np.dtype(to_numpy_type(t)).name: t for t in DALIDataType if t != DALIDataType.NO_TYPE},
    "interp": {t.name.lower().removeprefix("interp_"): t for t in DALIInterpType},
    "image_type": {t.name.lower(): t for t in DALIImageType},
}
# Zero, and the surrogates that do not stand for a byte of a file name.
_NOT_IN_A_PATH = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_FEATURE_EXAMPLE = '{"name": "label", "dtype": "int64", "shape": [1], "default": -1}'
_FEATURE_TYPES: dict[str, enum.IntEnum] = {member.name: member for member in tfrecord.FeatureType}

_repr = reprlib.Repr()
_repr.maxstring = _repr.maxother = 80
brief = _repr.repr


@dataclass(frozen=True)
class Ref:
    """A per-sample argument: the name of the value that supplies it."""

    name: str


class TypedNumber:
    """The base of ScalarConstant. An argument that is given one takes its value."""

    value: Any


@dataclass(frozen=True)
class ArgSchema:
    name: str
    kind: str  # bool, int, float, str, feature, filters or a key of ENUMS
    doc: str
    default: Any = None
    required: bool = False
    many: bool = False  # a list, for which a single value may stand
    per_sample: bool = False
    ignored: bool = False  # tunes DALI and cannot change a result
    choices: list[str] | None = None
    minimum: float | None = None
    maximum: float | None = None
    finite: bool = True  # otherwise infinities and NaN are allowed, which JSON spells as strings
    tensor: bool = False  # the shape of a per-sample value matters, so an array becomes a constant node
    are_indices: bool = False  # so True and False, which are likely a mask, do not stand for 1 and 0

    @property
    def is_switch(self) -> bool:
        """False and True stand for its first two choices."""
        return self.name.startswith("enable_") and self.choices is not None

    def check(self, value: Any) -> Any:
        """Return `value` in its JSON spelling, or None if it stands for 'not given'."""
        if value is None or value is DALIDataType.NO_TYPE:
            return None
        if isinstance(value, Ref):
            if not self.per_sample:
                raise ArgumentError(f"'{self.name}' cannot differ between samples. Pass a plain value, not a node.")
            return value
        if self.kind == "feature":
            return _as_features(self.name, value)
        if self.kind == "filters":
            return spell_filters(value)
        if isinstance(value, np.ndarray):
            value = value.ravel().tolist() if self.many or value.size != 1 else value.item()
        if not self.many:
            return self._check_one(value)
        items = value if isinstance(value, list | tuple | range) else [value]
        if self.are_indices and not {bool, np.bool_}.isdisjoint(map(type, items)):
            raise ArgumentError(f"'{self.name}' holds True or False. For a mask, give numpy.flatnonzero(mask).")
        return list(items) if self._are_plainly_valid(items) else [self._check_one(item) for item in items]

    def _are_plainly_valid(self, items: Sequence[Any]) -> bool:
        """Spares a million file names or labels a call each, which would take seconds."""
        types = set(map(type, items))
        if self.choices is None and (self.kind, types) == ("str", {str}):
            return not any(map(_NOT_IN_A_PATH.search, items))
        if self.choices is None and (self.kind, types) == ("int", {int}):
            with contextlib.suppress(ArgumentError):  # which is to name the first that is wrong
                self._check_one(min(items))
                self._check_one(max(items))
                return True
        return False

    def _check_one(self, value: Any) -> Any:
        if isinstance(value, TypedNumber):
            value = value.value
        if self.choices and self.is_switch and str(value) in ("False", "True"):  # as DALI serializes them too
            value = self.choices[str(value) == "True"]
        as_float = _as_float if self.finite else _as_any_float
        convert = {"bool": _as_bool, "int": _as_int, "float": as_float, "str": _as_str}.get(self.kind)
        result: Any = convert(value) if convert else _as_enum(ENUMS[self.kind], value)
        if (
            result is None
            or (self.choices is not None and result not in self.choices)
            or (self.minimum is not None and result < self.minimum)
            or (self.maximum is not None and result > self.maximum)
        ):
            subject = f"each item of '{self.name}'" if self.many else f"'{self.name}'"
            raise ArgumentError(f"{subject} must be {self.rule()}, not {brief(value)}.")
        return result

    def rule(self) -> str:
        """What one valid value is, in words."""
        if self.kind == "feature":
            return f"an object such as {_FEATURE_EXAMPLE}"
        if self.kind == "filters":
            return 'conditions such as `[("score", ">", 5)]`'
        if self.choices or self.kind in ENUMS:
            return "one of " + ", ".join(map(repr, self.choices or ENUMS[self.kind]))
        number = "a finite number" if self.finite else "a number"
        noun = {"bool": "true or false", "int": "an integer", "float": number, "str": "a string"}[self.kind]
        if self.minimum is None:
            return noun
        if self.maximum is None:
            return f"{noun}, {self.minimum} or more"
        return f"{noun} from {self.minimum} to {self.maximum}"


@dataclass(frozen=True)
class InputSchema:
    name: str
    doc: str
    optional: bool = False
    most: int = 1  # how often it may be given


@dataclass(frozen=True)
class OutputSchema:
    name: str
    doc: str
    # The flag or optional input that switches this output on, "ARGUMENT != VALUE", "ARGUMENT == ONE or OTHER", or
    # "ARGUMENT or ANOTHER" if it is enough that one of them is given.
    only_if: str | None = None
    for_each: str | None = None  # the list that has an item for each of these outputs, or their number


@dataclass(frozen=True)
class OperatorSchema:
    name: str
    doc: str
    inputs: list[InputSchema]
    outputs: list[OutputSchema]
    args: list[ArgSchema]
    syntax: str | None = None  # how Python spells it, if not as a function of `fn`
    role: Role | None = None

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "OperatorSchema":
        return cls(
            data["name"],
            data["doc"],
            [InputSchema(**item) for item in data["inputs"]],
            [OutputSchema(**item) for item in data["outputs"]],
            [ArgSchema(**item) for item in data["args"]],
            data["syntax"],
            data["role"],
        )

    @property
    def spelled(self) -> str:
        """How messages name it."""
        return self.name if self.syntax else f"fn.{self.name}"

    def check_args(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments that differ from their defaults, in their JSON spelling."""
        refuse_unknown("argument", given, [arg.name for arg in self.args])
        checked = {}
        for arg in self.args:
            value = arg.check(given.get(arg.name))
            if value is None and arg.required:
                raise ArgumentError(f"the argument '{arg.name}' is required. {arg.doc}")
            if value is not None and value != arg.default:
                checked[arg.name] = value
        return checked

    def check_input_count(self, count: int) -> None:
        least, most = sum(not item.optional for item in self.inputs), sum(item.most for item in self.inputs)
        if not least <= count <= most:
            wanted = str(most) if least == most else f"{least} to {most}"
            names = f" ({', '.join(item.name for item in self.inputs)})" if self.inputs else ""
            raise ArgumentError(f"takes {wanted} input{'' if wanted == '1' else 's'}{names}, but got {count}.")

    @property
    def keyed_by(self) -> str | None:
        """The list of features by whose names a call returns its outputs, in a dictionary."""
        return next((arg.name for arg in self.args if arg.kind == "feature"), None)

    def outputs_for(self, args: Mapping[str, Any], input_count: int = 0) -> list[OutputSchema]:
        given = {arg.name: arg.default for arg in self.args} | dict(args)
        given |= {item.name: True for item in self.inputs[:input_count]}
        outputs = []
        for item in self.outputs:
            if item.for_each:
                count = each if isinstance(each := args.get(item.for_each, 0), int) else len(each)
                outputs += [replace(item, name=f"{item.name}{i}") for i in range(count)]
            elif item.only_if is None or _holds(item.only_if, given):
                outputs.append(item)
        return outputs


def _holds(condition: str, given: Mapping[str, Any]) -> bool:
    name, *comparison = condition.split(" ", 2)
    if not comparison:
        return bool(given.get(name))
    if comparison[0] == "or":
        return any(given[one] not in (None, "") for one in condition.split(" or "))
    return (str(given[name]) in comparison[1].split(" or ")) == (comparison[0] == "==")


def check_value(name: str, value: Any, kind: str, **rules: Any) -> Any:
    """Check a required value that belongs to no operator; `rules` are fields of ArgSchema."""
    schema = ArgSchema(name, kind, "", **rules)
    if value is None:
        raise ArgumentError(f"'{name}' is required, and must be {schema.rule()}.")
    return schema.check(value)


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that leads from a mistyped name to the right one."""
    names = sorted(known)
    if close := difflib.get_close_matches(word[:200], names, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Known: {', '.join(names[:40])}{', ...' if len(names) > 40 else ''}." if names else "There are none."


def refuse_unknown(noun: str, given: Iterable[str], known: Iterable[str]) -> None:
    names = set(known)
    for word in given:
        if word not in names:
            raise ArgumentError(f"unknown {noun} {brief(word)}. {suggestion(str(word), names)}")


def _as_features(name: str, value: Any) -> list[dict[str, Any]]:
    """JSON spells them as a list, since the order of an object's keys is easily lost, and outputs go by order."""
    if isinstance(value, Mapping) and all(isinstance(one, tfrecord.Feature) for one in value.values()):
        value = [_spell_feature(key, one) for key, one in value.items()]
    if not isinstance(value, list | tuple) or not all(isinstance(item, Mapping) for item in value):
        raise ArgumentError(
            f"'{name}' must be a dictionary of feedline.tfrecord's FixedLenFeature and VarLenFeature or, in JSON, a "
            f"list of objects such as {_FEATURE_EXAMPLE}, not {brief(value)}."
        )
    features: dict[str, dict[str, Any]] = {}
    for item in value:
        try:
            feature = _as_feature(item)
            if features.setdefault(feature["name"], feature) is not feature:
                raise ArgumentError("it is given twice.")
        except ArgumentError as error:
            raise ArgumentError(f"the feature {brief(item.get('name', item))}: {error}") from None
    if not features:
        raise ArgumentError(f"'{name}' is empty. Give at least one feature.")
    return list(features.values())


def _spell_feature(name: str, feature: tfrecord.Feature) -> dict[str, Any]:
    shape = check_value(f"the shape of {name}", feature.shape, "int", many=True, minimum=1)
    return {
        "name": name,
        "dtype": feature.dtype,
        "shape": [-1] * feature.is_variable + shape,
        "default": feature.default,
    }


def _as_feature(item: Mapping[str, Any]) -> dict[str, Any]:
    refuse_unknown("key", item, ("name", "dtype", "shape", "default"))
    name, dtype = check_value("name", item.get("name"), "str"), _as_enum(_FEATURE_TYPES, item.get("dtype"))
    if dtype is None:
        raise ArgumentError(f"'dtype' must be one of {list(_FEATURE_TYPES)}, not {brief(item.get('dtype'))}.")
    shape, default = check_value("shape", item.get("shape", []), "int", many=True, minimum=-1), item.get("default")
    if 0 in shape or -1 in shape[1:]:
        raise ArgumentError(f"'shape' must hold positive numbers, after a -1 if the length varies, not {brief(shape)}.")
    if dtype == "string":
        if any(extent != 1 for extent in shape):
            raise ArgumentError("a tensor cannot hold several strings. Use FixedLenFeature with the shape [].")
        shape, default = [], default.decode(errors="surrogateescape") if isinstance(default, bytes) else default
    rules = {
        "string": ArgSchema("default", "str", ""),
        "int64": ArgSchema("default", "int", "", minimum=-(2**63), maximum=2**63 - 1),
        "float32": ArgSchema("default", "float", "", finite=False),
    }
    default = None if -1 in shape else rules[dtype].check(default)
    return {"name": name, "dtype": dtype, "shape": shape} | ({} if default is None else {"default": default})


def _as_bool(value: Any) -> bool | None:
    return bool(value) if isinstance(value, numbers.Integral | np.bool_) and value in (0, 1) else None


def _as_int(value: Any) -> int | None:
    whole = isinstance(value, numbers.Integral | np.bool_) or (isinstance(value, float) and value.is_integer())
    return int(value) if whole and -(2**63) <= int(value) < 2**64 else None


def _as_float(value: Any) -> float | None:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        return None
    try:
        number = float(value)
    except OverflowError:
        return None
    return number if math.isfinite(number) and abs(number) <= _FLOAT32_MAX else None


def _as_any_float(value: Any) -> float | str | None:
    if isinstance(value, str):
        return value if value in ("inf", "-inf", "nan") else None
    if not isinstance(value, numbers.Real | np.bool_) or (isinstance(value, int) and value.bit_length() > 1000):
        return None
    return float(value) if math.isfinite(value) else str(float(value))


def _as_str(value: Any) -> str | None:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    return str(text) if isinstance(text, str) and not _NOT_IN_A_PATH.search(text) else None


def _as_enum(members: Mapping[str, enum.IntEnum], value: Any) -> str | None:
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        value = np.dtype(value).name
    for name, member in members.items():
        if isinstance(value, str) and value.lower() in (name, member.name.lower()):
            return name
        # A member of another enumeration has a matching number only by accident.
        if value is member or (type(value) is int and value == member):
            return name
    return None
