"""The colour matrix and equalize, against their formulae in float64."""

import itertools

import numpy as np
import pytest

from feedline import fn, types
from feedline.errors import ArgumentError, DataError
from feedline_server.ops.common.convert import convert
from tests.support import apply, assert_same, compute, noise, outputs_of, source, spread

# The first is aligned and longer than a run or a job. The later ones start anywhere.
SHAPES = [(97, 91, 3), (1, 1, 3), (0, 4, 3), (9, 31, 3)]
YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.321], [0.211, -0.523, 0.311]])
YCBCR = np.array([[65.481, 128.553, 24.966], [-37.797, -74.203, 112], [112, -93.786, -18.214]]) / 255
SPACES = ["RGB", "BGR", "YCbCr", "GRAY"]


def numbers(*values):
    return [np.array(value, np.float32) for value in values]


def twisted(image, hue=0, saturation=1, contrast=1, brightness=1):
    cos, sin = saturation * np.cos(np.radians(hue)), saturation * np.sin(np.radians(hue))
    matrix = np.linalg.inv(YIQ) @ [[1, 0, 0], [0, cos, sin], [0, -sin, cos]] @ YIQ
    centre = 0.5 if image.dtype.kind == "f" else 128
    return brightness * (centre + contrast * (image @ matrix.T - centre))


def assert_rounded(got, exact, dtype=np.uint8):
    """Tighter than a difference of 1, which would let truncation pass."""
    assert {sample.dtype for sample in got} == {np.dtype(dtype)}
    limits = np.iinfo(dtype)
    assert_same([a.astype(float) for a in got], [np.clip(a, limits.min, limits.max) for a in exact], atol=0.501)


@pytest.mark.many_kernels
def test_color_twist_with_amounts_for_each_sample(device):
    images = noise(SHAPES)
    amounts = numbers(20, -170, 0, 400), numbers(0, 1.5, 1, 0.7), numbers(1.2, 0, 1, 0.6), numbers(0.9, 2, 1, 1.3)

    def graph(x, hue, saturation, contrast, brightness):
        return fn.color_twist(x, hue=hue, saturation=saturation, contrast=contrast, brightness=brightness)

    got = compute(device, graph, images, *amounts, layout="HWC")
    assert_rounded(got, [twisted(image, *map(float, own)) for image, *own in zip(images, *amounts, strict=True)])


@pytest.mark.many_kernels
def test_each_name_passes_its_own_amounts(device):
    images = noise(SHAPES)
    cases = [
        (lambda x: fn.hue(x, hue=50), lambda a: twisted(a, hue=50)),
        (lambda x: fn.saturation(x, saturation=0.3), lambda a: twisted(a, saturation=0.3)),
        (lambda x: fn.hsv(x, hue=9, saturation=2, value=0.8), lambda a: twisted(a, 9, 2, brightness=0.8)),
        (lambda x: fn.brightness(x, brightness=0.7, brightness_shift=0.1), lambda a: 25.5 + 0.7 * a),
        (lambda x: fn.contrast(x, contrast=1.7), lambda a: 128 + 1.7 * (a - 128.0)),
        (lambda x: fn.contrast(x, contrast=0.3, contrast_center=0.5), lambda a: 0.5 + 0.3 * (a - 0.5)),
        (lambda x: fn.contrast(x, contrast=0.3, contrast_center=0), lambda a: 0.3 * a),
        (lambda x: fn.brightness_contrast(x, brightness=2, contrast=0.4), lambda a: 2 * (128 + 0.4 * (a - 128.0))),
    ]
    results = compute(device, lambda x: tuple(graph(x) for graph, _ in cases), images, layout="HWC")
    for got, (_, formula) in zip(results, cases, strict=True):
        assert_rounded(got, [formula(image) for image in images])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after", "centre", "white"),
    [
        ("int16", "int32", 2**14, 2**31),
        ("int32", "int16", 2**30, 2**15 - 1),
        ("float16", "float32", 0.5, 1),
        ("float32", "float16", 0.5, 1),
    ],
)
def test_the_types_set_the_centre_and_the_shift(device, before, after, centre, white):
    images = [spread(np.random.default_rng(1), shape, before) for shape in [(2, 40, 30), (1, 3, 5)]]
    got = apply(
        device, lambda x: fn.brightness_contrast(x, contrast=0.5, brightness_shift=0.25, dtype=after), images, "CHW"
    )
    exact = [a.astype(np.float32) / 2 + np.float32(white / 4 + centre / 2) for a in images]
    assert_same(got, [convert(a, np.dtype(after)) for a in exact])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32"])
def test_halves_round_away_from_zero_and_the_rest_saturates(device, dtype):
    values = np.float32([0.5, 0.49999997, 2.5, -2.5, 254.5, 255.5, 2**31, -(2**32), np.inf, -np.inf, np.nan] * 9)
    assert_same(
        apply(device, lambda x: fn.brightness(x, dtype=dtype), [values], ""), [convert(values, np.dtype(dtype))]
    )


@pytest.mark.many_kernels
def test_amounts_for_each_frame(device):
    clips = noise([(3, 5, 7, 3), (0, 2, 2, 3), (2, 4, 4, 3), (2, 1, 3, 3)])
    hues, saturations = numbers([10, 90, -40], [], [70], [5, 200]), numbers(0.5, 1, 2, 1.2)

    def graph(x, hue, saturation):
        return fn.hsv(x, hue=fn.per_frame(hue), saturation=saturation)

    want = [
        np.reshape([twisted(a, float(h), float(s)) for a, h in zip(clip, itertools.cycle(own))], clip.shape)
        for clip, own, s in zip(clips, hues, saturations, strict=True)
    ]
    assert_rounded(compute(device, graph, clips, hues, saturations, layout="FHWC"), want)


