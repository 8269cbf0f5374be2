import functools
import inspect
import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import feedline
from feedline import fn, types
from feedline._core.order import Rows
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from feedline_server.engine.compile.program import Program, task_for
from feedline_server.engine.core import Engine
from feedline_server.engine.user_code import load_code
from feedline_server.user_code.packages import Packages
from tests import extensions
from tests.support import assert_same, compute, noise, outputs_of, source

RAGGED = noise([(3, 4), (0, 2), (5, 1), (2, 2)])


def call(function, *inputs, **options):
    return compute("cpu", lambda *nodes: fn.python_function(*nodes, function=function, **options), *inputs)


def pipeline_of(*outputs, batch_size=4, **settings):
    pipeline = feedline.Pipeline(batch_size, **({"seed": 0} | settings))
    pipeline.set_outputs(*outputs)
    return pipeline


@pytest.fixture
def files(tmp_path):
    """A reader of 40 files, whose sizes are their indices plus one."""
    for index in range(40):
        (tmp_path / f"{index:02}.bin").write_bytes(bytes(index + 1))
    return fn.readers.file(files=sorted(map(str, tmp_path.iterdir())))[0]


@pytest.mark.slow
def test_between_operators(device):
    def graph(x):
        halves, total = fn.python_function(
            x + 1, x, function=lambda a, b: (a[::2].T * 0.5, b.sum(dtype=np.int64)), num_outputs=2
        )
        return halves * 4, total

    halves, totals = compute(device, graph, RAGGED)
    assert_same(halves, [(x[::2].T.astype(np.float64) + 1) * 2 for x in RAGGED])
    assert_same(totals, [np.array(x.sum(dtype=np.int64)) for x in RAGGED])


@pytest.mark.parametrize(
    "function",
    [
        extensions.scaled,
        "tests.extensions:scaled",
        functools.partial(extensions.scaled),
        lambda x, factor: x * factor,
    ],
)
def test_any_callable_or_a_path_with_keywords(function):
    assert_same(call(function, RAGGED, kwargs={"factor": 3}), [x * 3 for x in RAGGED])


def test_a_class_is_a_callable_too():
    assert_same(call(np.float32, RAGGED), [x.astype(np.float32) for x in RAGGED])


def test_a_keyword_may_be_a_node_and_an_input_a_constant():
    factors = [np.array(n, np.uint8) for n in range(4)]

    def graph(x, factor):
        return fn.python_function(x, 7, function=lambda a, b, *, k: a * k + np.uint8(b), kwargs={"k": factor})

    assert_same(compute("cpu", graph, RAGGED, factors), [x * k + 7 for x, k in zip(RAGGED, factors, strict=True)])


def test_whole_batches():
    def mix(samples, rng):
        assert len(rng) == len(samples)
        return samples[::-1], np.arange(len(samples))

    def graph(x):
        return tuple(fn.python_function(x, function=mix, num_outputs=2, batch_processing=True))

    backwards, rows = compute("cpu", graph, RAGGED)
    assert_same(backwards, RAGGED[::-1])
    assert rows == [0, 1, 2, 3]


@pytest.mark.parametrize(("given", "want"), [(None, ["", ""]), ("AB", ["AB", "AB"]), (["AB"], ["AB", ""])])
def test_layouts(given, want):
    nodes = fn.python_function(source(RAGGED, "HW"), function=lambda x: (x, x), num_outputs=2, output_layouts=given)
    assert [output.layout() for output in pipeline_of(*nodes).run()] == want


def test_a_function_cannot_change_what_others_see():
    def spoil(x, constant, seen):
        x[...] = 0
        constant += 1
        seen.append(1)
        return constant + len(seen)

    def graph(x):
        spoilt = fn.python_function(x, 5, function=spoil, kwargs={"seen": []})
        return spoilt, fn.python_function(x, spoilt, function=lambda x, _: x)

    results, later = compute("cpu", graph, RAGGED)
    assert results == [7] * 4
    assert_same(later, RAGGED)


def large_batch():
    """Enough to be copied on several threads."""
    return np.random.default_rng(0).integers(0, 200, (5, 999, 1001), np.uint8)


