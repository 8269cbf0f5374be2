"""Decodes FLAC (RFC 9639) natively. It judges nothing: a file that it declines goes to the library.

It reads bytes from anyone. Those beyond the file count as zeros, and every other index is bounded by the stream's
block size, so a loop of `vectorised` accesses needs no checks.
"""

from typing import Any

import numpy as np
from numba import float32, int16, int32, int64, uint64
from numba.cpython.unsafe.numbers import leading_zeros

from feedline_server.native.compiling import jit
from feedline_server.native.fields import big, checked
from feedline_server.native.primitives import inner, pointer
from feedline_server.native.vectors import Memory, Value, vectorised
from feedline_server.ops.audio.decoding.checksums import FLAC_FRAME_CRC, FLAC_HEADER_CRC

# By their codes in a frame. 0 is for those that the frame does not state there.
_RATES = np.array([0, 88200, 176400, 192000, 8000, 16000, 22050, 24000, 32000, 44100, 48000, 96000, 0, 0, 0, -1])
_BITS = np.array([0, 8, 12, -1, 16, 20, 24, 32])
_LEFT_SIDE, _SIDE_RIGHT, _MID_SIDE = 8, 9, 10
_CONSTANT, _VERBATIM, _FIXED, _LINEAR = 0, 1, 8, 32
_FIXED_WEIGHTS = np.array([[0, 0, 0, 0], [1, 0, 0, 0], [2, -1, 0, 0], [3, -3, 1, 0], [4, -6, 4, -1]])
# A signal has this many zeros before its values, for the weights of 0 that fill a group of four.
_MOST_WEIGHTS = 32
# Two codes of this many bits fit in what one `_peek` gives.
_SHORT_CODE = 28
_DECLINED = -1


@checked
def stream_info(file: Any) -> tuple[int, int, int, int, int]:
    """The largest block, the length, the channels, the rate and the bits of a value."""
    form = big(file, 18, 4)
    return big(file, 10, 2), big(file, 21, 5) & (1 << 36) - 1, (form >> 9 & 7) + 1, form >> 12, (form >> 4 & 31) + 1


@checked
def frame_header(file: Any, place: int, stream: tuple[int, int, int, int, int]) -> tuple[int, int, int]:
    """The span of time of a frame that starts here and has the stream's format, and the header's end. Else -1s."""
    block, _, channels, rate, bits = stream
    codes = big(file, place, 4)
    size_code, rate_code, layout = codes >> 12 & 15, codes >> 8 & 15, codes >> 4 & 15
    own_bits, own_channels = _BITS[codes >> 1 & 7], layout + 1 if layout < _LEFT_SIDE else 2
    if codes >> 17 != 0x7FFC or codes & 1 or own_channels != channels or (own_bits != 0 and own_bits != bits):
        return -1, -1, -1
    # The frame's number, or that of its first value, is coded as UTF-8 is.
    lead, ones = big(file, place + 4, 1), 0
    while ones < 7 and lead << ones & 0x80:
        ones += 1
    number, end = lead & 0x7F >> ones, place + 5
    for _ in range(ones - 1):
        number, end = number << 6 | big(file, end, 1) & 0x3F, end + 1
    size = 192 if size_code < 2 else 144 << size_code if size_code < 6 else 1 << size_code
    if size_code == 6 or size_code == 7:
        size, end = big(file, end, size_code - 5) + 1, end + size_code - 5
    own_rate = _RATES[rate_code]
    if 12 <= rate_code <= 14:
        count, unit = 1 if rate_code == 12 else 2, 1000 if rate_code == 12 else 1 if rate_code == 13 else 10
        own_rate, end = big(file, end, count) * unit, end + count
    crc = 0
    for i in range(place, end + 1):
        crc = FLAC_HEADER_CRC[crc ^ big(file, i, 1)]
    if crc != 0 or (rate_code != 0 and own_rate != rate):
        return -1, -1, -1
    start = number if codes >> 16 & 1 else number * block
    return start, start + size, end + 1


