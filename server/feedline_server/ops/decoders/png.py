"""Plain PNG files straight to libpng, since Pillow's Python takes far longer than decoding a small picture does.

Plain means 8 bits a channel, no palette, no interlacing, and no chunk that could hold an orientation or a second frame.
It never calls a file damaged. What libpng refuses is left to Pillow, which has the last word.
"""

import struct
import zlib

import imagecodecs
import numpy as np

from feedline_server.graph.ragged import Ragged
from feedline_server.ops.decoders.formats.png import CHANNELS

_START = b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR"
_HEADER, _CHUNK = struct.Struct(">16xIIBB3s"), struct.Struct(">I4s")
_FIRST_CHUNK = 8
_FRAMING = 12  # a chunk's length, name and checksum
# Chunks that change no pixel, each with its length.
_NOTES = {b"gAMA": 4, b"cHRM": 32, b"sRGB": 1, b"pHYs": 9, b"tIME": 7}
_MAX_SIDE = 1 << 24


def png_shapes(files: Ragged, rows: np.ndarray) -> list[tuple[int, int, int]]:
    """The height, width and channels of the files in these rows, or zeros where one is not a plain PNG."""
    return [_plain_shape(file) or (0, 0, 0) for file in _views(files, rows)]


def decode_pngs(files: Ragged, rows: np.ndarray, corners: np.ndarray, out: Ragged) -> list[int]:
    """Fill these rows of `out`, which is uint8 with RGB or the file's own channels. Returns those that are done."""
    done, windows = [], np.column_stack([rows, out.offsets[rows], corners[rows], out.shapes[rows]]).tolist()
    for file, (row, start, top, left, height, width, channels) in zip(_views(files, rows), windows, strict=True):
        try:
            pixels = imagecodecs.png_decode(file)  # type: ignore[arg-type]
        except imagecodecs.PngError:
            continue
        window = np.atleast_3d(pixels[top : top + height, left : left + width])
        if window.shape[2] != channels:
            window = window[..., : 1 if window.shape[2] < 3 else 3]
        out.data[start : start + height * width * channels].reshape(height, width, channels)[...] = window
        done.append(row)
    return done


def _views(files: Ragged, rows: np.ndarray) -> list[memoryview]:
    data, places = files.data.data, zip(files.starts[rows].tolist(), files.counts[rows].tolist(), strict=True)
    return [data[start : start + size] for start, size in places]


def _plain_shape(file: memoryview) -> tuple[int, int, int] | None:
    if len(file) < _HEADER.size or file[: len(_START)] != _START:
        return None
    width, height, depth, colour_type, methods = _HEADER.unpack_from(file)
    is_plain = depth == 8 and colour_type in CHANNELS and not any(methods) and _has_plain_chunks(file)
    is_possible = 0 < height <= _MAX_SIDE and 0 < width <= _MAX_SIDE
    return (height, width, CHANNELS[colour_type]) if is_plain and is_possible else None


def _has_plain_chunks(file: memoryview) -> bool:
    """Whether the header and any notes are sound, and whole IDAT chunks and then the end follow them."""
    at, in_pixels = _FIRST_CHUNK, False
    while at + _FRAMING <= len(file):
        size, name = _CHUNK.unpack_from(file, at)
        end = at + _FRAMING + size
        if name == b"IDAT":  # libpng checks these
            in_pixels = True
        elif in_pixels:
            return name == b"IEND" and end <= len(file)
        else:
            is_known = at == _FIRST_CHUNK or _NOTES.get(name) == size
            if not is_known or zlib.crc32(file[at + 4 : end - 4]).to_bytes(4) != file[end - 4 : end]:
                return False
        at = end
    return False
