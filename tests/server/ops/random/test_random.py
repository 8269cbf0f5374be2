import numpy as np
import pytest

import feedline
from feedline import fn, types
from tests.server.ops.random.drawing import draw
from tests.support import apply, noise, run_on


def test_coin_flip():
    flips, never, always = draw(*(fn.random.coin_flip(probability=p) for p in (0.3, 0, 1)))
    assert (flips.dtype, flips.shape, set(flips)) == (np.int32, (20_000,), {0, 1})
    assert flips.mean() == pytest.approx(0.3, abs=0.015)
    assert not never.any() and always.all()


def test_uniform():
    spread, chosen = draw(fn.random.uniform(range=[2, 6], shape=[2]), fn.random.uniform(values=[1, 5, 9], dtype="int8"))
    assert (spread.dtype, spread.shape) == (np.float32, (20_000, 2))
    assert np.histogram(spread, 8, (2, 6))[0] == pytest.approx([5000] * 8, abs=300)
    assert abs(np.corrcoef(spread.T)[0, 1]) < 0.03
    assert [(chosen == value).mean() for value in (1, 5, 9)] == pytest.approx([1 / 3] * 3, abs=0.015)


def test_uniform_never_reaches_its_upper_end():
    assert draw(fn.random.uniform(range=[0, 1], dtype=types.FLOAT16))[0].max() < 1


def test_normal():
    (values,) = draw(fn.random.normal(mean=3, stddev=2))
    assert np.percentile(values, [2.275, 15.87, 50, 84.13, 97.725]) == pytest.approx([-1, 1, 3, 5, 7], abs=0.15)


def test_arguments_can_be_drawn_too():
    mean = fn.random.uniform(values=[-100, 100])
    means, values = draw(mean, fn.random.normal(mean=mean, shape=[3]))
    assert np.abs(values - means[:, None]).max() < 6


def test_shapes_can_differ_between_samples():
    like = apply("cpu", fn.random.normal, noise([(2, 3, 1), (4, 1, 2)]))
    given = apply("cpu", lambda x: fn.random.uniform(shape=x), [np.int32([2, 3]), np.int32([0, 5])], layout=None)
    assert [sample.shape for sample in like + given] == [(2, 3, 1), (4, 1, 2), (2, 3), (0, 5)]


def test_draws_follow_the_seed_and_the_position_but_not_the_batch_size():
    (whole,), (parts,) = draw(fn.random.normal(), batch_size=12), draw(fn.random.normal(), batch_size=4, runs=3)
    assert whole.tolist() == parts.tolist()
    assert not set(whole) & set(draw(fn.random.normal(), batch_size=12, seed=2)[0])


def test_nodes_draw_apart_unless_they_share_a_seed():
    a, b, c, d = draw(fn.random.normal(), fn.random.normal(), fn.random.normal(seed=5), fn.random.normal(seed=5))
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.03
    assert c.tolist() == d.tolist() == draw(fn.random.normal(seed=5), seed=99)[0].tolist()


def test_every_device_draws_the_same(device):
    pipeline = feedline.Pipeline(50, seed=1)
    pipeline.set_outputs(fn.cast(fn.random.normal(device="cpu" if device == "cpu" else "gpu"), dtype=types.FLOAT64))
    assert run_on(device, pipeline)[0].as_array().tolist() == draw(fn.random.normal(), batch_size=50)[0].tolist()
