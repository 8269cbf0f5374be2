"""What reading a table gives in any format, and the steps from its columns to the labels that a pipeline gets."""

import bisect
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.formats.tables.request import Wanted
from feedline_server.data.formats.tables.texts import Spelling, TextBuilder
from feedline_server.data.listing.classes import Classes, composed, without_slips
from feedline_server.data.listing.listing import Listing


@dataclass
class Origins:
    """Where each sample was written."""

    unit: str  # "line" or "row"
    paths: list[str] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # each file's first sample
    numbers: array = field(default_factory=lambda: array("q"))
    # Of all rows, whether or not they are kept as samples: each file's first, and whether each is kept.
    first_rows: list[int] = field(default_factory=list)
    is_kept: bytearray = field(default_factory=bytearray)

    def begin(self, path: str) -> None:
        self.paths.append(path)
        self.starts.append(len(self.numbers))
        self.first_rows.append(len(self.is_kept))

    def add(self, numbers: np.ndarray, is_kept: np.ndarray) -> None:
        self.numbers.frombytes(numbers[is_kept].astype(np.int64).tobytes())
        self.is_kept += is_kept.tobytes()

    def add_one(self, number: int, is_kept: bool) -> bool:
        self.is_kept.append(bool(is_kept))
        if is_kept:
            self.numbers.append(number)
        return is_kept

    def __call__(self, sample: int) -> str:
        return f"{self.paths[bisect.bisect_right(self.starts, sample) - 1]}, {self.unit} {self.numbers[sample]}"

    def refusal(self, sample: int, column: str, cause: str) -> DataError:
        return DataError(f"{self(sample)}, column {brief(column)}: {cause}")


@dataclass(frozen=True)
class Column:
    values: np.ndarray  # of all rows, flat
    missing: np.ndarray  # for each of them
    words: list[str] | None = None  # for text: what the values index
    shape: tuple[int | None, ...] = ()  # of a row; only the first extent may vary
    ends: np.ndarray | None = None  # if it does: the sum of that extent up to each row's end
    classes: list[str] | None = None  # what integers stand for

    def with_words(self, others: Iterable[str]) -> "Column":
        """Those of rows that are not kept, which are classes all the same."""
        return self if self.words is None else replace(self, words=self.words + sorted(set(others) - set(self.words)))

    def refuse(self, bad: np.ndarray, name: str, where: Origins, explain: Callable[[int], str]) -> None:
        """Raise for the first value that is `bad`. `explain` is given its place in `values`."""
        if bad.any():
            first = int(bad.argmax())
            raise where.refusal(self.row_of(first), name, explain(first))

    def row_of(self, place: int) -> int:
        """Of a place in `values`."""
        row = place // int(np.prod([extent for extent in self.shape if extent is not None]))
        return row if self.ends is None else int(np.searchsorted(self.ends, row, side="right"))


@dataclass(frozen=True)
class Rows:
    samples: Listing
    columns: list[Column]  # one for each of the request's labels; none if there are no samples
    origins: Origins
    texts: list[TextBuilder]
    spellings: list[Spelling]  # of each file
    group_keys: np.ndarray | None  # unless they are the sizes of one of `texts`
    rewrite: str = ""  # how to make compressed pages quick to read


def finish_column(column: Column, wanted: Wanted, where: Origins) -> Column:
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


def as_weights(column: Column, name: str, where: Origins) -> np.ndarray:
    if column.shape or column.words is not None:
        raise where.refusal(0, name, "a weight must be one number. Choose another column.")
    weights = column.values.astype(np.float64)
    rule = "A weight must be a finite number, 0 or more."
    column.refuse(column.missing, name, where, lambda _: f"the weight is missing. {rule}")
    column.refuse(~np.isfinite(weights) | (weights < 0), name, where, lambda i: f"the weight is {weights[i]:g}. {rule}")
    return weights


def refuse_near_duplicates(column: Column, wanted: Wanted, where: Origins) -> None:
    """For files that people type. A slip such as "Cat" among "cat" would make a class, and move the others' labels."""
    if wanted.is_text or wanted.classes:
        return
    seen: dict[str, str] = {}
    for code, word in enumerate(map(composed, column.words or ())):
        if (earlier := seen.setdefault(without_slips(word), word)) != word:
            advice = "Spell them alike, or give 'text' in 'label_types' if they are different classes."
            advice += " A caption belongs in 'text_columns'." * (" " in word.strip())
            row = column.row_of(int(((column.values == code) & ~column.missing).argmax()))
            raise where.refusal(row, wanted.name, f"{brief(word)} is almost {brief(earlier)}. {advice}")


def _number_classes(column: Column, written: list[str], wanted: Wanted, where: Origins) -> Column:
    words = list(map(composed, written))
    classes = Classes(sorted(set(words)) if wanted.classes is None else wanted.classes)
    numbers = [-1 if label is None else label for label in map(classes.find, words)]
    # One more entry, for the missing values of a column without words.
    values = np.array([*numbers, 0], np.int32)[column.values]
    column.refuse((values < 0) & ~column.missing, wanted.name, where, lambda i: classes.lacks(words[column.values[i]]))
    return replace(column, values=np.where(column.missing, np.int32(0), values), words=None, classes=classes.names)


def _name_numbers(column: Column, classes: list[str], name: str, where: Origins) -> Column:
    values = column.values
    bad = ~np.isin(values, np.arange(len(classes))) & ~column.missing
    rule = f"'classes' names only the labels 0 to {len(classes) - 1}. Correct the label or the list."
    column.refuse(bad, name, where, lambda place: f"the label is {values[place]}, but {rule}")
    return replace(column, values=values if values.dtype.kind in "iu" else values.astype(np.int32), classes=classes)


def _convert(column: Column, dtype: np.dtype, name: str, where: Origins) -> Column:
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
