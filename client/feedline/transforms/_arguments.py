"""Checks torchvision's spellings of arguments, and gives the operators'."""

import contextlib
import enum
from collections.abc import Sequence
from typing import Any

from feedline._core.schema import brief, check_value
from feedline._graph.nodes import at_the_callers_line
from feedline.errors import ArgumentError

Size = int | Sequence[int]
Numbers = float | Sequence[float]
# A name, torchvision's InterpolationMode, or one of Pillow's constants.
Interpolation = str | enum.Enum | int

_PILLOWS_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")


def checking(step: str) -> contextlib.AbstractContextManager[None]:
    return at_the_callers_line(f"transforms.{step}")


def counted(name: str, value: Any, kind: str, counts: Sequence[int], **rules: Any) -> list[Any]:
    items = check_value(name, value, kind, many=True, **rules)
    if len(items) not in counts:
        raise ArgumentError(f"'{name}' must have {' or '.join(map(str, counts))} values, not {brief(value)}.")
    return items


def two_sides(name: str, value: Size) -> list[int]:
    sides = counted(name, value, "int", (1, 2), minimum=1)
    return [sides[0], sides[-1]]


def interval(name: str, value: Any, **rules: Any) -> list[float]:
    low, high = counted(name, value, "float", (2,), **rules)
    if low > high:
        raise ArgumentError(f"'{name}' needs a lower and then an upper end, not {brief(value)}.")
    return [low, high]


def positive_interval(name: str, value: Any) -> list[float]:
    ends = interval(name, value)
    if ends[0] < 1e-9:
        raise ArgumentError(f"'{name}' must be above 0, not {brief(value)}.")
    return ends


def chance(p: float) -> float:
    return check_value("p", p, "float", minimum=0, maximum=1)


def filter_name(interpolation: Interpolation) -> Any:
    """What is none of the spellings stays as it is, for the operator to refuse."""
    if type(interpolation) is int and 0 <= interpolation < len(_PILLOWS_FILTERS):
        return _PILLOWS_FILTERS[interpolation]
    if isinstance(interpolation, enum.Enum):
        return interpolation.name.lower().replace("_", "-")
    return interpolation