@pytest.mark.slow
def test_a_constant_image_and_a_batch_of_nothing(device):
    (image,) = noise([(5, 6, 3)])
    constant = types.Constant(image, layout="HWC")
    nothing = source(noise([(0, 3, 3)] * 2), "HWC")
    graph = fn.hue(constant, hue=source(numbers(30, 60))), fn.equalize(constant), fn.hue(nothing), fn.equalize(nothing)
    turned, even, *empty = map(list, outputs_of(device, graph, 2))
    assert_rounded(turned, [twisted(image, 30), twisted(image, 60)])
    assert_same(even, [equalized(image, "HWC")] * 2)
    assert [sample.shape for batch in empty for sample in batch] == [(0, 3, 3)] * 4


def converted(image, before, after):
    rgb = {
        "RGB": lambda: image.astype(float),
        "BGR": lambda: image[..., ::-1].astype(float),
        "GRAY": lambda: image.repeat(3, axis=-1).astype(float),
        "YCbCr": lambda: (image - [16.0, 128, 128]) @ np.linalg.inv(YCBCR).T,
    }[before]()
    gray, ycbcr = rgb @ [[0.299], [0.587], [0.114]], rgb @ YCBCR.T + [16, 128, 128]
    return {"RGB": rgb, "BGR": rgb[..., ::-1], "GRAY": gray, "YCbCr": ycbcr}[after]


@pytest.mark.many_kernels
@pytest.mark.parametrize("before", SPACES)
def test_every_pair_of_colour_spaces(device, before):
    images = noise([(*shape[:2], 1 if before == "GRAY" else 3) for shape in SHAPES])

    def graph(x):
        return tuple(fn.color_space_conversion(x, image_type=before, output_type=after) for after in SPACES)

    for got, after in zip(compute(device, graph, images, layout="HWC"), SPACES, strict=True):
        assert_rounded(got, [converted(image, before, after) for image in images])


def equalized(sample, layout):
    result = sample.copy()
    planes = np.moveaxis(result, [layout.index("H"), layout.index("W")], [-2, -1])
    for place in np.ndindex(planes.shape[:-2]):
        plane = planes[place]
        if plane.size and plane.min() < plane.max():
            brighter = np.sort(plane[plane > plane.min()])
            ranks = np.searchsorted(brighter, plane, side="right").astype(np.float32)
            plane[:] = np.rint(ranks * (np.float32(255) / np.float32(len(brighter))))
    return result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "shapes"),
    [
        ("HWC", [*SHAPES, (7, 5, 1), (3, 5, 2), (6, 7, 4), (11, 5, 9)]),
        ("HW", [(1, 7), (30, 20)]),
        ("FCHW", [(2, 3, 5, 7), (1, 1, 9, 9)]),
        ("FHWC", [(3, 4, 5, 3), (2, 3, 3, 5)]),
    ],
)
def test_equalize(device, layout, shapes):
    images = [(image.astype(int) ** 2 // 500 + 9).astype(np.uint8) for image in noise(shapes)]
    images += [np.full(shapes[-1], 77, np.uint8), *noise(shapes[:1])]
    assert_same(apply(device, fn.equalize, images, layout), [equalized(image, layout) for image in images])


@pytest.mark.parametrize(
    ("graph", "shape", "layout", "error", "message"),
    [
        (fn.hue, (3, 4, 4), "CHW", ArgumentError, "channels must come last"),
        (fn.hsv, (4, 4, 4), "HWC", DataError, "4 channels, and needs 3"),
        (lambda x: fn.hue(x, dtype=types.INT64), (2, 2, 3), "HWC", ArgumentError, "'dtype' is int64"),
        (lambda x: fn.hue(x, hue=types.Constant([1.0, 2.0])), (2, 2, 3), "HWC", ArgumentError, "'hue' has 2 values"),
        (lambda x: fn.hue(x, hue=source(numbers(np.nan))), (2, 2, 3), "HWC", DataError, "finite"),
        (lambda x: fn.hue(x, hue=source(numbers([1, 2]), "F")), (2, 2, 3), "HWC", ArgumentError, "start with F"),
        (lambda x: fn.hue(x, hue=source(numbers([1, 2]), "F")), (3, 2, 2, 3), "FHWC", DataError, "for 2 frames"),
        (
            lambda x: fn.color_space_conversion(x, image_type=types.ANY_DATA, output_type=types.RGB),
            (2, 2, 3),
            "HWC",
            ArgumentError,
            "no colour space",
        ),
        (fn.equalize, (2, 2, 2, 3), "DHWC", ArgumentError, "must be HW, HWC"),
        (lambda x: fn.equalize(x * 1.0), (2, 2, 3), "HWC", ArgumentError, "must be uint8"),
    ],
)
def test_what_is_refused(graph, shape, layout, error, message):
    with pytest.raises(error, match=message):
        apply("cpu", graph, noise([shape]), layout)


def test_an_amount_of_the_wrong_length_names_its_sample():
    with pytest.raises(DataError, match=r"sample 1 .*'hue' has 2 values"):
        compute("cpu", lambda x, hue: fn.hue(x, hue=hue), noise([(2, 2, 3)] * 2), numbers([1], [1, 2]), layout="HWC")
