"""JSON Lines: an object on each line."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.formats.text import Text

_DECODER = json.JSONDecoder()
_ARRAY_OF_OBJECTS = re.compile(r"\[\s*(\{|\]?\s*$)")


class Line(NamedTuple):
    number: int
    offset: int  # as `Text.written` gives it
    written: str
    fields: dict[str, Any]


def read_lines(text: Text, example: str = '{"file_name": "a.jpg", "text": "a cat"}') -> Iterator[Line]:
    """Those that are not blank."""
    # It may all be on one line, and that too long to be read.
    if _ARRAY_OF_OBJECTS.match(text.start.lstrip()):
        raise DataError(
            f"{text.path} is one JSON array, not JSON Lines. Write each object on a line of its own, as "
            "jq -c '.[]' does, or to_json(orient='records', lines=True) in pandas."
        )
    for number, (offset, written) in enumerate(text.written(), start=1):
        line = written.lstrip("\ufeff")
        try:
            fields = _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            if not line.strip():
                continue
            fields = error
        if not isinstance(fields, dict):
            raise DataError(
                f"{text.where(number)}: {brief(line.strip()[:200])} is not a whole JSON object{_cause(line, fields)}. "
                f"Write one JSON object on each line, as in {example}."
            )
        yield Line(number, offset, written, fields)


def field(value: Any, name: str) -> Any:
    """None if it is missing. Dots lead into objects, and into each object of a list."""
    if isinstance(value, dict):
        if name in value:
            return value[name]
        outer, dot, inner = name.partition(".")
        return field(value.get(outer), inner) if dot else None
    return [field(item, name) for item in value] if isinstance(value, list) else None


def field_names(fields: dict[str, Any], depth: int = 8) -> Iterator[str]:
    """As `field` takes them."""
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
