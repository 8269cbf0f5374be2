"""`if` on a per-sample value, against the same Python run on each sample."""

import collections
import functools
import types as python_types

import numpy as np
import pytest

import feedline
from feedline import fn, pipeline_def, types
from feedline._graph.conditionals.branching import switch
from feedline._graph.conditionals.conversion import call_with_conditionals
from feedline.pipeline import do_not_convert
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.program import Program
from feedline_server.engine.compile.scopes import Regroup
from tests.support import assert_same, compute, noise, outputs_of, source

Pair = collections.namedtuple("Pair", "first second")
NUMBERS = [np.int32(number) for number in (3, 0, 7, 1, 0, 2, 5, 4)]
SAMPLES = noise([(length, 3) for length in (4, 1, 0, 9, 2, 300, 5, 6)], np.int32)


def conditional(function):
    return functools.partial(call_with_conditionals, function)


def one_sided(x, n):
    if n:
        x = x[::-1]
    return x


def chained(x, n):
    if n == 0:
        y = x[:1]
    elif n == 1:
        y = x
    elif n == 100:
        y = x[::2]
    else:
        y = x[1:]
        if n == 7:
            y = y[::-1]
        y = y[:3]
    return y


def early_returns(x, n):
    if n == 0:
        return x[:1]
    if n != 1:
        if n == 7:
            return x[::2]
        x = x[1:]
    return x[::-1]


def logic(x, n):
    return x[:1] if (n != 0 and not n == 2 and n != 3) or n == 0 else x[::-1]  # noqa: SIM201


def the_same_condition_twice(x, n):
    if n:
        if n:  # noqa: SIM108
            x = x[1:]
        else:
            x = x[:0]
    return x


def a_merge_from_outside(x, n):
    y = x[1:] if n == 3 else x[::-1]
    return y if n else x


def structures(x, n):
    box = python_types.SimpleNamespace(value=x)
    table = {"a": x, "b": [x, x]}
    if n:
        box.value = x[1:]
        table["b"][1] = x[:1]
        pair = Pair(x[::-1], {"k": 1})
    else:
        pair = Pair(table["b"][1], {"k": 2})
    return box.value, table["b"][1], pair.first, n * pair.second["k"]


def loops(x, n):
    for step in range(5):
        if step == 1:
            continue
        if step == 4:
            break
        if n == step:
            x = x[1:]
    return x


class Base:
    def trim(self, x, n):
        return x[1:] if n else x


class Trimmer(Base):
    __limit = 7

    def trim(self, x, n):
        if n == self.__limit and Trimmer is not None:
            return x
        return super().trim(x, n)

    __call__ = trim


def calls(x, n):
    reverse = lambda y: y[::-1] if n == 2 else y  # noqa: E731
    return Trimmer()(reverse(functools.partial(one_sided, n=n)(x)), n)


FUNCTIONS = [
    one_sided,
    chained,
    early_returns,
    logic,
    the_same_condition_twice,
    a_merge_from_outside,
    structures,
    loops,
]


@pytest.mark.many_kernels
@pytest.mark.parametrize("function", [*FUNCTIONS, calls], ids=lambda function: function.__name__)
def test_each_sample_takes_the_path_that_python_would(device, function):
    for numbers in (NUMBERS, [np.int32(0)] * 8, [np.int32(7)] * 8):
        got = compute(device, conditional(function), SAMPLES, numbers)
        want = list(map(function, SAMPLES, numbers))
        pairs = zip(got, zip(*want, strict=True), strict=True) if isinstance(got, tuple) else [(got, want)]
        for one, other in pairs:
            assert_same(one, list(map(np.asarray, other)))


@pytest.mark.parametrize("function", [*FUNCTIONS, calls], ids=lambda function: function.__name__)
def test_a_condition_on_a_python_value_is_pythons_own(function):
    for sample, number in zip(SAMPLES, NUMBERS, strict=True):
        np.testing.assert_equal(call_with_conditionals(function, sample, number), function(sample, number))


