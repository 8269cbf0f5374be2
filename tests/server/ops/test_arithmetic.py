import functools
import itertools
import operator

import numpy as np
import pytest

import feedline
from feedline import fn, math, types
from feedline_server.engine import local
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.program import Program
from tests.support import assert_same, compute, source, spread


@pytest.mark.many_kernels
def test_broadcasting_matches_numpy(device):
    random = np.random.default_rng(0)
    # Around a GPU's groups and jobs, and the CPU's blocks.
    extents = [0, 1, 2, 3, 3, 5, 16, 67, 700, 4097, 9000]
    for _ in range(12 if device == "emulated" else 60):
        rank = random.integers(0, 5)
        while ((shapes := random.choice(extents, (3, rank))) + 1).prod(axis=1).max() > 90_000:
            pass
        inputs = []
        for dtype in ("uint8", "float32"):
            # Usually the same axes for every sample, as in real pipelines.
            spread_out = random.random((random.choice([1, 1, 3]), rank)) < 0.35
            own = np.where(spread_out, 1, shapes)[:, random.integers(0, rank + 1) * (random.random() < 0.3) :]
            inputs.append([spread(random, shape, dtype) for shape in own])
        got = compute(device, lambda a, b: a * b - b, *inputs)
        assert_same(got, [np.array(a.astype(np.float32) * b - b) for a, b in zip(*inputs, strict=True)])