@pytest.mark.parametrize("keeps", [False, True])
def test_a_function_of_large_batches_may_change_and_keep_its_inputs_and_reuse_its_result(keeps):
    fed, buffer, kept, steps = large_batch(), large_batch(), [], itertools.count(1)

    def add(samples, others):
        step = next(steps)
        for sample, other, result in zip(samples, others, buffer, strict=True):
            sample += step
            result[...] = sample
            other[...] = 0
        kept.append(samples[-1] if keeps else samples[-1].copy())
        return [result[row:] for row, result in enumerate(buffer)], [sample.T for sample in samples]

    data = fn.external_source(lambda: fed, no_copy=True)
    pipeline = feedline.Pipeline(len(fed), 2)
    pipeline.set_outputs(*fn.python_function(data, data, function=add, num_outputs=2, batch_processing=True))
    batches, sound = [pipeline.run() for _ in range(3)], large_batch()
    for step, (cut, turned) in enumerate(batches, 1):
        for row, want in enumerate(sound + step):
            assert np.array_equal(cut.at(row), want[row:]) and np.array_equal(turned.at(row), want.T)
        assert np.array_equal(kept[step - 1], sound[-1] + step)
    assert np.array_equal(fed, sound)
    # A sample that is kept holds its whole batch only the first time.
    assert [sample.base is not None for sample in kept[:3]] == [keeps, False, False]


def test_a_result_for_a_batch_survives_the_calls_that_learn_other_types():
    buffer = np.zeros(4, np.int64)

    def add(samples):
        buffer[:] = np.array(samples) + 1
        return buffer[:, None]

    def graph(x):
        once = fn.python_function(x, function=lambda xs: add([one.size for one in xs]), batch_processing=True)
        return once, fn.python_function(once, function=lambda xs: add([one[0] for one in xs]), batch_processing=True)

    once, twice = compute("cpu", graph, RAGGED)
    assert (np.ravel(once).tolist(), np.ravel(twice).tolist()) == ([13, 1, 6, 5], [14, 2, 7, 6])


def slow_counter():
    """It reuses its buffer, and lets any other call in."""
    counts, buffer = itertools.count(), np.zeros((), np.int64)

    def count(*inputs):
        buffer[...] = next(counts)
        time.sleep(0.001)
        return buffer

    return count


@pytest.mark.parametrize("fed", [False, True])
@pytest.mark.parametrize("declared", [{}, {"output_dtypes": types.INT64, "output_ndims": 0}])
def test_a_function_with_state_is_called_once_for_each_sample_in_order(files, fed, declared):
    first = fn.python_function(source(RAGGED) if fed else files, function=slow_counter(), **declared)
    pipeline = pipeline_of(first, fn.python_function(first, function=slow_counter()), num_threads=4)
    batches = [[output.as_array() for output in pipeline.run()] for _ in range(12)]
    assert np.concatenate(batches, axis=1).tolist() == [list(range(48))] * 2


def test_state_that_is_set_after_building_counts():
    state = np.random.RandomState()
    pipeline = pipeline_of(fn.python_function(function=lambda: state.rand()))
    pipeline.build()
    state.seed(4)
    assert [value for _ in range(5) for value in pipeline.run()[0]] == np.random.RandomState(4).rand(20).tolist()


def test_batches_that_a_worker_prepares_at_once_do_not_mix_their_values(files):
    first = fn.python_function(files, function=extensions.length_in_a_buffer, output_dtypes="int64", output_ndims=0)
    graph, engine = CheckedGraph(pipeline_of(first).to_dict()), Engine(None, 4)
    load_code(graph, Packages(["tests.extensions"]))
    list_dataset(graph, Roots())
    program, tasks = Program(graph, False), [task_for([Rows(0, 0, start, 4)]) for start in range(0, 40, 4)]
    with ThreadPoolExecutor(4) as pool:
        batches = list(pool.map(functools.partial(engine.prepare, program), tasks))
    assert [size for batch in batches for size in batch.values[program.outputs[0]].data] == list(range(1, 41))


def draws(batch_size, batches=1, seed=5, **options):
    batched = options.get("batch_processing")
    function = (lambda rng: [one.bit_generator.random_raw() % 1000 for one in rng]) if batched else None
    node = fn.python_function(function=function or (lambda rng: rng.bit_generator.random_raw() % 1000), **options)
    pipeline = pipeline_of(node, batch_size=batch_size, seed=seed)
    return [int(value) for _ in range(batches) for value in pipeline.run()[0]]


def test_the_generator_depends_only_on_the_sample_and_is_frozen():
    golden = [673, 587, 208, 236, 558, 346]
    assert draws(6) == draws(2, 3) == draws(3, 2, batch_processing=True) == golden
    assert draws(6, seed=6) != golden


def test_an_input_may_be_named_rng():
    assert_same(call(lambda rng: rng, RAGGED), RAGGED)


def test_declared_types_need_no_trial_and_are_known_without_the_code(files):
    calls = itertools.count()
    node = fn.python_function(
        source(RAGGED), function=lambda x: next(calls), output_dtypes=np.int64, output_ndims=0, name="count"
    )
    assert sorted(pipeline_of(node, prefetch_queue_depth=1).run()[0]) == [0, 1, 2, 3]
    declared = fn.python_function(files, function="no.such:thing", output_dtypes=types.FLOAT, output_layouts="HW")
    (output,) = CheckedGraph(pipeline_of(declared).to_dict()).describe_outputs()
    assert (output["dtype"], output["shape"]) == ("float32", [None, None])