@pytest.mark.parametrize("threads", [1, 3])
def test_runs_of_rows_find_their_own_samples(threads):
    samples = noise([(40_000 + 999 * row, 3) for row in range(24)], np.int32)
    numbers = NUMBERS * 3
    got = compute("cpu", conditional(chained), samples, numbers, num_threads=threads)
    assert_same(got, list(map(chained, samples, numbers)))


def test_a_branch_sees_only_its_own_samples():
    def graph(x, n):
        return x[2] if x.shape()[0] > 2 else types.Constant([-1, -1, -1])

    want = [sample[2] if len(sample) > 2 else np.full(3, -1, np.int32) for sample in SAMPLES]
    assert_same(compute("cpu", conditional(graph), SAMPLES, NUMBERS), want)


def test_an_error_in_a_branch_names_the_row_of_the_batch():
    def graph(x, n):
        return x[4] if n == 2 or n == 1 or n == 7 else x.shape(dtype=types.INT32)

    samples = [SAMPLES[5], SAMPLES[2], SAMPLES[5], SAMPLES[0]]
    with pytest.raises(feedline.DataError, match=r"subscript \(test_conditionals.py:\d+\), sample 3 of the batch"):
        compute("cpu", conditional(graph), samples, NUMBERS[:4])


def test_a_draw_does_not_depend_on_the_other_rows_of_its_branch():
    def graph(n):
        return fn.random.normal(mean=fn.cast(n, dtype=types.FLOAT)) if n else 0.0

    alone = compute("cpu", conditional(graph), [np.int32(0)] * 7 + NUMBERS[-1:])
    assert alone[:7] == [0] * 7 and alone[7] == compute("cpu", conditional(graph), NUMBERS)[7] != 0


def test_any_number_of_branches_costs_one_copy_in_and_one_out():
    x, n = fn.full(0, shape=[4]), fn.random.uniform(values=range(30), dtype=types.INT32)
    pipeline = feedline.Pipeline(64, seed=0)
    pipeline.set_outputs(switch(n, [functools.partial(fn.pad, x, shape=[5 + case]) for case in range(30)]), n)
    padded, drawn = pipeline.run()
    assert [len(sample) - 5 for sample in padded] == drawn.as_array().tolist()
    regroups = [op for op in Program(CheckedGraph(pipeline.to_dict()), False).operators if isinstance(op, Regroup)]
    assert sorted(len(op.pieces) for op in regroups) == [1] * 30 + [30]


def set_once(x, n):
    if n:
        y = x
    return y


def words(x, n):
    layout = "HW" if n else "WC"
    return fn.reshape(x, layout=layout)


def leaked(x, n):
    kept = []
    if n:
        kept.append(x[1:])
    return kept[0]


def breaks(x, n):
    for _ in range(2):
        if n:
            break
    return x


def returns_from_a_loop(x, n):
    for _ in range(2):
        if n:
            return x[1:]
    return x


def falls_off(x, n):
    if n:
        return x


def swallows(x, n):
    try:
        if n:
            raise KeyError
    except KeyError:
        pass
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (set_once, r"if \(test_conditionals.py:\d+\): 'y' is set in only one branch"),
        (words, "'HW' in one branch"),
        (leaked, "exists only for the samples of a branch"),
        (breaks, "'break' cannot depend on a per-sample value"),
        (returns_from_a_loop, "a 'return' inside a loop"),
        (falls_off, "and None in the other"),
        (swallows, "an exception left one of its branches"),
        (lambda x, n: x if n else fn.cast(x, dtype=types.FLOAT), "gives int32 and the other float32"),
        (lambda x, n: x if n else x[0], "gives 2 axes and the other 1"),
        (lambda x, n: x if n and n > 1 else x[1:], "left operand of 'and' must be bool, not int32"),
        (lambda x, n: x if x.shape() else x[1:], "one number for each sample"),
        (lambda x, n: x if x else x[1:], "sample 0 of the batch: the condition has 12 values"),
    ],
)
def test_what_cannot_be_decided_for_each_sample_is_refused(function, message):
    with pytest.raises(feedline.FeedlineError, match=message):
        compute("cpu", conditional(function), SAMPLES, NUMBERS)


