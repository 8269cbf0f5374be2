import numpy as np
import pytest
from PIL import Image

import feedline
from feedline import fn, types
from feedline_server.recipe import PHOTOS
from tests.support import apply, assert_same, noise

SHAPES = [(37, 53, 3), (120, 31, 3), (1, 1, 3), (9, 300, 3)]
KERNELS = {
    types.INTERP_LINEAR: lambda t: np.maximum(0, 1 - t),
    types.INTERP_CUBIC: lambda t: np.where(t < 1, 1.5 * t**3 - 2.5 * t**2 + 1, (t < 2) * (t - 1) * (t - 2) ** 2 / -2),
    types.INTERP_LANCZOS3: lambda t: (t < 3) * np.sinc(t) * np.sinc(t / 3),
    types.INTERP_GAUSSIAN: lambda t: (t < 1 - 1e-9) * np.exp(-4 * t * t),
}


def reference(image, sizes, interp=types.INTERP_LINEAR, antialias=True):
    """Resize the axes in `sizes` by dense matrices, in float64."""
    for axis, size in sizes.items():
        extent = image.shape[axis]
        step = extent / size
        spread = max(1, step) if antialias else 1
        taps = np.arange(-4 * extent - 4, 5 * extent + 4)
        weights = KERNELS[interp](np.abs(taps + 0.5 - (np.arange(size)[:, None] + 0.5) * step) / spread)
        weights /= weights.sum(axis=1, keepdims=True)
        image = np.moveaxis(np.tensordot(weights, np.take(image, taps, axis, mode="clip"), (1, axis)), 0, axis)
    return image.astype(np.float32)


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("interp", KERNELS, ids=lambda interp: interp.name)
def test_filters_match_a_dense_reference(device, interp, antialias):
    images = noise(SHAPES)
    options = {"size": [28, 44], "interp_type": interp, "antialias": antialias, "dtype": types.FLOAT}
    got = apply(device, lambda x: fn.resize(x, **options), images)
    assert_same(got, [reference(image, {0: 28, 1: 44}, interp, antialias) for image in images], atol=0.01)


@pytest.mark.parametrize(
    ("layout", "shape", "dtype"),
    [
        ("HW", (20, 31), np.uint8),
        ("HWC", (20, 31, 7), np.uint8),
        ("CHW", (2, 20, 31), np.int16),
        ("FCHW", (3, 4, 20, 31), np.uint16),
        ("FDHWC", (2, 9, 20, 31, 3), np.float32),
    ],
)
def test_layouts_types_and_channel_counts(device, layout, shape, dtype):
    images = noise([shape, shape], dtype)
    sizes = {layout.index(axis): size for axis, size in zip("DHW", (5, 26, 12), strict=True) if axis in layout}
    got = apply(device, lambda x: fn.resize(x, size=list(sizes.values())), images, layout)
    assert got[0].dtype == dtype
    assert_same([g.astype(np.float32) for g in got], [reference(image, sizes) for image in images], atol=0.501)


def test_nearest_takes_the_pixel_that_starts_at_a_tie(device):
    image = np.arange(12, dtype=np.uint8).reshape(1, 12, 1)
    (got,) = apply(device, lambda x: fn.resize(x, size=[1, 18], interp_type=types.INTERP_NN), [image])
    assert got.ravel().tolist() == [(2 * j + 1) // 3 for j in range(18)]


def test_each_axis_gets_the_filter_for_its_direction(device):
    images = noise([(40, 10, 3)])
    filters = {"min_filter": types.INTERP_LANCZOS3, "mag_filter": types.INTERP_CUBIC}
    got = apply(device, lambda x: fn.resize(x, size=[20, 20], dtype=types.FLOAT, **filters), images)
    want = reference(reference(images[0], {0: 20}, types.INTERP_LANCZOS3), {1: 20}, types.INTERP_CUBIC)
    assert_same(got, [want], atol=0.01)


def test_the_filter_can_differ_between_samples(device):
    images, interps = noise([(30, 30, 3)] * 2), [types.INTERP_CUBIC, types.INTERP_LINEAR]
    chosen = fn.external_source(lambda: np.array(interps, np.int32))
    got = apply(device, lambda x: fn.resize(x, size=11, interp_type=chosen, dtype=types.FLOAT), images)
    assert_same(got, [reference(x, {0: 11, 1: 11}, i) for x, i in zip(images, interps, strict=True)], atol=0.01)


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"resize_x": 30}, (20, 30)),
        ({"resize_x": 30, "mode": "stretch"}, (40, 30)),
        ({"size": [30, 30], "mode": "not_larger"}, (20, 30)),
        ({"size": [30, 30], "mode": "not_smaller"}, (30, 45)),
        ({"resize_shorter": 80, "max_size": 90}, (60, 90)),
        ({"size": [80, 80], "max_size": [50, 100]}, (50, 80)),
        ({"resize_longer": 0.2}, (1, 1)),
        ({"size": [0, 0], "roi_start": [5, 5], "roi_end": [15, 25]}, (10, 20)),
    ],
)
def test_size_modes(options, shape):
    assert apply("cpu", lambda x: fn.resize(x, **options), noise([(40, 60, 3)]))[0].shape == (*shape, 3)


