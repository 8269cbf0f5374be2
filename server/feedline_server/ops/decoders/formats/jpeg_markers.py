"""Finds a JPEG's frame and the end of its coded data. Section numbers are those of ITU-T T.81."""

import re
from dataclasses import dataclass

# Not a stuffed zero, a restart marker or a fill byte, so a search also steps over coded data.
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]")
_SOI, _EOI, _SOS = 0xD8, 0xD9, 0xDA
_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE = (0xC2, 0xCA)
_COEFFICIENTS = range(64)


@dataclass
class Outline:
    frame: bytes = b""  # the frame header's fields (B.2.2)
    data_start: int = 0  # of the last scan
    data_end: int = 0  # with any padding
    has_every_scan: bool = False  # a scan has begun for the last bit of every coefficient
    has_end_marker: bool = False


def outline(encoded: bytes, frame_only: bool = False) -> Outline:
    found, at, is_progressive = Outline(), 2, False
    missing: set[tuple[int, int]] = set()  # components and their coefficients
    while (match := _MARKER.search(encoded, at)) and (marker := match[0][1]) != _SOI:
        if marker == _EOI:
            found.has_end_marker = True
            break
        at = match.end() + max(2, int.from_bytes(encoded[match.end() : match.end() + 2]))
        if at > len(encoded):
            break
        fields = encoded[match.end() + 2 : at]
        if marker in _FRAMES:
            found.frame, is_progressive = fields, marker in _PROGRESSIVE
            if frame_only:
                break
            missing = {(component, k) for component in fields[6::3] for k in _COEFFICIENTS}
        elif marker == _SOS and found.frame:
            first, last, bits = fields[-3:] if is_progressive else (0, 63, 0)
            if not bits & 15:
                missing -= {(component, k) for component in fields[1:-3:2] for k in range(first, last + 1)}
            found.data_start, following = at, _MARKER.search(encoded, at)
            found.data_end = at = following.start() if following else len(encoded)
            found.has_every_scan = not missing
    return found
