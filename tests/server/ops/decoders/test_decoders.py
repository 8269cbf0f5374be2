import io
import json

import numpy as np
import pytest
from PIL import Image, ImageOps

import feedline
from feedline import fn, pipeline_def, types
from feedline_server.recipe import PHOTOS
from tests.server.ops.decoders.image_files import FIELD, decode, encode
from tests.support import apply, assert_same, noise, run_on

CASES = [case for case in json.loads((FIELD / "expected.json").read_bytes())["cases"] if case["kind"] == "image"]
GOOD = [case for case in CASES if case["expect"] == "ok"]
PHOTO = (PHOTOS / "chelsea.jpg").read_bytes()


@pipeline_def(seed=0)
def decode_files(files, device="cpu"):
    return fn.decoders.image(fn.readers.file(files=files)[0], device="cpu" if device == "cpu" else "mixed")


def test_awkward_files_in_one_batch(device):
    (images,) = run_on(device, decode_files([FIELD / case["path"] for case in GOOD], device, batch_size=len(GOOD)))
    with np.load(FIELD / "expected.npz") as expected:
        for case, image in zip(GOOD, images, strict=True):
            assert list(image.shape) == case["shape"], case["name"]
            difference = np.abs(image.astype(int) - expected[case["array"]])
            assert difference.max() <= case["tolerance"]["max_abs"], case["name"]
            assert difference.mean() <= case["tolerance"]["mean_abs"], case["name"]


@pytest.mark.parametrize("path", [c["path"] for c in GOOD if c["name"] != "gray16.png"])  # which Pillow clips
def test_pixels_are_exactly_pillows(path):
    want = np.asarray(ImageOps.exif_transpose(Image.open(FIELD / path)).convert("RGB"))
    assert_same([decode((FIELD / path).read_bytes())], [want])


@pytest.mark.parametrize("case", [case for case in CASES if case["expect"] == "error"], ids=lambda case: case["name"])
def test_a_bad_file_is_named(case, device):
    files = [FIELD / GOOD[0]["path"]] * 5 + [FIELD / case["path"]]
    with pytest.raises(feedline.DataError, match=rf"fn.decoders.image .* sample 5 \(.*{case['error_names']}\)"):
        decode_files(files, device, batch_size=6).run()


def test_a_cut_jpeg_with_an_end_marker_is_not_passed_off_as_a_picture():
    with pytest.raises(feedline.DataError, match="ends early"):
        decode(PHOTO[: len(PHOTO) // 2] + b"\xff\xd9")


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_damage_gives_a_picture_or_a_data_error():
    random, refused = np.random.default_rng(1), 0
    pipeline = feedline.Pipeline(1, seed=0)
    pipeline.set_outputs(fn.decoders.image(fn.external_source(name="file")))
    for case in GOOD * 8:
        data = np.fromfile(FIELD / case["path"], np.uint8)
        data[random.integers(0, min(len(data), 700), 3)] = random.integers(0, 256, 3)
        try:
            assert pipeline.run(file=[data])[0].at(0).shape[2] == 3
        except feedline.DataError:
            refused += 1
    assert 20 < refused < len(GOOD) * 8


def test_an_image_that_claims_a_huge_size_is_refused_from_its_header():
    at = PHOTO.index(b"\xff\xc0") + 5
    with pytest.raises(feedline.DataError, match=r"60000x60000.*limit"):
        decode(PHOTO[:at] + (60000).to_bytes(2) * 2 + PHOTO[at + 4 :])


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_orientation_in_other_formats(format, orientation, turns):
    (pixels,) = noise([(5, 9, 3)])
    encoded = encode(pixels, format, orientation, lossless=True)
    assert_same([decode(encoded), decode(encoded, adjust_orientation=False)], [np.rot90(pixels, turns), pixels])


def test_colour_spaces():
    picture = Image.open(io.BytesIO(PHOTO))
    rgb = np.asarray(picture)
    assert_same([decode(PHOTO, output_type=types.BGR)], [rgb[..., ::-1]])
    assert_same([decode(PHOTO, output_type=types.GRAY)], [np.asarray(picture.convert("L"))[..., None]])
    primaries = encode(np.uint8([[[255, 0, 0], [255, 255, 255], [0, 0, 0]]]), "PNG")
    assert decode(primaries, output_type=types.YCbCr).tolist() == [[[81, 90, 240], [235, 128, 128], [16, 128, 128]]]


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_any_data_keeps_the_channels(channels):
    (pixels,) = noise([(5, 9, channels)])
    assert_same([decode(encode(pixels.squeeze(), "PNG"), output_type=types.ANY_DATA)], [pixels])


def test_other_types_are_scaled_to_their_range():
    deep = np.uint16([[0, 1000, 65535]])
    assert decode(encode(deep, "PNG"), dtype=types.UINT16, output_type=types.GRAY).ravel().tolist() == [0, 1000, 65535]
    assert decode(encode(np.uint8([[0, 51, 255]]), "PNG"), dtype=types.FLOAT)[0, :, 0] == pytest.approx([0, 0.2, 1])


def windows(height, width, **options):
    """Top, left, height and width of 300 random crops, read from pixels that hold their own coordinates."""
    y, x = np.mgrid[:height, :width].astype(np.uint8)
    encoded = encode(np.rot90(np.stack([y, x, x], axis=-1)), "PNG", orientation=6)
    crops = apply("cpu", lambda node: fn.decoders.image_random_crop(node, **options), [encoded] * 300, layout=None)
    for crop in crops:
        assert (crop[-1, -1, :2] - crop[0, 0, :2] + 1).tolist() == list(crop.shape[:2])
    return np.array([[*crop[0, 0, :2], *crop.shape[:2]] for crop in crops], int).T


def test_random_crops_cover_the_allowed_areas_ratios_and_places():
    top, left, height, width = windows(150, 200)
    area, ratio = height * width / (150 * 200), width / height
    assert 0.078 < area.min() < 0.1 and area.max() > 0.85
    assert 0.73 < ratio.min() < 0.78 and 1.3 < ratio.max() < 1.36
    assert (top.min(), left.min(), (top + height).max(), (left + width).max()) == (0, 0, 150, 200)


def test_when_no_attempt_fits_the_largest_allowed_window_is_taken():
    _, _, height, width = windows(6, 250, random_area=[0.9, 1.0])
    assert set(zip(height, width, strict=True)) == {(6, 8)}
