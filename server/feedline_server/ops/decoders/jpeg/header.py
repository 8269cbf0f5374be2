"""Parses the headers of a whole batch in one native call.

It never calls a file damaged. What it is not sure of, it leaves to the libraries, which have the last word.
"""

from typing import Any

import numpy as np

from feedline_server.graph.ragged import Ragged
from feedline_server.native.fields import big, checked, checked_entry, starts_with, text
from feedline_server.ops.decoders.jpeg.orientation import ABSENT, UNCLEAR, exif_orientation, xmp_orientation

# How much is known of a file.
OTHER = 0  # nothing
SIZED = 1  # an 8-bit JPEG with one or three components; the fields down to `frame` hold
BASELINE = 2  # one Huffman-coded scan of gray or YCbCr, in a form that the kernels take; all fields hold

# Offsets count from the start of the file. Fields of three are for Y, Cb and Cr.
JPEG = np.dtype(
    [
        ("kind", np.int64),
        ("height", np.int64),  # as stored
        ("width", np.int64),
        ("components", np.int64),
        ("orientation", np.int64),  # the EXIF number, 1 to 8
        ("frame", np.int64),  # the offset of the frame header's first field
        ("scan", np.int64),  # the offset of the coded data
        ("restart_interval", np.int64),  # in MCUs, or 0
        ("end_marker", np.int64),  # what should follow the last block
        ("across", np.int64, 3),  # the blocks in one MCU; 0 for a component that is not there
        ("down", np.int64, 3),
        ("quantization", np.int64, 3),  # the offsets of tables, each at the byte that names it
        ("huffman", np.int64, 4),  # likewise: luma's DC and AC, then chroma's
    ]
)

_SOF0, _SOF1, _SOF2, _DHT, _SOS, _DQT, _DRI = 0xC0, 0xC1, 0xC2, 0xC4, 0xDA, 0xDB, 0xDD
_RST0, _RST7, _EOI = 0xD0, 0xD7, 0xD9
_APP0, _APP1, _APP14, _APP15, _COM = 0xE0, 0xE1, 0xEE, 0xEF, 0xFE
_START, _JFIF, _ADOBE = text(b"\xff\xd8\xff"), text(b"JFIF\0"), text(b"Adobe")
_EXIF, _XMP = text(b"Exif\0\0"), text(b"http://ns.adobe.com/xap/1.0/\0")
_WHOLE_BLOCKS = text(b"\0\x3f\0")  # a scan of coefficients 0 to 63, with all their bits
_RED, _GREEN, _BLUE = b"RGB"
_QUANTIZATION, _DC, _AC = range(3)
_MAX_SIDE = 65500  # libjpeg's
_MAX_BLOCKS_AN_MCU = 10
# A block takes at least 2 bits, and the kernels count blocks in 32 bits.
_BLOCKS_A_BYTE, _MAX_SCAN_BYTES = 4, 1 << 28


def parse_jpegs(files: Ragged) -> np.ndarray:
    """A JPEG for each file, whatever its format."""
    jpegs = np.zeros(len(files), JPEG)
    _parse_all(files.data, files.starts, files.counts, jpegs)
    return jpegs


@checked_entry
def _parse_all(data: np.ndarray, starts: np.ndarray, sizes: np.ndarray, jpegs: np.ndarray) -> None:
    tables = np.empty((3, 4), np.int64)
    for row in range(len(jpegs)):
        tables[:] = 0
        jpegs[row].kind = _parse(data[starts[row] : starts[row] + sizes[row]], jpegs[row], tables)


@checked
def _parse(file: np.ndarray, jpeg: Any, tables: np.ndarray) -> int:
    """`tables` collects the offset of each table's latest definition, by class and number."""
    if not starts_with(file, _START):
        return OTHER
    at, sequential, jfif, adobe_transform = 2, False, False, -1
    has_exif, by_exif, by_xmp = False, ABSENT, ABSENT
    while at + 4 <= len(file) and file[at] == 0xFF:
        marker, length = file[at + 1], big(file, at + 2, 2)
        if marker == 0xFF:  # a fill byte
            at += 1
            continue
        if length < 2 or at + 2 + length > len(file):
            return OTHER
        begin, at = at + 4, at + 2 + length
        segment = file[begin:at]
        if marker == _SOS:
            if not jpeg.frame or by_exif == UNCLEAR:
                return OTHER
            orientation = by_xmp if by_exif == ABSENT else by_exif
            jpeg.orientation, jpeg.scan = orientation if 1 <= orientation <= 8 else 1, at
            # Some encoders close the last interval with a restart marker too.
            jpeg.end_marker = file[-3] if file[-4] == 0xFF and _RST0 <= file[-3] <= _RST7 else _EOI
            components = file[jpeg.frame + 6 : jpeg.frame + 6 + 3 * jpeg.components]
            usual = sequential and (jpeg.components == 1 or _is_ycbcr(components, jfif, adobe_transform))
            usual = usual and _read_sampling(components, jpeg, len(file) - at)
            return BASELINE if usual and _read_scan(file, segment, components, jpeg, tables) else SIZED
        if _SOF0 <= marker <= _SOF2:
            if jpeg.frame or not _read_frame(segment, jpeg):
                return OTHER
            jpeg.frame, sequential = begin, marker != _SOF2
        elif marker in (_DQT, _DHT):
            if not _note_tables(segment, begin, marker == _DHT, tables):
                return OTHER
        elif marker == _DRI and len(segment) == 2:
            jpeg.restart_interval = big(segment, 0, 2)
        elif marker == _APP0 and len(segment) >= 14 and starts_with(segment, _JFIF):
            jfif = True
        elif marker == _APP14 and len(segment) >= 12 and starts_with(segment, _ADOBE):
            adobe_transform = segment[11]
        elif marker == _APP1 and starts_with(segment, _EXIF):
            has_exif, by_exif = True, UNCLEAR if has_exif else exif_orientation(segment[len(_EXIF) :])
        elif marker == _APP1 and by_exif == ABSENT and starts_with(segment, _XMP):
            by_xmp = xmp_orientation(segment)
        elif not (_APP0 <= marker <= _APP15 or marker == _COM):
            return OTHER
    return OTHER


