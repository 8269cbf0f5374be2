"""Reads the headers of sound files, and holds them against the rest of each file.

libsndfile takes a file that is cut short, or whose header is wrong, for a shorter or a different sound. So what it may
be given is decided here. This code reads bytes from anyone, and always checks its indices.
"""

from typing import Any

import numpy as np
from numba import int64

from feedline_server.compiling import cached_jit, jitable
from feedline_server.graph.context import refuse_rows
from feedline_server.graph.ragged import Ragged
from feedline_server.ops.audio import library

# A header's columns. For a WAV file, OFFSET is where its values start and WIDTH is their size in bytes.
KIND, FRAMES, CHANNELS, RATE, OFFSET, WIDTH = range(6)
# Kinds. The first two are plain WAV files, and for the last two only the library can tell the extents.
INTEGER_WAV, FLOAT_WAV, FLAC, CODED_WAV, OGG = range(5)

_EMPTY, _UNKNOWN, _CUT, _NO_SOUND, _BAD_WAV, _LONG_WAV, _BAD_FLAC, _UNSIZED_FLAC, _BAD_OGG, _CHAINED = range(-10, 0)
_FAULTS = {
    _EMPTY: "the file is empty.",
    _UNKNOWN: "the file is not WAV, FLAC or Ogg. Convert it to one of those.",
    _CUT: "the file is cut short: it ends before its headers say that it does.",
    _NO_SOUND: "the file holds no sound: its length is 0.",
    _BAD_WAV: "the WAV header is damaged: its format is missing, or contradicts itself.",
    _LONG_WAV: "the WAV header is damaged: the sound goes on beyond the length that it states.",
    _BAD_FLAC: "the FLAC file is cut short or damaged: its frames do not have the length and format in its header.",
    _UNSIZED_FLAC: "the FLAC header does not state a length, as when it is written to a pipe. Encode it to a file.",
    _BAD_OGG: "the Ogg file is damaged: a page is missing, or fails its checksum.",
    _CHAINED: "the Ogg file holds more than one stream. Put each in a file of its own.",
}

_RIFF, _RF64, _WAVE, _DS64, _FMT, _DATA, _FLAC, _OGGS, _ID3 = (
    int.from_bytes(tag, "little") for tag in b"RIFF,RF64,WAVE,ds64,fmt ,data,fLaC,OggS,ID3".split(b",")
)
_PCM, _IEEE_FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
# What SoX and FFmpeg write to a pipe, in place of a size that they do not know yet, is no less than this.
_UNKNOWN_SIZE = 0x7FFF0000
# By their codes in a frame. 0 is for those that the frame does not state there.
_FLAC_RATES = np.array([0, 88200, 176400, 192000, 8000, 16000, 22050, 24000, 32000, 44100, 48000, 96000, 0, 0, 0, -1])
_FLAC_BITS = np.array([0, 8, 12, -1, 16, 20, 24, 32])
# A packet of Opus holds up to 120 ms at 48 kHz, and one of Vorbis less.
_MOST_FRAMES_A_PACKET = 5760

_checked = jitable(boundscheck=True, error_model="numpy", no_cfunc_wrapper=True)


def _crc_table(polynomial: int, bits: int) -> np.ndarray:
    table = np.arange(256) << bits - 8
    for _ in range(8):
        table = (table << 1 ^ (table >> bits - 1) * polynomial) & (1 << bits) - 1
    return table


_FLAC_CRC, _OGG_CRC = _crc_table(0x07, 8), _crc_table(0x04C11DB7, 32)


def read_headers(files: Ragged) -> np.ndarray:
    """A row for each file. Raises SampleError for a bad one."""
    headers = np.zeros((len(files), 6), np.int64)
    _parse(files.data, files.starts, files.counts, headers)
    refuse_rows(headers[:, KIND] < 0, lambda row: _FAULTS[headers[row, KIND]])
    most = headers[:, FRAMES].copy()
    for row in np.flatnonzero(headers[:, KIND] >= CODED_WAV).tolist():
        with library.opened(files, row) as sound:
            headers[row, [FRAMES, CHANNELS, RATE]] = sound.frames, sound.channels, sound.samplerate
    frames = headers[:, FRAMES]
    refuse_rows(frames <= 0, lambda row: _FAULTS[_NO_SOUND])
    refuse_rows(frames > most, lambda row: f"the file is damaged: it is too small for its {frames[row]:,} frames.")
    return headers


