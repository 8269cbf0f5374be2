"""JSON Lines as a table: an object is a row, and a key a column. This module needs pyarrow."""

import bisect
import contextlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.formats.tables import texts as forms
from feedline_server.data.formats.tables.formats import table_text
from feedline_server.data.formats.tables.json_lines import JsonLines, Line, field_names, find_string
from feedline_server.data.formats.tables.parts import Part
from feedline_server.data.formats.tables.request import Request, Wanted
from feedline_server.data.formats.text import Text
from feedline_server.data.listing.filters import Values
from feedline_server.data.storage.roots import Roots

EXAMPLE = '{"file_name": "a.jpg", "text": "a cat"}'
_UNFIT = pa.ArrowException, OverflowError, UnicodeError


def json_parts(table: JsonLines, request: Request, roots: Roots, path: str) -> Iterator[Part]:
    text = table_text(roots, path, request, keeps=False)
    for lines in table.parts(text):
        yield _Lines(table, text, lines)


class _Lines(Part):
    unit = "line"

    def __init__(self, table: JsonLines, text: Text, lines: list[Line]) -> None:
        self._table, self._text, self._lines = table, text, lines
        self.path, self.numbers = text.path, np.array([line.number for line in lines], np.int64)
        self.spelling = forms.Spelling(forms.JSON, text.encoding, text.is_zipped)

    def has(self, name: str) -> bool:
        self._column(name)
        return self._table.has(name)

    def values(self, name: str) -> Values:
        return Values.of(self._column(name))

    def paths(self, name: str) -> Iterator[Any]:
        values = self._column(name)
        self._table.require([name])
        # As Hugging Face's library writes an image or a sound.
        return (value.get("path", value) if isinstance(value, dict) else value for value in values)

    def array(self, wanted: Wanted, rows: np.ndarray) -> Any:
        values = self._labels(wanted)
        # So that its type is the whole column's, whichever rows are kept.
        with contextlib.suppress(*_UNFIT):
            return _as_array(values).take(rows)
        values = [values[row] for row in rows.tolist()]
        with contextlib.suppress(*_UNFIT):
            return _as_array(values)
        first = bisect.bisect_left(range(len(values)), True, key=lambda last: not _fits(values[: last + 1]))
        value, name = values[first], wanted.name
        if isinstance(inner := value[0] if isinstance(value, list) and value else value, dict):
            cause = f"has parts. Choose from {', '.join(map(brief, field_names({name: inner})))}"
        elif not _fits([value]):
            cause = "is neither a number of 64 bits, nor Unicode text, nor a list of one kind. Correct it"
        else:
            earlier = next(place for place, one in enumerate(values) if place == first or not _fits([one, value]))
            cause = (
                f"is unlike {brief(values[earlier])} at line {self.numbers[rows[earlier]]}. "
                "Write them alike, or give 'text' in 'label_types' if the values are classes"
            )
        raise DataError(f"{self.where(rows[first])}, column {brief(name)}: {brief(value)} {cause}.")

    def words(self, wanted: Wanted, rows: np.ndarray) -> list[str]:
        values = self._labels(wanted)
        items = (
            item for row in rows.tolist() for item in (values[row] if type(values[row]) is list else [values[row]])
        )
        return [word for word in {item for item in items if isinstance(item, str)} if word.isascii() or _fits([word])]

    def add_texts(self, texts: forms.TextBuilder, rows: np.ndarray) -> None:
        values = self._column(texts.name)
        for row in rows.tolist():
            if not isinstance(value := values[row], str):
                # Python writes a gap of pandas as NaN.
                if value is not None and value == value:
                    advice = forms.ONE_A_ROW if isinstance(value, list) else "Write it in quotes, or choose another"
                    raise self._not_text(row, texts.name, value, f"is not text. {advice}")
                value = ""
            try:
                text = value.encode()
            except UnicodeEncodeError as error:
                cause = f"has half a character, {ascii(value[error.start])[1:-1]}. Remove or complete that"
                raise self._not_text(row, texts.name, value, cause) from None
            if len(text) <= forms.SHORT_BYTES:
                texts.add_short(text)
            else:
                line = self._lines[row]
                texts.add_spelled(text, self._text, line.offset, line.written, *find_string(line.written, value))

    def _not_text(self, row: int, name: str, value: Any, cause: str) -> DataError:
        return DataError(f"{self.where(row)}, column {brief(name)}: {brief(value)} {cause}.")

    def _column(self, name: str) -> list[Any]:
        return self._table.column(self._lines, name)

    def _labels(self, wanted: Wanted) -> list[Any]:
        values = self._column(wanted.name)
        return [json.dumps(one) if isinstance(one, int) else one for one in values] if wanted.is_text else values


def of_one_type(arrays: list[Any]) -> list[Any]:
    """Parts of a column differ if one has only integers, nulls or empty lists. Other differences stay."""
    for some in (arrays, [array for array in arrays if len(array)]):
        with contextlib.suppress(pa.ArrowException):
            schemas = [pa.schema([("column", array.type)]) for array in some]
            kind = _without_nulls(pa.unify_schemas(schemas, promote_options="permissive").types[0])
            return [array.cast(kind) for array in some]
    return arrays


def _without_nulls(kind: Any) -> Any:
    if pa.types.is_list(kind):
        return pa.list_(_without_nulls(kind.value_type))
    return pa.int64() if pa.types.is_null(kind) else kind


def _as_array(values: list[Any]) -> Any:
    array = pa.array(values)
    if "struct" in str(array.type):
        raise pa.ArrowInvalid("an object is no label")
    return array


def _fits(values: list[Any]) -> bool:
    try:
        _as_array(values)
    except _UNFIT:
        return False
    return True
