"""Turns the cells of one column of a text table into numbers or classes, guessing only what cannot be misread."""

import contextlib
import math
import re
import unicodedata
from array import array
from decimal import Decimal

import numpy as np

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.formats.tables.columns import Column, Origins, refuse_near_duplicates
from feedline_server.data.formats.tables.request import Wanted

_INTEGER = re.compile(r"[+-]?(0|[1-9][0-9]{0,18})")
_FRACTION = re.compile(r"-?[0-9]{1,30}\.[0-9]+")
_NUMBER = re.compile(r"[+-]?(([0-9]++\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]{1,4})?|inf|infinity)", re.IGNORECASE)
_PADDED = re.compile(r"[+-]?0[0-9]+")
_THOUSAND = re.compile(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}")
# Digits in threes, by the decimal mark.
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9][0-9]{0,2}([, '\u2019][0-9]{3})+(\.[0-9]*)?"),
    ",": re.compile(r"[+-]?[1-9][0-9]{0,2}([. '\u2019][0-9]{3})+(,[0-9]*)?"),
}
# What a person would read as a number or as several, so that it must not quietly become a class.
_NUMBER_LIKE = re.compile(r"[-+(\[$€£\u2212]*[.,]?\d[\d\s.,'\u2019]*([eE][+-]?\d+)?[-%)\]$€£]*")
# Among numbers these mean "no value". Among words they are classes.
_GAPS = {"na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "\\n"}
_TRUTHS = {"false": 0, "true": 1}
_A_NUMBER, _EMPTY = -1, -2
_AS_TEXT = "give 'text' in 'label_types' if the values are classes"


class Cells:
    """Keeps 12 bytes a row, and each different word once."""

    def __init__(self, wanted: Wanted, decimal: str | None, where: Origins, otherwise: str = _AS_TEXT) -> None:
        """`otherwise` is the way out for a cell that is no number, besides correcting it."""
        self._wanted, self._decimal, self._where, self._otherwise = wanted, decimal, where, otherwise
        self._is_text = wanted.is_text
        self._takes_nan = wanted.type.startswith("float")
        self._codes = array("i")  # into `_words`, or _A_NUMBER or _EMPTY
        self._words: dict[str, int] = {}
        self._numbers: array = array("d" if self._takes_nan else "q")
        self._doubt: tuple[int, str] | None = None  # the first row like "1.500"
        self._point_is_decimal = decimal is not None
        self._plain_fractions = False  # whether "1.5" can go the short way
        self._has_integers = False

    def add(self, cell: str) -> None:
        if cell in self._words or not cell or self._is_text or (number := self._parse(cell)) is None:
            self._numbers.append(0)
            self._codes.append(self._words.setdefault(cell, len(self._words)) if cell else _EMPTY)
            return
        if isinstance(number, float) and self._numbers.typecode == "q":
            self._turn_to_floats()
        elif isinstance(number, int) and self._numbers.typecode == "d" and not self._takes_nan:
            self._require_exact(len(self._codes), number)
        try:
            self._numbers.append(number)
        except OverflowError:
            raise self._refusal(
                len(self._codes), f"{cell} does not fit in 64 bits. Correct it, or {self._otherwise}."
            ) from None
        self._codes.append(_A_NUMBER)

    def finish(self, commas_divide: bool) -> Column:
        """`commas_divide` tells that the table was saved where a comma is not the decimal mark."""
        codes, words = np.asarray(self._codes), list(self._words)
        is_number, is_truth = codes == _A_NUMBER, [word.lower() in _TRUTHS for word in words]
        classes = set(self._wanted.classes or ())
        is_gap = [word.lower() in _GAPS and word not in classes for word in words]
        is_free = self._wanted.type == "auto" or bool(classes)
        truths = any(is_truth) and not classes
        stray = [not gap and not (truths and truth) for gap, truth in zip(is_gap, is_truth, strict=True)]
        if self._is_text or (is_free and any(stray) and not is_number.any()):
            column = Column(np.maximum(codes, 0), codes == _EMPTY, words)
            refuse_near_duplicates(column, self._wanted, self._where)
            return column
        if any(stray):
            raise self._mixture(codes, stray.index(True), is_number)
        if self._doubt and not self._point_is_decimal and (self._has_integers or not commas_divide):
            row, cell = self._doubt
            advice = (
                f"Give decimal='.' if it means {float(cell):g}, or decimal=',' if it means {cell.replace('.', '')}."
            )
            raise self._refusal(row, f"{brief(cell)} can be read in two ways. {advice}")
        missing = (codes == _EMPTY) | np.isin(codes, np.flatnonzero(is_gap))
        values = np.asarray(self._numbers)
        if self._wanted.type == "auto" and missing.any() and not float(self._wanted.fill or 0).is_integer():
            self._turn_to_floats()
            values, truths = np.asarray(self._numbers), False
        elif self._wanted.type == "auto" and values.dtype.kind == "f" and _are_whole(values):
            values = values.astype(np.int64)  # one program saves 3 as 3.0, and another 3.0 as 3
        values[np.isin(codes, [code for code, word in enumerate(words) if _TRUTHS.get(word.lower())])] = 1
        fits_bool = truths and not is_number.any() and (not missing.any() or self._wanted.fill in (0, 1))
        return Column(values.astype(bool) if fits_bool else values, missing)

    def _parse(self, cell: str) -> int | float | None:
        """None for a word."""
        if _INTEGER.fullmatch(cell):
            self._has_integers = True
            return int(cell)
        if self._plain_fractions and _FRACTION.fullmatch(cell):
            return float(cell)
        text, row = unicodedata.normalize("NFKC", cell).replace("\u2212", "-"), len(self._codes)
        if self._decimal and (grouped := _GROUPED[self._decimal].fullmatch(text)):
            text = text.replace(grouped[1][0], "")
        if self._decimal == ",":
            text = text.translate({ord(","): ".", ord("."): ","})
        if not _NUMBER.fullmatch(text):
            if _NUMBER_LIKE.fullmatch(cell):
                advice = f"Write it as in -1234.5, say which mark is the 'decimal' ('.' or ','), or {self._otherwise}."
                raise self._refusal(row, f"{brief(cell)} is not a plain number. {advice}")
            return math.nan if self._takes_nan and text.lower() in ("nan", "-nan") else None
        if self._wanted.type == "auto" and _PADDED.fullmatch(text):
            advice = f"Give 'int64' in 'label_types' if it is a number, or {self._otherwise}."
            raise self._refusal(row, f"{brief(cell)} starts with a zero. {advice}")
        if _THOUSAND.fullmatch(text):
            self._doubt = self._doubt or (row, text)
        elif "." in text:
            self._point_is_decimal = True
            self._plain_fractions = self._decimal != "," and "int" not in self._wanted.type
        with contextlib.suppress(ValueError):
            return int(text)
        if math.isinf(number := float(text)) and "inf" not in text.lower():
            raise self._refusal(row, f"{brief(cell)} is too large for float64. Correct it, or {self._otherwise}.")
        if "int" in self._wanted.type and number.is_integer() and (exact := Decimal(text)) == int(exact):
            return int(exact)  # a float would round it beyond 53 bits
        return number

    def _turn_to_floats(self) -> None:
        if self._numbers.typecode == "q":
            for row in np.flatnonzero(np.abs(np.array(self._numbers, np.float64)) >= 2**53).tolist():
                self._require_exact(row, self._numbers[row])
            self._numbers = array("d", self._numbers)

    def _require_exact(self, row: int, number: int) -> None:
        if abs(number) > 2**1000 or float(number) != number:
            advice = "Give 'float64' in 'label_types' to allow that."
            raise self._refusal(row, f"the column holds floats, which would round {number}. {advice}")

    def _mixture(self, codes: np.ndarray, code: int, is_number: np.ndarray) -> DataError:
        row, word = int((codes == code).argmax()), list(self._words)[code]
        unlike = f", unlike the value at {self._where(int(is_number.argmax()))}" if is_number.any() else ""
        heading = " If this line is a heading, pass over it with 'skip_lines', or name its columns." * (row == 0)
        return self._refusal(row, f"{brief(word)} is not a number{unlike}. Correct it, or {self._otherwise}.{heading}")

    def _refusal(self, row: int, cause: str) -> DataError:
        return self._where.refusal(row, self._wanted.name, cause)


def _are_whole(values: np.ndarray) -> bool:
    return bool(((values == np.trunc(values)) & (np.abs(values) < 2**53)).all())
