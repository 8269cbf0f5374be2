import concurrent.futures
import json
import multiprocessing
import re
import tracemalloc

import numpy as np
import pytest

import feedline
from feedline import fn, types
from feedline._core.order import Rows
from feedline_server.engine import core
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.program import Program, task_for
from feedline_server.graph.ragged import Ragged
from feedline_server.ops import operators
from feedline_server.recipe import PHOTOS
from tests.emulation import emulated_gpu, streams
from tests.support import assert_same, compute, outputs_of, run_on, spread


def through_json(*outputs):
    pipeline = feedline.Pipeline(2)
    pipeline.set_outputs(*outputs)
    text = pipeline.serialize()
    json.loads(text, parse_constant=pytest.fail)  # NaN and Infinity are not JSON
    return [list(output) for output in feedline.Pipeline.deserialize(text).run()]


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "int64", "uint64", "float16", "float32"])
@pytest.mark.parametrize("shape", [(), (3, 5), (40, 0), (70, 50)], ids=str)
def test_an_array_survives_json_exactly(dtype, shape):
    array = spread(np.random.default_rng(0), shape, dtype)
    if array.dtype.kind == "f" and array.size > 3:
        array.flat[:4] = np.inf, -np.inf, np.nan, -0.0
    swapped = array.astype(array.dtype.newbyteorder(">"), order="F")
    for samples in through_json(types.Constant(array, dtype=array.dtype), types.Constant(swapped, dtype=array.dtype)):
        assert [(one.dtype, one.shape, one.tobytes()) for one in samples] == [(array.dtype, shape, array.tobytes())] * 2


def test_numbers_and_arrays_are_outputs_too():
    results = through_json(5, True, 2.5, [1, 2], np.int16(3), types.Constant(2.7).uint8(), np.eye(2))
    wanted = [np.int32(5), np.True_, np.float32(2.5), np.int32([1, 2]), np.int16(3), np.uint8(2), np.eye(2, dtype="f4")]
    for got, want in zip(results, wanted, strict=True):
        assert_same(got, [np.array(want)] * 2)


def test_json_may_have_numbers_and_lists_as_inputs():
    nodes = [
        {"op": "math.mul", "inputs": [[1, 2, 3], 0.5], "outputs": ["halves"]},
        {"op": "subscript", "inputs": ["halves", 1], "args": {"index": "$1:"}, "outputs": ["rest"]},
    ]
    (output,) = feedline.Pipeline.deserialize(json.dumps({"batch_size": 2, "nodes": nodes, "outputs": ["rest"]})).run()
    assert output.as_array().tolist() == [[1, 1.5]] * 2


@pytest.mark.many_kernels
def test_every_kind_of_operator_reads_a_constant(device):
    image = spread(np.random.default_rng(0), (20, 30, 3), "uint8")
    encoded = np.fromfile(PHOTOS / "rocket.jpg", np.uint8)

    def graph(x, jpeg):
        flat = fn.reshape(x, shape=[-1])
        return (
            *(fn.resize(x, size=[9, 7]), fn.cast(x, dtype=types.FLOAT), x * x, x[3:], fn.cat(x, x, axis=1), flat),
            *(fn.reductions.sum(x), fn.filter(x, np.ones((3, 3), "f4") / 9), fn.lookup_table(x, keys=[1], values=[2])),
            *(fn.decoders.image(jpeg), fn.random.uniform(values=flat[:1]), fn.normalize(x, batch=True)),
        )

    shared = outputs_of(device, graph(types.Constant(image, layout="HWC"), types.Constant(encoded)), 3)
    for got, want in zip(shared, compute("cpu", graph, [image] * 3, [encoded] * 3, layout="HWC"), strict=True):
        assert_same(list(got), want, atol=1 if got.layout() == "HWC" and got.shape()[0] == (9, 7, 3) else 0, rtol=1e-6)


def test_a_constant_argument_shows_in_the_graph():
    pipeline = feedline.Pipeline(1)
    box = fn.slice(fn.zeros(shape=types.Constant([9, 8])), [1, 2], [3, 4], axes=[0, 1])
    pipeline.set_outputs(fn.reshape(box, [2, -1]))
    assert pipeline._built().describe()["outputs"][0]["shape"] == [2, 6]


