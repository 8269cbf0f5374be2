"""Which rows a reader's `filters` keep.

A missing value passes no comparison, not even "!=". It is "in" a list that holds None, and "not in" any other, as in
pyarrow. Integers are compared exactly. A fraction is first rounded to the column's type, so a float32 column's 0.28
equals 0.28, as it does when the table is saved as text.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._core.filters import MEMBERSHIPS, NUMBER, TEXT, TRUTH, kinds_of
from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.listing.classes import without_slips

_KINDS: dict[type, str] = {bool: TRUTH, int: NUMBER, float: NUMBER, str: TEXT}
_ARRAY_KINDS = {"b": TRUTH, "i": NUMBER, "u": NUMBER, "f": NUMBER, "M": TEXT}
# With more different texts, a column or a filter holds captions or ids, and not words that people retype.
_MOST_WORDS = 1000


@dataclass(frozen=True)
class Values:
    """A column's value in each of some rows."""

    data: np.ndarray  # bool, numbers, datetime64 or Python's objects. Anything where `missing`
    missing: np.ndarray

    @classmethod
    def of(cls, items: Sequence[Any]) -> "Values":
        """From Python's objects, as JSON gives them. None is a missing value."""
        data = np.fromiter(items, object, len(items))
        return cls(data, np.fromiter((item is None for item in items), bool, len(items)))

    @classmethod
    def from_arrow(cls, array: Any) -> "Values":
        import pyarrow as pa

        if pa.types.is_dictionary(array.type):
            array = array.cast(array.type.value_type)
        if pa.types.is_decimal(array.type):
            array = array.cast(pa.string()).cast(pa.float64())
        if pa.types.is_integer(array.type) or pa.types.is_boolean(array.type):  # NumPy would get floats or objects
            return cls(np.asarray(array.fill_null(pa.scalar(0).cast(array.type))), np.asarray(array.is_null()))
        if pa.types.is_floating(array.type) or pa.types.is_timestamp(array.type) or pa.types.is_date(array.type):
            return cls(np.asarray(array), np.asarray(array.is_null()))
        return cls.of(array.to_pylist())


class Filters:
    """Serves one listing. Give it the rows in runs of any length, from any thread."""

    def __init__(self, spelled: list[list[list[Any]]]) -> None:
        self._alternatives = [[_Condition(*one) for one in part] for part in spelled]
        self._conditions = [one for part in self._alternatives for one in part]
        # What each column is compared with: NUMBER, TEXT or TRUTH, or None if only with None.
        self.columns: dict[str, str | None] = {}
        for one in self._conditions:
            self.columns[one.column] = self.columns.get(one.column) or one.kind

    def keep(self, values_of: Callable[[str], Values], place: Callable[[int], str]) -> np.ndarray:
        """Whether each row passes. `place` names a row, for the DataError about a value of another type."""
        columns = {name: values_of(name) for name in self.columns}
        for name, values in columns.items():
            # pandas writes missing text as NaN.
            if self.columns[name] != NUMBER and values.data.dtype.kind == "O":
                columns[name] = Values(values.data, values.missing | (values.data != values.data))
        for one in self._conditions:
            one.require_like(columns[one.column], place)
            one.note_slips(columns[one.column])
        passed = [np.all([one.test(columns[one.column]) for one in part], axis=0) for part in self._alternatives]
        return np.any(passed, axis=0)

    def require_some(self, kept: int, total: int) -> None:
        """After the last rows."""
        if kept:
            return
        never = [str(one) for one in self._conditions if not one.has_held]
        cause = (
            f"None has {' or '.join(never[:5])}" if never else "Each condition holds for some, but never all at once"
        )
        raise DataError(f"'filters' keeps none of the {total:,} samples. {cause}. Loosen or correct the filters.")

    def warnings(self) -> list[str]:
        """After the last rows."""
        return [
            f"{brief(one.column)} also has {brief(sorted(one.slips))}, which the filter {one} takes for other texts. "
            "Name each spelling in a list for 'in' or 'not in', or spell them alike"
            for one in self._conditions
            if one.slips
        ]