def test_a_negative_size_flips():
    images = noise([(8, 6, 3)])
    assert_same(apply("cpu", lambda x: fn.resize(x, size=[8, -6]), images), [images[0][:, ::-1]])


def test_save_attrs_gives_the_size_before(device):
    got = apply(device, lambda x: fn.resize(fn.crop(x, crop=[0, 20]), size=4, save_attrs=True)[1], noise(SHAPES[:2]))
    assert_same(got, [np.array([37, 20], np.int32), np.array([120, 20], np.int32)])


def test_decode_and_resize_stay_close_to_pillow(device):
    files = sorted(PHOTOS.glob("*.jpg"))
    encoded = [file.read_bytes() for file in files]
    got = apply(device, lambda x: fn.resize(fn.decoders.image(x), size=[224, 224]), encoded, layout=None)
    want = [np.asarray(Image.open(file).resize((224, 224), Image.BILINEAR)) for file in files]
    assert np.abs(np.stack(got).astype(int) - np.stack(want)).mean() < 0.3


@pytest.mark.parametrize(("length", "size"), [(12, 9), (10, 15), (3_000_000, 1_000_003), (900_000, 1_350_000)])
def test_nearest_picks_the_exact_pixel_along_any_length(device, length, size):
    """Many centres lie on a pixel's edge, and a rounded step would add up."""
    row = np.arange(length, dtype=np.float32).reshape(1, -1, 1)
    (got,) = apply(device, lambda x: fn.resize(x, size=[1, size], interp_type=types.INTERP_NN), [row])
    np.testing.assert_array_equal(got.ravel(), (2 * np.arange(size) + 1) * length // (2 * size))


def test_random_resized_crop_shows_a_window_within_the_limits(device):
    y, x = np.mgrid[:200, :300].astype(np.float32)
    options = {"size": 50, "random_area": [0.2, 0.5], "random_aspect_ratio": [0.5, 1.0], "antialias": False}
    got = apply(device, lambda node: fn.random_resized_crop(node, **options), [np.stack([y, x], axis=-1)] * 64)
    heights, widths = np.array([(out[-1, -1] - out[0, 0]) * 50 / 49 for out in got]).T
    areas, ratios = heights * widths / (200 * 300), widths / heights
    assert 0.195 < areas.min() < 0.25 and 0.42 < areas.max() < 0.505
    assert 0.49 < ratios.min() < 0.6 and 0.9 < ratios.max() < 1.01
    assert len({tuple(out[0, 0]) for out in got}) > 60


@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ({"size": [3, 4, 5]}, (8, 8, 3), "'size' has 3 values"),
        ({"size": 4, "dtype": types.FLOAT16}, (8, 8, 3), "Cast afterwards"),
        ({"size": 1e9}, (8, 8, 3), "limit"),
        ({"size": 1e6}, (8, 8, 3), "GiB"),
        ({"size": 4}, (0, 8, 3), "sample 0 .* no pixels"),
        ({"size": 4, "roi_start": 0, "roi_end": 1e9}, (8, 8, 3), "far outside"),
        ({"size": 4, "roi_start": 0}, (8, 8, 3), "go together"),
    ],
)
def test_impossible_resizes_are_refused(options, shape, message):
    with pytest.raises(feedline.FeedlineError, match=rf"fn.resize \(test_resize.py:\d+\).*{message}"):
        apply("cpu", lambda x: fn.resize(x, **options), noise([shape]))
