"""The CPU's own JPEG and PNG decoders against the libraries, which decode all of a file and then crop it."""

import contextlib
import itertools
import os
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

import feedline
from feedline import fn
from feedline_server.graph.context import SampleError
from feedline_server.ops.decoders import codecs, on_cpu
from feedline_server.ops.decoders.jpeg.cpu.window import decode_jpegs
from feedline_server.ops.decoders.jpeg.verdicts import DAMAGED
from feedline_server.ops.decoders.on_cpu import decode_window
from feedline_server.recipe import PHOTOS
from tests.server.ops.decoders.image_files import ONE, SAMPLINGS, chunk, encode, pillow, planned
from tests.server.ops.decoders.jpeg.fuzz import mutate, seeds
from tests.server.ops.decoders.jpeg.writer import FULL, GRAY, write_jpeg
from tests.support import ROOT, apply, assert_same, noise

PHOTO = np.asarray(Image.open(PHOTOS / "astronaut.jpg"))
FUZZ_ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "600"))
ALL_SAMPLINGS = SAMPLINGS | {"4:1:0 on its side": [(2, 4), ONE, ONE], "chroma at half of four": [(4, 1), (2, 1), ONE]}


def made_up_png(random, height, width, colour_type, notes=b"", filters=5, spare_lines=0):
    """Random bytes under every filter, in several chunks."""
    lines = random.integers(0, 256, (height + spare_lines, 1 + width * [1, 0, 3, 0, 2, 0, 4][colour_type]), np.uint8)
    lines[:, 0] = (np.arange(len(lines)) + random.integers(5)) % filters
    packed = zlib.compress(lines.tobytes())
    header = chunk(b"IHDR", width.to_bytes(4) + height.to_bytes(4) + bytes([8, colour_type, 0, 0, 0]))
    pixels = b"".join(chunk(b"IDAT", part) for part in (packed[:7], b"", packed[7:]))
    return b"\x89PNG\r\n\x1a\n" + header + notes + pixels + chunk(b"IEND", b"")


@pytest.fixture
def left_to_library(monkeypatch):
    rows = []

    def noted(pictures, files, row, target):
        rows.append(row)
        decode_window(pictures, files, row, target)

    monkeypatch.setattr(on_cpu, "decode_window", noted)
    return rows


def assert_windows_are_pillows(random, file, count=50):
    pictures, files, out = planned(random, [file] * count)
    on_cpu.decode_on_cpu(pictures, files, out)
    whole = pillow(file)
    want = [whole[y : y + h, x : x + w] for (y, x), (h, w, _) in zip(pictures.corners, out.shapes, strict=True)]
    assert_same([out[row] for row in range(count)], want)


@pytest.mark.parametrize("sampling", ALL_SAMPLINGS.values(), ids=ALL_SAMPLINGS)
def test_windows_of_every_sampling(sampling, left_to_library):
    random = np.random.default_rng(0)
    for height, width, interval in [(1, 1, 0), (9, 4, 1), (2, 5, 0), (32, 64, 0), (33, 47, 1), (70, 98, 5)]:
        assert_windows_are_pillows(random, write_jpeg(height, width, sampling, restart=interval))
    assert not left_to_library


@pytest.mark.parametrize("orientation", range(1, 9))
def test_windows_of_photographs_in_every_orientation(orientation, left_to_library):
    options = {
        "subsampling": orientation % 3,
        "optimize": orientation > 4,
        "restart_marker_blocks": orientation % 2 * 7,
    }
    file = encode(PHOTO[:-3, :-50], "JPEG", orientation, quality=92 + orientation, **options)
    assert len(file) > 20_000  # or blocks would not be leapt over
    assert_windows_are_pillows(np.random.default_rng(orientation), file)
    assert not left_to_library


def test_numbers_that_no_encoder_makes_are_left_to_the_library(left_to_library):
    random = np.random.default_rng(0)
    for step, most, sampling in itertools.product([3, 30, 300, 60_000], [3, 40, 200, 1000], [GRAY, FULL] * 5):

        def blocks(count, most=most):
            return random.integers(-most, most, (count, 64)) * (random.random((count, 64)) < random.random() ** 3)

        assert_windows_are_pillows(random, write_jpeg(8, 8, sampling, steps=(1, step), blocks=blocks), count=1)
    assert 40 < len(left_to_library) < 140


