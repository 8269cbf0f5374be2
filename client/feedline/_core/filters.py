"""Brings `filters`, in pyarrow's form, into their one JSON spelling: alternatives, each a list of conditions."""

import math
import numbers
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from feedline.errors import ArgumentError

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
MEMBERSHIPS = ("in", "not in")
NUMBER, TEXT, TRUTH = "a number", "text", "true or false"
EXAMPLE = '[("score", ">", 5), ("lang", "in", ["en", "de"])]'

# JSON has no spelling for these, and a string would be compared as text.
_NOT_FINITE = [{"number": name} for name in ("inf", "-inf", "nan")]


def spell_filters(value: Any) -> list[list[list[Any]]]:
    if _is_condition(value):
        value = [value]
    if _is_list(value) and all(map(_is_condition, value)):
        value = [value]
    if not _is_list(value) or not all(_is_list(part) and all(map(_is_condition, part)) for part in value):
        raise ArgumentError(
            f"'filters' must be a list of conditions that all hold, such as {EXAMPLE}, or a list of such lists of "
            f"which one holds, not {reprlib.repr(value)}."
        )
    if not all(value):
        raise ArgumentError("'filters' has an empty list. Give a condition, or None to keep every sample.")
    spelled = [list(map(_spell_condition, part)) for part in value]
    kinds: dict[str, str] = {}
    for column, _, operand in (condition for part in spelled for condition in part):
        for kind in kinds_of(operand):
            if kinds.setdefault(column, kind) != kind:
                raise ArgumentError(f"'filters' compares {column!r} with both {kinds[column]} and {kind}. Use one.")
    return spelled


def kinds_of(operand: Any) -> list[str]:
    """What a spelled value, or a list of them, is in words."""
    types = set(map(type, operand)) if isinstance(operand, list) else {type(operand)}
    return sorted({{bool: TRUTH, str: TEXT}.get(one, NUMBER) for one in types - {type(None)}})


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _is_condition(value: Any) -> bool:
    return _is_list(value) and len(value) > 0 and isinstance(value[0], str)


def _spell_condition(condition: Any) -> list[Any]:
    try:
        if len(condition) != 3 or not condition[0]:
            raise ArgumentError('a condition is a column, an operator and a value, such as ("score", ">", 5).')
        column, written, operand = condition
        operator = " ".join(written.lower().split()) if isinstance(written, str) else None
        if operator in MEMBERSHIPS:
            return [str(column), operator, _spell_members(operand)]
        if operator not in ("=", *COMPARISONS):
            raise ArgumentError(f"the operator must be one of {', '.join(map(repr, COMPARISONS + MEMBERSHIPS))}.")
        if (value := _spell_value(operand)) in (None, _NOT_FINITE[-1]):
            raise ArgumentError(f"nothing compares with {operand}. Use 'in' or 'not in' with [{operand}].")
        return [str(column), "==" if operator == "=" else operator, value]
    except ArgumentError as error:
        raise ArgumentError(f"the filter {reprlib.repr(condition)}: {error}") from None


def _spell_members(operand: Any) -> list[Any]:
    """Sorted, since a set's order differs between processes, and equal graphs must compare equal."""
    items = operand.tolist() if hasattr(operand, "tolist") else operand
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise ArgumentError(f"'in' and 'not in' take a list, such as [{reprlib.repr(operand)}].")
    items = list(items)
    if set(map(type, items)) == {str}:  # spares a million names a call each
        return sorted(set(items))
    spelled = {repr(value): value for value in map(_spell_value, items)}
    return [spelled[key] for key in sorted(spelled)]


def _spell_value(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if value is None or (isinstance(value, dict) and value in _NOT_FINITE):
        return value
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, str):
        return str.__str__(value)  # an enumeration's value, not its name
    if isinstance(value, numbers.Integral) and not isinstance(value, np.timedelta64) and abs(int(value)) < 2**1000:
        return int(value)
    if isinstance(value, float | np.floating):
        return float(value) if math.isfinite(value) else {"number": str(float(value))}
    advice = "Use 'in' for several." if isinstance(value, list | tuple | set) else "Write a date as '2024-01-31'."
    raise ArgumentError(f"a value is a number, text, True or False, not {reprlib.repr(value)}. {advice}")