@inner
def decode_flac(file: np.ndarray, target: int, frames: int, size: int) -> bool:
    """Write the first `frames` to an address: as integers of `size` bytes or, for 0, as floats. False if it declines.

    The file must have the stream's info in full, and 8, 16 or 24 bits a value.
    """
    stream = stream_info(file)
    block, _, channels, _, bits = stream
    signals, weights = np.zeros((channels, _MOST_WEIGHTS + block), np.int64), np.empty(_MOST_WEIGHTS, np.int64)
    place, done = _first_frame(file), int64(0)
    while done < frames:
        start, end, body = frame_header(file, place, stream)
        layout = big(file, place + 3, 1) >> 4
        if start != done or end - start > block or layout > _MID_SIDE or big(file, place + 2, 1) >> 4 == 0:
            return False
        at = 8 * body
        for channel in range(channels):
            is_side = layout >= _LEFT_SIDE and channel == (layout != _SIDE_RIGHT)
            at = _subframe(file, at, bits + is_side, signals[channel], end - start, weights)
            if at == _DECLINED:
                return False
        after, count = (at + 7 >> 3) + 2, min(end, frames) - start
        if after > len(file) or _field(file, at, -at & 7) or _frame_crc(file, place, after):
            return False
        if layout >= _LEFT_SIDE:
            _restore_stereo(signals[0][_MOST_WEIGHTS:], signals[1][_MOST_WEIGHTS:], count, layout)
        if not _write(signals, count, bits, target + done * channels * (size if size else 4), size):
            return False
        place, done = after, end
    return True


@inner
def _first_frame(file: np.ndarray) -> int:
    """The end of the file, unless the metadata begins with the stream's info and is in order."""
    place, is_last = int64(4), False
    while not is_last:
        header = big(file, place, 4)
        kind, is_last = header >> 24 & 127, header >> 31 == 1
        if (kind == 0) != (place == 4) or kind == 127:
            return len(file)
        place += 4 + (header & 0xFFFFFF)
    return place


@vectorised
def _eight_bytes(file: Memory, place: Value) -> Value:
    return file.load(place, 8).from_big_endian()


@inner
def _peek(file: np.ndarray, at: int) -> int:
    """At least 57 bits from the bit `at` on, at the top of the result, and then zeros."""
    place = at >> 3
    last = len(file) - 8
    if place <= last:
        return _eight_bytes(file, place) << (at & 7)
    return _eight_bytes(file, last) << at - 8 * last if place < len(file) else 0


@inner
def _top(word: int, bits: int) -> int:
    # In two steps, since a shift by 64 is undefined.
    return int64(uint64(word) >> uint64(1) >> uint64(63 - bits))


@inner
def _field(file: np.ndarray, at: int, bits: int) -> int:
    return _top(_peek(file, at), bits)


@inner
def _signed(file: np.ndarray, at: int, bits: int) -> int:
    return _peek(file, at) >> 64 - bits if bits else 0


@inner
def _zeros(file: np.ndarray, at: int) -> int:
    """How many come before the next 1, or the end of the file."""
    end = at
    while end < 8 * len(file) and not _peek(file, end):
        end += 57
    return end - at + leading_zeros(_peek(file, end))


@inner
def _subframe(file: np.ndarray, at: int, bits: int, signal: np.ndarray, count: int, weights: np.ndarray) -> int:
    """One channel of a frame. Returns the bit after it."""
    header, values = _field(file, at, 8), signal[_MOST_WEIGHTS:]
    kind, wasted = header >> 1, _zeros(file, at + 8) + 1 if header & 1 else 0
    at, bits = at + 8 + wasted, bits - wasted
    is_fixed, is_linear = _FIXED <= kind <= _FIXED + 4, _LINEAR <= kind < _LINEAR + _MOST_WEIGHTS
    order = kind - _FIXED if is_fixed else kind - _LINEAR + 1 if is_linear else count if kind == _VERBATIM else 1
    if bits <= 0 or order > count or not (is_fixed or is_linear or kind <= _VERBATIM):
        return _DECLINED
    for i in range(order):
        values[i], at = _signed(file, at, bits), at + bits
    if kind == _CONSTANT:
        values[:count] = values[0]
    elif kind != _VERBATIM:
        precision = shift = int64(0)
        if is_linear:
            precision, shift, at = _field(file, at, 4) + 1, _signed(file, at + 4, 5), at + 9
        if precision > 15 or shift < 0:
            return _DECLINED
        weights[:] = 0
        for i in range(order):
            weights[i], at = _signed(file, at, precision) if is_linear else _FIXED_WEIGHTS[order, i], at + precision
        at = _predicted(file, at, signal, count, weights, order, shift)
    for i in range(count if wasted else 0):
        values[i] <<= wasted
    return at


