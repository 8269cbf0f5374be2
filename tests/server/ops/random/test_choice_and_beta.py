import numpy as np
import pytest
from scipy import special

import feedline
from feedline import fn, types
from tests.server.ops.random.drawing import draw
from tests.support import compute, noise


def shares(values, items):
    return [(values == item).mean() for item in items]


def test_choice_from_a_list_or_a_count():
    chances = [0, 0.2, 0, 0.5, 0.3, 0]
    even, counted, weighted = draw(
        fn.random.choice([0.5, 2.0, -1.0], shape=[2]), fn.random.choice(4), fn.random.choice(6, p=chances)
    )
    assert (even.dtype, even.shape, counted.dtype, counted.shape) == (np.float32, (20_000, 2), np.int32, (20_000,))
    assert shares(even, [0.5, 2, -1]) == pytest.approx([1 / 3] * 3, abs=0.01)
    assert abs(np.corrcoef(even.T)[0, 1]) < 0.03
    assert shares(counted, range(4)) == pytest.approx([0.25] * 4, abs=0.015)
    assert shares(weighted, range(6)) == pytest.approx(chances, abs=0.015) and set(weighted) == {1, 3, 4}


def test_choice_of_rows():
    tables = [np.int16([[1, 2], [3, 4], [5, 6]]), np.int16([[7, 8, 9]])]
    chosen = compute("cpu", lambda table: fn.random.choice(table, shape=[40]), tables)
    assert [sample.shape for sample in chosen] == [(40, 2), (40, 3)]
    assert [np.unique(sample, axis=0).tolist() for sample in chosen] == [table.tolist() for table in tables]


def test_each_sample_chooses_from_its_own_list():
    items = [np.int64([2**62 + 1]), np.int64([5, 6, 7]), np.int64([8, 9])]
    chances = [np.float32([1]), np.float32([0.5, 0, 0.5]), np.float32([0, 1])]
    like = noise([(2,), (60,), (9,)])

    def graph(items, chances, like):
        return fn.random.choice(items, like), fn.random.choice(items, like, p=chances)

    even, weighted = compute("cpu", graph, items, chances, like)
    assert [len(sample) for sample in even] == [2, 60, 9]
    assert [set(sample.tolist()) for sample in even] == [set(sample.tolist()) for sample in items]
    assert [set(sample.tolist()) for sample in weighted] == [{2**62 + 1}, {5, 7}, {9}]


@pytest.mark.parametrize(
    ("alpha", "beta"), [(0.2, 0.2), (1, 1), (2, 5), (0.02, 3), (1e4, 0.5), (1e6, 3e6), (1e15, 1e15)]
)
def test_beta_follows_its_distribution(alpha, beta):
    (values,) = draw(fn.random.beta(alpha=alpha, beta=beta, dtype=types.FLOAT64))
    if alpha > 1e9:
        levels = special.ndtr((values - 0.5) * np.sqrt(8 * alpha))
    else:
        levels = special.betainc(alpha, beta, values)
    assert np.abs(np.sort(levels) - np.linspace(0, 1, len(values))).max() < 0.014  # Kolmogorov's bound at 0.1%


def test_beta_at_the_ends_of_float32():
    tiny, huge = draw(fn.random.beta(alpha=1e-30, beta=3e-30), fn.random.beta(alpha=1e38, beta=3e38))
    assert (tiny.dtype, set(tiny), set(huge)) == (np.float32, {0, 1}, {0.25})
    assert tiny.mean() == pytest.approx(0.25, abs=0.015)


def test_beta_with_parameters_and_shapes_for_each_sample():
    alphas, like = [np.float32(1), np.float32(2), np.float32(9)], noise([(3000,), (0,), (4000,)])
    low, none, high = compute("cpu", lambda alpha, like: fn.random.beta(like, alpha=alpha, beta=3), alphas, like)
    assert (low.mean(), len(none), high.mean()) == pytest.approx((0.25, 0, 0.75), abs=0.015)


def test_draws_are_frozen_and_do_not_follow_the_batch_size():
    def nodes():
        beta = fn.random.beta(alpha=0.2, beta=0.2, shape=[2])
        return beta, fn.random.choice(1000), fn.random.choice(3, p=[0.2, 0.3, 0.5])

    for beta, even, weighted in (draw(*nodes(), batch_size=6), draw(*nodes(), batch_size=2, runs=3)):
        assert beta[:, 1].tolist() == pytest.approx([0.97946, 0.812274, 1.0, 0.999755, 0.502431, 0.14134], rel=1e-5)
        assert (even.tolist(), weighted.tolist()) == ([302, 11, 246, 647, 447, 390], [2, 0, 1, 1, 0, 2])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fn.random.choice(0), "0 items"),
        (lambda: fn.random.choice([]), "0 items"),
        (lambda: fn.random.choice(2.5), "a list or one integer"),
        (lambda: fn.random.choice(3, p=[0.5, 0.5]), "2 values for 3 items"),
        (lambda: fn.random.choice(2, p=[0.5, 0.6]), "add up to 1, not 1.1"),
        (lambda: fn.random.choice(2, [1, 2], shape=[2]), "exclude each other"),
        (lambda: fn.random.beta(alpha=0), "above 0, not 0 and 1"),
        (lambda: fn.random.beta(beta=fn.random.uniform(range=[-2, -1])), "above 0"),
        (lambda: fn.random.beta(dtype=types.INT32), "float32"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(feedline.FeedlineError, match=message):
        draw(make(), batch_size=2)
