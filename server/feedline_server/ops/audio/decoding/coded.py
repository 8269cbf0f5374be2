"""Decides what libsndfile gets of a file that is not plain WAV, and learns the sound's extents from it."""

from typing import NamedTuple

import numpy as np

from feedline_server.graph.context import SampleError
from feedline_server.ops.audio.decoding import library, mpeg
from feedline_server.ops.audio.decoding.containers import container_of, foreign_format

CUT_SHORT = "the file is cut short: it ends before its headers say that it does."
NO_SOUND = "the file holds no sound: its length is 0."

_MPEG_FAULTS = {
    mpeg.CUT: CUT_SHORT,
    mpeg.BROKEN: "the MP3 file is damaged: there are other bytes between its frames.",
    mpeg.MIXED: "the MP3 file changes its rate, layer or channels. Put each part in a file of its own.",
}
# The library would round these to integers without scaling them, or let them wrap.
_FLOAT_CODINGS = ("FLOAT", "DOUBLE", "VORBIS", "OPUS", "MPEG")


class CodedSound(NamedTuple):
    part: library.Part
    frames: int
    channels: int
    rate: int
    has_floats: bool


def examine(file: np.ndarray, row: int, first: int) -> CodedSound:
    """`first` is where the file's tags end. Raises SampleError for a bad file, or one of another format."""
    contents = file[first:].data
    if foreign := foreign_format(contents):
        raise library.cannot_decode(row, foreign)
    container = container_of(contents)
    if container is None:
        return _as_mpeg(file, row, first, len(file)) or _as_other(file, row, first)
    if max(container.start, container.end) > len(contents):
        raise SampleError(row, CUT_SHORT)
    if container.is_misread:
        raise library.cannot_decode(row, container.name)
    end = first + container.end if container.end else len(file)
    if container.is_mpeg and (coded := _as_mpeg(file, row, first + container.start, end)):
        return coded
    return _opened(file, row, library.Part(first, end if container.is_last else len(file)), container.name)


def _as_mpeg(file: np.ndarray, row: int, start: int, end: int) -> CodedSound | None:
    verdict, first, last, padded, frames = mpeg.survey(file[start:end])
    if verdict == mpeg.ABSENT:
        return None
    if verdict != mpeg.WHOLE or frames == 0:
        raise SampleError(row, _MPEG_FAULTS.get(verdict, NO_SOUND))
    coded = _opened(file, row, library.Part(start + first, start + last, padded), "MP3")
    return coded if frames == mpeg.STATED else coded._replace(frames=frames)


def _as_other(file: np.ndarray, row: int, first: int) -> CodedSound:
    """A format that states no length, such as IRCAM, or one that the library does not know either."""
    name = f"unknown (it starts with {file[first : first + 8].tobytes()!r})"
    if file[first] == 0xFF:  # the library would take it for MPEG
        raise library.cannot_decode(row, name)
    return _opened(file, row, library.Part(first, len(file)), name)


def _opened(file: np.ndarray, row: int, part: library.Part, name: str) -> CodedSound:
    with library.opened(file, row, part, name) as sound:
        has_floats = sound.subtype.startswith(_FLOAT_CODINGS)
        return CodedSound(part, sound.frames, sound.channels, sound.samplerate, has_floats)
