"""Reads a text file with a path on each line, and perhaps a label."""

import itertools
import re
from collections.abc import Callable, Iterator

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.formats.tables.csv.delimited import DelimitedFile
from feedline_server.data.formats.tables.request import Request, Wanted
from feedline_server.data.formats.text import Text, resembles_a_path
from feedline_server.data.listing.classes import Classes
from feedline_server.data.listing.hidden import HiddenEntries
from feedline_server.data.listing.named_files import Entry, spellings
from feedline_server.data.storage.roots import Roots

# The label is the last field, so a path may hold spaces and commas without quotes.
_LAST_FIELD = re.compile(r"""(?P<path>.*[^\s,;])[\s,;]+["']?(?P<label>[^\s,;"']+)["']?""", re.DOTALL)
# Spreadsheets and NumPy write whole numbers as 3.0 or 3e+00. "1.000" is left out, since it could be a thousand.
_NUMBER = re.compile(r"(?![+-]?[0-9]{1,3}\.000$)[+-]?[0-9]{1,30}(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?")
# What pandas and R put before each row.
_ROW_NUMBER = re.compile(r'"?[0-9]+"?[,;\t] *')
_PATH_HEADER = re.compile(r"((file|image|img)[ _]?)?(path|name)|file|image")
_LABEL_HEADER = re.compile(r"(label|class|target|category)([ _]?(id|idx|index))?")
_MOST_LINES_A_NAME = 10
_MOST_HEADINGS = 100
_LONGEST_LINE = 1 << 16

# Where a line is, its text, its path and its label.
_Fields = tuple[str, str, str, str]


class FileList:
    """Hidden files are left out of its entries, and `warnings` tells of them once the last entry is taken."""

    def __init__(self, roots: Roots, path: str, folder: str) -> None:
        self._roots, self._folder = roots, folder
        self._text = Text(roots, path, "the file list", longest_line=_LONGEST_LINE)
        self._top = list(itertools.islice(self._lines(), _MOST_HEADINGS + 1))
        self._first = self._count_headings()
        self.warnings: list[str] = []

    def paths(self) -> Iterator[Entry]:
        """For a list of bare paths."""
        return self._visible(lambda: ((where, _unquote(line), None) for where, line in self._body()), "a path")

    def labelled_paths(self, classes: Classes | None) -> Iterator[Entry]:
        return self._visible(lambda: self._labelled(classes), "a path and then an integer label")

    def _visible(self, entries: Callable[[], Iterator[Entry]], needs: str) -> Iterator[Entry]:
        hidden, found = HiddenEntries(name for _, name, _ in entries()), False
        for entry in entries():
            if not hidden.leaves_out(entry[1]):
                found = True
                yield entry
        if not found:
            but = " but hidden files" * bool(hidden.count)
            raise DataError(f"{self._text.path} lists no samples{but}. Each line needs {needs}.")
        self.warnings = hidden.warnings(self._text.path)

    def _labelled(self, classes: Classes | None) -> Iterator[Entry]:
        for where, line, name, written in self._columns() or self._last_fields():
            label = _integer(written)
            if classes and name and written:
                label = classes.label(written if label is None or classes.find(written) is not None else label, where)
            if not name or label is None:
                raise DataError(
                    f"{where}: expected a path and then an integer label, not {brief(line)}. "
                    "For the names of classes, give 'classes'. For other columns or labels, use readers.table."
                )
            if not -(2**31) <= label < 2**31:
                raise DataError(f"{where}: the label {written} does not fit in 32 bits.")
            yield where, name, label

    def _last_fields(self) -> Iterator[_Fields]:
        return ((where, line, *_split(line)) for where, line in self._body())

    def _columns(self) -> Iterator[_Fields] | None:
        """For a list whose header shows more columns than the two, or the label first."""
        header = self._top[self._first - 1][1] if self._first else ""
        names = [cell.strip('"# ').lower() for cell in re.split("[,;\t]", header)]
        paths, labels = ([name for name in names if kind.fullmatch(name)] for kind in (_PATH_HEADER, _LABEL_HEADER))
        if len(paths) != 1 or len(labels) != 1 or names == paths + labels:
            return None
        table = DelimitedFile(self._roots, self._text.path, Request(self._folder, paths[0], [Wanted(labels[0])]))
        return ((self._text.where(line), f"{name} {label}", name, label) for line, (name, label) in table)

    def _body(self) -> Iterator[tuple[str, str]]:
        """The lines from the first entry on, without row numbers."""
        line = self._top[self._first][1] if self._top else ""
        numbered = not self._names_a_file(line) and self._names_a_file(_without_row_number(line))
        for where, line in itertools.islice(self._lines(), self._first, None):
            yield where, _without_row_number(line) if numbered else line

    def _count_headings(self) -> int:
        lines = [line for _, line in self._top]
        count = next((place for place, line in enumerate(lines) if self._is_an_entry(line)), 0)
        if count and not any(map(resembles_a_path, _readings(lines[count]))):
            # Among names without extensions, "Summer 2024" is more likely a missing file than a title.
            return next((place for place in range(count) if _integer(_split(lines[place])[1]) is not None), count)
        return count

    def _is_an_entry(self, line: str) -> bool:
        """A first entry whose file is missing, or whose label is bad, must not be dropped as a heading."""
        return any(map(resembles_a_path, _readings(line))) or self._names_a_file(line)

    def _lines(self) -> Iterator[tuple[str, str]]:
        for number, raw in self._joined_lines():
            if self._text.may_mix_ends:
                self._text.require_like_ends(
                    (first, first + own.count("\n", 0, -1)) for first, own in self._joined_lines() if own.strip()
                )
            line = raw.strip().strip(",;\t").strip()
            if line.strip("\"',; \t") and (not line.startswith("#") or self._names_a_file(line)):
                yield self._text.where(number), line

    def _joined_lines(self) -> Iterator[tuple[int, str]]:
        """Those that a quoted name spans are one."""
        lines = enumerate(self._text, start=1)
        for number, raw in lines:
            while raw.startswith('"') and raw.count('"') % 2:
                if not (more := next(lines, None)) or more[0] - number > _MOST_LINES_A_NAME:
                    raise DataError(
                        f"{self._text.where(number)}: a quote is not closed. Close or remove it, or use readers.table."
                    )
                raw += more[1]
            yield number, raw

    def _names_a_file(self, line: str) -> bool:
        names = (name for written in _readings(line) for name in spellings(written))
        return any(self._roots.is_file(self._roots.join(self._folder, name)) for name in names)


def _split(line: str) -> tuple[str, str]:
    """The path and the label, which is empty if there is one field."""
    fields = _LAST_FIELD.fullmatch(line)
    return (_unquote(fields["path"]), fields["label"]) if fields else (_unquote(line), "")


def _integer(field: str) -> int | None:
    return int(number) if _NUMBER.fullmatch(field) and (number := float(field)).is_integer() else None


def _readings(line: str) -> tuple[str, str]:
    """The paths that a line may mean: all of it, or what comes before a label."""
    return _unquote(line), _split(line)[0]


def _without_row_number(line: str) -> str:
    number = _ROW_NUMBER.match(line)
    return line[number.end() :] if number else line


def _unquote(field: str) -> str:
    for quote in "\"'":
        if len(field) > 1 and field[0] == field[-1] == quote:
            return field[1:-1].replace(quote * 2, quote)
    return field
