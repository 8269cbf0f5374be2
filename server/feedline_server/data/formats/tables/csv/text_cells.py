"""Takes the cells of text columns as they are written. A label's cell loses its padding and its kind of line end."""

import functools
import itertools
import re
from collections.abc import Sequence

from feedline_server.data.formats.tables.csv.delimited import DelimitedFile
from feedline_server.data.formats.tables.csv.quoting import Row
from feedline_server.data.formats.tables.texts import SHORT_BYTES, TextBuilder


class TextCells:
    """Is given one file's rows in their order."""

    def __init__(self, table: DelimitedFile, texts: Sequence[TextBuilder]) -> None:
        self._table, self._line = table, 1
        self._columns = [(builder, table.place(builder.name)) for builder in texts]
        self._lines = table.text.written()

    def add(self, row: Row) -> None:
        offset, written = next(itertools.islice(self._lines, row.line - self._line, None))
        if row.lines:
            written += "".join(line for _, line in itertools.islice(self._lines, len(row.lines) - 1))
        self._line = row.line + (len(row.lines) or 1)
        for texts, place in self._columns:
            # Only a row that the csv module reads more leniently than it should has no match.
            if not (match := self._pattern(place).match(written)):
                texts.add_short(row.cells[place].encode())
                continue
            if match["quoted"] is not None:
                (start, end), text = match.span("quoted"), match["quoted"].replace('""', '"').encode()
            else:
                start, cell = match.start("plain"), match["plain"]
                if self._is_padded:
                    start, cell = start + len(cell) - len(cell.lstrip()), cell.strip()
                end, text = start + len(cell), cell.encode()
            if len(text) <= SHORT_BYTES:
                texts.add_short(text)
            else:
                texts.add_spelled(text, self._table.text, offset, written, start, end)

    @functools.cached_property
    def _is_padded(self) -> bool:
        """Whether the header or first row has spaces around cells, which then are no part of a text either."""
        first = self._table.first_line
        _, written = next(itertools.islice(self._table.text.written(), first - 1, None))
        cells = written.rstrip("\r\n").split(self._table.delimiter)
        return self._table.delimiter == " " or any(cell != cell.strip() for cell in cells)

    def _pattern(self, place: int) -> re.Pattern[str]:
        return _cell_pattern(place, self._table.delimiter, self._table.quoting)


@functools.cache
def _cell_pattern(place: int, delimiter: str, quoting: str) -> re.Pattern[str]:
    mark = re.escape(delimiter)
    plain, end = rf"[^{mark}\r\n]*+", rf"(?={mark}|[\r\n]|\Z)"
    inside = {"csv": '(?:[^"]++|"")*+', "line": rf'(?:[^"{mark}]++|"")*+', "none": "(?!)"}[quoting]
    before, after = (" *+", "") if delimiter == " " and quoting == "csv" else ("", " *+" * (delimiter != " "))
    other = rf'{before}(?> *+"{inside}"{after}{end}|{plain}){mark}'
    own = rf'{before}(?: *+"(?P<quoted>{inside})"{after}{end}|(?P<plain>{plain}))'
    return re.compile(rf"\ufeff*+(?:{other}){{{place}}}{own}")