@_checked
def _little(file: Any, place: int, count: int) -> int:
    """Bytes beyond the file count as 0."""
    value = 0
    for i in range(min(count, len(file) - place)):
        value |= int64(file[place + i]) << 8 * i
    return value


@_checked
def _big(file: Any, place: int, count: int) -> int:
    value = 0
    for i in range(place, place + count):
        value = value << 8 | (int64(file[i]) if i < len(file) else 0)
    return value


@_checked
def _wav(file: Any, header: Any) -> int:
    place, form, long_size = 12, 0, -1
    while True:
        if place + 8 > len(file):
            return _CUT
        tag, size = _little(file, place, 4), _little(file, place + 4, 4)
        place += 8
        if tag == _DATA:
            break
        if tag == _FMT and size >= 16:
            form = place
        elif tag == _DS64:
            long_size = _little(file, place + 8, 7)
        place += size + size % 2
    if size >= _UNKNOWN_SIZE > len(file):
        size = len(file) - place if long_size < 0 else long_size
    if place + size > len(file):
        return _CUT
    # What follows is another chunk, whose name is text, or padding. Some writers leave out the byte that aligns it.
    after = place + size + (size % 2 if _little(file, place + size, 1) == 0 else 0)
    if after + 8 <= min(_little(file, 4, 4) + 8, len(file)) and _little(file, after, 8) != 0:
        for i in range(3):
            if not 32 <= file[after + i] < 127:
                return _LONG_WAV
        name = _little(file, after, 3)
        if name != _ID3 and after + _little(file, after + 4, 4) > len(file):
            return _LONG_WAV
    coding, channels, rate = _little(file, form, 2), _little(file, form + 2, 2), _little(file, form + 4, 4)
    frame_bytes, width = _little(file, form + 12, 2), (_little(file, form + 14, 2) + 7) // 8
    if form == 0 or channels == 0 or rate == 0:
        return _BAD_WAV
    if coding == _EXTENSIBLE:
        coding = _little(file, form + 24, 2)
    if coding != _PCM and coding != _IEEE_FLOAT:
        header[FRAMES] = 8 * size + _MOST_FRAMES_A_PACKET
        return CODED_WAV
    is_known = 1 <= width <= 4 if coding == _PCM else width == 4 or width == 8
    if not is_known or frame_bytes != channels * width or _little(file, form + 8, 4) != rate * frame_bytes:
        return _BAD_WAV
    header[FRAMES], header[CHANNELS], header[RATE] = size // frame_bytes, channels, rate
    header[OFFSET], header[WIDTH] = place, width
    return INTEGER_WAV if coding == _PCM else FLOAT_WAV


@_checked
def _flac_frame(file: Any, place: int, block: int, header: Any, bits: int) -> tuple[int, int]:
    """The span of time of a frame that starts here and has the stream's format, or -1 twice."""
    codes = _big(file, place, 4)
    size_code, rate_code, layout = codes >> 12 & 15, codes >> 8 & 15, codes >> 4 & 15
    own_bits, channels = _FLAC_BITS[codes >> 1 & 7], layout + 1 if layout < 8 else 2
    if codes >> 17 != 0x7FFC or codes & 1 or channels != header[CHANNELS] or (own_bits != 0 and own_bits != bits):
        return -1, -1
    # The frame's number, or that of its first value, is coded as UTF-8 is.
    lead, ones = _big(file, place + 4, 1), 0
    while ones < 7 and lead << ones & 0x80:
        ones += 1
    number, end = lead & 0x7F >> ones, place + 5
    for _ in range(ones - 1):
        number, end = number << 6 | _big(file, end, 1) & 0x3F, end + 1
    size = 192 if size_code < 2 else 144 << size_code if size_code < 6 else 1 << size_code
    if size_code == 6 or size_code == 7:
        size, end = _big(file, end, size_code - 5) + 1, end + size_code - 5
    rate = _FLAC_RATES[rate_code]
    if 12 <= rate_code <= 14:
        count = 1 if rate_code == 12 else 2
        rate, end = _big(file, end, count) * (1000 if rate_code == 12 else 1 if rate_code == 13 else 10), end + count
    crc = 0
    for i in range(place, end + 1):
        crc = _FLAC_CRC[crc ^ _big(file, i, 1)]
    if crc != 0 or (rate_code != 0 and rate != header[RATE]):
        return -1, -1
    start = number if codes >> 16 & 1 else number * block
    return start, start + size


