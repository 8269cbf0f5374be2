"""Reads the samples and labels of Parquet tables. This module needs pyarrow."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.formats.tables.arrow_columns import TEXT, to_column
from feedline_server.data.formats.tables.columns import Column, Origins, Rows
from feedline_server.data.formats.tables.embedded import EmbeddedBuilder
from feedline_server.data.formats.tables.parquet_file import ParquetFile, open_parquet
from feedline_server.data.formats.tables.request import Request, Wanted
from feedline_server.data.listing.hidden import HiddenEntries
from feedline_server.data.listing.listing import Listing, ListingBuilder, Progress
from feedline_server.data.listing.named_files import Entry, list_named
from feedline_server.data.storage.roots import Roots


def read_parquet(roots: Roots, paths: Sequence[str], files: Listing, request: Request, progress: Progress) -> Rows:
    labels = _Labels(request)
    with open_parquet(roots, paths[0]) as first:
        holds_bytes = request.data and first.is_bytes(first.find(request.data, "bytes"))
    if not request.data:
        for path in paths:
            with open_parquet(roots, path) as table:
                labels.add(table, np.arange(table.metadata.num_rows))
                progress(table.metadata.num_rows)
        samples = replace(ListingBuilder().finish(), sizes=np.zeros(len(labels.origins.numbers), np.int64))
    elif holds_bytes:
        builder = EmbeddedBuilder(roots, request.data, progress)
        for path in paths:
            with open_parquet(roots, path) as table:
                labels.add(table, np.arange(table.metadata.num_rows))
                builder.add(table)
        samples = builder.finish(files)
    else:
        warnings: list[str] = []
        samples = list_named(roots, request.folder, _entries(roots, paths, request.data, labels, warnings), progress)
        samples = replace(samples, warnings=samples.warnings + warnings)
    return Rows(samples, labels.finish() if len(samples) else [], labels.origins)


class _Labels:
    def __init__(self, request: Request) -> None:
        self.origins = Origins("row")
        self._wanted = request.labels
        self._parts: list[list[Any]] = [[] for _ in request.labels]
        self._noted: dict[int, list[str] | None] = {}

    def add(self, table: ParquetFile, rows: np.ndarray) -> None:
        self.origins.begin(table.path)
        self.origins.numbers.frombytes(rows.astype(np.int64).tobytes())
        for number, wanted in enumerate(self._wanted):
            leaf = table.find(wanted.name)
            if not len(rows):
                continue
            self._parts[number].append(table.read(leaf).take(rows))
            if self._noted.setdefault(number, names := table.class_names(leaf)) != names:
                raise DataError(
                    f"{table.path}: the class names of {brief(wanted.name)} differ from those in "
                    f"{self.origins.paths[0]}, so their labels do not agree. Write all files with one list."
                )

    def finish(self) -> list[Column]:
        return [self._column(number, wanted) for number, wanted in enumerate(self._wanted)]

    def _column(self, number: int, wanted: Wanted) -> Column:
        names = self._noted[number]
        if names is None or wanted.classes is None:
            return replace(to_column(self._parts[number], wanted, self.origins), classes=names)
        # The numbers already stand for names, which the pipeline wants in its own order.
        column = to_column(self._parts[number], Wanted(wanted.name, fill=wanted.fill), self.origins)
        missing = column.missing | ~np.isin(column.values, np.arange(len(names)))
        return replace(column, values=np.where(missing, 0, column.values).astype(int), missing=missing, words=names)


def _entries(roots: Roots, paths: Sequence[str], column: str, labels: _Labels, warnings: list[str]) -> Iterator[Entry]:
    for path in paths:
        with open_parquet(roots, path) as table:
            hidden = HiddenEntries(_paths(table, column))
            kept = np.zeros(table.metadata.num_rows, bool)
            for row, name in enumerate(_paths(table, column)):
                if not hidden.leaves_out(name):
                    kept[row] = True
                    yield f"{path}, row {row}", name, None
            labels.add(table, np.flatnonzero(kept))
            warnings += hidden.warnings(path)


def _paths(table: ParquetFile, column: str) -> Iterator[str]:
    leaf = table.find(column, "bytes")
    if not table.metadata.num_rows:
        return
    if (paths := table.read(leaf)).type != TEXT:
        raise DataError(
            f"{table.path}: the column {brief(column)} holds {paths.type}, not paths. Change 'data_column'."
        )
    for start in range(0, len(paths), 4096):
        for row, name in enumerate(paths[start : start + 4096].to_pylist(), start):
            if not name or "\0" in name:
                what = f"{brief(name)} is not a path" if name else "the path is missing"
                raise DataError(f"{table.path}, row {row}, column {brief(column)}: {what}. Correct or remove the row.")
            yield name