def test_conditionals_are_switched_on_by_the_decorator_or_the_call():
    def graph(function=one_sided):
        return function(source(SAMPLES), source(NUMBERS))

    want = list(map(one_sided, SAMPLES, NUMBERS))
    assert_same(list(pipeline_def(graph, enable_conditionals=True)(batch_size=8).run()[0]), want)
    assert_same(list(pipeline_def(graph)(batch_size=8, enable_conditionals=True).run()[0]), want)
    with pytest.raises(feedline.ArgumentError, match="enable_conditionals=True"):
        pipeline_def(graph)(batch_size=8)

    @do_not_convert
    def left_alone(x, n):
        return one_sided(x, n)

    with pytest.raises(feedline.ArgumentError, match="cannot be a condition"):
        pipeline_def(graph)(left_alone, batch_size=8, enable_conditionals=True)


def test_json_must_keep_branches_apart():
    def check(last, output):
        split = {"op": "conditional.split", "inputs": ["c"], "args": {"predicate": {"ref": "c"}}, "outputs": ["t", "f"]}
        nodes = [{"op": "random.coin_flip", "outputs": ["c"]}, split, last | {"outputs": ["y"]}]
        CheckedGraph({"batch_size": 2, "outputs": [output], "nodes": nodes})

    merge = {"op": "conditional.merge", "args": {"predicate": {"ref": "c"}}}
    check(merge | {"inputs": ["t", "f"]}, "y")
    for last in (
        {"op": "cat", "inputs": ["t", "f"]},
        {"op": "cat", "inputs": ["t", "c"]},
        merge | {"inputs": ["f", "t"]},
    ):
        with pytest.raises(feedline.ArgumentError, match=r"nodes\[2\].*different branches"):
            check(last, "y")
    with pytest.raises(feedline.ArgumentError, match="'t' exists only in one branch"):
        check({"op": "copy", "inputs": ["t"]}, "t")


@pytest.mark.many_kernels
def test_rows_are_permuted_as_listed_and_within_a_branch(device):
    samples, order = noise([(30_000 + row, 3) for row in range(8)]), [7, 7, 0, 3, 2, 1, 6, 5]
    got = compute(device, lambda x: fn.permute_batch(x[::-1], indices=order), samples)
    assert_same(got, [samples[row][::-1] for row in order])

    def swap(x, n):
        return fn.permute_batch(x, indices=fn.batch_permutation(no_fixed_points=True)) if n == 0 else x

    assert_same(compute(device, conditional(swap), samples, NUMBERS), [samples[r] for r in (0, 4, 2, 3, 1, 5, 6, 7)])


def test_a_permutation_must_suit_its_batch():
    with pytest.raises(feedline.ArgumentError, match="has 2 values, but this batch has 8"):
        compute("cpu", lambda x: fn.permute_batch(x, indices=[1, 0]), SAMPLES)
    with pytest.raises(feedline.DataError, match="a batch of 3 samples has no row 3"):
        compute("cpu", lambda x, n: fn.permute_batch(x, indices=n), SAMPLES[:3], NUMBERS[:3])


@pytest.mark.parametrize(
    ("repeats", "moves", "outcomes"), [(False, False, 6), (False, True, 2), (True, False, 27), (True, True, 8)]
)
def test_every_allowed_permutation_is_as_likely(repeats, moves, outcomes):
    pipeline = feedline.Pipeline(3, seed=0)
    pipeline.set_outputs(*(fn.batch_permutation(allow_repetitions=repeats, no_fixed_points=moves) for _ in range(45)))
    counts = collections.Counter(tuple(out.as_array()) for _ in range(24) for out in pipeline.run())
    expected = 45 * 24 / outcomes
    assert len(counts) == outcomes and max(abs(count - expected) for count in counts.values()) < 4 * expected**0.5
    assert not moves or all(row != place for drawn in counts for place, row in enumerate(drawn))


def test_permutations_are_frozen_and_suit_a_batch_of_one():
    assert outputs_of("cpu", fn.batch_permutation(), 6, seed=3)[0].as_array().tolist() == [1, 0, 5, 3, 2, 4]
    assert outputs_of("cpu", fn.batch_permutation(no_fixed_points=True), 1)[0].as_array().tolist() == [0]
