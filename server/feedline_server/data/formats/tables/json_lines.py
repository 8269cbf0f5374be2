"""JSON Lines: an object on each line."""

import collections
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.formats.tables.request import find_column, matches, position
from feedline_server.data.formats.text import Text

_DECODER = json.JSONDecoder()
_ARRAY_OF_OBJECTS = re.compile(r"\[\s*(\{|\]?\s*$)")
_CUT_BY_CR = r": a lone carriage return (CR) ends it, which inside a string must be written as \r"
_PART_LINES, _PART_CHARACTERS = 1 << 12, 8 << 20
# So many lines at the top show the columns.
_TOP_LINES = 100


class Line(NamedTuple):
    number: int
    offset: int  # as `Text.written` gives it
    written: str
    fields: dict[str, Any]


class _Top(NamedTuple):
    names: list[str]
    where: str


class JsonLines:
    """Reads files whose keys are columns. Any line may lack a key, so only all of them show that one is unknown."""

    def __init__(self, example: str) -> None:
        """`example` is a good line, for messages."""
        self._example = example
        self._path = ""  # of the file that is being read
        self._tops: dict[str, _Top] = {}  # of each file that has lines
        self._found = collections.defaultdict[str, set[str]](set)  # the files that have each column

    def parts(self, text: Text) -> Iterator[list[Line]]:
        """A file's lines, some at a time. At least one list."""
        lines, size = list[Line](), 0
        for line in _read_lines(text, self._example):
            if len(lines) == _PART_LINES or size > _PART_CHARACTERS:
                yield self._noting_names(text, lines)
                lines, size = [], 0
            lines.append(line)
            size += len(line.written)
        yield self._noting_names(text, lines)

    def column(self, lines: list[Line], name: str) -> list[Any]:
        """With None for a missing value."""
        if not lines:
            return []
        # Each file may spell a name in its own way, but the order of keys means nothing beyond the first.
        key, top = name, self._tops[self._path] if position(name) is None else self._first
        if position(name) is not None or matches(name, top.names):
            self._found[name].add(self._path)
            key = top.names[find_column(name, *top)]
        values = [field(line.fields, key) for line in lines] if "." in key else [line.fields.get(key) for line in lines]
        if any(value is not None for value in values):
            self._found[name].add(self._path)
        return values

    def has(self, name: str) -> bool:
        """Whether `column` has met it so far."""
        return bool(self._found[name])

    def require(self, names: Iterable[str]) -> None:
        """That the lines so far have these columns, if there were any."""
        for name in names:
            if self._tops and not self.has(name):
                find_column(name, *self._first)

    def warnings(self, names: Iterable[str]) -> list[str]:
        """After the last file. If a whole one lacks a key, it most likely has another name for it."""
        lacking = ((name, [path for path in self._tops if path not in self._found[name]]) for name in names)
        return [
            f"no line of {paths[0]}{f' or of {len(paths) - 1:,} other files' * (len(paths) > 1)} has the key "
            f"{brief(name)}, so it is missing in all their rows. The keys there are {brief(self._tops[paths[0]].names)}"
            for name, paths in lacking
            if paths
        ]

    @property
    def _first(self) -> _Top:
        return next(iter(self._tops.values()))

    def _noting_names(self, text: Text, lines: list[Line]) -> list[Line]:
        self._path = text.path
        if lines and text.path not in self._tops:
            names = dict.fromkeys(name for one in lines[:_TOP_LINES] for name in field_names(one.fields))
            self._tops[text.path] = _Top(list(names), text.where(lines[0].number))
        return lines


def _read_lines(text: Text, example: str) -> Iterator[Line]:
    """Those that are not blank."""
    # It may all be on one line, and that too long to be read.
    if _ARRAY_OF_OBJECTS.match(text.start.lstrip()):
        raise DataError(
            f"{text.path} is one JSON array, not JSON Lines. Write each object on a line of its own, as "
            "jq -c '.[]' does, or to_json(orient='records', lines=True) in pandas."
        )
    for number, (offset, written) in enumerate(text.written(), start=1):
        if not (line := written.lstrip("\ufeff")) or line.isspace():
            continue
        try:
            fields = _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            fields = error
        if not isinstance(fields, dict):
            cause = _CUT_BY_CR if text.may_mix_ends and line.endswith("\r") else _cause(line, fields)
            raise DataError(
                f"{text.where(number)}: {brief(line.strip()[:200])} is not a whole JSON object{cause}. "
                f"Write one JSON object on each line, as in {example}."
            )
        if number == 1 and _is_by_columns(fields):
            raise DataError(
                f"{text.path} has an object for each column, as pandas writes by default, and not a line for each "
                "row. Write it with to_json(orient='records', lines=True)."
            )
        yield Line(number, offset, written, fields)


def _is_by_columns(fields: dict[str, Any]) -> bool:
    return bool(fields) and all(isinstance(one, dict) and "".join(one).isdigit() for one in fields.values())


def field(value: Any, name: str, absent: Any = None) -> Any:
    """Dots lead into objects, and into each object of a list."""
    if isinstance(value, dict):
        if name in value:
            return value[name]
        outer, dot, inner = name.partition(".")
        return field(value.get(outer), inner, absent) if dot else absent
    return [field(item, name) for item in value] if isinstance(value, list) else absent


def field_names(fields: dict[str, Any], depth: int = 8) -> Iterator[str]:
    """As a column takes them."""
    for key, value in fields.items():
        inner = value[0] if isinstance(value, list) and value else value
        if depth and inner and isinstance(inner, dict):
            yield from (f"{key}.{name}" for name in field_names(inner, depth - 1))
        else:
            yield key


def find_string(line: str, string: str) -> tuple[int, int]:
    """The start and the end of a string that a sound line holds, as it is written there between its quotes."""
    if (start := line.find(string)) >= 0:
        return start, start + len(string)
    found, end = None, 0
    while found != string:
        found, end = _DECODER.raw_decode(line, start := line.index('"', end))
    return start + 1, end - 1


def _cause(line: str, error: object) -> str:
    if line.strip() == "{":
        return ", so the file seems to be indented JSON, which jq -c writes on one line"
    if not isinstance(error, json.JSONDecodeError):
        return ""
    if error.pos >= len(line.rstrip()):
        return ": it ends too soon"
    return f": {error.msg.removesuffix(' at').removesuffix(' starting')} at character {error.pos + 1:,}"