def test_a_constant_is_stored_once():
    pipeline = feedline.Pipeline(4096)
    pipeline.set_outputs(fn.reshape(types.Constant(7, shape=[1000, 1000]), shape=[-1])[5])
    assert pipeline.run()[0].as_array().sum() == 7 * 4096
    engine, program = core.Engine(None), Program(CheckedGraph(pipeline.to_dict()), on_gpu=False)
    batches = [engine.prepare(program, task_for([Rows(0, 0, 0, rows)])) for rows in (4096, 3, 4096)]
    stored = [value for batch in batches for value in batch.values.values() if isinstance(value, Ragged)]
    assert len(stored) == 6  # the constant and its view, in each batch
    assert len({address for value in stored for address in value.addresses}) == 1


def test_a_constant_is_uploaded_once(monkeypatch):
    sizes, copy_later = [], streams.copy_later
    monkeypatch.setattr(streams, "copy_later", lambda *copy: (sizes.append(copy[2]), copy_later(*copy)))
    array = np.arange(5003, dtype=np.float32)
    with emulated_gpu():
        pipeline = feedline.Pipeline(8)
        constant = types.Constant(array, device="gpu")
        pipeline.set_outputs(constant, fn.reshape(constant, shape=[-1, 1]) * 2)
        batches = [run_on("emulated", pipeline) for _ in range(5)]
        assert all((batch[0].as_array() == array).all() for batch in batches)
    assert [size for size in sizes if size >= array.nbytes] == [array.nbytes]


def test_writing_into_a_result_leaves_the_constant_alone():
    pipeline = feedline.Pipeline(2)
    pipeline.set_outputs(types.Constant([1, 2]))
    for _ in range(8):
        (output,) = pipeline.run()
        output.at(0)[:] = 0
        assert output.as_array().tolist() == [[0, 0], [1, 2]]


OUTSIZE = [
    (lambda: types.Constant(0.0, shape=[1 << 28])[0], "fn.constant"),
    (lambda: types.Constant(0.0, shape=[1 << 23]), "fn.constant"),
    (lambda: fn.zeros(shape=[1 << 24]), "fn.zeros"),
    (lambda: fn.zeros(shape=[1 << 28])[0], "fn.zeros"),
    (lambda: fn.random.uniform(shape=[1 << 24]), "fn.random.uniform"),
]


def refusals_and_peak_memory():
    core.usable_memory, messages = lambda: 1 << 30, []
    operators()
    tracemalloc.start()
    for graph, _ in OUTSIZE:
        pipeline = feedline.Pipeline(16)
        pipeline.set_outputs(graph())
        with pytest.raises(feedline.LimitError) as refusal:
            pipeline.run()
        messages.append(str(refusal.value))
    return messages, tracemalloc.get_traced_memory()[1]


def test_what_exceeds_the_budget_is_refused_before_it_is_allocated():
    # In a process of its own: stopping tracemalloc while a native loop allocates crashes CPython (gh-128679).
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        messages, peak = pool.submit(refusals_and_peak_memory).result()
    for message, (_, culprit) in zip(messages, OUTSIZE, strict=True):
        assert re.match(rf"{culprit} \(test_constants.py.* the budget is 512 MiB", message)
    assert peak < 1 << 26


def test_the_budget_of_a_gpu_is_its_own_memory():
    with emulated_gpu(), pytest.raises(feedline.LimitError, match="8,192 MiB, half of the GPU's memory"):
        outputs_of("emulated", fn.zeros(shape=[1 << 24])[0], 256)


def test_a_value_that_only_passes_through_the_cpu_is_charged_a_run_at_a_time(monkeypatch):
    monkeypatch.setattr(core, "usable_memory", lambda: 1 << 27)
    (output,) = outputs_of("cpu", fn.ones(shape=[1 << 20])[-1], 64, num_threads=2)
    assert output.as_array().sum() == 64