@pytest.mark.parametrize("colour_type", [0, 2, 4, 6])
def test_windows_of_plain_pngs(colour_type, left_to_library, monkeypatch):
    monkeypatch.delattr(codecs, "read_header")
    random, notes = np.random.default_rng(0), chunk(b"gAMA", bytes(4)) + chunk(b"pHYs", bytes(9))
    for height, width in [(1, 1), (7, 2), (40, 33)] * 3:
        assert_windows_are_pillows(random, made_up_png(random, height, width, colour_type, notes))
    assert not left_to_library


@pytest.mark.parametrize("output_type", ["rgb", "bgr", "gray", "ycbcr", "any_data"])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_a_mixed_batch_in_every_colour_space(output_type, dtype, left_to_library):
    gray, colour, alpha = noise([(30, 41), (41, 30, 3), (9, 9, 4)])
    files = [encode(gray, "JPEG", 6), encode(alpha, "PNG"), encode(colour, "BMP"), encode(colour, "JPEG")]
    files += [encode(gray, "PNG"), encode(colour, "JPEG", progressive=True), encode(gray, "JPEG")]
    assert library_agrees_on_a_picture(*planned(np.random.default_rng(0), files, output_type, dtype))
    assert left_to_library == [2, 5]


def test_damage_below_the_window_is_found():
    file = encode(PHOTO, "JPEG", quality=95)
    for damaged in (file[:-200], file[:-200] + b"\xff\xd9", file[:-300] + file[-200:]):
        with pytest.raises(feedline.DataError, match="cannot be decoded"):
            apply("cpu", lambda x: fn.decoders.image_random_crop(x, random_area=0.001), [damaged], layout=None)


def test_irregular_pngs_are_left_to_pillow(left_to_library):
    random = np.random.default_rng(0)
    for options in ({"filters": 6}, {"spare_lines": -1}, {"spare_lines": 1}, {"notes": chunk(b"tEXt", b"a\0b")}):
        library_agrees_on_a_picture(*planned(random, [made_up_png(random, 12, 5, 2, **options)]))
    assert len(left_to_library) == 4


def library_agrees_on_a_picture(pictures, files, out):
    """Asserts the same pixels or the same error, and returns whether it was pixels."""

    def outcome(decode):
        out.data[:] = 0
        try:
            decode()
        except SampleError as error:
            return str(error)
        return out.data.tobytes()

    if len(files) == 1 and decode_jpegs(pictures, files, out)[0] == DAMAGED:
        # The library may let this pass. jpeg/fuzz.py holds these verdicts against the kernels'.
        assert "corrupt or ends early" in outcome(lambda: on_cpu.decode_on_cpu(pictures, files, out))
        return False
    want = outcome(lambda: [decode_window(pictures, files, row, out[row]) for row in range(len(files))])
    assert outcome(lambda: on_cpu.decode_on_cpu(pictures, files, out)) == want
    return isinstance(want, bytes)


@pytest.mark.filterwarnings("ignore::Warning:PIL")
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_damaged_file_gives_what_the_library_gives(format, left_to_library):
    random, found = np.random.default_rng(FUZZ_ROUNDS), []
    if format == "JPEG":
        originals = [*seeds(), *[encode(PHOTO[:170, :200], "JPEG", quality=99, subsampling=0, optimize=True)] * 10]
    else:
        originals = [encode(PHOTO[:20, :20], "PNG", dpi=(72, 72)), made_up_png(random, 4, 3, 4, chunk(b"sRGB", b"0"))]
        originals = [file + b"\xff\xda" + bytes(50) for file in originals]  # `mutate` looks for a JPEG's scan
    for original in itertools.islice(itertools.cycle(originals), FUZZ_ROUNDS):
        with contextlib.suppress(SampleError):  # from the header
            pictures, files, out = planned(random, [mutate(random, original, originals)])
            if pictures.headers[0, :2].prod() < 1 << 20:
                found.append(library_agrees_on_a_picture(pictures, files, out))
    # Some damage went unseen by both, some was forgiven by the library, and some was refused.
    assert 0 < len(found) - len(left_to_library) < sum(found) < len(found)


@pytest.mark.slow
def test_no_access_leaves_its_array(tmp_path):
    checked = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path), "FUZZ_ROUNDS": "15000"}
    others = ["tests/server/ops/image", "tests/server/engine/test_fusion.py"]
    others += ["tests/server/ops/decoders/jpeg/test_entry_points.py"]
    command = [sys.executable, "-m", "pytest", "-qx", "-k", "not emulated", __file__, *others]
    subprocess.run(command, env=os.environ | checked, cwd=ROOT, check=True)