def test_types_come_from_the_first_good_sample(files):
    # The whole first batch is bad for the first function, and more for the second.
    first = fn.python_function(files, function=extensions.length_unless, kwargs={"bad": list(range(30))})
    second = fn.python_function(first, function=lambda n: np.zeros((int(n), 1 // (int(n) == 35)), np.float16))
    pipeline = pipeline_of(second)
    pipeline.build()
    (output,) = pipeline._run.describe()["outputs"]
    assert (output["dtype"], output["shape"]) == ("float16", [None, None])


def test_a_function_that_always_fails_is_refused(files):
    pipeline = pipeline_of(fn.python_function(files, function=lambda x: 1 // 0))
    with pytest.raises(feedline.DataError, match=r"sample 0 \(.*00.bin\).*ZeroDivisionError.*No other sample"):
        pipeline._built().describe()
    with pytest.raises(feedline.DataError, match=r"sample 0 \(.*00.bin\).*ZeroDivisionError"):
        pipeline.run()


def test_types_follow_what_is_fed():
    pipeline = pipeline_of(fn.python_function(fn.external_source(name="x"), function=lambda x: x))
    for batch in (RAGGED, noise([(2,)], np.float32), RAGGED[:2]):
        assert_same(list(pipeline.run(x=batch)[0]), batch)


def branching(function, data, limit, **options):
    @feedline.pipeline_def(batch_size=4, enable_conditionals=True, prefetch_queue_depth=1, seed=0)
    def graph():
        result = size = fn.python_function(data, function=lambda x: np.int64(x.size))
        if fn.python_function(size, function=lambda n: n % 2 == 0):
            if fn.python_function(size, function=lambda n: n < limit):
                result = fn.python_function(size, function=np.negative)
            else:
                result = fn.python_function(data, size, function=function, **options)
        return result

    return graph()


def test_in_a_branch_it_sees_only_that_branch(files):
    seen = []
    pipeline = branching(lambda data, size: seen.append(data.size) or size * 10, files, 30)
    got = [int(value) for _ in range(10) for value in pipeline.run()[0]]
    assert got == [n if n % 2 else -n if n < 30 else 10 * n for n in range(1, 41)]
    assert set(seen) == set(range(30, 41, 2))
    pipeline = branching(lambda data, size: np.int64(1 // (data.size - 8)), files, 5)
    pipeline.run()
    with pytest.raises(feedline.DataError, match=r"sample 7 \(.*07.bin\)"):
        pipeline.run()


@pytest.mark.parametrize("fed", [False, True])
def test_a_branch_that_no_sample_takes(files, fed, caplog):
    data = source([np.zeros(size) for size in range(1, 5)]) if fed else files
    assert list(branching(lambda data, size: size, data, 99).run()[0]) == [1, -2, 3, -4]
    assert "get extra calls to learn its types" in caplog.text
    with pytest.raises(feedline.ArgumentError, match="Declare them with 'output_dtypes'"):
        branching(lambda data, size: 1 // 0, data, 99).run()
    declared = branching(lambda data, size: 1 // 0, data, 99, output_dtypes=types.INT64, output_ndims=0)
    assert list(declared.run()[0]) == [1, -2, 3, -4]


@pytest.mark.parametrize("parallel", [False, True])
def test_the_error_names_the_sample_the_function_the_exception_and_its_line(files, parallel):
    lines, first = inspect.getsourcelines(extensions.length_unless)
    line = first + next(place for place, text in enumerate(lines) if "raise" in text)
    options = {"kwargs": {"bad": [6, 7, 8]}, "parallel": parallel}
    pipeline = pipeline_of(fn.python_function(files, function=extensions.length_unless, **options))
    assert list(pipeline.run()[0]) == [1, 2, 3, 4]
    words = rf"tests.extensions:length_unless raised ValueError at extensions.py:{line}: 6 will not do"
    with pytest.raises(feedline.DataError, match=rf"fn.python_function \(.*\), sample 5 \(.*05.bin\): {words}$"):
        pipeline.run()
    assert list(pipeline.run()[0]) == [9, 10, 11, 12]


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (lambda x: sys.exit(3), r"raised SystemExit at test_python_function.py:\d+: 3"),
        (lambda x: next(iter(())), "raised StopIteration"),
        (lambda x: (x, x), "returned a tuple of 2, but 'num_outputs' is 1"),
        (lambda x: None, "returned None as output 0"),
        (lambda x: "text", "returned 'text' as output 0"),
        (lambda x: [[1], [2, 3]], "and not a number, or an array"),
        (lambda x: x.astype(np.int8), r"returned int8 of shape \(5, 1\) as output 0, which is uint8 with 2 axes"),
        (lambda x: x[0], r"returned uint8 of shape \(1,\) as output 0, which is uint8 with 2 axes"),
    ],
)
def test_a_bad_call_or_result(odd, words):
    with pytest.raises(feedline.DataError, match=rf"sample 2 of the batch: .*<lambda>.*{words}"):
        call(lambda x: odd(x) if len(x) == 5 else x, RAGGED)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda batch: [1 // (len(x) - 5) for x in batch], "sample 2 of the batch: .*ZeroDivisionError"),
        (lambda batch: [1 // (len(batch) - 4) for x in batch], "on none of them alone, .*ZeroDivisionError"),
        (lambda batch: batch[:1], "must return a list of 4 samples"),
    ],
)
def test_a_bad_call_for_a_batch(function, words):
    with pytest.raises(feedline.DataError, match=words):
        call(function, RAGGED, batch_processing=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"function": None}, "must be a callable or its import path"),
        ({"function": "tests.extensions.scaled"}, "must be an import path"),
        ({"function": "tests.extensions:os.getcwd"}, "one plain name"),
        ({"function": "tests.extensions:absent"}, "has no 'absent' in tests.extensions"),
        ({"function": "tests.absent:f"}, "has no module 'tests.absent'"),
        ({"function": "tests.extensions:NAME"}, "must be a function"),
        ({"function": extensions.Repeat}, "use fn.custom_operator"),
        ({"kwargs": {"facter": 2}}, "cannot be called with 1 inputs .*'facter'"),
        ({"kwargs": {"factor": object()}}, "has no JSON form"),
        ({"num_outputs": 0}, "only nodes that an output depends on"),
        ({"output_layouts": ["HW", "HW"]}, "has 2 items, but 'num_outputs' is 1"),
        ({"output_ndims": [1, 2]}, "'output_ndims' has 2 items"),
        ({"output_ndims": 3, "output_layouts": "HW"}, "has the layout 'HW', but 'output_ndims' says 3"),
        ({"factor": 2}, "unknown argument 'factor'"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(feedline.ArgumentError, match=rf"fn.python_function \(test_python_function.py:\d+\): .*{words}"):
        outputs_of("cpu", fn.python_function(source(RAGGED), **({"function": extensions.scaled} | options)), 4)


def test_the_json_form(monkeypatch):
    def run(**args):
        node = {"op": "python_function", "inputs": [[1, 2, 3]], "args": args, "outputs": ["size", "draw"]}
        document = {"batch_size": 1, "nodes": [node], "outputs": ["size"]}
        return feedline.Pipeline.deserialize(feedline._client._as_json(document)).run()

    monkeypatch.setenv("FEEDLINE_ALLOW_PACKAGE", "tests.extensions")
    args = {"function": "tests.extensions:size_and_draw", "num_outputs": 2}
    assert list(run(**args)[0]) == [3]
    for wrong in ({"kwargs": "[]"}, {"kwargs": "[" * 100_000}, {"input_names": ["a", "b"]}, {"num_outputs": 3}):
        with pytest.raises(feedline.ArgumentError, match=r"'kwargs' must be|'input_names' is|needs one name for each"):
            run(**args | wrong)


@pytest.mark.dali
@pytest.mark.parametrize("batched", [False, True])
def test_against_dali(batched):
    from nvidia import dali

    def one(x):
        return np.ascontiguousarray(x.T), x.astype(np.float32).sum(axis=0)

    def all_of(samples):
        return tuple(map(list, zip(*map(one, samples), strict=True)))

    def run(library):
        @library.pipeline_def(batch_size=3, num_threads=1, device_id=None)
        def graph():
            x = library.fn.external_source(lambda: noise([(3, 4), (5, 1), (2, 2)]), layout="HW")
            options = {"num_outputs": 2, "batch_processing": batched, "output_layouts": ["WH"]}
            return tuple(library.fn.python_function(x, function=all_of if batched else one, **options))

        return [(output.layout(), [np.array(output.at(row)) for row in range(3)]) for output in graph().run()]

    for (layout, got), (theirs, want) in zip(run(feedline), run(dali), strict=True):
        assert layout == theirs
        assert_same(got, want)


@pytest.mark.dali
def test_functions_that_share_a_generator_draw_as_in_dali():
    from nvidia import dali

    def run(library):
        state = np.random.RandomState(1)

        @library.pipeline_def(batch_size=3, num_threads=4, device_id=None)
        def graph():
            first = library.fn.python_function(function=lambda: state.rand(2))
            return library.fn.python_function(first, function=lambda x: x + state.rand(2))

        pipeline = graph()
        return [pipeline.run()[0].as_array().tolist() for _ in range(5)]

    assert run(feedline) == run(dali)
