"""Arguments in the forms that DALI's programs give them."""

import numpy as np
import pytest
import torch

import feedline
from feedline import fn, types
from tests.support import assert_same, compute, noise, outputs_of


class OnlyDlpack:
    def __init__(self, values):
        self.array = np.array(values)

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def graph_with(tensor):
    image = types.Constant(np.ones((4, 4, 3), np.uint8), layout="HWC")
    pipeline = feedline.Pipeline(1, seed=0)
    pipeline.set_outputs(
        fn.crop_mirror_normalize(image, mean=tensor([1.0, 2.0, 3.0]), std=tensor(2.0), mirror=tensor(1)),
        fn.normalize(image, mean=tensor([[[1.0, 2.0, 3.0]]]), stddev=tensor([[[2.0, 2.0, 4.0]]]), axes=tensor([0, 1])),
        fn.resize(image, size=[tensor(2), tensor(3)]),
        fn.cat(tensor([1.0]), [tensor(2.0), tensor(3.0)]),
        types.Constant(7, shape=tensor([2, 2])) * tensor(2.0),
        image[tensor(1) :],
    )
    return [{key: value for key, value in node.items() if key != "source"} for node in pipeline.to_dict()["nodes"]]


def narrow(values):
    tensor = torch.tensor(values)
    return tensor.bfloat16().requires_grad_() if tensor.is_floating_point() else tensor


@pytest.mark.parametrize("tensor", [torch.tensor, narrow, OnlyDlpack])
def test_a_tensor_gives_the_graph_that_an_array_does(tensor):
    assert graph_with(tensor) == graph_with(np.array)


@pytest.mark.frameworks
@pytest.mark.parametrize(("module", "maker"), [("jax.numpy", "array"), ("tensorflow", "constant")])
def test_so_do_those_of_other_frameworks(module, maker):
    assert graph_with(getattr(pytest.importorskip(module), maker)) == graph_with(np.array)


def test_outputs_beyond_a_list_of_layouts_have_none():
    def nodes(layout):
        return fn.external_source(lambda: (np.ones((2, 2)), np.ones(1)), num_outputs=2, batch=False, layout=layout)

    assert [output.layout() for output in outputs_of("cpu", tuple(nodes(["HW"])), 1)] == ["HW", ""]
    with pytest.raises(feedline.errors.ArgumentError, match="3 items for 2 outputs"):
        nodes(["HW", "W", "W"])


def test_a_share_of_the_area_above_one_is_a_failed_attempt():
    def sides(area):
        shapes = [np.int32([100, 100])] * 400
        options = {"random_area": area, "random_aspect_ratio": 1, "num_attempts": 1}
        return np.array(compute("cpu", lambda shape: fn.random_crop_generator(shape, **options)[1], shapes))[:, 0]

    drawn = sides([0.5, 1.5])
    assert drawn.min() >= 70
    assert drawn.max() == 100
    assert 0.4 < (drawn == 100).mean() < 0.6
    assert (sides([2, 1e30]) == 100).all()


def lists(*rows):
    return [np.int32(row) for row in rows]


def test_each_sample_may_have_its_own_number_of_axes(device):
    data = noise([(4, 5, 3)] * 4)

    def graph(x, axes, start, shape):
        return fn.slice(x, start=start, shape=shape, axes=axes), fn.pad(x, axes=axes, shape=shape * 4, align=[2])

    axes, starts = lists([1], [-1, 0], [], [2, 1, 0]), lists([2], [1, 2], [0, 1, 2], [1])
    cut, padded = compute(device, graph, data, axes, starts, lists([3], [2, 1], [1, 2, 1], [2, 1, 3]))
    assert_same(cut, [data[0][:, 2:5], data[1][2:3, :, 1:3], data[2][:1, 1:3, 2:], data[3][1:4, 1:2, 1:3]])
    assert [sample.shape for sample in padded] == [(4, 12, 3), (4, 5, 8), (4, 8, 4), (12, 6, 8)]


@pytest.mark.parametrize(
    ("axes", "shape", "message"),
    [
        ([0, -3], [1, 1], "an axis twice"),
        ([0, 3], [1, 1], "the axis 3"),
        ([0, 1], [1, 1, 1], "'shape' has 3 values"),
        ([0, 1, 2, 0], [1], "lists 4 of the 3 axes"),
    ],
)
def test_a_fault_among_such_lists_is_refused(axes, shape, message):
    with pytest.raises(feedline.errors.FeedlineError, match=message):
        compute(
            "cpu",
            lambda x, axes, shape: fn.slice(x, shape=shape, axes=axes),
            noise([(2, 2, 2)] * 2),
            lists([0], axes),
            lists([1], shape),
        )
