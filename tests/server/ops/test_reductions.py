import math

import numpy as np
import pytest

from feedline import fn, types
from tests.support import assert_same, compute, outputs_of, spread

# Each crosses a boundary between the ways of reducing: by a block or by threads, in one job or in many.
SHAPES = [
    ([(), ()], [[]]),
    ([(0,), (1,), (63,), (1023,), (1024,), (4097,), (140_001,)], [[0], []]),
    (
        [(0, 3), (341, 3), (342, 3), (50_001, 3), (700, 5), (17, 64), (17, 65), (3, 2100), (70, 1030)],
        [[0], [1], [0, 1]],
    ),
    ([(5, 7, 3), (40, 401, 3), (2, 1100, 2), (3, 0, 2), (33, 2, 1500)], [[0], [1], [2], [0, 1], [0, 2], [1, 2]]),
    ([(3, 4, 5, 2, 3), (37, 2, 3, 400, 3), (1, 2, 40, 3, 9)], [[0, 2, 4], [1, 3], [0, 3], [0, 2]]),
]


def cases(dtype):
    random = np.random.default_rng(0)
    for shapes, choices in SHAPES:
        samples = [spread(random, shape, dtype) for shape in shapes]
        for axes in choices:
            yield samples, tuple(axes), bool(random.integers(2))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
@pytest.mark.many_kernels
def test_sum_matches_numpy(device, dtype):
    wide = {"uint8": np.uint64, "int16": np.int64, "float32": np.float64}[dtype]
    for samples, axes, keep in cases(dtype):
        got = compute(device, lambda x, axes=axes, keep=keep: fn.reductions.sum(x, axes=axes, keep_dims=keep), samples)
        want = [np.array(sample.sum(axes, wide, keepdims=keep)) for sample in samples]
        assert_same(got, [one.astype(dtype) for one in want] if dtype == "float32" else want)


@pytest.mark.many_kernels
@pytest.mark.parametrize("dtype", ["int8", "uint64", "float32"])
def test_min_and_max_match_numpy(device, dtype):
    least, greatest = (-np.inf, np.inf) if dtype == "float32" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for samples, axes, _ in cases(dtype):
        low, high = compute(
            device, lambda x, axes=axes: (fn.reductions.min(x, axes=axes), fn.reductions.max(x, axes=axes)), samples
        )
        assert_same(low, [np.array(sample.min(axes, initial=greatest)) for sample in samples])
        assert_same(high, [np.array(sample.max(axes, initial=least)) for sample in samples])


@pytest.mark.many_kernels
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the mean of nothing
@pytest.mark.parametrize("dtype", ["uint8", "int64", "float32"])
def test_statistics_match_numpy(device, dtype):
    for samples, axes, keep in cases(dtype):

        def graph(x, options={"axes": axes, "keep_dims": keep}):  # noqa: B006
            mean = fn.reductions.mean(x, **options)
            spreads = fn.reductions.variance(x, mean, **options), fn.reductions.std_dev(x, mean, **options)
            return mean, fn.reductions.mean_square(x, **options), fn.reductions.rms(x, **options), *spreads

        def reference(x, axes=axes, keep=keep):
            x = x.astype(np.float64)
            variance = ((x - x.mean(axes, keepdims=True).astype(np.float32)) ** 2).mean(axes, keepdims=keep)
            variance = variance if axes else np.zeros_like(x)
            square = (x * x).mean(axes, keepdims=keep)
            return x.mean(axes, keepdims=keep), square, np.sqrt(square), variance, np.sqrt(variance)

        for got, want in zip(compute(device, graph, samples), zip(*map(reference, samples), strict=True), strict=True):
            assert_same(got, [np.array(one, np.float32) for one in want], rtol=2e-7)


def test_integer_sums_are_exact_in_64_bits_and_wrap_when_cut(device):
    samples = [np.full(5000, 2**32 - 1, np.uint32), np.array([2**32 - 1, 2], np.uint32)]
    whole, cut = compute(device, lambda x: (fn.reductions.sum(x), fn.reductions.sum(x, dtype=types.UINT32)), samples)
    assert [one.item() for one in whole] == [5000 * (2**32 - 1), 2**32 + 1]
    assert [one.item() for one in cut] == [2**32 - 5000, 1]


def test_min_and_max_pass_over_nan(device):
    sample = np.tile(np.float32([np.nan, 2, -3, np.nan]), 600)
    low, high = compute(device, lambda x: (fn.reductions.min(x), fn.reductions.max(x)), [sample, sample[:4]])
    assert (low, high) == ([-3, -3], [2, 2])


@pytest.mark.many_kernels
def test_a_float_sum_of_a_hundred_million_is_the_nearest_float32(device):
    pattern = np.random.default_rng(0).random(10_000, np.float32)
    (total,) = outputs_of(
        device, fn.reductions.sum(fn.full(pattern, shape=[10_000, 10_000])), 1, prefetch_queue_depth=1
    )
    assert total.at(0) == np.float32(math.fsum(pattern.tolist()) * 10_000)


