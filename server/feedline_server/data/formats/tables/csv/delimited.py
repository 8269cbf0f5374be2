"""Finds the delimiter, the header and the rows of a text table."""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterator

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.formats.tables.csv.quoting import QuoteError, Row, line_rows, quoted_rows, unquoted
from feedline_server.data.formats.tables.formats import table_text
from feedline_server.data.formats.tables.request import Request, find_column, matches, position
from feedline_server.data.formats.text import resembles_a_path
from feedline_server.data.listing.named_files import spellings
from feedline_server.data.storage.roots import Roots

_DELIMITERS = ",\t;| "
_TOP_ROWS = 100
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*\n?', re.IGNORECASE)


class DelimitedFile:
    """Columns that are asked for by name show which row is the header. Paths show where rows without one begin."""

    def __init__(self, roots: Roots, path: str, request: Request) -> None:
        self._roots, self._request = roots, request
        self.text = table_text(roots, path, request)
        hint = _EXCEL_HINT.fullmatch(next(iter(self.text), ""))
        self._skipped = max(request.skip_lines or 0, bool(hint))
        # The first wins a tie, as in a table of one column.
        marks = "\t" * path.lower().endswith((".tsv", ".tsv.gz")) + _DELIMITERS
        tops = {mark: self._top(mark) for mark in request.delimiter or (hint[1] if hint else dict.fromkeys(marks))}
        if not any(tops.values()):
            next(self._rows(next(iter(tops))), None)  # which raises if a quote is to blame
            raise DataError(f"{path} has no rows.")
        names = [name for name in request.names if position(name) is None]
        if not names and not request.data and request.skip_lines is None:
            raise DataError(
                f"{path}: with positions alone, nothing shows whether line {self._skipped + 1} is a header. "
                "Give skip_lines=0 if it is a sample, or else the number of lines above the first."
            )
        self._has_header = bool(names)
        self.delimiter, self._first = self._find_header(tops, names) if names else self._find_first_row(tops)
        self._places = list(map(self.place, request.names))
        self._width = max(_filled_width(self._first.cells), max(self._places) + 1)
        self._is_by_line = request.quoting == "none" or (self._may_be_unquoted(self.delimiter) and self._is_unquoted())

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's line, and its cells in the order of the request's names."""
        return ((row.line, [row.cells[place] for place in self._places]) for row in self.rows())

    @property
    def first_line(self) -> int:
        """The header's, or else the first row's."""
        return self._first.line

    @property
    def quoting(self) -> str:
        """As it is read: "csv", "none", or "line" for a row a line whose cells may be quoted."""
        return "none" if self._request.quoting == "none" else "line" if self._is_by_line else "csv"

    def has(self, name: str) -> bool:
        return name in self._request.names or (self._has_header and bool(matches(name, self._first.cells)))

    def place(self, name: str) -> int:
        return find_column(name, self._first.cells, self.text.where(self._first.line))

    def rows(self) -> Iterator[Row]:
        start, first, _ = self._first
        # Tables that were joined repeat their header.
        header = first if self._has_header and self._width > 1 else None
        for row in self._written_rows():
            if self.text.may_mix_ends:
                self.text.require_like_ends(self._spans())
            if row.line < start + self._has_header or row.cells == header:
                continue
            if not self._fits(row):
                count = len(row.cells)
                quotes = f", and put quotes around a cell that holds {self.delimiter!r}" * (not self._is_by_line)
                raise DataError(
                    f"{self.text.where(row.line)}: the row has {count} cell{'s' * (count > 1)} and line {start} has "
                    f"{len(first)}: {brief(self.delimiter.join(row.cells))}. Complete or remove it{quotes}."
                )
            if row.lines and self._request.quoting == "auto" and self._joins_rows(row):
                raise DataError(
                    f"{self.text.where(row.line)}: quotes join lines {row.line} to {row.line + len(row.lines) - 1} "
                    'into one row, but they look like several. Give readers.table quoting="none" if quotes are plain '
                    'text in this table, or quoting="csv" if the cell holds line breaks.'
                )
            yield row

    def warnings(self) -> list[str]:
        """Where a table that was found to be unquoted leaves doubt about what is read."""
        if not self._is_by_line or self._request.quoting != "auto":
            return []
        settle = 'Give quoting="none" or quoting="csv" to settle it'
        if not self._request.data and (joined := self._first_joined) and self._is_sound_csv:
            return [f"{self.text.where(joined.line)}: each line is read as a row, though quotes join some. {settle}"]
        for line, cells, _ in line_rows(self.text, self._first.line - 1, self.delimiter):
            for cell in (cells[place] for place in self._places[bool(self._request.data) :]):
                if unquoted(cell) != cell:
                    return [
                        f"{self.text.where(line)}: {brief(cell)} loses its quotes, and other cells do not. {settle}"
                    ]
        return []

    def _written_rows(self) -> Iterator[Row]:
        if self._is_by_line:
            return self._line_rows(self._first.line - 1, self.delimiter)
        if self._request.texts and len(self._first.cells) == 1:
            return quoted_rows(self.text, self._skipped, self.delimiter, keeps_blanks=True)
        return self._rows(self.delimiter)

    def _spans(self) -> Iterator[tuple[int, int]]:
        """The first and last line of each row. Without a header, part of a line above them may pass for the first."""
        start = self._first.line
        if not self._has_header:
            yield from ((n, n) for n, line in enumerate(itertools.islice(self.text, start - 1), 1) if line.strip())
        for row in self._written_rows():
            if row.line >= start:
                yield row.line, row.line + max(len(row.lines) - 1, 0)

    def _rows(self, delimiter: str) -> Iterator[Row]:
        rows = line_rows if self._request.quoting == "none" else quoted_rows
        return rows(self.text, self._skipped, delimiter)

    def _line_rows(self, skipped: int, delimiter: str) -> Iterator[Row]:
        rows = line_rows(self.text, skipped, delimiter)
        if self._request.quoting == "none":
            return rows
        return (Row(row.line, cells) for row in rows if any(cells := list(map(unquoted, row.cells))))

    def _top(self, delimiter: str) -> list[Row]:
        rows: list[Row] = []
        # The wrong delimiter makes good quotes look bad. A real fault is met again when all rows are read.
        with contextlib.suppress(DataError):
            try:
                for row in itertools.islice(self._rows(delimiter), _TOP_ROWS):
                    rows.append(row)
            except QuoteError as error:
                if self._may_be_unquoted(delimiter):
                    rest = list(itertools.islice(self._line_rows(error.line - 1, delimiter), _TOP_ROWS - len(rows)))
                    rows += rest * (_usual_width(rest) > 1)
        return rows

    def _may_be_unquoted(self, delimiter: str) -> bool:
        """Text seldom holds tabs, so many programs write TSV without quoting. CSV cannot do without."""
        return delimiter == "\t" and self._request.quoting == "auto"

    def _is_unquoted(self) -> bool:
        if not any('"' in line for line in self.text) or not self._lines_are_rows:
            return False
        return not self._is_sound_csv or self._first_joined is not None

    def _fits(self, row: Row) -> bool:
        count = len(row.cells)
        return count == len(self._first.cells) or (count >= self._width and not any(row.cells[self._width :]))

    @functools.cached_property
    def _lines_are_rows(self) -> bool:
        return all(map(self._fits, line_rows(self.text, self._first.line - 1, self.delimiter)))

    @functools.cached_property
    def _is_sound_csv(self) -> bool:
        try:
            return all(self._fits(row) for row in self._rows(self.delimiter) if row.line >= self._first.line)
        except QuoteError:
            return False

    @functools.cached_property
    def _first_joined(self) -> Row | None:
        """The first row that stray quotes seem to have made of several."""
        with contextlib.suppress(QuoteError):
            rows = (row for row in self._rows(self.delimiter) if row.lines and row.line >= self._first.line)
            return next(filter(self._joins_rows, rows), None)
        return None

    def _joins_rows(self, row: Row) -> bool:
        """Whether its lines would be samples by themselves. Paths show that better than the number of cells does."""
        if not self._request.data:
            return self._width > 1 and self._lines_are_rows
        place = self._places[0]
        own = row.cells[place]
        extension = os.path.splitext(own)[1]

        def is_sample(line: Row) -> bool:
            path = unquoted(line.cells[place])
            if extension and path.endswith(extension):
                return True
            # In a bucket each look is a request, which most lines of prose are spared.
            return resembles_a_path(path) == resembles_a_path(own) and self._names_a_file(line, place)

        lines = filter(self._fits, line_rows(row.lines, 0, self.delimiter))
        paths = [unquoted(line.cells[place]) for line in lines if is_sample(line)]
        return paths not in ([], [own])

    def _find_header(self, tops: dict[str, list[Row]], names: list[str]) -> tuple[str, Row]:
        """The first row with all the names. Failing that, the likeliest, so that a message can show its columns."""
        widths = {mark: _usual_width(rows) for mark, rows in tops.items()}

        def likeness(candidate: tuple[str, Row]) -> tuple[int, bool, bool]:
            mark, row = candidate
            found = sum(bool(matches(name, row.cells)) for name in names)
            # A title may repeat a name, but is narrower than the table.
            is_wide = _filled_width(row.cells) >= widths[mark]
            return found, mark != " " and is_wide, mark != " " and len(row.cells) > 1

        mark, header = max(((mark, row) for mark, rows in tops.items() for row in rows), key=likeness)
        if mark == " " and not all(matches(name, header.cells) for name in names) and len(tops) > 1:
            if others := {key: rows for key, rows in tops.items() if rows and key != " "}:
                return self._find_header(others, names)
            next(self._rows(","), None)  # which raises for the quote that is to blame
        if self._request.data:
            place = find_column(self._request.data, header.cells, self.text.where(header.line))
            for row in tops[mark][: tops[mark].index(header)]:
                if self._names_a_file(row, place):
                    where = self.text.where(row.line)
                    raise DataError(f"{where}: a sample stands above the header, line {header.line}. Move that up.")
        return mark, header

    def _find_first_row(self, tops: dict[str, list[Row]]) -> tuple[str, Row]:
        place = position(self._request.data or "")
        proven = [] if place is None else [m for m in tops if any(self._names_a_file(r, place) for r in tops[m][:10])]
        marks = [mark for mark in proven or tops if _usual_width(tops[mark]) > 1]
        if len(real := [mark for mark in marks if mark != " "]) > 1:
            either = " or ".join(map(repr, real))
            raise DataError(f"{self.text.path}: its cells could be divided by {either}. Give 'delimiter'.")
        mark = (marks or proven or [mark for mark, rows in tops.items() if rows])[0]
        rows = tops[mark]
        if place is None or self._request.skip_lines is not None:
            return mark, rows[0]
        return mark, next((row for row in rows if not self._is_a_heading(row, place, rows)), rows[0])

    def _is_a_heading(self, row: Row, place: int, rows: list[Row]) -> bool:
        """A first sample whose file is missing must not pass for one."""
        path, last = ("".join(one.cells[place : place + 1]) for one in (row, rows[-1]))
        if self._names_a_file(row, place):
            return False
        if _filled_width(row.cells) < _usual_width(rows):
            return " " in path or not resembles_a_path(path)
        if row.cells in ([*map(str, range(len(row.cells)))], ["", *map(str, range(len(row.cells) - 1))]):
            return True  # pandas numbers the columns that have no names
        has_numbers = any(re.fullmatch(r"[-+.,0-9]*[0-9]", cell) for cell in row.cells)
        return bool(path) and not has_numbers and resembles_a_path(last) and not resembles_a_path(path)

    def _names_a_file(self, row: Row, place: int) -> bool:
        names = spellings(row.cells[place]) if place < len(row.cells) and row.cells[place] else ()
        return any(self._roots.is_file(self._roots.join(self._request.folder, name)) for name in names)


def _filled_width(cells: list[str]) -> int:
    return max(place for place, cell in enumerate(cells, start=1) if cell)


def _usual_width(rows: list[Row]) -> int:
    return sorted(_filled_width(row.cells) for row in rows)[len(rows) // 2] if rows else 0
