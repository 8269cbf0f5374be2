import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import feedline
from feedline import custom, fn
from feedline._graph.conditionals.conversion import call_with_conditionals
from feedline_server.data.order import rng
from feedline_server.engine.device import GpuStream
from tests.emulation import emulated_gpu
from tests.extensions import Repeat, install_examples
from tests.support import assert_same, compute, noise

ROWS = noise([(3, 4), (0, 2), (5, 1), (2, 70)])
TIMES = [np.array(times) for times in (2, 3, 0, 1)]


def repeat(device, rows=ROWS, times=TIMES, operator=Repeat, **kwargs):
    def graph(x, times):
        return fn.custom_operator(x, 100, operator=operator, kwargs={"times": times} | kwargs)

    return compute(device, graph, rows, times, prefetch_queue_depth=1)


@pytest.mark.many_kernels
@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
def test_ragged_inputs_a_constant_and_both_kinds_of_argument(device, dtype):
    rows = [x.astype(dtype) for x in ROWS]
    want = [np.repeat(x, times, axis=0).astype(np.float32) + 100.5 for x, times in zip(rows, TIMES, strict=True)]
    assert_same(repeat(device, rows, offset=0.5), want)


@pytest.mark.slow
def test_in_a_branch(device):
    def graph(x, times):
        result = fn.reshape(x, layout="AB")
        if times:
            result = fn.custom_operator(x, 1, operator=Repeat, kwargs={"times": times})
        return result

    rows = [x.astype(np.float32) for x in ROWS]
    got = compute(device, lambda *nodes: call_with_conditionals(graph, *nodes), rows, TIMES)
    assert_same(got, [np.repeat(x, n, axis=0) + 1 if n else x for x, n in zip(rows, TIMES, strict=True)])


def test_a_constant_stands_for_a_per_sample_argument():
    got = compute("cpu", lambda x: fn.custom_operator(x, 0, operator=Repeat, kwargs={"times": 2}), ROWS)
    assert_same(got, [np.repeat(x, 2, axis=0).astype(np.float32) for x in ROWS])


def test_one_launch_covers_a_batch():
    with emulated_gpu(), mock.patch.object(GpuStream, "launch") as launch:
        pipeline = feedline.Pipeline(4, seed=0)
        x = fn.external_source(name="x")
        pipeline.set_outputs(fn.custom_operator(x, 0, operator=Repeat, kwargs={"times": 2}, device="gpu"))
        pipeline.run(x=ROWS)
    assert [call.args[0].name for call in launch.call_args_list] == ["repeat"]


def test_the_draws_are_feedlines_own():
    some = np.array([0, 7, 2**64 - 1], np.uint64)
    np.testing.assert_array_equal(custom.uniform(some[:, None], np.arange(5)).ravel(), rng.uniform(some, 5))
    assert custom.uniform(2**64 - 1, 4) == rng.uniform(some, 5)[-1]


@pytest.mark.many_kernels
def test_the_manuals_operator_draws_alike_on_every_device(device, tmp_path, monkeypatch):
    def grain(device):
        def graph(x):
            return fn.custom_operator(x, operator="acme.grain:Grain", kwargs={"strength": 100})

        return compute(device, graph, [np.full(shape, 128, np.uint8) for shape in [(90, 90), (0, 3), (90, 90)]])

    install_examples(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    got = grain(device)
    assert_same(got, grain("cpu"))
    assert (got[0].min(), got[0].max()) == (78, 178) and abs(got[0].std() - 100 / 12**0.5) < 1
    assert abs(np.corrcoef(got[0].ravel(), got[2].ravel())[0, 1]) < 0.05


def test_a_sample_that_cannot_be_planned_is_named():
    words = r"sample 2 of the batch: tests.extensions:Repeat.shapes raised ValueError at extensions.py:\d+: too often"
    with pytest.raises(feedline.DataError, match=words):
        repeat("cpu", times=[np.array(times) for times in (1, 1, 10, 10)])


def variant(**methods):
    return type("Variant", (Repeat,), methods | {"__module__": __name__})


def spoil(self, sample, out, rows, add):
    rows[...] = 0


@pytest.mark.parametrize(
    ("operator", "kwargs", "error", "words"),
    [
        (
            "tests.extensions:scaled",
            {},
            feedline.ArgumentError,
            "must be a subclass of feedline.custom.Operator",
        ),
        (Repeat, {"times": None}, feedline.ArgumentError, "needs 'times' in 'kwargs'"),
        (Repeat, {"times": "two"}, feedline.ArgumentError, "'times' must be a number"),
        (Repeat, {"ofset": 1}, feedline.ArgumentError, "__init__ raised TypeError.*'ofset'"),
        (variant(per_sample={}), {}, feedline.ArgumentError, "'times' cannot be a node"),
        (variant(gpu=custom.Operator.gpu), {}, feedline.ArgumentError, "abstract method.*gpu"),
        (variant(infer=lambda *_: 1 / 0), {}, feedline.ArgumentError, "infer raised ZeroDivisionError at test_custom"),
        (variant(infer=lambda *_: None), {}, feedline.ArgumentError, "infer returned None"),
        (variant(infer=lambda *_: custom.Spec(np.dtype(complex), ())), {}, feedline.ArgumentError, "'dtype' must be"),
        (variant(shapes=lambda *_: [1, 2]), {}, feedline.ArgumentError, r"must return integers of shape \(4, 2\)"),
        (variant(shapes=lambda *_: [[1, -1]] * 4), {}, feedline.DataError, r"gave \[1, -1\], which is no shape"),
        (variant(shapes=lambda *_: [[2**40] * 2] * 4), {}, feedline.LimitError, "would take"),
        (variant(infer=lambda *_: custom.Spec(np.float32, (None, 4))), {}, feedline.DataError, r"sample 1 .*\[0, 2\]"),
        (variant(cpu=spoil), {}, feedline.DataError, "sample 0 .*cpu raised ValueError.*read-only"),
        (variant(cpu=lambda self, sample, out, *_: out + 1), {}, feedline.ArgumentError, "must write to `out`"),
    ],
)
def test_faults_of_the_operator(operator, kwargs, error, words):
    def graph(x, times):
        return fn.custom_operator(x, 0, operator=operator, kwargs={"times": times} | kwargs)

    with pytest.raises(error, match=rf"fn.custom_operator \(test_custom_operator.py:\d+\).*{words}"):
        compute("cpu", graph, ROWS, TIMES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (('\nextern "C" __global__ void k() { nothing(); }', "k", 1, 1), feedline.DeviceError, r"\(2\).*nothing"),
        (("", "k", (1, 65536), 1), feedline.ArgumentError, "CUDA allows up to"),
        (("", "k", 1.5, 1), feedline.ArgumentError, "'grid' must be"),
        (("", "k", 1, 2048), feedline.ArgumentError, "'threads' must be"),
        (("", "k", 1, 1, "text"), feedline.ArgumentError, "a kernel takes Tensors"),
    ],
)
def test_faults_of_a_launch(arguments, error, words):
    with emulated_gpu(), pytest.raises(error, match=rf"fn.custom_operator.*{words}"):
        repeat("emulated", operator=variant(gpu=lambda self, batch, *_: batch.launch(*arguments)))


@pytest.mark.slow
def test_writing_one_needs_only_the_client():
    script = "import sys, feedline.custom; assert not {'feedline_server', 'numba', 'cupy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
