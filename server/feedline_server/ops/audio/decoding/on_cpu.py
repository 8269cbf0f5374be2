"""Decodes a run of sound files: plain WAV and FLAC natively, and the rest by the library."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import carray, float32, float64, int16, int32, uint8

from feedline_server.graph.hangs import limited, run_watched
from feedline_server.graph.ragged import Ragged
from feedline_server.native.primitives import copy_bytes, inner, native, pointer, round_half_away
from feedline_server.ops.audio.decoding import library
from feedline_server.ops.audio.decoding.flac import decode_flac
from feedline_server.ops.audio.decoding.headers import (
    CHANNELS,
    CODED_FLOATS,
    END,
    FLOAT_WAV,
    FRAMES,
    KIND,
    OFFSET,
    PLAIN_FLAC,
    WIDTH,
)
from feedline_server.ops.audio.sinc import Filters, resample
from feedline_server.ops.common.pieces import RowParams

_FLOATS = 0  # in place of the size of the result's integers


@dataclass(frozen=True)
class Sounds(RowParams):
    headers: np.ndarray
    firsts: np.ndarray  # the frames to start at, from which on the headers count theirs
    steps: np.ndarray  # the file's rate over the result's
    filters: Filters


def decode_sounds(sounds: Sounds, files: Ragged, out: Ragged) -> None:
    headers, size = sounds.headers, _FLOATS if out.dtype.kind == "f" else out.dtype.itemsize
    kinds, channels = headers[:, KIND], out.shapes[:, 1:].prod(axis=1)
    # Integers that are neither mixed nor resampled only move to the top bits of their new type.
    is_kept = (channels == headers[:, CHANNELS]) & (sounds.steps == 1)
    is_direct = is_kept & ((size == _FLOATS) | ((kinds != FLOAT_WAV) & (kinds != CODED_FLOATS)))
    targets = np.stack([out.addresses, out.counts, channels, is_direct], axis=1)
    if (kinds <= FLOAT_WAV).any():
        sources = files.addresses + sounds.firsts * headers[:, CHANNELS] * headers[:, WIDTH]
        _decode_wavs(sources, headers, targets, sounds.steps, sounds.filters, size)

    is_left = kinds > FLOAT_WAV
    # The library can seek, so a later part of a long recording is left to it.
    if len(rows := np.flatnonzero((kinds == PLAIN_FLAC) & (sounds.firsts == 0))):
        _decode_flacs(files.addresses, headers, targets, sounds.steps, sounds.filters, size, rows, is_left)

    def decode_the_rest() -> None:
        for row in np.flatnonzero(is_left).tolist():
            shape = headers[row, FRAMES], headers[row, CHANNELS]
            # `out` is the host stage's memory, which no other batch gets while a view of it lives.
            values = out[row].reshape(shape) if is_direct[row] else np.empty(shape, np.float32)
            with limited(row, file := files[row], values.nbytes):
                library.decode(
                    file, row, library.Part(*headers[row, OFFSET:].tolist()), values, int(sounds.firsts[row])
                )
            if not is_direct[row]:
                _finish(values.reshape(-1), shape[1], targets[row], sounds.steps[row], sounds.filters, size)

    if is_left.any():
        run_watched(decode_the_rest)


@inner
def _integer(data: Any, i: int, width: int) -> int:
    """At the top of 32 bits. The bytes may lie at any address."""
    if width == 1:
        return int32((data[i] - 128) << 24)
    if width == 2:
        return int32(data[2 * i] << 16 | data[2 * i + 1] << 24)
    if width == 3:
        return int32(data[3 * i] << 8 | data[3 * i + 1] << 16 | data[3 * i + 2] << 24)
    return int32(data[4 * i] | data[4 * i + 1] << 8 | data[4 * i + 2] << 16 | data[4 * i + 3] << 24)


@inner
def _read_wav(address: int, header: Any, target: int, size: int) -> None:
    count, width, source = header[FRAMES] * header[CHANNELS], header[WIDTH], address + header[OFFSET]
    data, floats = pointer(source, uint8), pointer(target, float32)
    if width == size or (header[KIND] == FLOAT_WAV and width == 4):
        copy_bytes(target, source, count * width)
    elif header[KIND] == FLOAT_WAV:
        aligned = np.empty(count, np.float64)
        copy_bytes(aligned.ctypes.data, source, 8 * count)
        for i in range(count):
            floats[i] = aligned[i]
    elif size == _FLOATS and width == 2:  # the usual case, in a loop of its own so that it is vectorised
        for i in range(count):
            floats[i] = float32(int16(data[2 * i] | data[2 * i + 1] << 8)) * float32(2.0**-15)
    else:
        shorts, integers = pointer(target, int16), pointer(target, int32)
        for i in range(count):
            value = _integer(data, i, width)
            if size == _FLOATS:
                floats[i] = float32(value) * float32(2.0**-31)
            elif size == 2:
                shorts[i] = value >> 16
            else:
                integers[i] = value


@native
def _finish(
    values: np.ndarray, own_channels: int, target: np.ndarray, step: float, filters: Filters, size: int
) -> None:
    """Mix `values` in place, resample them, and write them in the result's type."""
    address, count, channels = target[0], target[1], target[2]
    if channels != own_channels:
        frames, floats = len(values) // own_channels, pointer(values.ctypes.data, float32)
        for frame in range(frames):
            total = float32(0)
            for channel in range(own_channels):
                total += floats[frame * own_channels + channel]
            floats[frame] = total / float32(own_channels)
        values = values[:frames]
    if step != 1:
        resampled = np.empty(count, np.float32)
        resample(values, channels, step, filters, resampled)
        values = resampled
    if size == _FLOATS:
        copy_bytes(address, values.ctypes.data, 4 * len(values))
        return
    shorts, integers, highest = pointer(address, int16), pointer(address, int32), float64((1 << 8 * size - 1) - 1)
    for i in range(len(values)):
        whole = round_half_away(values[i] * highest)
        whole = min(max(whole, -highest - 1), highest) if whole == whole else 0.0
        if size == 2:
            shorts[i] = int16(whole)
        else:
            integers[i] = int32(whole)


@native
def _decode_wavs(
    sources: np.ndarray, headers: np.ndarray, targets: np.ndarray, steps: np.ndarray, filters: Filters, size: int
) -> None:
    for row in range(len(headers)):
        header, target = headers[row], targets[row]
        if header[KIND] > FLOAT_WAV:
            continue
        is_direct = target[3] != 0
        values = np.empty(0 if is_direct else header[FRAMES] * header[CHANNELS], np.float32)
        _read_wav(sources[row], header, target[0] if is_direct else np.int64(values.ctypes.data), size * is_direct)
        if not is_direct:
            _finish(values, header[CHANNELS], target, steps[row], filters, size)


@native
def _decode_flacs(
    sources: np.ndarray,
    headers: np.ndarray,
    targets: np.ndarray,
    steps: np.ndarray,
    filters: Filters,
    size: int,
    rows: np.ndarray,
    is_left: np.ndarray,
) -> None:
    for row in rows:
        header, target = headers[row], targets[row]
        file = carray(pointer(sources[row] + header[OFFSET], uint8), header[END] - header[OFFSET])
        is_direct = target[3] != 0
        values = np.empty(0 if is_direct else header[FRAMES] * header[CHANNELS], np.float32)
        address = target[0] if is_direct else np.int64(values.ctypes.data)
        is_left[row] = not decode_flac(file, address, header[FRAMES], size * is_direct)
        if not (is_direct or is_left[row]):
            _finish(values, header[CHANNELS], target, steps[row], filters, size)
