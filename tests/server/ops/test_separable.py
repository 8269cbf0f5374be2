"""gaussian_blur and laplacian, against SciPy in float64."""

import functools

import numpy as np
import pytest
from scipy import ndimage

from feedline import fn, types
from feedline.errors import ArgumentError, DataError
from feedline_server.ops.common.convert import convert
from tests.support import apply, assert_same, compute, noise, outputs_of, source, spread

# Each has an empty sample, and one that is smaller than the windows.
SHAPES = {
    "HWC": [(40, 50, 3), (1, 2, 3), (0, 3, 3), (5, 23, 5), (9, 1, 1)],
    "FCHW": [(2, 3, 11, 7), (1, 1, 2, 2), (0, 1, 2, 2), (3, 2, 4, 70), (1, 1, 30, 3)],
    "CFHW": [(2, 3, 11, 7), (1, 1, 2, 2), (1, 1, 0, 2), (3, 2, 4, 9), (1, 1, 30, 3)],
    "DHWC": [(17, 9, 8, 2), (1, 2, 1, 1), (2, 2, 2, 0), (3, 20, 4, 3), (4, 1, 30, 1)],
    "": [(300,), (1,), (0,), (7,), (64,)],
}


def spatial(layout):
    return [axis for axis, name in enumerate(layout or "W") if name not in "FC"]


def filtered(sample, layout, windows):
    result = sample.astype(float)
    for axis, window in zip(spatial(layout), windows, strict=True):
        result = ndimage.correlate1d(result, window, axis, mode="mirror")
    return result


