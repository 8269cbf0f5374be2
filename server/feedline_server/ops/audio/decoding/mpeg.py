"""Walks the frames of MP3 and the other layers of MPEG audio, to learn how much sound they hold.

Without a Xing header, libsndfile works out a length from the size of the file and of its first frame, and reads no
further. That is wrong where frames differ in size, or tags follow them. So the frames are counted here, and the library
gets them with enough zeros behind for its estimate to cover them all.
"""

from typing import Any

import numpy as np

from feedline_server.native.fields import big, checked, checked_entry, little

WHOLE, ABSENT, CUT, BROKEN, MIXED = range(5)
# The length of a stream whose Xing header is right. The library knows it, less the encoder's delay and padding.
STATED = -1

# In kbit/s. The rows are layers I, II and III of MPEG-1, then layer I and the other two of MPEG-2 and 2.5.
_BIT_RATES = np.array(
    [
        [0, 32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448],
        [0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384],
        [0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320],
        [0, 32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256],
        [0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160],
    ]
)
_RATES = np.array([44100, 48000, 32000])
_MPEG_1, _MPEG_2 = 3, 2
_XING, _INFO, _VBRI, _ID3V1 = (int.from_bytes(tag) for tag in (b"Xing", b"Info", b"VBRI", b"TAG"))
ID3 = int.from_bytes(b"ID3", "little")
_LONGEST_FRAME = 3456
# One header is easily met by chance, in a tag's picture or in another kind of file. So many in a row are not.
_IN_A_ROW = 4


@checked
def _form(head: int) -> int:
    """What the frames of a stream share: version, layer, rate, and whether there is one channel. 0 if not a header."""
    if head >> 21 != 0x7FF or head >> 19 & 3 == 1 or head >> 17 & 3 == 0 or head >> 12 & 15 == 15:
        return 0
    return 0 if head >> 10 & 3 == 3 else head & 0xFFFE0C00 | (head >> 6 & 3 == 3)


@checked
def _layer(head: int) -> int:
    return 4 - (head >> 17 & 3)


@checked
def _values(head: int) -> int:
    """Of each channel in a frame."""
    return 384 if _layer(head) == 1 else 1152 if _layer(head) == 2 or head >> 19 & 3 == _MPEG_1 else 576


@checked
def _size(file: Any, place: int, free_size: int) -> int:
    """Of the frame here, or 0. `free_size` is that of frames which state no bit rate, without their padding."""
    head = big(file, place, 4)
    if _form(head) == 0:
        return 0
    version, layer, index = head >> 19 & 3, _layer(head), head >> 12 & 15
    slot, padding = 4 if layer == 1 else 1, head >> 9 & 1
    if index == 0:
        return free_size + padding * slot if free_size else 0
    rate = _RATES[head >> 10 & 3] >> (0 if version == _MPEG_1 else 1 if version == _MPEG_2 else 2)
    bit_rate = _BIT_RATES[layer - 1 if version == _MPEG_1 else min(layer + 2, 4), index]
    return (_values(head) * 125 * bit_rate // (rate * slot) + padding) * slot


@checked
def _free_size(file: Any, place: int) -> int:
    head = big(file, place, 4)
    if _form(head) and head >> 12 & 15 == 0:
        for size in range(24, _LONGEST_FRAME):
            if big(file, place + size, 3) >> 2 == head >> 10:
                return size - _size(file, place, 1) + 1
    return 0


@checked
def _starts_stream(file: Any, place: int, free_size: int, least: int) -> bool:
    form = _form(big(file, place, 4))
    for _ in range(least):
        size = _size(file, place, free_size)
        if size == 0 or _form(big(file, place, 4)) != form:
            return False
        place += size
    return True


@checked
def _find_stream(file: Any, start: int, end: int, free_size: int) -> int:
    for place in range(start, min(end, len(file))):
        if file[place] == 0xFF and _starts_stream(file, place, free_size, _IN_A_ROW):
            return place
    return -1


@checked
def after_id3(file: Any, place: int) -> int:
    """Where the ID3v2 tags that start here end, which may be beyond the file."""
    while little(file, place, 3) == ID3:
        size = 0
        for i in range(6, 10):
            size = size << 7 | little(file, place + i, 1) & 0x7F
        has_footer = little(file, place + 5, 1) & 0x10
        place += size + (20 if has_footer else 10)
    return place


@checked
def _after_tags(file: Any, place: int) -> int:
    """And after the zeros that pad them. Files that were joined have tags between their frames."""
    while place < len(file):
        end = after_id3(file, place + (file[place] == 0) + 128 * (big(file, place, 3) == _ID3V1))
        if end == place:
            return place
        place = end
    return place


@checked_entry
def survey(file: np.ndarray) -> tuple[int, int, int, int, int]:
    """The verdict; where the frames start and end; the size to pad them to; and their length, or STATED."""
    first = _after_tags(file, 0)
    free_size = _free_size(file, first)
    size = _size(file, first, free_size)
    is_alone = size > 0 and _after_tags(file, first + size) >= len(file)
    if not is_alone and not _starts_stream(file, first, free_size, 2):
        first = _find_stream(file, first, first + _LONGEST_FRAME, 0)  # a recording may start within a frame
        if first < 0:
            return ABSENT, 0, 0, 0, 0
    head, end, place, count = big(file, first, 4), first, first, 0
    while _size(file, place, free_size) > 0:
        if _form(big(file, place, 4)) != _form(head):
            return MIXED, 0, 0, 0, 0
        end, count = place + _size(file, place, free_size), count + 1
        place = _after_tags(file, end)
    if end > len(file) or (0 < len(file) - end < 4 and file[end] == 0xFF):
        return CUT, 0, 0, 0, 0
    if _find_stream(file, place, len(file), free_size) >= 0:
        return BROKEN, 0, 0, 0, 0

    # A Xing header stands in the place of the first frame's sound, behind its side information.
    is_mono = head >> 6 & 3 == 3
    xing = first + 4 + ((17 if is_mono else 32) if head >> 19 & 3 == _MPEG_1 else (9 if is_mono else 17))
    if big(file, xing, 4) in (_XING, _INFO):
        flags, count = big(file, xing + 4, 4), count - 1
        stated = big(file, xing + 8, 4) * (flags & 1)
        if stated == count:
            return WHOLE, first, end, end - first, STATED if count else 0
        counts_itself = stated == count + 1 and flags & 2 != 0 and big(file, xing + 12, 4) <= end - first
        if stated > count and not counts_itself:
            return CUT, 0, 0, 0, 0
        first = _after_tags(file, first + _size(file, first, free_size))
    elif big(file, first + 36, 4) == _VBRI and big(file, first + 50, 4) > count:
        return CUT, 0, 0, 0, 0
    padded = max((count + 1) * (_size(file, first, free_size) + 4), end - first)
    return WHOLE, first, end, padded, count * _values(head)