@inner
def _predicted(
    file: np.ndarray, at: int, signal: np.ndarray, count: int, weights: np.ndarray, order: int, shift: int
) -> int:
    """Add each residual to its prediction. In one loop, the two chains of dependent steps overlap."""
    method, halvings = _field(file, at, 2), _field(file, at + 2, 4)
    at, width, each = at + 6, 4 + method, count >> halvings
    if method > 1 or each << halvings != count or each < order:
        return _DECLINED
    for partition in range(1 << halvings):
        rice, at = _field(file, at, width), at + width
        first, end = _MOST_WEIGHTS + max(order, partition * each), _MOST_WEIGHTS + (partition + 1) * each
        if rice == (1 << width) - 1:  # plain numbers
            bits, at = _field(file, at, 5), at + 5
            for i in range(first, end):
                _predict(signal, i, weights, order, shift, _signed(file, at, bits))
                at += bits
            continue
        word = _peek(file, at)
        for i in range(first, end):
            zeros = leading_zeros(word)
            length = zeros + 1 + rice
            if length <= _SHORT_CODE:
                # From a place that was known a value earlier, so that the next code does not wait for a load.
                rest, word = _top(word << zeros + 1, rice), _peek(file, at) << length
                at += length
            else:
                zeros = _zeros(file, at)
                rest, at = _field(file, at + zeros + 1, rice), at + zeros + 1 + rice
                word = _peek(file, at)
                if at > 8 * len(file) or zeros >> 32 - rice:
                    return _DECLINED
            folded = zeros << rice | rest
            _predict(signal, i, weights, order, shift, folded >> 1 ^ -(folded & 1))
    return at


@vectorised
def _four_terms(signal: Memory, i: Value, weights: Memory, first: Value) -> Value:
    # The newest comes last, so that the others can be added while it is computed.
    terms = [signal.load(i - first - 1 - j) * weights.load(first + j) for j in (3, 2, 1, 0)]
    return terms[0] + terms[1] + terms[2] + terms[3]


@vectorised
def _store(signal: Memory, i: Value, value: Value) -> None:
    signal.store(i, value)


@jit(error_model="numpy", forceinline=True)
def _predict(signal: np.ndarray, i: int, weights: np.ndarray, order: int, shift: int, residual: int) -> None:
    total = _four_terms(signal, i, weights, 4) if order > 4 else 0
    first = 8
    while first < order:
        total, first = total + _four_terms(signal, i, weights, first), first + 4
    _store(signal, i, residual + (total + _four_terms(signal, i, weights, 0) >> shift))


@inner
def _frame_crc(file: np.ndarray, place: int, end: int) -> int:
    """0 if these bytes end with their checksum."""
    crc = int64(0)
    while place + 8 <= end:
        word, crc = _eight_bytes(file, place) ^ crc << 48, 0
        for i in range(8):
            crc ^= FLAC_FRAME_CRC[i, word >> 8 * i & 255]
        place += 8
    for i in range(place, end):
        crc = crc << 8 & 0xFFFF ^ FLAC_FRAME_CRC[0, crc >> 8 ^ file[i]]
    return crc


@inner
def _restore_stereo(left: np.ndarray, right: np.ndarray, count: int, layout: int) -> None:
    for i in range(count):
        one, other = left[i], right[i]
        if layout == _LEFT_SIDE:
            right[i] = one - other
        elif layout == _SIDE_RIGHT:
            left[i] = one + other
        else:
            total = one << 1 | other & 1
            left[i], right[i] = total + other >> 1, total - other >> 1


@inner
def _write(signals: np.ndarray, count: int, bits: int, target: int, size: int) -> bool:
    """Interleaved, and scaled as a WAV file's values are. False if one does not fit its bits."""
    channels, beyond = len(signals), int64(0)
    floats, shorts, integers = pointer(target, float32), pointer(target, int16), pointer(target, int32)
    for channel in range(channels):
        values = signals[channel][_MOST_WEIGHTS:]
        for i in range(count):
            beyond |= values[i] + (1 << bits - 1) >> bits
            value, place = int32(values[i] << 32 - bits), i * channels + channel
            if size == 0:
                floats[place] = float32(value) * float32(2.0**-31)
            elif size == 2:
                shorts[place] = value >> 16
            else:
                integers[place] = value
    return beyond == 0
