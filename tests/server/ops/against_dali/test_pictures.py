import numpy as np
import pytest

import feedline
from tests.server.ops.against_dali.single_operator import run
from tests.server.ops.pictures.photos import photos
from tests.support import assert_same, noise

pytestmark = pytest.mark.dali
SIZES = [(120, 160), (98, 130), (6, 4)]


def assert_as_dali(op, options, samples, layout, atol=0):
    dali = pytest.importorskip("nvidia.dali")
    (got, got_layout), (want, want_layout) = (run(one, op, options, samples, layout) for one in (feedline, dali))
    assert got_layout == want_layout
    assert_same(got, want, atol)


@pytest.mark.parametrize("quality", [None, -3, 12, 90, 100])
def test_jpeg_compression_distortion(quality):
    assert_as_dali("jpeg_compression_distortion", {"quality": quality}, photos([*SIZES, (33, 17)]), "HWC")


@pytest.mark.parametrize(("channels", "luma_only"), [(1, True), (3, False), (3, True)])
@pytest.mark.parametrize("options", [(8, 8, 2.0, 256), (5, 2, 0.0, 64), (1, 7, 37.5, 256)], ids=str)
def test_clahe(channels, luma_only, options):
    images = [image[..., :channels].copy() for image in [*photos(SIZES), *noise([(200, 200, 3)])]]
    named = dict(zip(("tiles_x", "tiles_y", "clip_limit", "bins"), options, strict=True), luma_only=luma_only)
    # The conversions of L*a*b* differ from OpenCV's in some roundings.
    assert_as_dali("clahe", named, images, "HWC", atol=2 * (channels == 3 and luma_only))


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize(
    ("algorithm", "blue"), [(None, [0, 1]), ("bilinear_ocv", [0, 0]), ("edgeaware_ocv", [1, 0]), ("gray_ocv", [1, 1])]
)
def test_debayer(dtype, algorithm, blue):
    random = np.random.default_rng(0)
    mosaics = [random.integers(0, np.iinfo(dtype).max, size, dtype) for size in SIZES]
    assert_as_dali("debayer", {"blue_position": blue, "algorithm": algorithm}, mosaics, "HW")
