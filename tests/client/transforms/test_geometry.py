"""Resizing, crops and flips beside torchvision's."""

import functools

import numpy as np
import pytest

from feedline import transforms
from tests.client.transforms.references import (
    assert_distributed_alike,
    assert_near,
    distances,
    numbered,
    pictures,
    results_of,
    torchvision,
)
from tests.support import apply, assert_same, noise

pytestmark = pytest.mark.torchvision

# None is much taller than wide. Pillow 13 resizes those along the other axis first, unlike earlier releases and torch.
SIDES = [(37, 50), (41, 29), (20, 20), (9, 14), (24, 71), (75, 100)]


def mode(name):
    """A GPU host may have a torchvision that takes no names."""
    return torchvision("v2").InterpolationMode(name)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
def test_resize_has_pillows_pixels_up_to_the_edges(device, interpolation):
    """Black and white noise shows most of how the edges are filtered, and where overshoot is clipped."""
    images = [*pictures(SIDES), *(image // 128 * 255 for image in noise([(13, 17, 3), (45, 31, 3)]))]
    got = apply(device, lambda x: transforms.resize(x, 20, interpolation), images)
    assert_near(got, results_of(torchvision("v2").Resize(20, mode(interpolation)), images), mean=0.3, most=2)


@pytest.mark.parametrize(("size", "max_size"), [(7, None), ([29], None), ((5, 8), None), (15, 22), (None, 31)])
def test_resize_has_torchvisions_sizes(size, max_size):
    images = [np.zeros((height, width, 3), np.uint8) for height in range(5, 60, 3) for width in range(4, 60, 5)]
    got = apply("cpu", lambda x: transforms.resize(x, size, max_size=max_size), images)
    assert_same(got, results_of(torchvision("v2").Resize(size, max_size=max_size), images))


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize(("interpolation", "antialias"), [("bilinear", True), ("bilinear", False), ("bicubic", True)])
def test_resize_of_tensors(dtype, interpolation, antialias):
    images = [image.astype(dtype) for image in pictures(SIDES)]
    got = apply("cpu", lambda x: transforms.resize(x, 17, interpolation, antialias=antialias), images)
    want = results_of(torchvision("v2").Resize(17, interpolation, antialias=antialias), images, "tensor")
    assert_near(got, want, *((0.3, 2) if dtype == "uint8" else (0.001, 0.01)))


def test_nearest_takes_the_same_pixels(device):
    images = pictures([(37, 51), (61, 23), (9, 15)])  # no centre of the result falls between two pixels
    got = apply(device, lambda x: transforms.resize(x, (16, 32), "nearest"), images)
    assert_same(got, results_of(torchvision("v2").Resize((16, 32), mode("nearest")), images))


@pytest.mark.parametrize("size", [20, (15, 23)])
def test_center_crop_rounds_and_pads_alike(device, size):
    images = [numbered(height, width) for height in range(12, 26) for width in (17, 18, 21, 23, 24, 26)]
    got = apply(device, lambda x: transforms.center_crop(x, size), images)
    assert_same(got, results_of(torchvision("v1").CenterCrop(size), images))


@pytest.mark.parametrize(
    "options",
    [
        {"size": (5, 7)},
        {"size": 6, "padding": (1, 0, 2, 1), "fill": (9, 8, 7)},
        {"size": (9, 10), "padding": (0, 1), "pad_if_needed": True, "fill": 30},
        *({"size": (6, 9), "padding": (2, 1), "padding_mode": mode} for mode in ("edge", "reflect", "symmetric")),
    ],
    ids=str,
)
def test_random_crop_gives_the_same_windows_equally_often(device, options):
    images = [numbered(6, 8)] * 300
    ours = apply(device, lambda x: transforms.random_crop(x, **options), images)
    theirs = results_of(torchvision("v1").RandomCrop(**options), images)
    windows = sorted({window.tobytes() for window in theirs})
    assert sorted({window.tobytes() for window in ours}) == windows
    assert_distributed_alike(*([windows.index(window.tobytes()) for window in each] for each in (ours, theirs)))


@pytest.mark.parametrize(
    ("sides", "options"),
    [((30, 40), {}), ((8, 64), {}), ((50, 21), {"scale": (0.5, 1.3), "ratio": (0.5, 2)})],
    ids=["usual", "mostly the fallback", "tall"],
)
def test_random_resized_crop_draws_alike(sides, options):
    def boxes(windows):
        """Enlarged with the nearest pixel, a window's corners show where it was."""
        first, last = (np.array([window[at, at, :2] for window in windows], int) for at in (0, -1))
        size = last - first + 1
        return np.column_stack([first, last, size, size.prod(axis=1), size[:, 0] / size[:, 1]])

    images, options = [numbered(*sides)] * 1500, {"size": 64, "interpolation": "nearest", **options}
    ours = apply("cpu", lambda x: transforms.random_resized_crop(x, **options), images)
    assert_distributed_alike(boxes(ours), boxes(results_of(torchvision("v2").RandomResizedCrop(**options), images)))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_the_fallback_window_is_cut_out_before_it_is_resized(device, interpolation):
    images = noise([(*sides, 3) for sides in SIDES])
    ours = functools.partial(transforms.random_resized_crop, size=(16, 11), scale=(2, 3), interpolation=interpolation)
    theirs = torchvision("v2").RandomResizedCrop((16, 11), scale=(2, 3), interpolation=mode(interpolation))
    assert_near(apply(device, ours, images), results_of(theirs, images), mean=0.3, most=2)


@pytest.mark.parametrize("p", [0, 0.3, 1])
@pytest.mark.parametrize("way", ["horizontal", "vertical"])
def test_flips(way, p):
    images = [numbered(2, 3)] * 500
    ours = apply("cpu", lambda x: getattr(transforms, f"random_{way}_flip")(x, p), images)
    theirs = results_of(getattr(torchvision("v1"), f"Random{way.title()}Flip")(p), images)
    assert {image.tobytes() for image in ours} == {image.tobytes() for image in theirs}
    assert_distributed_alike(distances(ours, images), distances(theirs, images))