def toward_zero(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


def power(a, b, bits):
    return pow(a, b, 2**bits) if b >= 0 else a ** (b % 2) if abs(a) == 1 else 0


# With Python's unbounded integers, as the rule says, before the result wraps round.
INTEGER_RULES = [
    (operator.add, lambda a, b, bits: a + b),
    (operator.sub, lambda a, b, bits: a - b),
    (operator.mul, lambda a, b, bits: a * b),
    (operator.floordiv, lambda a, b, bits: toward_zero(a, b)),
    (operator.mod, lambda a, b, bits: a - b * toward_zero(a, b) if b else 0),
    (operator.pow, power),
    (operator.lshift, lambda a, b, bits: a << b if 0 <= b < bits else 0),
    (operator.rshift, lambda a, b, bits: a >> (b if 0 <= b < bits else bits)),
    (lambda a, b: -a ^ ~b, lambda a, b, bits: -a ^ ~b),
    (lambda a, b: abs(a) | math.min(a, b) & math.max(a, b), lambda a, b, bits: abs(a) | min(a, b) & max(a, b)),
]


def edges(dtype):
    least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [least, least + 1, -7, -2, -1, 0, 1, 2, 3, 7, 8, 31, 32, 63, 64, 65, greatest // 2 + 1, greatest]
    return sorted({value for value in values if least <= value <= greatest})


def all_pairs(one, other):
    pairs = list(itertools.product(edges(one), edges(other)))
    return pairs, *(
        [np.array(column, dtype)] for column, dtype in zip(zip(*pairs, strict=True), (one, other), strict=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_integers_at_their_edges(device, dtype):
    pairs, *inputs = all_pairs(dtype, dtype)
    results = compute(device, lambda a, b: tuple(graph(a, b) for graph, _ in INTEGER_RULES), *inputs)
    least, bits = np.iinfo(dtype).min, np.iinfo(dtype).bits
    for (got,), (_, rule) in zip(results, INTEGER_RULES, strict=True):
        assert got.tolist() == [(rule(a, b, bits) - least) % 2**bits + least for a, b in pairs]


@pytest.mark.slow
@pytest.mark.parametrize(("one", "other"), [("int64", "uint64"), ("uint64", "int8"), ("uint32", "int32")])
def test_integers_compare_by_their_true_values(device, one, other):
    tests = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge
    pairs, *inputs = all_pairs(one, other)
    for (got,), test in zip(compute(device, lambda a, b: tuple(t(a, b) for t in tests), *inputs), tests, strict=True):
        assert got.tolist() == [test(a, b) for a, b in pairs]


def test_what_dali_gets_wrong(device):
    floats, integers = [np.float32([-5, -3, 0])], [np.int32([1, -1, 2])]
    assert compute(device, lambda x: x < -3, floats)[0].tolist() == [True, False, False]
    assert compute(device, lambda x: x**-3, integers)[0].tolist() == [1, -1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_match_numpy(device, dtype):
    values = np.r_[np.random.default_rng(0).normal(0, 2, 3000), 0, 1, -1, 8, 1000, np.inf, -np.inf, np.nan].astype(
        dtype
    )
    names = [name for name in math.__all__ if name not in ("atan2", "clamp", "fpow", "max", "min", "pow")]
    references = {
        name: getattr(np, f"arc{name[1:]}" if name[0] == "a" and name != "abs" else name, None) for name in names
    }
    references["rsqrt"] = lambda x: 1 / np.sqrt(x)
    results = compute(device, lambda x: tuple(getattr(math, name)(x) for name in names), [values])
    for got, reference in zip(results, references.values(), strict=True):
        with np.errstate(all="ignore"):
            assert_same(got, [reference(values.astype(np.float64)).astype(dtype)], rtol=6 * np.finfo(dtype).eps)


def shared_and_long(x, y):
    z = x * y + 1
    for _ in range(35):
        x = z - x // 3
    return z, x


# Each with the number of kernels that it takes.
EXPRESSIONS = {
    "a polynomial": (lambda x, y: (x * 0.5 + 1.0) * x - 2.0, 1),
    "wrapping on the way": (lambda x, y: (x * x + x) / 7 * y, 1),
    "a part used twice": (lambda x, y: math.max(z := x - y, 0) * z, 1),
    "casts at both ends": (lambda x, y: fn.cast(fn.cast(x, dtype="int8") * y, dtype="float16"), 1),
    "a part that is an output too": (lambda x, y: (z := x + y, z * 2), 2),
    "a part that two results use": (lambda x, y: ((z := x + y) * 2, z * 3), 3),
    "around another operator": (lambda x, y: (z := x * y) - fn.reductions.max(z + 1) * 2, 4),
    "too long for one": (shared_and_long, 3),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_fusion_changes_no_byte(device, name, monkeypatch):
    random = np.random.default_rng(0)
    inputs = [spread(random, (rows, 3), "uint8") for rows in (5, 3000)], [spread(random, 3, "float32")] * 2
    fused = compute(device, EXPRESSIONS[name][0], *inputs)
    monkeypatch.setattr(local, "Program", functools.partial(Program, fuse=False))
    unfused = compute(device, EXPRESSIONS[name][0], *inputs)
    for got, want in zip(*(part if isinstance(part, tuple) else (part,) for part in (fused, unfused)), strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_how_many_kernels_an_expression_takes(name):
    graph, count = EXPRESSIONS[name]
    results = graph(fn.random.uniform(shape=[5, 3], dtype=types.UINT8), fn.random.uniform(shape=[3]))
    pipeline = feedline.Pipeline(1, seed=0)
    pipeline.set_outputs(*(results if isinstance(results, tuple) else [results]))
    program = Program(CheckedGraph(pipeline.to_dict()), on_gpu=True)
    assert len(set(program.operators) - program.in_host_stage) == count


def test_an_expression_may_supply_an_argument(device):
    image = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    got = compute(
        device, lambda x, n: fn.flip(x, horizontal=n % 2 == 1), [image] * 2, [np.int32(4), np.int32(7)], layout="HWC"
    )
    assert_same(got, [image, image[:, ::-1]])


def test_a_node_still_behaves_as_an_object():
    x, y = source([]), source([])
    assert {x: 1, y: 2}[y] == 2
    assert x not in (None, "x")
    assert isinstance(np.float32([1, 2]) * x, feedline.DataNode)
    assert isinstance(types.Constant(1) == x, feedline.DataNode)
    with pytest.raises(TypeError, match="is one result, so it cannot be unpacked"):
        _, _ = x
