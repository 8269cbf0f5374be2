"""Finds the orientation in a JPEG's metadata. Wherever Pillow might read it otherwise, Pillow gets to decide."""

import numpy as np

from feedline_server.native.fields import big, checked, little, starts_with, text

ABSENT, UNCLEAR = -1, -2

_BIG_ENDIAN, _LITTLE_ENDIAN = text(b"MM\0*"), text(b"II*\0")
_TAG, _SHORT, _ENTRY_BYTES = 0x0112, 3, 12
# By TIFF field type.
_ITEM_BYTES = np.array([0, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4, 0, 0, 8])
_XMP_NAME, _AS_ATTRIBUTE, _AS_ELEMENT = text(b"tiff:Orientation"), text(b'="'), text(b">")
_ZERO = ord("0")


@checked
def _number(tiff: np.ndarray, place: int, count: int, is_big: bool) -> int:
    return big(tiff, place, count) if is_big else little(tiff, place, count)


@checked
def exif_orientation(tiff: np.ndarray) -> int:
    is_big = starts_with(tiff, _BIG_ENDIAN)
    if len(tiff) < 8 or not (is_big or starts_with(tiff, _LITTLE_ENDIAN)):
        return UNCLEAR
    directory = _number(tiff, 4, 4, is_big)
    if directory + 2 > len(tiff):
        return UNCLEAR
    end = directory + 2 + _ENTRY_BYTES * _number(tiff, directory, 2, is_big)
    if end > len(tiff):
        return UNCLEAR
    found = ABSENT
    for at in range(directory + 2, end, _ENTRY_BYTES):
        kind, count = _number(tiff, at + 2, 2, is_big), _number(tiff, at + 4, 4, is_big)
        if _number(tiff, at, 2, is_big) == _TAG:
            value = _number(tiff, at + 8, 2, is_big)
            if kind != _SHORT or count != 1 or found not in (ABSENT, value):
                return UNCLEAR
            found = value
        elif found == ABSENT and kind < len(_ITEM_BYTES):
            size = count * _ITEM_BYTES[kind]
            if size > 4 and _number(tiff, at + 8, 4, is_big) + size > len(tiff):
                return UNCLEAR  # Pillow may give up at such an entry
    return found


@checked
def xmp_orientation(packet: np.ndarray) -> int:
    for at in range(len(packet) - len(_XMP_NAME)):
        # The colon is the name's rarest letter.
        if packet[at + 4] == _XMP_NAME[4] and starts_with(packet[at:], _XMP_NAME):
            after = at + len(_XMP_NAME)
            digit = after + 2 * starts_with(packet[after:], _AS_ATTRIBUTE) + starts_with(packet[after:], _AS_ELEMENT)
            if after < digit < len(packet) and _ZERO <= packet[digit] <= _ZERO + 9:
                return packet[digit] - _ZERO
    return ABSENT
