"""`plugin.numba`"""

import random

import cloudpickle
import numpy as np
import pytest
from feedline.plugin.numba.experimental import NumbaFunction
from feedline.plugin.numba.fn.experimental import numba_function

import feedline
from feedline import types
from tests.support import outputs_of, source

ROWS = [np.array([1, 2, 3], np.int32), np.array([4], np.int32)]
VECTORS = {"in_types": [types.INT32], "ins_ndim": [1], "out_types": [types.INT32], "outs_ndim": [1]}


def lists(results, **settings):
    return [[np.array(sample).tolist() for sample in output] for output in outputs_of("cpu", results, 2, **settings)]


def shapes_of_padded(outputs, inputs):
    outputs[0][:] = inputs[0].max()


def pad_and_total(padded, total, row):
    total[()] = 0
    for i in range(len(row)):
        padded[i] = row[i] / 2
        total[()] += row[i]


def take_the_last_first(outputs, rows):
    for i in range(len(rows)):
        outputs[i][:] = rows[i] + rows[len(rows) - 1][0]


def draw(out, row):
    out[0] = np.random.randint(0, 2**30) + random.randint(0, 2**30)
    out[row[0] - 1] += 0  # beyond the second of ROWS


def test_a_setup_sees_the_whole_batch_and_each_sample_fills_its_outputs():
    declared = VECTORS | {"out_types": [types.FLOAT, types.INT64], "outs_ndim": [1, 0]}
    operator = NumbaFunction(pad_and_total, setup_fn=shapes_of_padded, **declared)
    assert lists(tuple(operator(source(ROWS)))) == [[[0.5, 1, 1.5], [2, 0, 0]], [6, 4]]
    assert len(cloudpickle.dumps(operator)) == len(
        cloudpickle.dumps(NumbaFunction(pad_and_total, setup_fn=shapes_of_padded, **declared))
    )  # what it has compiled is no part of a version


@pytest.mark.slow
def test_a_function_for_batches():
    result = numba_function(source(ROWS), run_fn=take_the_last_first, batch_processing=True, **VECTORS)
    assert lists(result) == [[[5, 6, 7], [8]]]


def test_draws_follow_the_seed_and_a_wrong_index_or_type_is_a_bad_sample():
    operator = NumbaFunction(draw, **VECTORS)
    first, again, other = (lists(operator(source(ROWS[:1] * 2)), seed=seed)[0] for seed in (1, 1, 2))
    assert first == again != other and first[0] != first[1]
    with pytest.raises(feedline.DataError, match=r"sample 1.*draw.* raised IndexError"):
        lists(operator(source(ROWS)))
    with pytest.raises(feedline.DataError, match=r"input 0 .*float64.*int32.* was declared"):
        lists(operator(source([np.zeros(1)] * 2)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"device": "gpu"}, r"no kernel of numba\.cuda.*custom_operator"),
        ({"outs_ndim": [2]}, "a 'setup_fn' must give"),
        ({"ins_ndim": [1, 1]}, "'in_types' has 1 items"),
        ({"run_fn": "draw"}, "'run_fn' must be a function"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(feedline.ArgumentError, match=rf"test_numba_function.py:\d+.*{message}"):
        numba_function(source(ROWS), **{"run_fn": draw} | VECTORS | changes)
