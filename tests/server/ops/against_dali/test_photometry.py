"""The colour operators and the separable filters with random arguments, compared with DALI on the CPU."""

import importlib

import numpy as np
import pytest

import feedline
from tests.server.ops.against_dali.single_operator import run
from tests.support import assert_same, noise

pytestmark = pytest.mark.dali

AMOUNTS = {
    "color_twist": "hue saturation contrast brightness",
    "hsv": "hue saturation value",
    "hue": "hue",
    "saturation": "saturation",
    "brightness": "brightness brightness_shift",
    "contrast": "contrast contrast_center",
    "brightness_contrast": "brightness brightness_shift contrast contrast_center",
}
RANGES = {"hue": (-400, 400), "brightness_shift": (-0.01, 0.01), "contrast_center": (0, 200)}


def compare(op, options, samples, layout, **tolerances):
    got, got_layout = run(feedline, op, options, samples, layout)
    want, want_layout = run(importlib.import_module("nvidia.dali"), op, options, samples, layout)
    assert got_layout == want_layout
    assert_same(got, want, **tolerances)


def samples_of(random, layout, dtype):
    shapes = [[3 if axis == "C" else random.integers(1, 14) for axis in layout] for _ in range(3)]
    # Whole numbers, whose unscaled Laplacian is exact: it reaches thousands, where floats lie 0.001 apart.
    return [sample.astype(dtype) for sample in noise(shapes, seed=random.integers(1000))]


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
@pytest.mark.parametrize("op", AMOUNTS)
def test_adjustments(op, dtype):
    random = np.random.default_rng(list(f"{op}{dtype}".encode()))
    for layout in ["HWC", "FHWC", "DHWC", "", ""]:
        names = [name for name in AMOUNTS[op].split() if random.random() < 0.7]
        options = {name: random.uniform(*RANGES.get(name, (0, 2))) for name in names}
        samples = samples_of(random, layout or random.choice(["HWC", "FHWC"]), dtype)
        compare(op, options, samples, layout, atol=1e-3 if dtype == "float32" and op != "hsv" else 1)


@pytest.mark.parametrize("layout", ["HW", "HWC", "CHW", "FHW", "FHWC", "FCHW"])
def test_equalize(layout):
    random = np.random.default_rng(0)
    for levels in (1, 2, 7, 256):
        compare(
            "equalize",
            {},
            [(x.astype(int) % levels).astype(np.uint8) for x in samples_of(random, layout, "u1")],
            layout,
        )


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
@pytest.mark.parametrize("layout", ["W", "HWC", "CHW", "FHWC", "DHW", "FCDHW"])
def test_separable_filters(layout, dtype):
    random, axes = np.random.default_rng(list(f"{layout}{dtype}".encode())), len(layout.strip("FC"))
    sigma = random.uniform(0.2, 3, axes).tolist()
    window, smoothing = random.choice([3, 5, 7], axes).tolist(), random.choice([1, 3, 5], axes).tolist()
    # Divided by each term's gain, so that results are as large as pixels, which the tolerance is for.
    scale = (random.uniform(-2, 2, axes) * 2.0 ** (axes + np.subtract(smoothing, window) - sum(smoothing))).tolist()
    for op, options in [
        ("gaussian_blur", {"sigma": sigma}),
        ("gaussian_blur", {"sigma": 1 / 3}),
        ("gaussian_blur", {"window_size": window}),
        ("gaussian_blur", {"sigma": sigma, "window_size": smoothing}),
        ("laplacian", {}),
        ("laplacian", {"window_size": window, "normalized_kernel": True}),
        ("laplacian", {"window_size": window, "smoothing_size": smoothing, "scale": scale}),
    ]:
        compare(op, options, samples_of(random, layout, dtype), layout, atol=1e-3 if dtype == "float32" else 1)
