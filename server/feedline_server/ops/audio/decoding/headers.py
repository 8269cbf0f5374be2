"""Reads the headers of sound files, and holds them against the rest of each file.

libsndfile takes a file that is cut short, or whose header is wrong, for a shorter or a different sound. So what it may
be given is decided here. This code reads bytes from anyone, and always checks its indices.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import int64

from feedline_server.graph.context import SampleError, refuse_rows
from feedline_server.graph.hangs import limited, run_watched
from feedline_server.graph.ragged import Ragged
from feedline_server.native.fields import checked, checked_entry, little
from feedline_server.ops.audio.decoding import library, mpeg
from feedline_server.ops.audio.decoding.checksums import OGG_CRC
from feedline_server.ops.audio.decoding.containers import UNKNOWN_SIZE, container_of, foreign_format
from feedline_server.ops.audio.decoding.flac import frame_header, stream_info
from feedline_server.ops.audio.decoding.mpeg import ID3, after_id3

_CUT_SHORT = "the file is cut short: it ends before its headers say that it does."
_NO_SOUND = "the file holds no sound: its length is 0."

_MPEG_FAULTS = {
    mpeg.CUT: _CUT_SHORT,
    mpeg.BROKEN: "the MP3 file is damaged: there are other bytes between its frames.",
    mpeg.MIXED: "the MP3 file changes its rate, layer or channels. Put each part in a file of its own.",
}
# The library would round these to integers without scaling them, or let them wrap.
_FLOAT_CODINGS = ("FLOAT", "DOUBLE", "VORBIS", "OPUS", "MPEG")
# A header's columns. For a plain WAV file, WIDTH is the size of its values in bytes and OFFSET is where they start.
# For the other kinds, the last three are a `library.Part`.
KIND, FRAMES, CHANNELS, RATE, WIDTH, OFFSET, END, PADDED = range(8)
# Kinds. The first two are plain WAV files, and the library decodes the CODED ones.
INTEGER_WAV, FLOAT_WAV, PLAIN_FLAC, CODED_INTEGERS, CODED_FLOATS, _UNEXAMINED = range(6)

_EMPTY, _CUT, _BAD_WAV, _LONG_WAV, _BAD_FLAC, _UNSIZED_FLAC, _BAD_OGG, _CHAINED = range(-8, 0)
_FAULTS = {
    _EMPTY: "the file is empty.",
    _CUT: _CUT_SHORT,
    _BAD_WAV: "the WAV header is damaged: its format is missing, or contradicts itself.",
    _LONG_WAV: "the WAV header is damaged: the sound goes on beyond the length that it states.",
    _BAD_FLAC: "the FLAC file is cut short or damaged: its frames do not have the length and format in its header.",
    _UNSIZED_FLAC: "the FLAC header does not state a length, as when it is written to a pipe. Encode it to a file.",
    _BAD_OGG: "the Ogg file is damaged: a page is missing, or fails its checksum.",
    _CHAINED: "the Ogg file holds more than one stream. Put each in a file of its own.",
}

_RIFF, _RF64, _WAVE, _DS64, _FMT, _DATA, _FLAC, _OGGS = (
    int.from_bytes(tag, "little") for tag in b"RIFF,RF64,WAVE,ds64,fmt ,data,fLaC,OggS".split(b",")
)
_PCM, _IEEE_FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
# A packet of Opus holds up to 120 ms at 48 kHz, and one of Vorbis less.
_MOST_FRAMES_A_PACKET = 5760
_ANY_LENGTH = 1 << 48


class CodedSound(NamedTuple):
    part: library.Part
    frames: int
    channels: int
    rate: int
    has_floats: bool


def _examine(file: np.ndarray, row: int, first: int) -> CodedSound:
    """What libsndfile gets of a file that is not plain WAV, and the sound's extents.

    `first` is where the file's tags end. Raises SampleError for a bad file, or one of another format.
    """
    contents = file[first:].data
    if foreign := foreign_format(contents):
        raise library.cannot_decode(row, foreign)
    container = container_of(contents)
    if container is None:
        return _as_mpeg(file, row, first, len(file)) or _as_other(file, row, first)
    if max(container.start, container.end) > len(contents):
        raise SampleError(row, _CUT_SHORT)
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
        raise SampleError(row, _MPEG_FAULTS.get(verdict, _NO_SOUND))
    coded = _opened(file, row, library.Part(start + first, start + last, padded), "MP3")
    return coded if frames == mpeg.STATED else coded._replace(frames=frames)


def _as_other(file: np.ndarray, row: int, first: int) -> CodedSound:
    """A format that states no length, such as IRCAM, or one that the library does not know either."""
    name = f"unknown (it starts with {file[first : first + 8].tobytes()!r})"
    if file[first] == 0xFF:  # the library would take it for MPEG
        raise library.cannot_decode(row, name)
    return _opened(file, row, library.Part(first, len(file)), name)


def _opened(file: np.ndarray, row: int, part: library.Part, name: str) -> CodedSound:
    with limited(row, file), library.opened(file, row, part, name) as sound:
        has_floats = sound.subtype.startswith(_FLOAT_CODINGS)
        return CodedSound(part, sound.frames, sound.channels, sound.samplerate, has_floats)


def read_headers(files: Ragged) -> np.ndarray:
    """A row for each file. Raises SampleError for a bad one."""
    headers = np.zeros((len(files), 8), np.int64)
    _parse(files.data, files.starts, files.counts, headers)
    refuse_rows(headers[:, KIND] < 0, lambda row: _FAULTS[headers[row, KIND]])
    most = headers[:, FRAMES].copy()

    def examine_the_rest() -> None:
        for row in np.flatnonzero(headers[:, KIND] == _UNEXAMINED).tolist():
            coded = _examine(files[row], row, int(headers[row, OFFSET]))
            kind = CODED_FLOATS if coded.has_floats else CODED_INTEGERS
            headers[row] = kind, coded.frames, coded.channels, coded.rate, 0, *coded.part

    if (headers[:, KIND] == _UNEXAMINED).any():
        run_watched(examine_the_rest)
    frames = headers[:, FRAMES]
    refuse_rows(frames <= 0, lambda row: _NO_SOUND)
    refuse_rows(frames > most, lambda row: f"the file is damaged: it is too small for its {frames[row]:,} frames.")
    return headers


@checked
def _wav(file: Any, header: Any) -> int:
    place, form, long_size, riff_size = 12, 0, -1, little(file, 4, 4)
    while True:
        if place + 8 > len(file):
            return _CUT
        tag, size = little(file, place, 4), little(file, place + 4, 4)
        place += 8
        if tag == _DATA:
            break
        if tag == _FMT and size >= 16:
            form = place
        elif tag == _DS64:
            riff_size, long_size = little(file, place, 7), little(file, place + 8, 7)
        place += size + size % 2
    if size == 0xFFFFFFFF or size >= UNKNOWN_SIZE > len(file):
        size = len(file) - place if long_size < 0 else long_size
    if place + size > len(file):
        return _CUT
    # What follows is another chunk, whose name is text, or padding. Some writers leave out the byte that aligns it.
    after = place + size + (size % 2 if little(file, place + size, 1) == 0 else 0)
    if after + 8 <= min(riff_size + 8, len(file)) and little(file, after, 8) != 0:
        for i in range(3):
            if not 32 <= file[after + i] < 127:
                return _LONG_WAV
        name = little(file, after, 3)
        if name != ID3 and after + little(file, after + 4, 4) > len(file):
            return _LONG_WAV
    coding, channels, rate = little(file, form, 2), little(file, form + 2, 2), little(file, form + 4, 4)
    frame_bytes, width = little(file, form + 12, 2), (little(file, form + 14, 2) + 7) // 8
    if form == 0 or channels == 0 or rate == 0:
        return _BAD_WAV
    if coding == _EXTENSIBLE:
        coding = little(file, form + 24, 2)
    is_consistent = frame_bytes == channels * width > 0 and little(file, form + 8, 4) == rate * frame_bytes
    if coding in (_PCM, _IEEE_FLOAT) and not is_consistent:
        return _BAD_WAV
    if not (width <= 4 if coding == _PCM else coding == _IEEE_FLOAT and width in (4, 8)):
        header[FRAMES] = _ANY_LENGTH
        return _UNEXAMINED
    header[FRAMES], header[CHANNELS], header[RATE] = size // frame_bytes, channels, rate
    header[OFFSET], header[WIDTH] = header[OFFSET] + place, width
    return INTEGER_WAV if coding == _PCM else FLOAT_WAV


@checked
def _flac(file: Any, header: Any) -> int:
    if len(file) < 42:
        return _CUT
    stream = stream_info(file)
    block, frames, header[CHANNELS], header[RATE], bits = stream
    header[FRAMES] = frames
    if frames == 0:
        return _UNSIZED_FLAC
    # The last frame must end at that length. A frame takes at least 9 bytes, which bounds what a file may ask for.
    if header[RATE] > 0 and frames <= len(file) // 9 * block:
        for place in range(len(file) - 1, 41, -1):
            if file[place] == 0xFF:
                start, end, _ = frame_header(file, place, stream)
                if start == frames:
                    break
                if end == frames:
                    header[END] = header[OFFSET] + len(file)
                    return PLAIN_FLAC if bits in (8, 16, 24) else _UNEXAMINED
    return _BAD_FLAC


@checked
def _ogg(file: Any, header: Any) -> int:
    """Sets FRAMES to the most that its packets can hold."""
    place, number = 0, little(file, 18, 4)
    while True:
        if place + 27 > len(file):
            return _CUT
        if little(file, place, 4) != _OGGS:
            return _BAD_OGG
        end = place + 27 + int64(file[place + 26])
        for i in range(place + 27, min(end, len(file))):
            end += int64(file[i])
            header[FRAMES] += _MOST_FRAMES_A_PACKET * (file[i] < 255)
        if end > len(file):
            return _CUT
        crc = 0
        for i in range(place, end):
            crc = (crc << 8 & 0xFFFFFFFF) ^ OGG_CRC[crc >> 24 ^ (0 if 22 <= i - place < 26 else int64(file[i]))]
        if crc != little(file, place + 22, 4):
            return _BAD_OGG
        if little(file, place + 14, 4) != little(file, 14, 4):
            return _CHAINED
        if little(file, place + 18, 4) != number:
            return _BAD_OGG
        if file[place + 5] & 4:  # the stream's last page
            return _CHAINED if little(file, end, 4) == _OGGS else _UNEXAMINED
        place, number = end, number + 1


@checked_entry
def _parse(data: np.ndarray, starts: np.ndarray, counts: np.ndarray, headers: np.ndarray) -> None:
    for row in range(len(headers)):
        file, header = data[starts[row] : starts[row] + counts[row]], headers[row]
        first = header[OFFSET] = after_id3(file, 0)
        file = file[first:]
        magic = little(file, 0, 4)
        if len(file) == 0:
            header[KIND] = _CUT if first else _EMPTY
        elif magic in (_RIFF, _RF64) and little(file, 8, 4) == _WAVE:
            header[KIND] = _wav(file, header)
        elif magic == _OGGS:
            header[KIND] = _ogg(file, header)
        elif magic == _FLAC:
            header[KIND] = _flac(file, header)
        else:
            header[KIND], header[FRAMES] = _UNEXAMINED, _ANY_LENGTH
