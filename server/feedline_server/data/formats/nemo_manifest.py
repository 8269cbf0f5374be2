"""NeMo's manifests: on each line a JSON object, which names a sound file and may choose a part of it."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.formats.tables.json_lines import JsonLines, Line
from feedline_server.data.formats.text import Text
from feedline_server.data.listing.filters import Filters, Values
from feedline_server.data.storage.roots import Roots

UNSTATED = -1.0
EXAMPLE = '{"audio_filepath": "a.wav", "duration": 1.5, "text": "yes"}'


class Utterance(NamedTuple):
    where: str  # for messages
    path: str  # empty if the filters leave it out
    offset: float
    duration: float
    text: bytes


def read_manifest(
    roots: Roots, path: str, with_text: bool, filters: Filters | None = None, table: JsonLines | None = None
) -> Iterator[Utterance]:
    """Relative paths start where the pipeline's do or, if the first is found only beside the manifest, there.

    `table` learns which of the filters' columns there are.
    """
    manifest, folder = Text(roots, roots.resolve(path), "the manifest", unzips=True, keeps=False), None
    table = table or JsonLines(EXAMPLE)
    for lines in table.parts(manifest):
        for line, passes in zip(lines, _passing(filters, table, manifest, lines), strict=True):
            where = manifest.where(line.number)
            if not passes:
                yield _left_out(where, line.fields)
                continue
            try:
                sound, *rest = _parse(line.fields, with_text)
            except DataError as error:
                raise DataError(f"{where}: {error}") from None
            if folder is None and roots.join("folder", sound) != sound:
                is_beside = not roots.is_file(sound) and roots.is_file(roots.join(os.path.dirname(path), sound))
                folder = os.path.dirname(path) if is_beside else ""
            yield Utterance(where, roots.join(folder, sound) if folder else sound, *rest)


def _passing(filters: Filters | None, table: JsonLines, manifest: Text, lines: list[Line]) -> list[bool]:
    if not filters:
        return [True] * len(lines)
    return filters.keep(
        lambda name: Values.of(table.column(lines, name)), lambda row: manifest.where(lines[row].number)
    ).tolist()


def _left_out(where: str, entry: dict[str, Any]) -> Utterance:
    """It need not be sound, but its duration says whether it is of the data set."""
    duration = UNSTATED
    with contextlib.suppress(DataError):
        duration = _seconds(entry, "duration")
    return Utterance(where, "", UNSTATED, duration, b"")


def _parse(entry: dict[str, Any], with_text: bool) -> tuple[Any, ...]:
    sound = _text(entry, "audio_filepath")
    if not sound or b"\0" in sound:
        raise DataError(f"it has no path under 'audio_filepath'. Write it as in {EXAMPLE}.")
    text = _text(entry, "text") if with_text else b""
    return sound.decode(), _seconds(entry, "offset"), _seconds(entry, "duration"), text


def _text(entry: dict[str, Any], key: str) -> bytes:
    try:
        return b"" if (value := entry.get(key)) is None else value.encode()
    except (AttributeError, UnicodeError):
        raise DataError(f"'{key}' must be Unicode text in quotes, not {brief(value)}.") from None


def _seconds(entry: dict[str, Any], key: str) -> float:
    if (value := entry.get(key)) is None:
        return UNSTATED
    if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
        raise DataError(f"'{key}' must be a number of seconds without quotes, not {brief(value)}.")
    return float(value) if value >= 0 else UNSTATED
