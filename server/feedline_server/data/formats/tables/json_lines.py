"""JSON Lines: an object on each line."""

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
_PART_LINES, _PART_CHARACTERS = 1 << 12, 8 << 20
# So many lines at the top show the columns.
_TOP_LINES = 100


class Line(NamedTuple):
    number: int
    offset: int  # as `Text.written` gives it
    written: str
    fields: dict[str, Any]


class JsonLines:
    """Reads files whose keys are columns. Any line may lack a key, so only all of them show that one is unknown."""

    def __init__(self, example: str) -> None:
        """`example` is a good line, for messages."""
        self._example = example
        self._names: list[str] = []
        self._top = ""  # where those were seen
        self.found: set[str] = set()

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
        key = name
        if self._names and (position(name) is not None or matches(name, self._names)):
            self.found.add(name)
            key = self._names[find_column(name, self._names, self._top)]
        values = (
            [_field(line.fields, key) for line in lines] if "." in key else [line.fields.get(key) for line in lines]
        )
        if any(value is not None for value in values):
            self.found.add(name)
        return values

    def require(self, names: Iterable[str]) -> None:
        """That the lines so far have these columns, if there were any."""
        for name in names:
            if self._top and name not in self.found:
                find_column(name, self._names, self._top)

    def _noting_names(self, text: Text, lines: list[Line]) -> list[Line]:
        if lines and not self._top:
            self._top = text.where(lines[0].number)
            self._names = list(dict.fromkeys(name for one in lines[:_TOP_LINES] for name in field_names(one.fields)))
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
            raise DataError(
                f"{text.where(number)}: {brief(line.strip()[:200])} is not a whole JSON object{_cause(line, fields)}. "
                f"Write one JSON object on each line, as in {example}."
            )
        yield Line(number, offset, written, fields)


def _field(value: Any, name: str) -> Any:
    """None if it is missing. Dots lead into objects, and into each object of a list."""
    if isinstance(value, dict):
        if name in value:
            return value[name]
        outer, dot, inner = name.partition(".")
        return _field(value.get(outer), inner) if dot else None
    return [_field(item, name) for item in value] if isinstance(value, list) else None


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
