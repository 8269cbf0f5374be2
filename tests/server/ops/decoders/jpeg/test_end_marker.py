"""A JPEG without its end marker is read if its coded data is whole, and only then."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image

import feedline
from feedline import fn, types
from feedline_server.ops.decoders import codecs, on_cpu
from feedline_server.recipe import PHOTOS
from tests.server.ops.decoders.image_files import ONE, decode, pillow, saved
from tests.server.ops.decoders.jpeg.writer import QUARTER, segment, with_segments, write_jpeg
from tests.support import apply, assert_same

PHOTO = Image.open(PHOTOS / "astronaut.jpg").crop((200, 100, 248, 140))
FILES = {
    "baseline": saved(PHOTO),
    "gray": saved(PHOTO.convert("L")),
    "restarts": saved(PHOTO, restart_marker_blocks=2),
    "progressive": saved(PHOTO, progressive=True),
    "progressive with restarts": saved(PHOTO, progressive=True, restart_marker_blocks=7),
    "CMYK": saved(PHOTO.convert("CMYK")),
    "RGB": saved(PHOTO, keep_rgb=True),
    "a thumbnail with its own end": with_segments(saved(PHOTO), segment(0xE2, saved(PHOTO.resize((8, 8))))),
    # simplejpeg stops at these before it reaches the coded data.
    "stray bytes": saved(PHOTO, restart_marker_blocks=2).replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
    "unlike chromas": write_jpeg(20, 40, [(2, 2), (2, 1), ONE], restart=1),
}
ENDINGS = [b"", b"\xff", b"\0", bytes(700), b"\xff" * 50, b"\r\n", b" " * 99, segment(0xFE, b"a note")[:-2]]


def by_library(file):
    data = np.frombuffer(file, np.uint8)
    return codecs.decode(data, codecs.read_header(data, True), "rgb").numbers


def test_whole_data_gives_the_picture_whatever_pads_it(device):
    files = [file[:-2] + ending for file in FILES.values() for ending in ENDINGS]
    wanted = [pillow(file) for file in FILES.values() for _ in ENDINGS]
    assert_same(apply(device, fn.decoders.image, files, layout=None), wanted)
    assert_same([by_library(file) for file in files], wanted)


def test_data_that_ends_at_any_bit_or_in_zeros():
    # With tables made for it, a picture of one colour is nothing but zero bits.
    flat = [saved(Image.new("L", (8 * blocks, 8), 128), optimize=True) for blocks in range(1, 18)]
    assert any(file.endswith(b"\0\0\0\0\xff\xd9") for file in flat)
    for file in [*flat, *(write_jpeg(9, 9, QUARTER, seed) for seed in range(30))]:
        assert_same([by_library(file[:-2]), decode(file[:-2])], [pillow(file)] * 2)


def test_the_cpus_own_decoder_needs_no_library_for_it(monkeypatch):
    monkeypatch.delattr(on_cpu, "decode_window")
    for name in ("baseline", "gray", "restarts"):
        assert_same([decode(FILES[name][:-2]), decode(FILES[name][:-1])], [pillow(FILES[name])] * 2)


def cuts(file):
    """At and around each marker from the first scan on, and in the last bytes of data."""
    markers = [at for at in range(file.rindex(b"\xff\xc4") // 3, len(file) - 2) if file[at] == 0xFF and file[at + 1]]
    ends = {*range(len(file) - 8, len(file) - 2), *(at + shift for at in markers for shift in (-1, 0, 2))}
    return [file[:end] for end in sorted(ends)]


@pytest.mark.parametrize("name", FILES)
def test_a_cut_file_is_bad_even_between_scans_or_intervals(name):
    for file in cuts(FILES[name]):
        with pytest.raises(feedline.DataError):
            by_library(file)


@pytest.mark.parametrize("name", ["baseline", "restarts", "progressive"])
def test_zeros_in_the_place_of_the_rest_do_not_complete_it(device, name):
    file = FILES[name]
    for cut in (file[:-60], file[:-60] + bytes(60), file[:-60] + bytes(5000), file[: file.rindex(b"\xff\xda")]):
        with pytest.raises(feedline.DataError, match=r"cannot be decoded|is damaged"):
            apply(device, fn.decoders.image, [cut], layout=None)


def test_twelve_bits():
    file = imagecodecs.jpeg8_encode(np.asarray(PHOTO) * np.uint16(16), bitspersample=12)
    options = {"output_type": types.RAW, "dtype": types.UINT16}
    assert_same([decode(file, **options), decode(file[:-2], **options)], [imagecodecs.jpeg8_decode(file)] * 2)
    assert np.abs(decode(file).astype(int) - np.asarray(PHOTO)).mean() < 3
    with pytest.raises(feedline.DataError, match="ends early"):
        decode(file[:-60] + file[-2:], **options)