class _Condition:
    def __init__(self, column: str, operator: str, operand: Any) -> None:
        self.column, self._operator = column, operator
        self.kind = next(iter(kinds_of(operand)), None)
        self.has_held = False
        items = operand if operator in MEMBERSHIPS else [operand]
        self._items = [float(item["number"]) if isinstance(item, dict) else item for item in items]
        self._has_none, self._has_nan = None in self._items, any(item != item for item in self._items)
        self.slips: set[str] = set()  # values that are almost one of the items
        self._members = functools.cache(self._members_as)

    def __str__(self) -> str:
        operand = self._items if self._operator in MEMBERSHIPS else self._items[0]
        return f"({brief(self.column)}, '{self._operator}', {brief(operand)})"

    def require_like(self, values: Values, place: Callable[[int], str]) -> None:
        rows, kind = np.flatnonzero(~values.missing), _ARRAY_KINDS.get(values.data.dtype.kind)
        if self.kind in (None, kind) or not len(rows):
            return
        if kind is None and all(_KINDS.get(one) == self.kind for one in set(map(type, values.data[rows]))):
            return
        row = next(row for row in rows.tolist() if kind or _KINDS.get(type(values.data[row])) != self.kind)
        found = str(values.data[row]) if kind == TEXT else values.data[row : row + 1].tolist()[0]
        like = "a date, written as '2024-01-31'" if kind == TEXT else _KINDS.get(type(found))
        advice = f"Compare it with {like}, or correct the data." if like else "Filter by a single number or text."
        raise DataError(
            f"{place(row)}: {brief(self.column)} is {brief(found)}, and the filter {self} compares it with "
            f"{self.kind}. {advice}"
        )

    def note_slips(self, values: Values) -> None:
        if self.kind != TEXT or values.data.dtype.kind != "O" or self._operator not in ("==", "!=", *MEMBERSHIPS):
            return
        if len(self._items) <= _MOST_WORDS and len(found := set(values.data[~values.missing])) <= _MOST_WORDS:
            words = {without_slips(item) for item in self._items if isinstance(item, str)}
            self.slips |= {other for other in found.difference(self._items) if without_slips(other) in words}

    def test(self, values: Values) -> np.ndarray:
        passed, present = np.zeros(len(values.missing), bool), ~values.missing
        if self.kind and present.any():
            with np.errstate(invalid="ignore", over="ignore"):
                passed[present] = (self._is_in if self._operator in MEMBERSHIPS else self._compare)(
                    values.data[present]
                )
        if self._operator in MEMBERSHIPS:
            passed[values.missing] = self._has_none
            passed ^= self._operator == "not in"
        if passed.any():
            self.has_held = True
        return passed

    def _compare(self, data: np.ndarray) -> np.ndarray:
        below, above = self._neighbours(self._items[0], data.dtype)
        if self._operator in ("==", "!="):
            return ((data >= above) & (data <= below)) ^ (self._operator == "!=")
        if self._operator in ("<", ">="):
            return data < above if self._operator == "<" else data >= above
        return data > below if self._operator == ">" else data <= below

    def _is_in(self, data: np.ndarray) -> np.ndarray:
        members = self._members(data.dtype)
        if data.dtype.kind == "O":
            found = np.fromiter(map(members.__contains__, data), bool, len(data))
        else:
            found = np.isin(data, members)
        return found | (data != data) if self._has_nan else found

    def _members_as(self, dtype: np.dtype) -> Any:
        """Those that a value of this type can equal."""
        if dtype.kind == "O":
            return frozenset(self._items)
        pairs = [self._neighbours(item, dtype) for item in self._items if item is not None]
        members = [below for below, above in pairs if below == above]
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            return np.array([one for one in members if limits.min <= one <= limits.max], dtype)
        return np.array(members, "M8" if dtype.kind == "M" else np.float64)

    def _neighbours(self, item: Any, dtype: np.dtype) -> tuple[Any, Any]:
        """The nearest values at or below and at or above `item` that NumPy compares exactly with this type."""
        if dtype.kind in "iu" and math.isfinite(item):
            return math.floor(item), math.ceil(item)
        if dtype.kind == "f" and isinstance(item, int):
            near = np.float64(item)
            below = near if int(near) <= item else np.nextafter(near, -np.inf)
            return below, near if int(near) >= item else np.nextafter(near, np.inf)
        if dtype.kind == "f":
            rounded = dtype.type(item)
            item = np.float64(rounded if np.isfinite(rounded) and rounded != 0 else item)
        elif dtype.kind == "M":
            try:
                item = np.datetime64(item.removesuffix("Z"))
            except ValueError:
                raise DataError(f"the filter {self} is on dates. Write one as '2024-01-31 12:00', in UTC.") from None
        return item, item