def gaussian(sigma, size):
    size = size or 2 * int(np.ceil(3 * sigma)) + 1
    heights = np.exp(-((np.arange(size) - size // 2) ** 2) / 2 / (float(sigma) or 0.3 * (size // 2 - 1) + 0.8) ** 2)
    return heights / heights.sum()


def sobel(size, derives):
    return functools.reduce(np.convolve, [[1, 1]] * (size - 1 - 2 * derives), [1.0, -2, 1] if derives else [1.0])


def laplacian(sample, layout, sizes, smoothing, scales):
    terms = (
        [
            sobel(size if axis == own or smoothing is None else smoothing[axis], axis == own)
            for axis in range(len(sizes))
        ]
        for own, size in enumerate(sizes)
    )
    return sum(scale * filtered(sample, layout, term) for scale, term in zip(scales, terms, strict=True))


def as_floats(samples):
    return [np.asarray(sample, np.float32) for sample in samples]


@pytest.mark.slow
@pytest.mark.parametrize("layout", SHAPES)
def test_a_blur_for_each_sample_and_axis(device, layout):
    samples, random = noise(SHAPES[layout]), np.random.default_rng(2)
    sigmas = random.choice(np.float32([0, 0.4, 1.3, 2.6]), (len(samples), len(spatial(layout))))
    sizes = np.where(sigmas == 0, 5, random.choice([0, 0, 1, 9], sigmas.shape)).astype(np.int32)

    def graph(x, sigma, size):
        return tuple(fn.gaussian_blur(x, sigma=sigma, window_size=size, dtype=t) for t in (types.FLOAT, None))

    floats, rounded = compute(device, graph, samples, list(sigmas), list(sizes), layout=layout)
    want = [filtered(x, layout, map(gaussian, *own)) for x, *own in zip(samples, sigmas, sizes, strict=True)]
    assert_same(floats, as_floats(want), atol=2e-4)
    assert_same(rounded, [convert(sample, np.dtype(np.uint8)) for sample in floats])
    assert_same(floats, compute("cpu", graph, samples, list(sigmas), list(sizes), layout=layout)[0])


@pytest.mark.slow
@pytest.mark.parametrize("layout", SHAPES)
def test_a_laplacian_for_each_sample_and_axis(device, layout):
    samples, random = noise(SHAPES[layout]), np.random.default_rng(3)
    shape = len(samples), len(spatial(layout))
    sizes, smoothing = (list(random.choice(np.int32(among), shape)) for among in ([3, 5, 7], [1, 3, 5]))
    scales = list(random.uniform(-0.01, 0.01, shape).astype(np.float32))

    def graph(x, size, smooth, scale):
        options = {"window_size": size, "scale": scale, "dtype": types.FLOAT}
        return fn.laplacian(x, smoothing_size=smooth, **options), fn.laplacian(x, **options)

    got = compute(device, graph, samples, sizes, smoothing, scales, layout=layout)
    for results, smooth in zip(got, [smoothing, [None] * len(samples)], strict=True):
        want = [laplacian(x, layout, *own) for x, *own in zip(samples, sizes, smooth, scales, strict=True)]
        for result, exact in zip(results, as_floats(want), strict=True):
            assert_same([result], [exact], atol=1e-5 * (1 + np.abs(exact).max(initial=0)))
    assert_same(got[0], compute("cpu", graph, samples, sizes, smoothing, scales, layout=layout)[0])


@pytest.mark.slow
def test_a_normalized_laplacian_of_a_parabola(device):
    z, y, x = np.mgrid[-6:7, -6:7, -6:7].astype(np.float32)
    options = {"window_size": [3, 7, 5], "smoothing_size": [5, 1, 3], "normalized_kernel": True}
    (got,) = apply(device, lambda volume: fn.laplacian(volume, **options), [z * z + 3 * y * y - 9 * x * x], "DHW")
    np.testing.assert_allclose(got[3:-3, 3:-3, 3:-3], 2 * (1 + 3 - 9), atol=1e-3)


@pytest.mark.slow
def test_a_sigma_for_each_frame_of_a_constant(device):
    (clip,) = noise([(3, 8, 9, 3)])
    sigmas = as_floats([[[0.5, 1], [2, 2], [1, 0.3]], [[1, 1.5]]])
    blurred = fn.gaussian_blur(types.Constant(clip, layout="FHWC"), sigma=fn.per_frame(source(sigmas)), dtype="float32")
    want = [
        [
            filtered(frame, "HWC", [gaussian(s, 0) for s in pair])
            for frame, pair in zip(clip, np.resize(own, (3, 2)), strict=True)
        ]
        for own in sigmas
    ]
    assert_same(list(outputs_of(device, blurred, 2)[0]), as_floats(want), atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "uint16", "uint32", "int64", "uint64", "float16", "float64"])
def test_other_types_are_converted_and_saturate(device, dtype):
    signal = spread(np.random.default_rng(4), 100, dtype)
    padded = np.pad(signal.astype(np.float32), 1, "reflect")
    want = convert(padded[:-2] - 2 * padded[1:-1] + padded[2:], np.dtype(dtype))
    assert_same(apply(device, fn.laplacian, [signal], ""), [want])


@pytest.mark.slow
def test_extreme_sigmas_and_a_batch_of_nothing(device):
    images = noise([(6, 5, 3)])
    assert_same(apply(device, lambda x: fn.gaussian_blur(x, sigma=1e-38), images), images)
    box = [filtered(images[0], "HWC", [np.ones(3) / 3] * 2).round().astype(np.uint8)]
    assert_same(apply(device, lambda x: fn.gaussian_blur(x, sigma=3e38, window_size=3), images), box)
    nothing = noise([(0, 2, 3)])
    assert_same(apply(device, lambda x: fn.laplacian(fn.gaussian_blur(x, sigma=1)), nothing), nothing)


@pytest.mark.parametrize(
    ("op", "options", "layout", "message"),
    [
        ("gaussian_blur", {}, "HWC", "both 0"),
        ("gaussian_blur", {"window_size": [3, 4]}, "HWC", r"\[3, 4\], but a window's size must be odd"),
        ("gaussian_blur", {"sigma": 3e38}, "HWC", "limit of 8191 taps"),
        ("gaussian_blur", {"sigma": [1, 2, 3]}, "HWC", "one for each of the 2 spatial axes"),
        ("gaussian_blur", {"sigma": 1, "dtype": types.INT16}, "HWC", "uint8, or float32"),
        ("laplacian", {}, "HCW", "C before or after"),
        ("laplacian", {"smoothing_size": 2}, "HWC", "must be odd"),
        ("laplacian", {"scale": 2, "normalized_kernel": True}, "HWC", "exclude each other"),
    ],
)
def test_what_is_refused(op, options, layout, message):
    with pytest.raises(ArgumentError, match=message):
        apply("cpu", lambda x: getattr(fn, op)(x, **options), noise([(4, 4, 3)]), layout)


def test_a_bad_window_of_a_frame_names_its_sample():
    clips, sizes = noise([(3, 4, 4)] * 2), [np.int32([3, 5, 7]), np.int32([3, 3, 6])]
    with pytest.raises(DataError, match=r"sample 1 .*must be odd"):
        compute("cpu", lambda x, size: fn.laplacian(x, window_size=fn.per_frame(size)), clips, sizes, layout="FHW")


@pytest.mark.slow
def test_the_laplacian_of_an_even_image_is_zero_whatever_the_scale(device):
    images = [np.full((9, 9, 1), 201, np.float32)]
    assert not apply(device, lambda x: fn.laplacian(x, window_size=7, scale=[0.1, 0.7]), images)[0].any()
