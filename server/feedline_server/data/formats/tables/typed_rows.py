"""Reads the samples, labels and texts of tables in Parquet, Arrow and JSON Lines. This module needs pyarrow."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.formats.tables import arrow_file, formats, parquet_file
from feedline_server.data.formats.tables.arrow_columns import group_keys, to_column
from feedline_server.data.formats.tables.columns import Column, Origins, Rows, refuse_near_duplicates
from feedline_server.data.formats.tables.embedded import EmbeddedBuilder
from feedline_server.data.formats.tables.json_file import EXAMPLE, json_parts, of_one_type
from feedline_server.data.formats.tables.json_lines import JsonLines
from feedline_server.data.formats.tables.parts import ArrowPart, Part, read_as
from feedline_server.data.formats.tables.request import Request, Wanted
from feedline_server.data.formats.tables.texts import Spelling, TextBuilder
from feedline_server.data.listing.hidden import HiddenEntries
from feedline_server.data.listing.listing import Listing, ListingBuilder, Progress
from feedline_server.data.listing.named_files import Entry, list_named
from feedline_server.data.storage.roots import Roots

# A zero, or half a character that stands for no byte.
_NOT_IN_PATHS = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")


def read_typed(
    roots: Roots, kind: str, paths: Sequence[str], files: Listing, request: Request, progress: Progress
) -> Rows:
    table = _Table(roots, kind, paths, request)
    rewrite = arrow_file.REWRITE if kind == formats.ARROW else parquet_file.REWRITE
    if not request.data:
        table.read(lambda _, rows: progress(len(rows)))
        samples = replace(ListingBuilder().finish(), sizes=np.zeros(len(table.origins.numbers), np.int64))
    elif table.holds_bytes(request.data):
        builder = EmbeddedBuilder(request.data, progress)
        table.read(builder.add)
        samples = builder.finish(files, table.origins.starts, rewrite)
    else:
        samples = list_named(roots, request.folder, table.entries(request.data), progress)
    return table.finish(samples, rewrite)


class _Table:
    def __init__(self, roots: Roots, kind: str, paths: Sequence[str], request: Request) -> None:
        self._roots, self._paths, self._request = roots, paths, request
        self._kind = kind.partition(" ")[2]
        self._json = JsonLines(EXAMPLE) if kind == formats.JSON_LINES else None
        binary_parts = parquet_file.parquet_parts if kind == formats.PARQUET else arrow_file.arrow_parts
        self._parts_of: Callable[[Roots, str], Any] = (
            functools.partial(json_parts, self._json, request) if self._json else binary_parts
        )
        self.origins = Origins("line" if self._json else "row")
        self._labels = [_Labels(wanted) for wanted in request.labels]
        self._texts = [TextBuilder(name) for name in request.texts]
        self._keys: list[np.ndarray] = []
        self._has_keys = self._has_offsets = False
        self._spellings: dict[int, Spelling] = {}
        self._warnings: list[str] = []

    def holds_bytes(self, column: str) -> bool:
        if self._json:
            return False
        with self._opened(self._paths[0]) as parts:
            first = next(parts)
            return isinstance(first, ArrowPart) and first.holds_bytes(column)

    def read(self, then: Callable[[Any, np.ndarray], None]) -> None:
        """`then` is given each part, and the rows of it that are kept."""
        for path in self._paths:
            self.origins.begin(path)
            with self._opened(path) as parts:
                for part in parts:
                    then(part, self._add(part, np.arange(len(part.numbers))))

    def entries(self, column: str) -> Iterator[Entry]:
        for path in self._paths:
            self.origins.begin(path)
            hidden = HiddenEntries(self._all_paths(path, column))
            with self._opened(path) as parts:
                for part in parts:
                    is_hidden = (isinstance(name, str) and hidden.leaves_out(name) for name in part.paths(column))
                    is_kept = np.zeros(len(part.numbers), bool)
                    is_kept[self._add(part, np.flatnonzero(~np.fromiter(is_hidden, bool)))] = True
                    for row, name in enumerate(part.paths(column)):
                        if is_kept[row]:
                            yield part.where(row), _sound_path(name, part, row, column), None
            self._warnings += hidden.warnings(path)

    def finish(self, samples: Listing, rewrite: str) -> Rows:
        if self._json:
            self._json.require(self._request.names)
            self._warnings += self._json.warnings(dict.fromkeys(self._request.names))
        if self._has_offsets:
            self._warnings.append(
                "the manifest's entries have an 'offset', but a table gives each one's whole file. "
                "Use readers.nemo_asr, which cuts out the part that goes with the text"
            )
        columns = [labels.finish(self.origins, bool(self._json)) for labels in self._labels if len(samples)]
        keys = np.concatenate(self._keys) if self._has_keys else None
        samples = replace(samples, warnings=samples.warnings + self._warnings)
        return Rows(samples, columns, self.origins, self._texts, list(self._spellings.values()), keys, rewrite)

    @contextlib.contextmanager
    def _opened(self, path: str) -> Iterator[Iterator[Part]]:
        with read_as(self._kind, path), contextlib.closing(self._parts_of(self._roots, path)) as parts:
            yield parts

    def _all_paths(self, path: str, column: str) -> Iterator[str]:
        with self._opened(path) as parts:
            yield from (name for part in parts for name in part.paths(column) if name and isinstance(name, str))

    def _add(self, part: Part, rows: np.ndarray) -> np.ndarray:
        """Those of the rows that the filters keep."""
        filters, group = self._request.filters, self._request.group
        passes = filters.keep(part.values, part.where)[rows] if filters else np.ones(len(rows), bool)
        kept = rows[passes]
        self.origins.add(part.numbers[rows], passes)
        self._spellings[len(self.origins.paths)] = part.spelling
        for labels in self._labels:
            labels.add(part, kept, rows[~passes], self.origins.paths[0])
        for texts in self._texts:
            part.add_texts(texts, kept)
        if self._json and self._request.data == "audio_filepath" and "offset" not in self._request.names:
            self._has_offsets |= any(part.values("offset").data[kept])
        if group and group not in self._request.texts:
            if has_keys := group in self._request.names or part.has(group):
                self._has_keys = True
            keys = part.array(Wanted(group), kept) if has_keys else None
            self._keys.append(np.full(len(kept), np.nan) if keys is None else group_keys(keys, group, part.path))
        return kept


class _Labels:
    """One column."""

    def __init__(self, wanted: Wanted) -> None:
        self._wanted = wanted
        self._arrays: list[Any] = []
        self._noted: list[list[str] | None] = []
        self._other_words: set[str] = set()

    def add(self, part: Part, kept: np.ndarray, others: np.ndarray, first_path: str) -> None:
        array = part.array(self._wanted, kept)
        if not len(part.numbers):
            return
        self._arrays.append(array)
        if len(others):
            self._other_words.update(part.words(self._wanted, others))
        self._noted = self._noted or [part.class_names(self._wanted.name)]
        if self._noted != [part.class_names(self._wanted.name)]:
            raise DataError(
                f"{part.path}: the class names of {brief(self._wanted.name)} differ from those in "
                f"{first_path}, so their labels do not agree. Write all files with one list."
            )

    def finish(self, origins: Origins, is_json: bool) -> Column:
        wanted, (names,) = self._wanted, self._noted
        arrays = [array for array in (of_one_type(self._arrays) if is_json else self._arrays) if len(array)]
        if names is None or wanted.classes is None:
            column = to_column(arrays, wanted, origins)
            if is_json:
                refuse_near_duplicates(column, wanted, origins)
            return replace(column, classes=names).with_words(self._other_words)
        # The numbers already stand for names, which the pipeline wants in its own order.
        column = to_column(arrays, Wanted(wanted.name, fill=wanted.fill), origins)
        missing = column.missing | ~np.isin(column.values, np.arange(len(names)))
        return replace(column, values=np.where(missing, 0, column.values).astype(int), missing=missing, words=names)


def _sound_path(name: Any, part: Part, row: int, column: str) -> str:
    if not name or not isinstance(name, str) or _NOT_IN_PATHS.search(name):
        what = "the path is missing" if name in (None, "") else f"{brief(name)} is not a path"
        raise DataError(f"{part.where(row)}, column {brief(column)}: {what}. Correct or remove the row.")
    return name