def test_a_float_sum_does_not_depend_on_the_rest_of_the_batch(device):
    # Terms that cancel, so that any change in their order shows in the result.
    random = np.random.default_rng(0)
    large = (random.normal(size=(30_000, 3)) * 10.0 ** random.integers(0, 30, (30_000, 3))).astype(np.float32)
    sample = random.permutation(np.concatenate([large, -large]))
    for axes in ([0, 1], [0]):
        results = set()
        for before in range(4):
            batch = (
                [np.ones((1, 1), np.float32)] * before + [sample] + [np.ones((90_000, 2), np.float32)] * (before % 2)
            )
            sums = compute(device, lambda x, axes=axes: fn.reductions.sum(x, axes=axes), batch, num_threads=before + 1)
            results.add(sums[before].tobytes())
        assert len(results) == 1
        assert sums[before].all()


def normalized(x, axes, mean=None, variance=None, ddof=0, epsilon=0):
    x = x.astype(np.float64)
    mean = x.mean(axes, keepdims=True) if mean is None else mean
    if variance is None:
        variance = ((x - mean) ** 2).sum(axes, keepdims=True) / (math.prod(x.shape[axis] for axis in axes) - ddof)
    return ((x - mean) / np.sqrt(variance + epsilon)).astype(np.float32)


@pytest.mark.many_kernels
def test_normalize_matches_its_formula(device):
    random = np.random.default_rng(0)
    images = [spread(random, (*size, 3), "uint8") for size in [(5, 4), (150, 301), (64, 64)]]
    means = [np.float32([[[100, 120, 140 + row]]]) for row in range(3)]
    per_channel = np.float32([50, 60, 70]).reshape(1, 1, 3)

    def graph(x, mean):
        return (
            fn.normalize(x, axis_names="HW", ddof=1, epsilon=3),
            fn.normalize(x, mean=mean),
            fn.normalize(x, stddev=per_channel),
            fn.normalize(x, mean=mean, stddev=[50, 60, 70], epsilon=900),
            fn.normalize(x, axes=[0, 1], batch=True),
        )

    pixels = np.concatenate([image.reshape(-1, 3) for image in images]).astype(np.float64)
    wanted = (
        [normalized(image, (0, 1), ddof=1, epsilon=3) for image in images],
        [normalized(image, (0, 1), mean) for image, mean in zip(images, means, strict=True)],
        [normalized(image, (0, 1), variance=per_channel**2) for image in images],
        [
            normalized(image, (0, 1), mean, per_channel**2, epsilon=900)
            for image, mean in zip(images, means, strict=True)
        ],
        [normalized(image, (0, 1), pixels.mean(axis=0), pixels.var(axis=0)) for image in images],
    )
    for got, want in zip(compute(device, graph, images, means, layout="HWC"), wanted, strict=True):
        assert_same(got, want, atol=2e-6)


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({"ddof": 2, "epsilon": 0.25}, [-1, 1, -4, 4]),
        ({"ddof": 5, "epsilon": 0.25, "mean": 1.0}, [4, 6, 8, 16]),
        ({"ddof": 2, "mean": 1.0, "shift": 2.0}, [2, 2, 2, 2]),
        ({"ddof": 4, "epsilon": 0.25, "batch": True}, [-1, 1, -4, 4]),
        ({"ddof": 3, "epsilon": 0.25, "batch": True}, [-0.4472, 0.4472, -0.4961, 0.4961]),
        ({"stddev": np.float32([[0], [2]])}, [0, 0, -1, 1]),
    ],
)
def test_normalize_without_a_variance_gives_dalis_values(device, options, want):
    got = compute(device, lambda x: fn.normalize(x, axes=[1], **options), [np.float32([[3, 4], [5, 9]])] * 2)
    np.testing.assert_allclose(np.reshape(got, (2, 4)), [want] * 2, atol=1e-4)


def test_normalize_does_not_hide_a_nan(device):
    (got,) = compute(device, lambda x: fn.normalize(x, mean=1.0), [np.float32([1, np.nan, 3])])
    assert np.isnan(got).all()


@pytest.mark.parametrize(
    ("options", "variance", "std_dev"),
    [
        ({"axes": [1], "ddof": 1}, [np.nan, np.inf], [np.nan, np.inf]),
        ({"axes": [1], "ddof": 3}, [0, -2], [0, np.nan]),
        ({"axes": [], "ddof": 1}, [0, 0], [0, 0]),
    ],
)
def test_spreads_of_too_few_values_are_dalis(device, options, variance, std_dev):
    def graph(x):
        return fn.reductions.variance(x, 3.0, **options), fn.reductions.std_dev(x, 3.0, **options)

    got = compute(device, graph, [np.float32([[3], [5]])])
    np.testing.assert_array_equal(np.reshape(got, (2, 2)), [variance, std_dev])


def test_normalize_gives_the_shift_where_nothing_varies(device):
    samples = [np.full(5, 7, np.float32), np.float32([1, 3]), np.float32([4])]
    got = compute(device, lambda x: fn.normalize(x, scale=10, shift=100, ddof=1, dtype=types.UINT8), samples)
    assert [one.tolist() for one in got] == [[100] * 5, [93, 107], [100]]
