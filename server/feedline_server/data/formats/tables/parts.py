"""Some rows of a table whose values have types, whatever its format. This module needs pyarrow."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.formats.tables.arrow_columns import BYTES, TEXT, leaves, words_in
from feedline_server.data.formats.tables.finder import Finder
from feedline_server.data.formats.tables.request import Wanted, find_column, matches, position
from feedline_server.data.formats.tables.texts import ONE_A_ROW, SHORT_BYTES, Spelling, TextBuilder
from feedline_server.data.listing.filters import Values


class Part:
    """Rows that follow each other in one file. Columns are given by the pipeline's names, and rows from 0."""

    path: str
    unit = "row"
    numbers: np.ndarray  # by which messages name the rows
    spelling = Spelling()

    def where(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.numbers[row]}"

    def has(self, name: str) -> bool:
        raise NotImplementedError

    def values(self, name: str) -> Values:
        """Of all rows, for a filter."""
        raise NotImplementedError

    def paths(self, name: str) -> Iterator[Any]:
        """Of all rows, sound or not."""
        raise NotImplementedError

    def array(self, wanted: Wanted, rows: np.ndarray) -> Any:
        """Of one leaf. Other rows need not be sound."""
        raise NotImplementedError

    def words(self, wanted: Wanted, rows: np.ndarray) -> list[str]:
        """The classes that these rows would make, of which any may be unsound."""
        raise NotImplementedError

    def add_texts(self, texts: TextBuilder, rows: np.ndarray) -> None:
        raise NotImplementedError

    def class_names(self, name: str) -> list[str] | None:
        """Those that Hugging Face's library noted for a column of integers."""
        return None


class ArrowPart(Part):
    """Of a file with an Arrow schema."""

    def __init__(self, path: str, schema: Any, numbers: np.ndarray) -> None:
        self.path, self.numbers, self._schema = path, numbers, schema
        self._fields = [list(leaves(field.name, field.type)) for field in schema]
        self.names = [name for field in self._fields for name in field]

    def read(self, leaf: int) -> Any:
        """Of a part that has rows."""
        raise NotImplementedError

    def is_bytes(self, leaf: int) -> bool:
        raise NotImplementedError

    def stretches(self, leaf: int) -> Iterator[tuple[Finder, Any]]:
        """The column in short arrays, each with what finds its values in the file."""
        raise NotImplementedError

    def find(self, name: str, inside: str | None = None) -> int:
        """The number of a leaf. If `name` is a struct, that of its field `inside`."""
        if position(name) is not None or matches(name, self._schema.names):
            field = find_column(name, self._schema.names, self.path)
            own, first = self._fields[field], sum(map(len, self._fields[:field]))
            if (inner := f"{self._schema.names[field]}.{inside}") in own:
                return first + own.index(inner)
            if len(own) == 1:
                return first
            raise DataError(
                f"{self.path}: the column {brief(name)} has parts. Choose from {', '.join(map(brief, own))}."
            )
        return find_column(name, self.names, self.path)

    def holds_bytes(self, name: str) -> bool:
        """Rather than paths. Hugging Face's struct has room for both, and no bytes at all mean paths."""
        try:
            leaf = self.find(name, "bytes")
        except DataError:
            return False
        if not (self.is_bytes(leaf) and self.names[leaf].removesuffix("bytes") + "path" in self.names):
            return self.is_bytes(leaf)
        return not len(self.numbers) or any(values.null_count < len(values) for _, values in self.stretches(leaf))

    def located(self, leaf: int, rows: np.ndarray) -> Iterator[tuple[int, bytes | None, Finder]]:
        """Each of these rows of a column of bytes or text, with its value and what finds that."""
        start = 0
        for finder, values in self.stretches(leaf):
            if values.type not in (BYTES, TEXT, pa.null()):
                advice = ONE_A_ROW if "string" in str(values.type) else "Give it in 'label_columns', or choose another"
                raise DataError(
                    f"{self.path}: the column {brief(self.names[leaf])} holds {values.type}, not text. {advice}."
                )
            some = rows[slice(*np.searchsorted(rows, [start, start + len(values)]))]
            chosen = values if len(some) == len(values) else values.take(some - start)
            yield from zip(some.tolist(), chosen.cast(BYTES).to_pylist(), itertools.repeat(finder))
            start += len(values)

    def has(self, name: str) -> bool:
        return bool(matches(name, self.names))

    def values(self, name: str) -> Values:
        leaf = self.find(name)
        return Values.from_arrow(self.read(leaf)) if len(self.numbers) else Values.of([])

    def paths(self, name: str) -> Iterator[Any]:
        leaf = self.find(name, "path")
        if not len(self.numbers):
            return
        if (paths := self.read(leaf)).type not in (TEXT, pa.null()):
            raise DataError(
                f"{self.path}: the column {brief(name)} holds {paths.type}, not paths. Change 'data_column'."
            )
        for start in range(0, len(paths), 4096):
            yield from paths[start : start + 4096].to_pylist()

    def array(self, wanted: Wanted, rows: np.ndarray) -> Any:
        leaf = self.find(wanted.name)
        return self.read(leaf).take(rows) if len(self.numbers) else pa.nulls(0)

    def words(self, wanted: Wanted, rows: np.ndarray) -> list[str]:
        return words_in(self.array(wanted, rows), wanted)

    def add_texts(self, texts: TextBuilder, rows: np.ndarray) -> None:
        if self.is_bytes(leaf := self.find(texts.name)):
            raise DataError(
                f"{self.path}: the column {brief(texts.name)} holds bytes, not text. Give it as 'data_column'."
            )
        for _, text, finder in self.located(leaf, rows):
            if text is None or len(text) <= SHORT_BYTES:
                texts.add_short(text or b"")
            elif place := finder.find(text):
                texts.add_stored(text, place)
            else:
                texts.add_unplaced(text, f"in {self.path}, {finder.failure}")

    def class_names(self, name: str) -> list[str] | None:
        try:
            notes = json.loads(self._schema.metadata[b"huggingface"])
            return [str(one) for one in notes["info"]["features"][self.names[self.find(name)]]["names"]]
        except (KeyError, TypeError, ValueError):
            return None


@contextlib.contextmanager
def read_as(kind: str, path: str) -> Iterator[None]:
    """Turns what pyarrow and the storage raise into a message."""
    try:
        yield
    except (OSError, pa.ArrowException, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise DataError(f"cannot read the table {path}: {error.strerror}.") from None
        raise DataError(
            f"{path} cannot be read as {kind}: {str(error).strip().rstrip('.')}. Copy or write it again."
        ) from None
