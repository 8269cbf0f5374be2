"""Reads the samples, labels and texts of CSV tables."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from feedline._core.filters import TEXT
from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.formats.tables.columns import Column, Origins, Rows
from feedline_server.data.formats.tables.csv.cells import Cells
from feedline_server.data.formats.tables.csv.delimited import DelimitedFile
from feedline_server.data.formats.tables.csv.quoting import Row
from feedline_server.data.formats.tables.csv.text_cells import TextCells
from feedline_server.data.formats.tables.request import Request, Wanted
from feedline_server.data.formats.tables.texts import CSV, Spelling, TextBuilder
from feedline_server.data.listing.filters import Filters, Values
from feedline_server.data.listing.hidden import HiddenEntries
from feedline_server.data.listing.listing import ListingBuilder, Progress
from feedline_server.data.listing.named_files import Entry, list_named
from feedline_server.data.storage.roots import Roots

# So many cells show that a column is one of words.
_FIRST_CELLS = 100


def read_csv(roots: Roots, paths: Sequence[str], request: Request, progress: Progress) -> Rows:
    table = _Table(roots, paths, request)
    if request.data:
        samples = list_named(roots, request.folder, table.entries(), progress)
    else:
        builder = ListingBuilder(progress)
        for _ in table.entries():
            builder.add(None, None, 0)
        samples = builder.finish()
    samples = replace(samples, warnings=samples.warnings + table.warnings)
    columns, keys = (table.labels(), table.group_keys()) if len(samples) else ([], None)
    return Rows(samples, columns, table.origins, table.texts, table.spellings, keys)


class _Table:
    """With filters it is read twice, since only a whole column shows its type."""

    def __init__(self, roots: Roots, paths: Sequence[str], request: Request) -> None:
        self._roots, self._paths, self._request = roots, paths, request
        self.origins, self._all_origins = Origins("line"), Origins("line")
        self.texts = [TextBuilder(name) for name in request.texts]
        self.spellings: list[Spelling] = []
        self.warnings: list[str] = []
        self._delimiters: set[str] = set()
        self._labels = [Cells(wanted, request.decimal, self.origins) for wanted in request.labels]
        self._all_labels: list[list[str]] = [[] for _ in request.labels]
        self._keys: list[str] = []
        self._shared = functools.lru_cache(1 << 16)(str)  # so that equal cells are mostly one object
        self._passes = self._filter(request.filters) if request.filters else None

    def entries(self) -> Iterator[Entry]:
        request, origins = self._request, self.origins
        passes = itertools.repeat(True) if self._passes is None else iter(self._passes)
        for table, rows in self._files(origins, self.warnings):
            self.spellings.append(Spelling(CSV, table.text.encoding, table.text.is_zipped))
            labels = [(cells, table.place(one.name)) for cells, one in zip(self._labels, request.labels, strict=True)]
            data, texts = table.place(request.data) if request.data else None, TextCells(table, self.texts)
            group = request.group
            key = table.place(group) if group and group not in request.texts and table.has(group) else None
            for row in rows:
                if not origins.add_one(row.line, next(passes, False)):
                    continue
                where, name = table.text.where(row.line), "" if data is None else row.cells[data]
                if data is not None and not name:
                    raise DataError(
                        f"{where}, column {brief(request.data)}: the path is missing. Add it or remove the row."
                    )
                for cells, place in labels:
                    cells.add(row.cells[place])
                if self.texts:
                    texts.add(row)
                if key is not None:
                    self._keys += [""] * (len(origins.numbers) - 1 - len(self._keys))
                    self._keys.append(self._shared(row.cells[key]))
                yield where, name, None

    def labels(self) -> list[Column]:
        return [self._label(*three) for three in zip(self._request.labels, self._labels, self._all_labels, strict=True)]

    def group_keys(self) -> np.ndarray | None:
        if not (self._keys and self._request.group):
            return None
        cells = self._keys + [""] * (len(self.origins.numbers) - len(self._keys))
        first = list(itertools.islice(filter(None, cells), _FIRST_CELLS))
        if 2 * sum(sum(map(str.isalpha, cell)) > cell.lower().count("e") for cell in first) > len(first):
            return np.array([len(cell.encode()) for cell in cells], np.float64)
        column = self._parse(Wanted(self._request.group, "float64"), cells, self.origins, "group by another column")
        return np.where(column.missing, np.nan, column.values)

    def _files(self, origins: Origins, warnings: list[str]) -> Iterator[tuple[DelimitedFile, Iterator[Row]]]:
        """Each with its rows that are not hidden."""
        for path in self._paths:
            table = DelimitedFile(self._roots, path, self._request)
            hidden = HiddenEntries(cells[0] for _, cells in table if cells[0])
            self._delimiters.add(table.delimiter)
            origins.begin(path)
            yield table, _not_hidden(table, self._request.data, hidden)
            warnings += table.warnings() + hidden.warnings(path)

    def _filter(self, filters: Filters) -> np.ndarray:
        compared: dict[str, list[str]] = {name: [] for name in filters.columns}
        columns = [*compared.items(), *zip((one.name for one in self._request.labels), self._all_labels, strict=True)]
        for table, rows in self._files(self._all_origins, []):
            places = [(cells, table.place(name)) for name, cells in columns]
            for row in rows:
                self._all_origins.numbers.append(row.line)
                for cells, place in places:
                    cells.append(self._shared(row.cells[place]))
        return filters.keep(lambda name: self._values(name, compared[name], filters.columns[name]), self._all_origins)

    def _values(self, name: str, cells: list[str], compared_with: str | None) -> Values:
        """Numbers or booleans if the column plainly has those, and otherwise what the filter takes it for."""
        origins, otherwise = self._all_origins, "compare the column with text"
        with contextlib.suppress(DataError):
            if self._parse(Wanted(name), cells[:_FIRST_CELLS], origins, otherwise).words is None:
                column = self._parse(Wanted(name), cells, origins, otherwise)
                if column.words is None and (compared_with != TEXT or not column.missing.all()):
                    return Values(column.values, column.missing)
        if compared_with in (TEXT, None):
            return Values.of([cell or None for cell in cells])
        column = self._parse(Wanted(name, "float64"), cells, origins, otherwise)
        return Values(column.values, column.missing | np.isnan(column.values))

    def _label(self, wanted: Wanted, kept: Cells, all_cells: list[str]) -> Column:
        """With the type and the classes of the whole column, even if rows that are not kept are unsound."""
        if self._passes is not None:
            with contextlib.suppress(DataError):
                whole = self._parse(wanted, all_cells, self._all_origins, "")
                return replace(whole, values=whole.values[self._passes], missing=whole.missing[self._passes])
        return kept.finish(self._delimiters == {","}).with_words(filter(None, all_cells))

    def _parse(self, wanted: Wanted, written: list[str], origins: Origins, otherwise: str) -> Column:
        cells = Cells(wanted, self._request.decimal, origins, otherwise)
        for cell in written:
            cells.add(cell)
        return cells.finish(self._delimiters == {","})


def _not_hidden(table: DelimitedFile, column: str | None, hidden: HiddenEntries) -> Iterator[Row]:
    if not column:
        return table.rows()
    place = table.place(column)
    return (row for row in table.rows() if not hidden.leaves_out(row.cells[place]))
