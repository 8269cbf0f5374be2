import numpy as np
import pytest

import feedline
from feedline import fn, newaxis, types
from tests.support import assert_same, compute, outputs_of, run_on, source, spread

pytestmark = pytest.mark.many_kernels

# The larger ones take several of a GPU's jobs, and several of the CPU's strips.
SHAPES = [(1, 1, 1), (4, 5, 3), (37, 300, 3), (2, 0, 4), (270, 19, 2)]
PADDING = {"pad": "constant", "edge": "edge", "reflect": "symmetric", "reflect_101": "reflect", "wrap": "wrap"}


def samples_of(dtype, shapes=SHAPES):
    random = np.random.default_rng(0)
    return [spread(random, shape, dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", ["uint8", "float64"])
def test_indexing_matches_numpy(device, dtype):
    random, samples = np.random.default_rng(0), samples_of(dtype, [(4, 5, 3), (37, 300, 3), (270, 19, 4)])

    def end():
        return random.choice([None, int(random.integers(-6, 7)), int(random.integers(-400, 400)), 10**20])

    for _ in range(60):
        steps = [None, 1, -1, 2, -3, 40, -(10**20)]
        items = [slice(end(), end(), random.choice(steps)), slice(None, None, -1), int(random.integers(-3, 3))]
        key = tuple(items[choice] for choice in random.choice([0, 0, 1, 2], random.integers(1, 4)))
        assert_same(compute(device, lambda x, key=key: x[key], samples), [np.array(x[key]) for x in samples])


def test_indices_may_differ_between_samples(device):
    samples, starts, steps = samples_of("uint8")[1:3], [np.int64(-1), np.int64(2)], [np.int8(-2), np.int8(7)]
    got = compute(device, lambda x, i, step: x[i, i + 1 :: step], samples, starts, steps)
    assert_same(got, [x[i, i + 1 :: step] for x, i, step in zip(samples, starts, steps, strict=True)])


def test_new_axes():
    sample = samples_of("uint8")[1]
    x = source([sample], "HWC")
    named, unnamed = outputs_of("cpu", (x[newaxis("F"), 1, None, newaxis("Z")], x[:, newaxis]), 1)
    assert (named.layout(), unnamed.layout()) == ("FWZC", "")
    assert_same([*named, *unnamed], [sample[None, 1, :, None], sample[:, None]])


@pytest.mark.parametrize("policy", PADDING)
def test_slice_beyond_the_sample_matches_numpy(device, policy):
    random, samples, margin = np.random.default_rng(0), samples_of("uint8", [(1, 1, 1), (4, 5, 3), (37, 300, 3)]), 25
    for axes in ([0, 1], [1], [2, 0], [0, 1, 2], [0]):
        starts = [random.integers(-margin, np.take(x.shape, axes) + margin) for x in samples]
        ends = [random.integers(a, np.take(x.shape, axes) + margin + 1) for x, a in zip(samples, starts, strict=True)]

        def graph(x, start, end, axes=axes):
            return fn.slice(x, start=start, end=end, axes=axes, out_of_bounds_policy=policy, fill_values=9)

        for got, x, start, end in zip(
            compute(device, graph, samples, starts, ends), samples, starts, ends, strict=True
        ):
            want = np.pad(x, margin, PADDING[policy], **({"constant_values": 9} if policy == "pad" else {}))
            spans = {axis: (0, extent) for axis, extent in enumerate(x.shape)} | dict(
                zip(axes, zip(start, end, strict=True), strict=True)
            )
            assert_same([got], [want[tuple(slice(a + margin, b + margin) for a, b in spans.values())]])


def test_slice_with_axes_for_each_sample_and_a_fill_for_each_channel(device):
    samples, axes = [np.ones((2, 2, 2), np.uint8)] * 2, [np.int32([0]), np.int32([-2])]
    options = {"start": -1, "shape": 2, "out_of_bounds_policy": "pad", "fill_values": [0.5, -7], "dtype": types.FLOAT}
    first, second = compute(device, lambda x, a: fn.slice(x, axes=a, **options), samples, axes, layout="HWC")
    assert first.tolist() == second.transpose(1, 0, 2).tolist() == [[[0.5, -7]] * 2, [[1, 1]] * 2]


@pytest.mark.parametrize("dtype", ["uint8", "float16"])
def test_transpose_matches_numpy(device, dtype):
    samples = samples_of(dtype)
    for order in [(0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)]:
        got = compute(device, lambda x, order=order: fn.transpose(x, perm=order), samples)
        assert_same(got, [x.transpose(order) for x in samples])


def test_pad_matches_numpy(device):
    samples, fills = samples_of("float32"), list(np.float32([0, -np.inf, 1.5, np.nan, 7]))
    got = compute(device, lambda x, fill: fn.pad(x, shape=[-1, 8, 1], align=[1, 1, 4], fill_value=fill), samples, fills)
    shapes = [(270, max(x.shape[1], 8), 4) for x in samples]
    widths = [[(0, extra) for extra in np.subtract(shape, x.shape)] for x, shape in zip(samples, shapes, strict=True)]
    assert_same(got, [np.pad(x, w, constant_values=f) for x, w, f in zip(samples, widths, fills, strict=True)])


def test_erase_fills_any_number_of_boxes(device):
    random, samples = np.random.default_rng(0), samples_of("uint8", [(4, 5, 3), (37, 300, 3), (270, 19, 3), (9, 9, 3)])
    anchors = [random.integers(-5, x.shape[:2], (count, 2)) for x, count in zip(samples, (1, 5, 3, 0), strict=True)]
    sizes = [random.integers(0, 60, anchor.shape) for anchor in anchors]
    graph = lambda x, anchor, size: fn.erase(x, anchor=anchor, shape=size, fill_value=[1, 2, 3])  # noqa: E731
    got = compute(device, graph, samples, anchors, sizes, layout="HWC")
    want = [x.copy() for x in samples]
    for x, corners, extents in zip(want, anchors, sizes, strict=True):
        for (top, left), (bottom, right) in zip(corners.clip(0), (corners + extents).clip(0), strict=True):
            x[top:bottom, left:right] = 1, 2, 3
    assert_same(got, want)


def test_views_of_views_of_a_result_and_of_an_input(device):
    samples = samples_of("uint8", [(1, 2, 4), (3, 700, 4)])

    def graph(x):
        flipped = x[::-1]
        words = fn.squeeze(fn.reinterpret(flipped, dtype=types.UINT32), axes=[-1])
        return words, flipped, fn.reshape(words, shape=[-1])[1:], fn.expand_dims(fn.copy(x), axes=[3, 0]), words

    words = [np.ascontiguousarray(x[::-1]).view(np.uint32)[..., 0] for x in samples]
    flipped, expanded = [x[::-1] for x in samples], [x[None, :, :, None] for x in samples]
    wanted = words, flipped, [x.ravel()[1:] for x in words], expanded, words
    for got, want in zip(compute(device, graph, samples), wanted, strict=True):
        assert_same(got, want)


def test_shapes_feed_other_operators(device):
    samples = samples_of("uint8", [(4, 6, 3), (10, 2, 3)])

    def graph(x):
        shape = fn.transpose(x, perm=[1, 0, 2]).shape()
        return shape, fn.reshape(x, fn.stack(shape[0] * shape[1], shape[2])), fn.ones(shape=shape[:2] // 2)

    shapes, rows, ones = compute(device, graph, samples)
    assert_same(shapes, [np.int64([6, 4, 3]), np.int64([2, 10, 3])])
    assert_same(rows, [x.reshape(-1, 3) for x in samples])
    assert_same(ones, [np.ones((3, 2), np.int32), np.ones((1, 5), np.int32)])


def test_fills_match_numpy(device):
    samples, columns = samples_of("uint8"), [np.float32([[300.2]]) - row * 100 for row in range(len(SHAPES))]

    def graph(x, column):
        likes = fn.zeros_like(x), fn.ones_like(x, dtype=types.FLOAT16), fn.full_like(x, column)
        return *likes, fn.full([1, 2, 3], shape=[2000, 3]), fn.zeros(dtype=types.BOOL)

    wanted = (
        [np.zeros_like(x) for x in samples],
        [np.ones_like(x, np.float16) for x in samples],
        [np.full_like(x, value) for x, value in zip(samples, (255, 200, 100, 0, 0), strict=True)],
        [np.full((2000, 3), [1, 2, 3], np.int32)] * 5,
        [np.array(False)] * 5,
    )
    for got, want in zip(compute(device, graph, samples, columns), wanted, strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_one_hot_matches_numpy(device, axis):
    random = np.random.default_rng(0)
    samples = [random.integers(-2, 12, shape, np.int8) for shape in [(1, 2), (50, 90), (0, 3)]]
    options = {"num_classes": 10, "axis": axis, "on_value": 0.9, "off_value": -np.inf, "dtype": types.FLOAT16}
    want = [np.where(np.moveaxis(x[..., None] == np.arange(10), -1, axis), 0.9, -np.inf).astype("f2") for x in samples]
    assert_same(compute(device, lambda x: fn.one_hot(x, **options), samples), want)


@pytest.mark.parametrize("dtype", ["int8", "uint64"])
def test_lookup_table_matches_a_dictionary(device, dtype):
    samples = [(x % 9).astype(dtype) - (x > 200).astype(dtype) * 9 for x in samples_of("uint8")]
    options = {"keys": [0, 7, 3, 7, 65535], "values": [0.5, 1, 2, 3, 4], "default_value": -1}
    table = np.vectorize(lambda key: {0: 0.5, 3: 2, 7: 3}.get(key, -1), [np.float32])
    assert_same(compute(device, lambda x: fn.lookup_table(x, **options), samples), list(map(table, samples)))


@pytest.mark.parametrize("graph", [lambda x: x[1:], lambda x: x + x], ids=["gather", "expression"])
def test_positions_of_64_bits(device, graph, monkeypatch):
    """As a GPU uses for samples beyond 2^30 elements."""
    monkeypatch.setattr("feedline_server.ops.common.groups._NARROW", 0)
    samples = samples_of("uint8")
    assert_same(compute(device, graph, samples), list(map(graph, samples)))


@pytest.mark.parametrize(
    "graph",
    [
        lambda x: x * 2.5,
        lambda x: fn.transpose(x, perm=[2, 0, 1]),
        lambda x: fn.cat(x, x, axis=2),
        lambda x: fn.cat(x, x, axis=0),
        lambda x: fn.reductions.sum(x, axes=[0, 1]),
        lambda x: fn.reductions.sum(x, axes=[2]),
        lambda x: fn.filter(x, np.ones((3, 3), "f4") / 9),
        lambda x: fn.filter(x, np.ones((8, 3), "f4") / 24),
    ],
)
def test_blocks_take_several_jobs_when_the_grid_is_too_small(device, graph, monkeypatch):
    monkeypatch.setattr("feedline_server.graph.kernel._MAX_GRID_Y", 2)
    samples = samples_of("uint8", [(4, 5, 3), (350, 401, 3)])
    assert_same(compute(device, graph, samples, layout="HWC"), compute("cpu", graph, samples, layout="HWC"))


def test_a_plan_serves_only_batches_of_its_shapes_and_arguments(device):
    random = np.random.default_rng(0)
    shapes = [[(40, 30), (2, 9)], [(40, 30), (2, 9)], [(2, 9), (40, 30)], [(2, 9)], [(2, 9)], [(40, 30), (2, 9)]]
    batches = [[spread(random, shape, "float32") for shape in batch] for batch in shapes]
    rows = [[np.int32((step + row) % 2) for row in range(len(batch))] for step, batch in enumerate(batches)]
    x, row = fn.external_source(batches), fn.external_source(rows)
    graphs = (
        lambda x, row: x[row],
        lambda x, row: fn.reshape(fn.cat(x, x * 2, axis=1), shape=[-1]),
        lambda x, row: fn.reductions.sum(fn.filter(x, np.ones((4, 5), "f4"))),
    )
    pipeline = feedline.Pipeline(2, seed=0)
    pipeline.set_outputs(*(graph(x if device == "cpu" else x.gpu(), row) for graph in graphs))
    for inputs in zip(batches, rows, strict=True):
        for got, graph in zip(run_on(device, pipeline), graphs, strict=True):
            assert_same(list(got), compute(device, graph, *inputs))
