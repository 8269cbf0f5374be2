import numpy as np
import pytest

import feedline
from feedline import fn
from tests.support import assert_same, compute, source, spread

DTYPES = ["uint8", "int16", "float32", "float64"]
# Pieces from one byte to several of a GPU's jobs, with samples that start at any byte.
EXTENTS = [0, 1, 1, 2, 3, 3, 4, 7, 16, 33, 130, 1100]


def ragged_shapes(random, rank):
    shapes = random.choice(EXTENTS, (3, rank))
    while (shapes + 1).prod(axis=1).max() > 60_000:
        shapes = random.choice(EXTENTS, (3, rank))
    return shapes


@pytest.mark.parametrize("dtype", DTYPES)
def test_cat_matches_numpy(device, dtype):
    random = np.random.default_rng(DTYPES.index(dtype))
    for _ in range(25):
        rank = random.integers(1, 5)
        axis, shapes, inputs = int(random.integers(-rank, rank)), ragged_shapes(random, rank), []
        for _ in range(random.integers(1, 6)):
            own = shapes.copy()
            own[:, axis] = random.integers(0, own[:, axis] + 1)
            inputs.append([spread(random, shape, dtype) for shape in own])
        got = compute(device, lambda *xs, axis=axis: fn.cat(*xs, axis=axis), *inputs)
        assert_same(got, [np.concatenate(parts, axis) for parts in zip(*inputs, strict=True)])


@pytest.mark.parametrize("dtype", DTYPES)
def test_stack_matches_numpy(device, dtype):
    random = np.random.default_rng(10 + DTYPES.index(dtype))
    for _ in range(25):
        rank = random.integers(0, 4)
        axis, shapes = int(random.integers(-rank - 1, rank + 1)), ragged_shapes(random, rank)
        inputs = [[spread(random, shape, dtype) for shape in shapes] for _ in range(random.integers(1, 6))]
        got = compute(device, lambda *xs, axis=axis: fn.stack(*xs, axis=axis), *inputs)
        assert_same(got, [np.stack(parts, axis) for parts in zip(*inputs, strict=True)])


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize(("dtype", "channels"), [("uint8", (3, 1)), ("uint8", (3, 3)), ("float32", (4, 8))])
def test_images_that_take_many_jobs(device, dtype, channels, axis):
    random, channels = np.random.default_rng(0), channels if axis == 2 else channels[:1] * 2
    inputs = [[spread(random, (*size, count), dtype) for size in [(3, 3), (301, 259), (128, 64)]] for count in channels]
    got = compute(device, lambda *xs: fn.cat(*xs, axis=axis), *inputs)
    assert_same(got, [np.concatenate(parts, axis) for parts in zip(*inputs, strict=True)])


@pytest.mark.parametrize("axis", [0, 1])
def test_999_inputs_and_no_more(device, axis):
    random = np.random.default_rng(0)
    inputs = [[spread(random, shape, "uint8") for shape in [(70, 5), (1, 2)]] for _ in range(3)]
    order = random.integers(0, 3, 999)
    got = compute(device, lambda *xs: fn.cat(*(xs[i] for i in order), axis=axis), *inputs)
    assert_same(got, [np.concatenate([parts[i] for i in order], axis) for parts in zip(*inputs, strict=True)])
    with pytest.raises(feedline.ArgumentError, match=r"takes 1 to 999 inputs .* but got 1000"):
        fn.stack(*[source(inputs[0])] * 1000)
