"""Reads the coded data (F.2.2) into coefficients."""

from typing import Any

import numpy as np
from numba import int64, uint64

from feedline_server.native.primitives import inner
from feedline_server.native.vectors import Memory, Value, vectorised
from feedline_server.ops.decoders.jpeg.cpu.huffman import ENDS_BLOCK, LOOKUP_BITS, NO_CODE, long_step
from feedline_server.ops.decoders.jpeg.cpu.transform import PLACES
from feedline_server.ops.decoders.jpeg.verdicts import COMPLETE, DAMAGED, IRREGULAR

# Room behind the stream. The position is checked after each block, which has at most 64 symbols of 27 bits.
OVERRUN = 256
# A reader's state: three DC predictions, the position in bits, the restart interval, and the MCUs read of it.
STATE_SIZE = 6
_POSITION, _INTERVAL, _DONE = 3, 4, 5
_RST0, _EOI = 0xD0, 0xD9
_CHUNK = 32
UNMARKED = 0

# Where each coefficient of the stream belongs in a block (figure A.6). A bad run can pass the end by 15.
_DIAGONALS = sorted(range(64), key=lambda i: (i // 8 + i % 8, i // 8 if (i // 8 + i % 8) % 2 else i % 8))
ZIGZAG = PLACES.ravel()[_DIAGONALS + [63] * 15].astype(np.uint8)


@vectorised
def _copy_chunk(stream: Memory, to: Value, file: Memory, at: Value) -> Value:
    """Returns whether it holds a 0xFF."""
    chunk = file.load(at, _CHUNK)
    stream.store(to, chunk)
    return ((chunk.to(np.int16) + 1) >> 8).any()


@inner
def unstuff(file: np.ndarray, at: int, stream: np.ndarray, ends: np.ndarray) -> int:
    """Copy the scan at this offset without its markers and stuffed zeros, and note the bit at which each interval ends.

    `stream` has room for the rest of the file. COMPLETE if the markers are just those due, and then the end marker.
    UNMARKED if the file ends in the place of that one.
    """
    to = interval = 0
    while True:
        while at + _CHUNK <= len(file) and not _copy_chunk(stream, to, file, at):
            at, to = at + _CHUNK, to + _CHUNK
        while at < len(file) and file[uint64(at)] != 0xFF:
            stream[uint64(to)] = file[uint64(at)]
            at, to = at + 1, to + 1
        if at + 2 > len(file) and interval == len(ends) - 1 and file[len(file) - 1]:  # a zero may be padding
            ends[interval] = 8 * to
            return UNMARKED
        if at + 2 > len(file) or file[at + 1] == 0xFF:
            return IRREGULAR
        marker, at = file[at + 1], at + 2
        if marker == 0:
            stream[to] = 0xFF
            to += 1
            continue
        ends[interval] = 8 * to
        if interval == len(ends) - 1:
            return COMPLETE if marker == _EOI else IRREGULAR
        if marker != _RST0 + interval % 8:
            return DAMAGED
        interval += 1


@vectorised
def _peek(stream: Memory, position: Value) -> Value:
    """The bits from `position` on, of which the top 57 hold."""
    return stream.load(position >> 3, 8).from_big_endian() << (position & 7)


@inner
def _value(bits: Any, step: int) -> int:
    """The signed number that follows the code at the top of `bits` (F.2.2.1)."""
    mask = (1 << (step >> 8 & 15)) - 1
    raw = int64(bits >> (-step & 63)) & mask
    return raw - (mask & (2 * raw - mask - 1) >> 63)


@inner
def read_mcus(
    file: np.ndarray,
    jpeg: Any,
    stream: np.ndarray,
    ends: np.ndarray,
    steps: np.ndarray,
    leaps: np.ndarray,
    state: np.ndarray,
    start: int,
    stop: int,
    left: int,
    right: int,
    blocks: np.ndarray,
) -> int:
    """Read a row's MCUs from `start` to `stop`, and keep those from `left` to `right` in `blocks`, which holds zeros.

    The block behind the last of those takes what is not wanted. `state` must be that at `start`, which `ends` covers.
    """
    position, kept, spare = state[_POSITION], 64 * jpeg.mcu_blocks * max(start - left, 0), len(blocks) - 64
    for mcu in range(start, stop):
        wanted, end = left <= mcu < right, ends[state[_INTERVAL]]
        for component in range(jpeg.components):
            place = 2 * (component > 0)
            dc, ac, pair = uint64(place), uint64(place + 1), uint64(place >> 1)
            for _ in range(jpeg.across[component] * jpeg.down[component]):
                block = kept if wanted else spare
                kept += 64 * wanted
                bits = uint64(_peek(stream, position))
                step = int64(steps[dc, bits >> 64 - LOOKUP_BITS])
                if not step:
                    step = long_step(int64(bits >> 48), file, jpeg.huffman[place], place)
                prediction = state[uint64(component)] = state[uint64(component)] + _value(bits, step)
                if step <= 0 or abs(prediction) >= 1 << 15:
                    return DAMAGED if step == NO_CODE else IRREGULAR
                blocks[uint64(block)] = prediction
                # The next lookup uses the bits that are left, and so does not wait for the next load.
                bits, position, k = bits << (step & 63), position + (step & 63), 1
                while not wanted:
                    leap = int64(leaps[pair, bits >> 64 - LOOKUP_BITS])
                    if k + (leap >> 8) > 64:
                        break
                    bits = uint64(_peek(stream, position)) << (leap & 63)
                    position, k = position + (leap & 63), k + (leap >> 8)
                    if leap & ENDS_BLOCK:
                        k = 64
                        break
                while k < 64:
                    step = int64(steps[ac, bits >> 64 - LOOKUP_BITS])
                    fresh = uint64(_peek(stream, position))
                    if not step:
                        step = long_step(int64(fresh >> 48), file, jpeg.huffman[place + 1], place + 1)
                        if step <= 0:
                            return DAMAGED if step == NO_CODE else IRREGULAR
                    bits, position = fresh << (step & 63), position + (step & 63)
                    if step < 256:
                        break
                    k += step >> 12
                    blocks[uint64(block + ZIGZAG[uint64(k)])] = _value(fresh, step)
                    k += 1
                if k > 64 or position > end:
                    # Zeros beyond a block's end lose nothing.
                    return DAMAGED if position > end or step >> 8 & 15 else IRREGULAR
        state[_DONE] += 1
        if state[_DONE] == jpeg.restart_interval:
            if end - position >= 8:
                return IRREGULAR
            position, state[_INTERVAL] = end, state[_INTERVAL] + 1
            state[0] = state[1] = state[2] = state[_DONE] = 0
    state[_POSITION] = position
    return COMPLETE


@inner
def note_entry(entry: Any, state: np.ndarray) -> None:
    entry.position = state[_POSITION]
    for component in range(3):
        entry.predictions[component] = state[component]


@inner
def enter(entry: Any, state: np.ndarray, mcu: int, restart_interval: int, ends: np.ndarray) -> None:
    """Set `state` to what it was at this MCU of the picture. No entry takes it beyond the stream."""
    state[_INTERVAL] = mcu // restart_interval if restart_interval else 0
    state[_DONE] = mcu - state[_INTERVAL] * restart_interval
    state[_POSITION] = min(int64(entry.position), ends[state[_INTERVAL]])
    for component in range(3):
        state[component] = entry.predictions[component]


@inner
def is_finished(state: np.ndarray, ends: np.ndarray) -> bool:
    return ends[len(ends) - 1] - state[_POSITION] < 8
