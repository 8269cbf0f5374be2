import numpy as np
import pytest
from torch.utils.dlpack import from_dlpack, to_dlpack

import feedline
from feedline import fn, ops
from feedline.errors import DataError
from tests.support import assert_same, compute, noise

SAMPLES = noise([(3, 4), (1, 2), (5, 1)])


def turned(capsules):
    tensors = list(map(from_dlpack, capsules))
    return [to_dlpack(tensor.T) for tensor in tensors], [to_dlpack(tensor.sum()) for tensor in tensors]


def test_it_gets_whole_batches_by_default(device):
    def graph(x):
        return tuple(ops.DLTensorPythonFunction(turned, 2, synchronize_stream=False)(x))

    transposed, totals = compute(device, graph, SAMPLES)
    assert_same(transposed, [sample.T for sample in SAMPLES])
    assert_same(totals, [np.array(sample.sum(dtype=np.int64)) for sample in SAMPLES])


def test_a_capsule_may_be_returned_as_it_came_from_a_pool():
    def graph(x):
        return fn.dl_tensor_python_function(x, function=lambda each: each, batch_processing=False, parallel=True)

    assert_same(compute("cpu", graph, SAMPLES, num_threads=1), SAMPLES)


def test_a_used_capsule_is_refused():
    def used(capsule):
        from_dlpack(capsule)
        return capsule

    with pytest.raises(DataError, match="must be unused"):
        compute("cpu", lambda x: fn.dl_tensor_python_function(x, function=used, batch_processing=False), SAMPLES)


@pytest.mark.parametrize("case", ["lent", "copied", "read-only", "also an output", "repeated"])
def test_a_batch_is_given_in_place_only_if_it_is_lent_and_nothing_else_reads_it(case):
    def doubled(capsules):
        return [to_dlpack(from_dlpack(capsule).mul_(2)) for capsule in capsules]

    with feedline.Pipeline(2, 1, None, prefetch_queue_depth=1) as pipeline:
        data = fn.external_source(name="x", no_copy=case != "copied", repeat_last=case == "repeated")
        once = fn.dl_tensor_python_function(data, function=doubled)
        pipeline.set_outputs(fn.python_function(once, function=np.negative), *[data] * (case == "also an output"))
    for step in range(2):  # the first also finds the types
        fed = np.ones((2, 3), np.int32)
        fed.flags.writeable = case != "read-only"
        pipeline.feed_input("x", fed)
        result, *unchanged = pipeline.run()
        assert (result.as_array() == -2).all() and all((one.as_array() == 1).all() for one in unchanged)
        assert (fed == (2 if case == "lent" and step else 1)).all()


@pytest.mark.dali
def test_it_agrees_with_dali():
    def results(package):
        with package.Pipeline(len(SAMPLES), 1, None) as pipeline:
            data = package.fn.external_source(lambda: SAMPLES)
            nodes = package.fn.dl_tensor_python_function(data, function=turned, num_outputs=2, output_layouts=["WH"])
            pipeline.set_outputs(*nodes)
        return [(out.layout(), [np.array(sample).tolist() for sample in out]) for out in pipeline.run()]

    assert results(feedline) == results(pytest.importorskip("nvidia.dali"))
