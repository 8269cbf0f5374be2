"""Turns Planes into upright bytes on the CPU, without the GIL. convert.cu has the same arithmetic."""

from typing import Any

import numpy as np

from feedline_server.native.primitives import copy_bytes, inner, native
from feedline_server.native.vectors import Memory, Value, interleaved, steps, vectorised
from feedline_server.ops.video.planes import GAIN_BITS, GROUP, PLACE

_PLACE_BYTES, _PLACE_WORDS = PLACE.itemsize, PLACE.itemsize // 4
_BOX, _FIELDS, _BLACK = map((PLACE.names or ()).index, ("box", "fields", "black"))
# So many rows are turned at once, so that the result is written in runs also when they become columns.
_BAND = 16


@vectorised
def _convert_row(
    band: Memory, to: Value, data: Memory, luma: Value, u: Value, v: Value, pitch: Value, words: Memory, place: Value
) -> None:
    def centred(at: Value, lanes: int, centre: Value | int) -> Value:
        return (data.load(at, lanes).to(np.int16) - centre) << (16 - GAIN_BITS)

    def times(values: Value, gain: Value) -> Value:
        """In the form that becomes one instruction."""
        return ((values.to(np.int32) * gain) >> 16).to(np.int16)

    black, y_gain, v_red, u_green, v_green, u_blue = (words.load(place + _BLACK + i).to(np.int16) for i in range(6))
    for x in steps(pitch, GROUP):
        grey = times(centred(luma + x, GROUP, black), y_gain)
        us, vs = (centred(plane + (x >> 1), GROUP // 2, 128) for plane in (u, v))
        tints = times(vs, v_red), times(us, u_green) + times(vs, v_green), times(us, u_blue)
        channels = [(grey + tint.pick(i // 2 for i in range(GROUP))).clip(0, 255).to(np.uint8) for tint in tints]
        band.store(to + x * 3, interleaved(channels))


@inner
def _place_band(target: np.ndarray, at: int, band: np.ndarray, start: int, rows: int, clip: Any, top: int) -> None:
    """Rows from `top` on lie at `start` in `band`, and their frame at `at` in `target`."""
    height, width, pitch = clip.height, clip.width, 3 * clip.pitch
    down, across = (3, 3 * height) if clip.transposed else (3 * width, 3)
    if clip.flips[0]:
        at, down = at + (height - 1) * down, -down
    if clip.flips[1]:
        at, across = at + (width - 1) * across, -across
    to, source = np.int64(target.ctypes.data) + at + top * down, np.int64(band.ctypes.data) + start
    if across == 3:
        for y in range(rows):
            copy_bytes(to + y * down, source + y * pitch, 3 * width)
        return
    for x in range(width):
        for y in range(rows):
            copy_bytes(to + y * down + x * across, source + y * pitch + 3 * x, 3)


@native
def convert_clips(data: np.ndarray, words: np.ndarray, table: np.ndarray, fill: np.ndarray, target: np.ndarray) -> None:
    """`words` is `data` as int32. The table's `source` and `target` are offsets."""
    for row in range(len(table)):
        clip = table[row]
        height, pitch, size = clip.height, clip.pitch, 3 * clip.height * clip.width
        band = np.empty(3 * _BAND * pitch, np.uint8)
        for frame in range(clip.frames):
            place, at = clip.source // 4 + frame * _PLACE_WORDS, clip.target + frame * size
            if words[place + _BOX] < 0:
                for i in range(size):
                    target[at + i] = fill[i % 3]
                continue
            box = clip.source + clip.frames * _PLACE_BYTES + words[place + _BOX] * clip.box_bytes
            for top in range(0, height, _BAND):
                rows = min(_BAND, height - top)
                if clip.packed:
                    _place_band(target, at, data, box + 3 * top * pitch, rows, clip, top)
                    continue
                for y in range(top, top + rows):
                    chroma = y >> 2 << 1 | y & 1 if words[place + _FIELDS] else y >> clip.shares_rows
                    u = box + height * pitch + chroma * pitch // 2
                    v = u + (height >> clip.shares_rows) * pitch // 2
                    _convert_row(band, 3 * (y - top) * pitch, data, box + y * pitch, u, v, pitch, words, place)
                _place_band(target, at, band, np.int64(0), rows, clip, top)
