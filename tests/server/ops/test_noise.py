"""The noise operators, by their distributions. Seeds are fixed, so no test fails by chance."""

import numpy as np
import pytest
from scipy import stats

from feedline import fn, types
from feedline.errors import ArgumentError
from feedline_server.ops.common.convert import convert
from tests.support import apply, assert_same, compute, noise, outputs_of, spread

COUNT = 200_000
UNLIKELY = 1e-3


def numbers(*values):
    return [np.array(value, np.float32) for value in values]


def all_three(x):
    return fn.noise.gaussian(x, stddev=9), fn.noise.shot(x, factor=7), fn.noise.salt_and_pepper(x, prob=0.4)


@pytest.mark.slow
def test_gaussian_noise_is_normal_and_independent(device):
    def graph(x, mean, stddev):
        return fn.noise.gaussian(x, mean=mean, stddev=stddev)

    one, other = compute(device, graph, [np.full(COUNT, 5, np.float32)] * 2, numbers(0, -8), numbers(1, 30))
    one, other = one - 5.0, (other + 3.0) / 30
    for draws in one, other:
        assert stats.kstest(draws, "norm").pvalue > UNLIKELY
        assert stats.binomtest(int((abs(draws) > 3.5).sum()), COUNT, 2 * stats.norm.sf(3.5)).pvalue > UNLIKELY
    for pair in (one, other), (one[1:], one[:-1]), (abs(one[1:]), abs(one[:-1])):
        assert stats.pearsonr(*pair).pvalue > UNLIKELY


@pytest.mark.slow
@pytest.mark.parametrize("rate", [1e-4, 0.3, 4, 9.99, 10, 14, 300, 1e6, 1e15])
def test_shot_noise_is_poisson(device, rate):
    (got,) = apply(device, lambda x: fn.noise.shot(x, factor=0.25), [np.full(COUNT, rate / 4)], "")
    counts = got * 4
    assert (counts == counts.round()).all()
    # SciPy's Poisson distribution is not accurate at such a rate, where the normal one is.
    law = stats.poisson(rate) if rate < 1e9 else stats.norm(rate, rate**0.5)
    edges = np.unique(law.ppf([1e-4, 1e-3, *np.linspace(0.01, 0.99, 40), 0.999, 0.9999]))
    found = np.bincount(np.searchsorted(edges, counts), minlength=len(edges) + 1)
    assert stats.chisquare(found, COUNT * np.diff([0, *law.cdf(edges), 1])).pvalue > UNLIKELY


@pytest.mark.slow
def test_shot_noise_at_the_extremes(device):
    values = np.array([0, -5, np.nan, -np.inf, 1e-300, 1e300, np.inf])
    plain, kept, negative = compute(
        device, lambda x, f: fn.noise.shot(x, factor=f), [values] * 3, numbers(2, 0, -1e-30)
    )
    assert plain.tolist() == [0, 0, 0, 0, 0, 1e300, np.inf]
    np.testing.assert_array_equal(kept, values)
    np.testing.assert_allclose(negative, [0, -5, 0, -np.inf, 0, 0, 0])


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "axis"), [("HWC", 2), ("CHW", 0), ("FCW", 1), ("", 2)])
def test_salt_and_pepper_takes_whole_pixels_or_single_channels(device, layout, axis):
    def graph(x):
        options = {"prob": 0.3, "salt_vs_pepper": 0.2}
        return tuple(fn.noise.salt_and_pepper(x, per_channel=each, **options) for each in (False, True))

    image = np.moveaxis(np.full((3, 100, 90), 7, np.uint8), 0, axis).copy()
    whole, single = (
        np.moveaxis(got[0], axis, 0).reshape(3, -1) for got in compute(device, graph, [image], layout=layout)
    )
    assert (whole == whole[0]).all()
    chances = {255: 0.06, 0: 0.24, 7: 0.7}
    found = [(whole[0] == value).sum() for value in chances]
    assert stats.chisquare(found, 9000 * np.array([*chances.values()])).pvalue > UNLIKELY
    pairs = [((single[0] == one) & (single[1] == other)).sum() for one in chances for other in chances]
    assert stats.chisquare(pairs, [9000 * p * q for p in chances.values() for q in chances.values()]).pvalue > UNLIKELY


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "defaults", "given"),
    [("int16", {-32768, 32767}, {0, -2}), ("uint64", {0, 2**64 - 1}, {0, 2**64 - 2}), ("float16", {-1, 1}, {0, -2.5})],
)
def test_the_values_of_salt_and_pepper(device, dtype, defaults, given):
    def graph(x):
        options = {"prob": 1}, {"prob": 1, "salt_val": 0, "pepper_val": -2.5}, {"prob": 0}
        return tuple(fn.noise.salt_and_pepper(x, **own) for own in options)

    got = compute(device, graph, [np.full((9, 9), 3, dtype)], layout="HW")
    assert [set(batch[0].ravel().tolist()) for batch in got] == [defaults, given, {3}]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["uint8", "int32", "float16"])
def test_noise_is_rounded_and_saturates(device, dtype):
    values = spread(np.random.default_rng(0), 5000, dtype)
    real = values.astype(np.float64 if dtype == "int32" else np.float32)

    def graph(x):
        return fn.noise.gaussian(x, stddev=1e8 if dtype == "int32" else 40)

    assert_same(apply(device, graph, [values], ""), [convert(apply("cpu", graph, [real], "")[0], values.dtype)])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_draws_depend_on_neither_the_device_nor_the_batch(device, dtype):
    images = noise([(3, 5, 3), (0, 2, 3), (70, 61, 3), (1, 1, 0), (9, 9, 1)], dtype)
    want = compute("cpu", all_three, images, layout="HWC", seed=3)
    others = [*noise([(8, 9, 3)] * 2, dtype), *images[2:4]]
    for got, whole in zip(compute(device, all_three, images, layout="HWC", seed=3), want, strict=True):
        assert_same(got, whole)
    for got, whole in zip(compute(device, all_three, others, layout="HWC", seed=3), want, strict=True):
        assert_same(got[2:], whole[2:4])


@pytest.mark.slow
def test_golden_draws(device):
    """Of a constant, whose samples share their memory but not their noise."""
    got = outputs_of(device, all_three(types.Constant(np.float32([[1], [30], [69], [71], [900], [1e6]]))), 2, seed=5)
    want = [
        [
            [2.0764925, 26.725805, 61.45253, 84.011444, 899.65466, 999992.44],
            [6.7940826, 32.063248, 73.0563, 64.501434, 900.0044, 999987.1],
        ],
        [[7.0, 28.0, 63.0, 98.0, 868.0, 1001329.0], [0.0, 28.0, 70.0, 70.0, 882.0, 998550.0]],
        [[1.0, -1.0, -1.0, 71.0, 900.0, 1.0], [1.0, 30.0, 69.0, 1.0, 900.0, 1.0]],
    ]
    np.testing.assert_array_equal([[sample.ravel() for sample in batch] for batch in got], np.float32(want))


def test_what_is_refused():
    with pytest.raises(ArgumentError, match="the input is bool"):
        apply("cpu", fn.noise.shot, [np.ones(3, bool)], "")
    with pytest.raises(ArgumentError, match="from 0 to 1"):
        apply("cpu", lambda x: fn.noise.salt_and_pepper(x, prob=2), noise([(2, 2, 3)]))
