"""transforms.* and coord_transform, by where they take points."""

import numpy as np
import pytest

import feedline
from feedline import fn, types
from tests.support import assert_same, compute

T = fn.transforms


def moved(transform, point):
    ((result,),) = compute("cpu", lambda x: fn.coord_transform(x, MT=transform), [np.float32([point])])
    return result


@pytest.mark.parametrize(
    ("make", "point", "want"),
    [
        (lambda: T.translation(offset=[1, -2]), [5, 5], [6, 3]),
        (lambda: T.scale(scale=[2, 3], center=[1, 1]), [2, 2], [3, 4]),
        (lambda: T.scale(scale=2, ndim=3), [1, 2, 3], [2, 4, 6]),
        (lambda: T.rotation(angle=30, center=[1, 0]), [3, 0], [1 + 3**0.5, 1]),
        (lambda: T.rotation(angle=120, axis=[2, 2, 2]), [1, 2, 3], [3, 1, 2]),
        (lambda: T.shear(shear=[2, 3], center=[0, 1]), [1, 11], [21, 14]),
        (lambda: T.shear(shear=[1, 2, 3, 4, 5, 6]), [1, 10, 100], [211, 413, 165]),
        (lambda: T.shear(angles=[45, 0]), [1, 2], [3, 2]),
        (lambda: T.crop(from_start=[2, 8], from_end=[6, 4]), [3, 7], [0.25, 0.25]),
        (lambda: T.crop(from_start=[2, 8], from_end=[6, 4], to_start=-1, absolute=True), [3, 7], [-0.5, 0.5]),
        (lambda: T.scale(T.translation(offset=[1, 2]), scale=10), [1, 1], [20, 30]),
        (lambda: T.scale(T.translation(offset=[1, 2]), scale=10, reverse_order=True), [1, 1], [11, 12]),
        (lambda: T.combine(T.rotation(angle=90), T.translation(offset=[1, 0]), T.scale(scale=[2, 3])), [1, 0], [2, 3]),
        (lambda: T.combine(T.rotation(angle=90), T.translation(offset=[1, 0]), reverse_order=True), [1, 0], [0, 2]),
    ],
)
def test_where_a_point_goes(make, point, want):
    np.testing.assert_allclose(moved(make(), point), want, atol=1e-5)


def test_matrices_and_points_by_frame(device):
    offsets = [np.float32([[1, 2], [3, 4], [5, 6]]), np.float32([[7, 8]]), np.zeros((0, 2), np.float32)]
    points = [
        np.arange(24, dtype=np.int32).reshape(3, 4, 2),
        np.ones((2, 9000, 2), np.int32),
        np.ones((0, 1, 2), np.int32),
    ]
    factors = list(np.float32([2, 3, 4]))

    def graph(x, offset, factor):
        return fn.coord_transform(x, MT=T.scale(T.translation(offset=fn.per_frame(offset)), scale=factor))

    want = [np.float32((x + o[:, None]) * f) for x, o, f in zip(points, offsets, factors, strict=True)]
    assert_same(compute(device, graph, points, offsets, factors, layout="FNC"), want)


def test_coord_transform_projects_scales_and_converts():
    points = [np.float32([[1, 2, 3], [100, 100, 100]]), np.zeros((0, 3), np.float32), np.float32([[-4, 0, 0]])]

    def graph(x, shift):
        projected = fn.coord_transform(x, M=[1, 0, 0, 1, 1, 1], T=shift, dtype=types.UINT8)
        return projected, fn.coord_transform(x, MT=2), fn.coord_transform(np.float32([[1, 2]]), T=shift)

    projected, doubled, constant = compute("cpu", graph, points, list(np.float32([0.6, 0, 1])))
    assert_same(projected, [np.uint8([[2, 7], [101, 255]]), np.zeros((0, 2), np.uint8), np.uint8([[0, 0]])])
    assert_same(doubled, [2 * one for one in points])
    assert_same(constant, list(np.float32([[[1.6, 2.6]], [[1, 2]], [[2, 3]]])), atol=1e-6)


REFUSED = {
    "at least two": lambda x: T.combine(T.rotation(angle=1)),
    "of 2 and of 3 dimensions": lambda x: T.translation(T.rotation(angle=1), offset=[1, 2, 3]),
    "must be a matrix": lambda x: T.rotation([1.0, 2.0], angle=1),
    "is 4x2, not 4x5": lambda x: T.scale(x, scale=2),
    "1 to 6 dimensions": lambda x: T.translation(offset=[1] * 7),
    "no shear is given": lambda x: T.shear(),
    "needs 2 or 6": lambda x: T.shear(shear=[1, 2, 3]),
    "from -90 to 90": lambda x: T.shear(angles=[91, 0]),
    "is empty": lambda x: T.crop(from_start=[0, 1]),
    "exclude each other": lambda x: fn.coord_transform(x, MT=1, T=1),
    "need rows of 3": lambda x: fn.coord_transform(x, MT=[1, 2, 3, 4]),
    "is 2x3, not 3x2": lambda x: fn.coord_transform(x, M=np.ones((2, 3))),
    "'T' has 3 values": lambda x: fn.coord_transform(x, T=[1, 2, 3]),
    "no axis for the components": lambda x: fn.coord_transform(1.0),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message):
    with pytest.raises(feedline.FeedlineError, match=message):
        compute("cpu", REFUSED[message], [np.ones((4, 2), np.float32)])


def test_a_bad_frame_names_its_sample():
    axes = [np.ones((3, 3), np.float32), np.float32([[1, 0, 0], [0, 0, 0]])]
    with pytest.raises(feedline.FeedlineError, match=r"sample 1 of the batch.*no direction"):
        compute("cpu", lambda axis: T.rotation(angle=5, axis=fn.per_frame(axis)), axes)