@_checked
def _flac(file: Any, first: int, header: Any) -> int:
    if first + 42 > len(file):
        return _CUT
    block, form, frames = (
        _big(file, first + 10, 2),
        _big(file, first + 18, 4),
        _big(file, first + 21, 5) & (1 << 36) - 1,
    )
    header[FRAMES], header[CHANNELS], header[RATE] = frames, (form >> 9 & 7) + 1, form >> 12
    if frames == 0:
        return _UNSIZED_FLAC
    # The last frame must end at that length. A frame takes at least 9 bytes, which bounds what a file may ask for.
    if header[RATE] > 0 and frames <= len(file) // 9 * block:
        for place in range(len(file) - 1, first + 41, -1):
            if file[place] == 0xFF:
                start, end = _flac_frame(file, place, block, header, (form >> 4 & 31) + 1)
                if start == frames:
                    break
                if end == frames:
                    return FLAC
    return _BAD_FLAC


@_checked
def _ogg(file: Any, header: Any) -> int:
    """Sets FRAMES to the most that its packets can hold."""
    place, number = 0, _little(file, 18, 4)
    while True:
        if place + 27 > len(file):
            return _CUT
        if _little(file, place, 4) != _OGGS:
            return _BAD_OGG
        end = place + 27 + int64(file[place + 26])
        for i in range(place + 27, min(end, len(file))):
            end += int64(file[i])
            header[FRAMES] += _MOST_FRAMES_A_PACKET * (file[i] < 255)
        if end > len(file):
            return _CUT
        crc = 0
        for i in range(place, end):
            crc = (crc << 8 & 0xFFFFFFFF) ^ _OGG_CRC[crc >> 24 ^ (0 if 22 <= i - place < 26 else int64(file[i]))]
        if crc != _little(file, place + 22, 4):
            return _BAD_OGG
        if _little(file, place + 14, 4) != _little(file, 14, 4):
            return _CHAINED
        if _little(file, place + 18, 4) != number:
            return _BAD_OGG
        if file[place + 5] & 4:  # the stream's last page
            return _CHAINED if _little(file, end, 4) == _OGGS else OGG
        place, number = end, number + 1


@cached_jit(nogil=True, boundscheck=True, error_model="numpy")
def _parse(data: np.ndarray, starts: np.ndarray, counts: np.ndarray, headers: np.ndarray) -> None:
    for row in range(len(headers)):
        file, header = data[starts[row] : starts[row] + counts[row]], headers[row]
        first = 0
        if _little(file, 0, 3) == _ID3:  # a tag, whose size has 7 bits a byte
            for i in range(6, 10):
                first = first << 7 | _little(file, i, 1) & 0x7F
            first += 10
        magic = _little(file, 0, 4)
        if magic in (_RIFF, _RF64) and _little(file, 8, 4) == _WAVE:
            header[KIND] = _wav(file, header)
        elif magic == _OGGS:
            header[KIND] = _ogg(file, header)
        elif _little(file, first, 4) == _FLAC:
            header[KIND] = _flac(file, first, header)
        else:
            header[KIND] = _UNKNOWN if len(file) else _EMPTY