@checked
def _read_frame(segment: np.ndarray, jpeg: Any) -> bool:
    if len(segment) not in (9, 15) or segment[0] != 8 or len(segment) != 6 + 3 * segment[5]:
        return False
    jpeg.height, jpeg.width, jpeg.components = big(segment, 1, 2), big(segment, 3, 2), segment[5]
    return 0 < jpeg.height <= _MAX_SIDE and 0 < jpeg.width <= _MAX_SIDE


@checked
def _note_tables(segment: np.ndarray, offset: int, huffman: bool, tables: np.ndarray) -> bool:
    at = 0
    while at < len(segment):
        high, index = segment[at] >> 4, segment[at] & 15
        size = 17 if huffman else 65 + 64 * high
        if high > 1 or index > 3 or at + size > len(segment):
            return False
        if huffman:
            for length in range(1, 17):
                size += segment[at + length]
            if size > 17 + 256 or at + size > len(segment):
                return False
        tables[_DC + high if huffman else _QUANTIZATION, index] = offset + at
        at += size
    return True


@checked
def _is_ycbcr(components: np.ndarray, jfif: bool, adobe_transform: int) -> bool:
    """The standard does not say, so this follows libjpeg's order of evidence."""
    if jfif or adobe_transform >= 0:
        return jfif or adobe_transform == 1
    return not (components[0] == _RED and components[3] == _GREEN and components[6] == _BLUE)


@checked
def _read_sampling(components: np.ndarray, jpeg: Any, scan_bytes: int) -> bool:
    blocks = 0
    for c in range(jpeg.components):
        across, down = components[3 * c + 1] >> 4, components[3 * c + 1] & 15
        if not (1 <= across <= 4 and 1 <= down <= 4):
            return False
        # A lone component is coded block by block, whatever its factors (A.2.2).
        jpeg.across[c], jpeg.down[c] = (1, 1) if jpeg.components == 1 else (across, down)
        if jpeg.across[0] % jpeg.across[c] or jpeg.down[0] % jpeg.down[c]:
            return False
        blocks += jpeg.across[c] * jpeg.down[c]
    if 3 in (jpeg.across[0], jpeg.down[0]):  # the kernels upsample by shifting
        return False
    mcus = -(-jpeg.width // (8 * jpeg.across[0])) * -(-jpeg.height // (8 * jpeg.down[0]))
    return blocks <= _MAX_BLOCKS_AN_MCU and mcus * blocks / _BLOCKS_A_BYTE <= scan_bytes <= _MAX_SCAN_BYTES


@checked
def _read_scan(file: np.ndarray, segment: np.ndarray, components: np.ndarray, jpeg: Any, tables: np.ndarray) -> bool:
    count = jpeg.components
    if len(segment) != 4 + 2 * count or segment[0] != count or not starts_with(segment[1 + 2 * count :], _WHOLE_BLOCKS):
        return False
    for c in range(count):
        if segment[1 + 2 * c] != components[3 * c] or components[3 * c + 2] > 3:
            return False
        jpeg.quantization[c] = tables[_QUANTIZATION, components[3 * c + 2]]
        if not jpeg.quantization[c]:
            return False
    luma, chroma = np.int64(segment[2]), np.int64(segment[2 * count])
    if count == 3:
        if components[0] in (components[3], components[6]) or components[3] == components[6]:
            return False
        # Only the change of tables tells a decoder that starts in mid-stream where in an MCU it is.
        if segment[4] != chroma or luma == chroma:
            return False
    for place, index in enumerate((luma >> 4, luma & 15, chroma >> 4, chroma & 15)):
        jpeg.huffman[place] = tables[_DC + place % 2, index] if index <= 3 else 0
        if not jpeg.huffman[place] or not _is_sound(file[jpeg.huffman[place] :], place % 2 == 0):
            return False
    return True


@checked
def _is_sound(table: np.ndarray, for_dc: bool) -> bool:
    """Whether the codes fit their lengths with none of all ones (annex C), and no DC value is too long."""
    code = symbols = 0
    for length in range(1, 17):
        code, symbols = 2 * code + table[length], symbols + table[length]
        if code >= 1 << length:
            return False
    for i in range(symbols if for_dc else 0):  # noqa: SIM110
        if table[17 + i] > 15:
            return False
    return True
