import numpy as np
import pytest
from scipy import signal

from feedline import fn, types
from tests.support import assert_same, compute, spread

PADDING = {
    "reflect_101": "reflect",
    "reflect_1001": "symmetric",
    "wrap": "wrap",
    "clamp": "edge",
    "constant": "constant",
}


def correlated(sample, layout, weights, border="reflect_101", anchor=None, fill=0, mode="same"):
    """In float64."""
    spatial = [axis for axis, name in enumerate(layout) if name not in "FC"]
    anchor = [extent // 2 for extent in weights.shape] if anchor is None else anchor
    widths, shape = [(0, 0)] * sample.ndim, [1] * sample.ndim
    for axis, before, extent in zip(spatial, anchor, weights.shape, strict=True):
        widths[axis], shape[axis] = (before, extent - 1 - before) if mode == "same" else (0, 0), extent
    options = {"constant_values": fill} if border == "constant" else {}
    padded = np.pad(sample.astype(np.float64), widths, PADDING[border], **options)
    return signal.correlate(padded, weights.reshape(shape).astype(np.float64), "valid")


def weights_of(random, shape):
    return (random.normal(1, 1.5, shape) / np.prod(shape)).astype(np.float32)


def assert_near(got, want, dtype):
    """Only a sum within float32's error of a half may be rounded either way."""
    dtype = np.dtype(dtype)
    assert [(one.shape, one.dtype) for one in got] == [(one.shape, dtype) for one in want]
    for one, exact in zip(got, want, strict=True):
        slack = 4e-6 * np.abs(exact).max() + 1e-4
        if dtype.kind == "f":
            np.testing.assert_allclose(one.astype(np.float64), exact, np.finfo(dtype).eps, slack)
        else:
            np.testing.assert_allclose(one, exact.clip(np.iinfo(dtype).min, np.iinfo(dtype).max), 0, 0.5 + slack)


# A GPU's tiles are 16 to 64 rows of 128 or 256 values. These sizes end before, on and after their edges.
SIZES = [(1, 1), (2, 3), (31, 43), (64, 128), (65, 86), (33, 257), (130, 11)]


@pytest.mark.parametrize("border", PADDING)
@pytest.mark.parametrize(
    ("dtype", "channels", "taps"),
    [
        ("uint8", 3, (3, 3)),
        ("float32", 1, (4, 5)),
        ("uint8", 3, (9, 12)),
        *(
            pytest.param(*case, marks=pytest.mark.many_kernels)
            for case in [("int8", 4, (7, 7)), ("uint16", 2, (1, 6)), ("int16", 5, (3, 3)), ("float16", 3, (5, 1))]
        ),
    ],
    ids=str,
)
def test_images_match_scipy(device, dtype, channels, taps, border):
    random = np.random.default_rng(0)
    images = [spread(random, (*size, channels), dtype) for size in SIZES]
    weights = [weights_of(random, taps) for _ in images]
    anchors, fills = [random.integers(0, taps) for _ in images], [spread(random, (), dtype) for _ in images]
    inputs = images, weights, anchors, fills
    got = compute(device, lambda x, w, a, f: fn.filter(x, w, f, anchor=a, border=border), *inputs, layout="HWC")
    assert_near(got, [correlated(x, "HWC", w, border, a, f) for x, w, a, f in zip(*inputs, strict=True)], dtype)


@pytest.mark.parametrize("border", ["reflect_101", "constant"])
def test_filters_of_any_size_in_one_batch(device, border):
    # 31x31 just fits into shared memory, and the later ones do not.
    random, shapes = np.random.default_rng(0), [(1, 1), (3, 3), (31, 31), (33, 32), (70, 2), (1, 200), (90, 61)]
    images = [spread(random, (18 + row, 45, 3), "uint8") for row in range(len(shapes))]
    weights = [weights_of(random, shape) for shape in shapes]
    got = compute(device, lambda x, w: fn.filter(x, w, border=border), images, weights, layout="HWC")
    assert_near(got, [correlated(x, "HWC", w, border) for x, w in zip(images, weights, strict=True)], "uint8")


@pytest.mark.many_kernels
@pytest.mark.parametrize("mode", ["same", "valid"])
@pytest.mark.parametrize(
    ("layout", "shapes", "taps"),
    [
        ("DHW", [(3, 3, 3), (8, 32, 128), (9, 33, 131), (18, 5, 7)], (3, 3, 3)),
        ("DHWC", [(9, 35, 70, 2), (2, 4, 5, 2)], (2, 4, 5)),
        ("FCDHW", [(2, 3, 6, 18, 130), (1, 1, 5, 4, 9)], (5, 4, 9)),
        ("FCHW", [(2, 3, 40, 150), (3, 1, 4, 5)], (4, 5)),
        ("FHWC", [(3, 17, 50, 3), (1, 8, 8, 2)], (3, 3)),
    ],
    ids=str,
)
def test_volumes_and_sequences_match_scipy(device, layout, shapes, taps, mode):
    random = np.random.default_rng(0)
    samples, weights = [spread(random, shape, "float32") for shape in shapes], weights_of(random, taps)
    for border in ("reflect_1001", "constant"):
        got = compute(device, lambda x, b=border: fn.filter(x, weights, 3, border=b, mode=mode), samples, layout=layout)
        assert_near(got, [correlated(x, layout, weights, border, fill=3, mode=mode) for x in samples], "float32")


def test_a_filter_anchor_and_fill_value_for_each_frame(device):
    random = np.random.default_rng(0)
    videos = [spread(random, (frames, 2, 9, 11), "uint8") for frames in (3, 0, 1, 4)]
    weights = [weights_of(random, (len(video), 2 + row, 3)) for row, video in enumerate(videos)]
    anchors = [random.integers(0, 2, (len(video), 2)) for video in videos]
    fills = [spread(random, len(video), "uint8") for video in videos]

    def graph(x, *others):
        w, a, f = map(fn.per_frame, others)
        return fn.experimental.filter(x, w, f, anchor=a, border="constant")

    for video, *own in zip(
        compute(device, graph, videos, weights, anchors, fills, layout="FCHW"),
        videos,
        weights,
        anchors,
        fills,
        strict=True,
    ):
        assert_near(
            video, [correlated(x, "CHW", w, "constant", a, f) for x, w, a, f in zip(*own, strict=True)], "uint8"
        )


def test_every_path_gives_the_same_bytes(device):
    random = np.random.default_rng(0)
    image, weights = spread(random, (40, 140, 1), "float32"), weights_of(random, (4, 5))
    (on_cpu,) = compute("cpu", fn.filter, [image], [weights], layout="HWC")
    alone = compute(device, fn.filter, [image], [weights], layout="HWC")
    among_others = compute(device, fn.filter, [image[:1, :1], image], [weights[:1], weights], layout="HWC")
    assert_same([alone[0], among_others[1]], [on_cpu, on_cpu])


def test_integers_round_halves_to_even_and_saturate(device):
    row = np.uint8([[1, 3, 5, 200]]).reshape(1, 4, 1).repeat(3, axis=2)
    weights = [np.pad(np.float32([[weight]]), 1) for weight in (0.5, 2, -1, np.nan)]
    got = compute(device, fn.filter, [row] * 4, weights, layout="HWC")
    assert [one[0, :, 0].tolist() for one in got] == [[0, 2, 2, 100], [2, 6, 10, 255], [0] * 4, [0] * 4]


def test_empty_samples_stay_empty(device):
    samples = [np.zeros(shape, np.uint8) for shape in [(0, 4, 3), (2, 2, 3), (4, 0, 3), (2, 2, 0)]]
    got = compute(device, lambda x: fn.filter(x, np.ones((3, 3), "f4"), dtype=types.UINT8), samples, layout="HWC")
    assert_same(got, samples)
