"""NeMo's manifests: on each line a JSON object, which names a sound file and may choose a part of it."""

import json
import math
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from feedline._core.schema import brief
from feedline.errors import DataError
from feedline_server.data.formats.text import Text
from feedline_server.data.storage.roots import Roots

UNSTATED = -1.0
_EXAMPLE = 'Write one JSON object on each line, as in {"audio_filepath": "a.wav", "duration": 1.5, "text": "yes"}.'


class Utterance(NamedTuple):
    where: str  # for messages
    path: str
    written: str  # the path as the manifest has it
    offset: float
    duration: float
    text: bytes


def read_manifest(roots: Roots, path: str, with_text: bool) -> Iterator[Utterance]:
    """Relative paths start where the pipeline's do or, if the first is found only beside the manifest, there."""
    manifest, folder = Text(roots, roots.resolve(path), "the manifest"), None
    for number, line in enumerate(manifest, start=1):
        if not line.strip():
            continue
        try:
            sound, *rest = _parse(line, with_text)
        except DataError as error:
            raise DataError(f"{manifest.where(number)}: {error}") from None
        if folder is None and roots.join("folder", sound) != sound:
            is_beside = not roots.is_file(sound) and roots.is_file(roots.join(os.path.dirname(path), sound))
            folder = os.path.dirname(path) if is_beside else ""
        yield Utterance(manifest.where(number), roots.join(folder, sound) if folder else sound, sound, *rest)


def _parse(line: str, with_text: bool) -> tuple[Any, ...]:
    try:
        entry = json.loads(line, parse_int=float)
    except (ValueError, RecursionError):
        entry = None
    if not isinstance(entry, dict):
        raise DataError(f"{brief(line.strip()[:200])} is not a whole JSON object. {_EXAMPLE}")
    sound = _text(entry, "audio_filepath")
    if not sound or b"\0" in sound:
        raise DataError(f"it has no path under 'audio_filepath'. {_EXAMPLE}")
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
    if not isinstance(value, float) or not math.isfinite(value):
        raise DataError(f"'{key}' must be a number of seconds without quotes, not {brief(value)}.")
    return value if value >= 0 else UNSTATED
