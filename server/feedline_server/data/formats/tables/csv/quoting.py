"""Divides a table's lines into rows and cells, with quotes as CSV has them or a row a line."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from feedline.errors import DataError
from feedline_server.data.formats.text import Text

# An odd run of quotes that spaces follow, which the csv module refuses at the end of a cell.
_PADDED_QUOTE = r'(?<!")((?:"")*") +(?={}|$)'
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*+)"')


class Row(NamedTuple):
    line: int  # on which it starts
    cells: list[str]
    lines: tuple[str, ...] = ()  # as written, if quotes join several


class QuoteError(DataError):
    def __init__(self, message: str, line: int = 0) -> None:
        super().__init__(message)
        self.line = line


def quoted_rows(text: Text, skipped: int, delimiter: str, keeps_blanks: bool = False) -> Iterator[Row]:
    """Without the blank ones. `keeps_blanks` is for a single column of text, where blanks and "" are texts."""
    # The default of 128 KiB would refuse a table for a long cell, such as a mask, in a column that is not read.
    csv.field_size_limit(2**31 - 1)
    padded = re.compile(_PADDED_QUOTE.format(re.escape(delimiter)))
    taken: list[str] = []

    def tidy() -> Iterator[str]:
        for line in itertools.islice(text, skipped, None):
            taken.append(line)
            yield padded.sub(r"\1", line) if '" ' in line else line

    line = skipped + 1
    try:
        for written in csv.reader(tidy(), delimiter=delimiter, skipinitialspace=True, strict=True):
            if any(cells := [cell.strip() for cell in written]) or (keeps_blanks and taken[0].strip(delimiter + "\n")):
                yield Row(line, cells, tuple(taken) if len(taken) > 1 else ())
            line += len(taken)
            taken.clear()
    except csv.Error as error:
        raise QuoteError(
            f"{text.where(line)}: a quote is not closed at the end of its cell ({error}). Close it, and write a quote "
            'inside a cell as "". If quotes are plain text in this table, give readers.table quoting="none". '
            "A title can be passed over with 'skip_lines'.",
            line,
        ) from None


def line_rows(lines: Iterable[str], skipped: int, delimiter: str) -> Iterator[Row]:
    """A row for each line that is not blank. Quotes are plain text."""
    for number, line in enumerate(itertools.islice(lines, skipped, None), skipped + 1):
        if any(cells := [cell.strip() for cell in line.split(delimiter)]):
            yield Row(number, cells)


def unquoted(cell: str) -> str:
    """What a cell holds if all of it is well quoted. Any other is kept as written."""
    inner = cell.startswith('"') and _QUOTED_CELL.fullmatch(cell)
    return inner[1].replace('""', '"').strip() if inner else cell
