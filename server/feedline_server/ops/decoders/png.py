"""Plain PNG files without Pillow, whose Python takes far longer than decoding a small picture does.

Plain means 8 bits a channel, no palette, no interlacing, and no chunk that could hold an orientation or a second frame.
It never calls a file damaged. What it is not sure of, it leaves to Pillow, which has the last word.
"""

import ctypes
import zlib

import numpy as np
from llvmlite import binding
from numba import int32, int64, types, uint64, uintp

from feedline_server.graph.ragged import Ragged
from feedline_server.native.primitives import inner, native


def _link_zlib() -> bool:
    """Python's own module would take the GIL for each file. On Linux, Pillow's wheel needs this library too."""
    try:
        address = ctypes.cast(ctypes.CDLL("libz.so.1").uncompress, ctypes.c_void_p).value
    except OSError:
        return False
    binding.add_symbol("feedline_uncompress", address)
    return True


_HAS_ZLIB = _link_zlib()
_uncompress = types.ExternalFunction("feedline_uncompress", int32(uintp, uintp, uintp, int64))

_SIGNATURE = np.frombuffer(b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR", np.uint8)
_IHDR_START, _WIDTH, _HEIGHT, _DEPTH, _COLOUR_TYPE, _METHODS, _IHDR_END = 8, 16, 20, 24, 25, 26, 33
_IDAT, _IEND = map(int.from_bytes, (b"IDAT", b"IEND"))
_FRAMING = 12  # a chunk's length, name and checksum
# Chunks that change no pixel, each with its length.
_NOTES = np.array(
    [
        (int.from_bytes(name), size)
        for name, size in {b"gAMA": 4, b"cHRM": 32, b"sRGB": 1, b"pHYs": 9, b"tIME": 7}.items()
    ]
)
_CHANNELS = np.array([1, 0, 3, 0, 2, 0, 4])  # by colour type
_CRC = np.array([zlib.crc32(bytes([byte]), 0xFFFFFFFF) ^ 0xFFFFFFFF for byte in range(256)])
_SUB, _UP, _AVERAGE, _PAETH = 1, 2, 3, 4
_MAX_SIDE = 1 << 24


def png_shapes(files: Ragged, rows: np.ndarray) -> np.ndarray:
    """The height, width and channels of the files in these rows, or zeros where one is not a plain PNG."""
    shapes = np.zeros((len(rows), 3), np.int64)
    if _may_be_png(files, rows):
        _measure_all(files.data, files.starts[rows], files.counts[rows], shapes)
    return shapes


def decode_pngs(files: Ragged, rows: np.ndarray, corners: np.ndarray, out: Ragged) -> np.ndarray:
    """Fill these rows of `out`, which is uint8 with RGB or the file's own channels. Returns which of them are done."""
    shapes = png_shapes(files, rows)
    done = shapes[:, 0] > 0
    if done.any():
        places = corners[rows], out.shapes[rows], out.data, out.offsets[rows]
        _decode_all(files.data, files.starts[rows], files.counts[rows], shapes, *places, done)
    return done


def _may_be_png(files: Ragged, rows: np.ndarray) -> bool:
    """Spares a data set without PNG files the compiling."""
    return _HAS_ZLIB and _SIGNATURE[0] in files.data[files.starts[rows[files.counts[rows] > 0]]]


@inner
def _word(file: np.ndarray, at: int) -> int:
    value = 0
    for i in range(at, at + 4):
        value = value << 8 | file[uint64(i)]
    return value


@native
def _measure_all(data: np.ndarray, starts: np.ndarray, sizes: np.ndarray, shapes: np.ndarray) -> None:
    for row in range(len(starts)):
        file = data[starts[row] : starts[row] + sizes[row]]
        if len(file) > _IHDR_END and _has_plain_header(file) and _has_plain_chunks(file):
            height, width = _word(file, int64(_HEIGHT)), _word(file, int64(_WIDTH))
            if 0 < height <= _MAX_SIDE and 0 < width <= _MAX_SIDE:
                shapes[row, 0], shapes[row, 1], shapes[row, 2] = height, width, _CHANNELS[file[_COLOUR_TYPE]]


@inner
def _has_plain_header(file: np.ndarray) -> bool:
    for i in range(len(_SIGNATURE)):
        if file[i] != _SIGNATURE[i]:
            return False
    if file[_METHODS] | file[_METHODS + 1] | file[_METHODS + 2]:
        return False
    return file[_DEPTH] == 8 and file[_COLOUR_TYPE] < len(_CHANNELS) and _CHANNELS[file[_COLOUR_TYPE]] > 0


@inner
def _has_plain_chunks(file: np.ndarray) -> bool:
    """Whether the header and any notes are sound, and whole IDAT chunks and then the end follow them."""
    at, in_pixels = int64(_IHDR_START), False
    while at + _FRAMING <= len(file):
        size, name = _word(file, at), _word(file, at + 4)
        if at + _FRAMING + size > len(file):
            return False
        if name == _IDAT:  # zlib's own checksum covers these
            in_pixels = True
        elif in_pixels:
            return name == _IEND
        else:
            known, crc = at == _IHDR_START, 0xFFFFFFFF
            for note in range(len(_NOTES)):
                known |= name == _NOTES[note, 0] and size == _NOTES[note, 1]
            if not known:
                return False
            for i in range(at + 4, at + 8 + size):
                crc = _CRC[(crc ^ file[i]) & 255] ^ crc >> 8
            if crc ^ 0xFFFFFFFF != _word(file, at + 8 + size):
                return False
        at += _FRAMING + size
    return False


@native
def _decode_all(
    data: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    shapes: np.ndarray,
    corners: np.ndarray,
    windows: np.ndarray,
    target: np.ndarray,
    offsets: np.ndarray,
    done: np.ndarray,
) -> None:
    for row in range(len(starts)):
        if not done[row]:
            continue
        top, left, width, channels = corners[row, 0], corners[row, 1], windows[row, 1], windows[row, 2]
        height, stored, to = shapes[row, 0], shapes[row, 2], offsets[row]
        stride = 1 + shapes[row, 1] * stored  # each line starts with its filter's number
        lines = np.empty(height * stride, np.uint8)
        done[row] = _inflate(data[starts[row] : starts[row] + sizes[row]], lines)
        for y in range(height):
            done[row] = done[row] and lines[y * stride] <= _PAETH
        for y in range(top + windows[row, 0] if done[row] else 0):
            _unfilter(lines, y * stride + 1, (left + width) * stored, stored, stride)
            if y < top:
                continue
            at = y * stride + 1 + left * stored
            if channels == stored:
                for i in range(width * channels):
                    target[uint64(to + i)] = lines[uint64(at + i)]
            else:
                for x in range(width):
                    for c in range(3):
                        target[uint64(to + 3 * x + c)] = lines[uint64(at + x * stored + c * (stored > 2))]
            to += width * channels


@inner
def _inflate(file: np.ndarray, lines: np.ndarray) -> bool:
    """Whether the pixels of a file with plain chunks just fill `lines`, and their checksum holds."""
    packed, length, at = np.empty(len(file), np.uint8), 0, int64(_IHDR_END)
    while _word(file, at + 4) != _IEND:
        size = _word(file, at)
        if _word(file, at + 4) == _IDAT:
            for i in range(size):
                packed[uint64(length + i)] = file[uint64(at + 8 + i)]
            length += size
        at += _FRAMING + size
    room = np.empty(1, np.int64)
    room[0] = len(lines)
    status = _uncompress(lines.ctypes.data, room.ctypes.data, packed.ctypes.data, length)
    return status == 0 and room[0] == len(lines)


@inner
def _unfilter(lines: np.ndarray, start: int, count: int, channels: int, stride: int) -> None:
    """Undo a line's filter in place. What lies beyond the picture counts as 0."""
    kind, has_above = lines[start - 1], start > stride
    for at in range(start, start + count if kind else start):
        has_left = at >= start + channels
        left = int64(lines[uint64(at - channels)]) if has_left else 0
        above = int64(lines[uint64(at - stride)]) if has_above else 0
        if kind == _PAETH:
            corner = int64(lines[uint64(at - stride - channels)]) if has_left and has_above else 0
            to_left, to_above, to_corner = abs(above - corner), abs(left - corner), abs(left + above - 2 * corner)
            # With masks, since no branch on these could be predicted.
            guess = above ^ ((above ^ corner) & (to_corner - to_above) >> 63)
            guess = left ^ ((left ^ guess) & (min(to_above, to_corner) - to_left) >> 63)
        else:
            guess = left if kind == _SUB else above if kind == _UP else (left + above) >> 1
        lines[uint64(at)] += guess
