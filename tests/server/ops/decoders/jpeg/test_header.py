import io

import numpy as np
import pytest
from PIL import Image

from feedline_server.graph.ragged import Ragged
from feedline_server.ops.decoders.headers import read_headers
from feedline_server.ops.decoders.jpeg.header import BASELINE, OTHER, SIZED, parse_jpegs
from tests.server.ops.decoders.jpeg.writer import FULL, QUARTER, exif, segment, with_segments, write_jpeg, xmp

PLAIN = write_jpeg(10, 20, QUARTER)
ADOBE = b"Adobe\0\x64\0\0\0\0"
JFIF = segment(0xE0, b"JFIF\0\1\1\0\0\1\0\1\0\0")


def batch_of(*files):
    return Ragged.from_samples([np.frombuffer(file, np.uint8) for file in files], "")


# An orientation of None depends on the version of Pillow.
METADATA = {
    "none": (b"", 1, BASELINE),
    "big-endian": (exif(6), 6, BASELINE),
    "little-endian": (exif(8, "<"), 8, BASELINE),
    "out of range": (exif(9), 1, BASELINE),
    "given twice": (exif(3, before=[(0x0112, 3, 1, 3 << 16)]), 3, BASELINE),
    "XMP attribute": (xmp(b'<d tiff:Orientation="5"/>'), 5, BASELINE),
    "XMP element": (exif(None) + xmp(b"<tiff:Orientation>7</tiff:Orientation>"), 7, BASELINE),
    "EXIF over XMP": (xmp(b'<d tiff:Orientation="5"/>') + exif(2), 2, BASELINE),
    "two that differ": (exif(6, before=[(0x0112, 3, 1, 3 << 16)]), None, OTHER),
    "as a long": (exif(6, kind=4), None, OTHER),
    "after a broken entry": (exif(6, before=[(0x010F, 2, 50, 9999)]), None, OTHER),
    "in a second segment": (exif(None) + exif(6), None, OTHER),
}


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize(("segments", "orientation", "kind"), METADATA.values(), ids=METADATA)
def test_the_orientation_is_pillows(segments, orientation, kind):
    file = with_segments(PLAIN, segments)
    pillows = Image.open(io.BytesIO(file)).getexif().get(0x0112)
    pillows = pillows if pillows in range(1, 9) else 1
    assert orientation in (None, pillows)
    jpegs, headers = read_headers(batch_of(file), True)
    assert jpegs["kind"][0] == kind
    assert headers[0, :4].tolist() == [*((20, 10) if pillows > 4 else (10, 20)), 3, pillows]


def test_only_ycbcr_goes_to_the_kernels():
    named_rgb = write_jpeg(8, 8, FULL).replace(b"\1\x11\0\2\x11\1\3\x11\2", b"R\x11\0G\x11\1B\x11\2")
    named_rgb = named_rgb.replace(b"\3\1\0\2\x11\3\x11", b"\3R\0G\x11B\x11")
    adobe_rgb, adobe_ycbcr = (with_segments(PLAIN, segment(0xEE, ADOBE + bytes([n]))) for n in (0, 1))
    files = named_rgb, with_segments(named_rgb, JFIF), adobe_rgb, with_segments(adobe_rgb, JFIF), adobe_ycbcr
    assert parse_jpegs(batch_of(*files))["kind"].tolist() == [SIZED, BASELINE, SIZED, BASELINE, BASELINE]


def test_a_header_cut_anywhere_is_left_to_the_libraries():
    file = with_segments(PLAIN, JFIF, exif(6))
    scan = file.index(b"\xff\xda") + 14
    assert not parse_jpegs(batch_of(*(file[:end] for end in range(scan))))["kind"].any()


def test_a_scan_too_short_for_its_size_gets_no_memory_on_the_gpu():
    at = PLAIN.index(b"\xff\xc0") + 5
    assert parse_jpegs(batch_of(PLAIN[:at] + (9000).to_bytes(2) * 2 + PLAIN[at + 4 :]))["kind"][0] == SIZED
