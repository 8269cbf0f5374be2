import numpy as np
import pytest

from feedline import fn
from feedline.errors import FeedlineError
from tests.support import assert_same, compute, noise, outputs_of, source

SHAPES = [(4, 3, 5), (6, 20, 30), (5, 0, 2), (4, 1, 1)]


def test_element_extract(device):
    clips = noise(SHAPES, np.int16)
    frames = compute(device, lambda x: tuple(fn.element_extract(x, element_map=[3, 0, 3])), clips, layout="FHW")
    for got, frame in zip(frames, [3, 0, 3], strict=True):
        assert_same(got, [clip[frame] for clip in clips])


def test_sequence_rearrange(device):
    clips, orders = noise(SHAPES, np.int16), [np.int32(order) for order in ([3], [5, 5, 0, 1, 2, 4, 3], [1, 0], [2, 1])]

    def graph(x, order):
        constant = fn.sequence_rearrange(np.arange(6), new_order=order)
        return fn.sequence_rearrange(x, new_order=order), fn.sequence_rearrange(x, new_order=[2, 0]), constant

    own, same, constant = compute(device, graph, clips, orders, layout="FHW")
    assert_same(own, [clip[order] for clip, order in zip(clips, orders, strict=True)])
    assert_same(same, [clip[[2, 0]] for clip in clips])
    assert_same(constant, orders)


def test_layouts():
    clips = source(noise(SHAPES), "FHW")
    results = fn.element_extract(clips, element_map=1), fn.sequence_rearrange(clips, new_order=1)
    assert [output.layout() for output in outputs_of("cpu", results, len(SHAPES))] == ["HW", "FHW"]


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (lambda x: fn.element_extract(x, element_map=4), "frame 4, but the sequence has 4"),
        (lambda x: fn.element_extract(x, element_map=-1), "0 or more"),
        (lambda x: fn.element_extract(fn.reshape(x, layout="HWC"), element_map=0), "must start with F"),
        (lambda x: fn.sequence_rearrange(x, new_order=[0, 4]), "frame 4, but the sequence has 4"),
        (lambda x: fn.sequence_rearrange(x, new_order=x.shape() - 5), "'new_order' must be"),
        (lambda x: fn.sequence_rearrange(x, new_order=[]), "is empty"),
        (lambda x: fn.sequence_rearrange(x, new_order=x.shape()[:0]), "is empty"),
    ],
)
def test_refusals(graph, message):
    with pytest.raises(FeedlineError, match=message):
        compute("cpu", graph, noise(SHAPES))
