"""A column of labels in flat arrays, and the steps from what a file holds to what a pipeline gets."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from feedline._core.schema import brief, suggestion
from feedline.errors import DataError
from feedline_server.data.formats.tables.request import Wanted

# Gives the file and the line or row of a sample.
Where = Callable[[int], str]


@dataclass(frozen=True)
class Column:
    values: np.ndarray  # of all rows, flat
    missing: np.ndarray  # for each of them
    words: list[str] | None = None  # for text: what the values index
    shape: tuple[int | None, ...] = ()  # of a row; only the first extent may vary
    ends: np.ndarray | None = None  # if it does: the sum of that extent up to each row's end
    classes: list[str] | None = None  # what integers stand for

    def refuse(self, bad: np.ndarray, name: str, where: Where, explain: Callable[[int], str]) -> None:
        """Raise for the first value that is `bad`. `explain` is given its place in `values`."""
        if bad.any():
            first = int(bad.argmax())
            row = first // int(np.prod([extent for extent in self.shape if extent is not None]))
            if self.ends is not None:
                row = int(np.searchsorted(self.ends, row, side="right"))
            raise DataError(f"{where(row)}, column {brief(name)}: {explain(first)}")


def finish_column(column: Column, wanted: Wanted, where: Where) -> Column:
    """Number the classes, give the values their type and fill the gaps."""
    if wanted.fill is None:
        advice = "the value is missing. Supply it, remove the row, or give 'fill_value'."
        column.refuse(column.missing, wanted.name, where, lambda _: advice)
    if column.words is not None:
        column = _number_classes(column, column.words, wanted, where)
    elif wanted.classes is not None:
        column = _name_numbers(column, wanted.classes, wanted.name, where)
    if wanted.type not in ("auto", "text"):
        column = _convert(column, np.dtype(wanted.type), wanted.name, where)
    if wanted.fill is None or not column.missing.any():
        return column
    values = column.values.copy()
    fill, lost = _cast(np.array([wanted.fill]), values.dtype)
    advice = (
        f"the value is missing, and {values.dtype} cannot hold {wanted.fill:g}. Change 'fill_value' or 'label_types'."
    )
    column.refuse(column.missing & lost, wanted.name, where, lambda _: advice)
    values[column.missing] = fill
    return replace(column, values=values)


def as_weights(column: Column, name: str, where: Where) -> np.ndarray:
    if column.shape or column.words is not None:
        raise DataError(f"{where(0)}, column {brief(name)}: a weight must be one number. Choose another column.")
    weights = column.values.astype(np.float64)
    rule = "A weight must be a finite number, 0 or more."
    column.refuse(column.missing, name, where, lambda _: f"the weight is missing. {rule}")
    column.refuse(~np.isfinite(weights) | (weights < 0), name, where, lambda i: f"the weight is {weights[i]:g}. {rule}")
    return weights


def _number_classes(column: Column, written: list[str], wanted: Wanted, where: Where) -> Column:
    words = [unicodedata.normalize("NFC", word) for word in written]
    classes = sorted(set(words)) if wanted.classes is None else wanted.classes
    numbers = {unicodedata.normalize("NFC", name): number for number, name in enumerate(classes)}
    # One more entry, for the missing values of a column without words.
    values = np.array([*(numbers.get(word, -1) for word in words), 0], np.int32)[column.values]

    def explain(place: int) -> str:
        word = words[column.values[place]]
        return f"{brief(word)} is not one of 'classes'. {suggestion(word, classes)}"

    column.refuse((values < 0) & ~column.missing, wanted.name, where, explain)
    return replace(column, values=np.where(column.missing, np.int32(0), values), words=None, classes=classes)


def _name_numbers(column: Column, classes: list[str], name: str, where: Where) -> Column:
    values = column.values
    bad = ~np.isin(values, np.arange(len(classes))) & ~column.missing
    rule = f"'classes' names only the labels 0 to {len(classes) - 1}. Correct the label or the list."
    column.refuse(bad, name, where, lambda place: f"the label is {values[place]}, but {rule}")
    return replace(column, values=values if values.dtype.kind in "iu" else values.astype(np.int32), classes=classes)


def _convert(column: Column, dtype: np.dtype, name: str, where: Where) -> Column:
    values, lost = _cast(column.values, dtype)
    advice = "Correct it, or give another type in 'label_types'."
    column.refuse(lost & ~column.missing, name, where, lambda i: f"{dtype} cannot hold {column.values[i]}. {advice}")
    return replace(column, values=values)


def _cast(values: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """With the values that it would lose. To ask for a float is to ask for rounding, but not for overflow."""
    with np.errstate(all="ignore"):
        result = values.astype(dtype)
        if dtype.kind == "f":
            return result, np.isinf(result) & ~np.isinf(values)
        return result, (result.astype(values.dtype) != values) | ((result < 0) != (values < 0))
