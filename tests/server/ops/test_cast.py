import math
from fractions import Fraction

import numpy as np
import pytest

from feedline import fn
from feedline._core.schema import ENUMS
from feedline.errors import FeedlineError
from tests.support import apply, assert_same, compute

TYPES = [np.dtype(name) for name in ENUMS["dtype"]]
EDGES = [sign * 2**bits + step for bits in (0, 7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1) for step in (-1, 0, 1)]
FRACTIONS = [0.2, 0.49999997, 0.5, -0.5, 1.5, 2.5, -2.5, 254.5, 255.5, 1e30, -1e30, math.inf, -math.inf, math.nan]


def values_of(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.array(EDGES + FRACTIONS, np.float64).astype(dtype)
    return np.array([value for value in EDGES if np.iinfo(dtype).min <= value <= np.iinfo(dtype).max], dtype)


def exactly(value, dtype):
    """The rule in Python's unbounded numbers."""
    if value != value:
        return 0
    if math.isfinite(value):
        value = int(abs(Fraction(value)) + Fraction(1, 2)) * (1 if value > 0 else -1)
    return value != 0 if dtype.kind == "b" else min(max(value, np.iinfo(dtype).min), np.iinfo(dtype).max)


@pytest.mark.slow
@pytest.mark.parametrize("source", TYPES, ids=str)
def test_every_conversion_rounds_and_saturates(device, source):
    values = values_of(source)
    for target in TYPES:
        with np.errstate(over="ignore"):
            want = values.astype(target) if target.kind == "f" else [exactly(v, target) for v in values.tolist()]
        got = apply(device, lambda x, target=target: fn.cast(x, dtype=target), [values, values[:0]], layout=None)
        assert_same(got, [np.array(want, target), np.empty(0, target)])


def test_every_float16_converts_both_ways_as_numpy_does(device):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    assert_same(apply(device, lambda x: fn.cast(x, dtype="float32"), [halves], None), [halves.astype(np.float32)])
    # The ties between neighbours, and what lies just on either side of them.
    finite = np.sort(halves[np.isfinite(halves)]).astype(np.float64)
    for dtype in (np.float32, np.float64):
        ties = np.r_[(finite[1:] + finite[:-1]) / 2, 65520, -65520].astype(dtype)
        values = np.r_[ties, np.nextafter(ties, dtype(np.inf)), np.nextafter(ties, dtype(-np.inf))]
        with np.errstate(over="ignore"):
            assert_same(apply(device, lambda x: fn.cast(x, dtype="float16"), [values], None), [values.astype("f2")])


def test_a_batch_larger_than_one_run_or_block(device):
    values = np.linspace(-300, 300, 200_001, dtype=np.float32) + np.float32(0.0001)
    got = apply(device, lambda x: fn.cast(x, dtype="int8"), [values], layout=None)
    assert_same(got, [np.trunc(values.astype(float) + np.copysign(0.5, values)).clip(-128, 127).astype(np.int8)])


@pytest.mark.parametrize(("dtype", "shape"), [("int32", (1,)), ("int64", (1,)), ("int64", ()), ("int16", (1, 1))])
def test_scalar_labels(device, dtype, shape):
    got = compute(device, fn.scalar_labels, [np.full(shape, label, dtype) for label in (3, -100, 999)])
    assert_same(got, [np.array(label, np.int64) for label in (3, -100, 999)])


@pytest.mark.parametrize(
    ("graph", "samples", "message"),
    [
        (fn.scalar_labels, [np.float32([1])], "is float32.*fn.cast"),
        (fn.scalar_labels, [np.int32([1]), np.int32([1, 2])], "has 2 elements"),
        (fn.scalar_labels, [np.uint8([51]), np.uint8([49, 50])], "run of bytes.*'numbers'"),
        (lambda x: fn.scalar_labels(fn.reshape(x, shape=[2])), [np.int32([1, 2])], r"shape \[2\].*labels\[0\]"),
    ],
)
def test_scalar_labels_takes_only_one_integer(graph, samples, message):
    with pytest.raises(FeedlineError, match=message):
        compute("cpu", graph, samples)
