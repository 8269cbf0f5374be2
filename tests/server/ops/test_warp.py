"""The warps, against the formulae in float64."""

import itertools

import numpy as np
import pytest

import feedline
from feedline import fn, types
from feedline_server.engine.compile.checked_graph import CheckedGraph
from tests.support import assert_same, compute, noise, source

NN, LINEAR = types.INTERP_NN, types.INTERP_LINEAR
_PADDING = {"replicate": "edge", "reflect": "symmetric", "reflect_101": "reflect", "wrap": "wrap"}


def centres(size):
    """Of the pixels, as x, y and perhaps z along the last axis."""
    return np.stack(np.indices(size)[::-1], axis=-1) + 0.5


def sampled(image, points, interp=LINEAR, fill=None, border="replicate"):
    """`image` has its channels last."""
    rank, reach = points.shape[-1], int(np.abs(points).max()) + 2
    padded = np.pad(image.astype(np.float64), [(reach, reach)] * rank + [(0, 0)], _PADDING[border])
    if fill is not None:
        padded[...] = fill
        padded[(slice(reach, -reach),) * rank] = image
    places = points[..., ::-1] + reach - 0.5 * (interp == LINEAR)
    first, result = np.floor(places).astype(int), 0
    for corner in itertools.product([0, 1] if interp == LINEAR else [0], repeat=rank):
        weight = (1 - np.abs(first + corner - places)).prod(axis=-1, keepdims=True) if interp == LINEAR else 1
        result = result + weight * padded[tuple(np.moveaxis(first + corner, -1, 0))]
    return result


def warped(image, matrix, size=None, **options):
    return sampled(image, centres(size or image.shape[:-1]) @ matrix[:, :-1].T + matrix[:, -1], **options)


def assert_close(got, want, dtype=np.uint8):
    """An integer is the nearest one, so a bias or a truncation shows."""
    assert [(one.shape, one.dtype) for one in got] == [(one.shape, dtype) for one in want]
    for one, other in zip(got, want, strict=True):
        np.testing.assert_allclose(one, other, rtol=0, atol=0.02 + 0.5 * (one.dtype.kind != "f"))


def matrices(count, rank=2, seed=0):
    """In 64ths, so that float32 finds every point exactly."""
    numbers = np.random.default_rng(seed).normal(0, [0.4] * rank + [3], (count, rank, rank + 1))
    return list((np.eye(rank, rank + 1) + np.round(numbers * 64) / 64).astype(np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("fill", [None, 200])
@pytest.mark.parametrize("interp", [NN, LINEAR])
def test_images_of_every_width_and_number_of_channels(device, interp, fill):
    shapes = [
        (40, 37, 3),
        (2, 8, 1),
        (3, 300, 3),
        (35, 9, 4),
        (9, 17, 2),
        (1, 20, 3),
        (5, 1, 1),
        (6, 11, 5),
        (9, 33, 1),
    ]
    images, given = noise(shapes), matrices(len(shapes))
    got = compute(device, lambda x, m: fn.warp_affine(x, m, interp_type=interp, fill_value=fill), images, given)
    assert_close(got, [warped(*pair, interp=interp, fill=fill) for pair in zip(images, given, strict=True)])


@pytest.mark.slow
@pytest.mark.parametrize("interp", [NN, LINEAR])
def test_volumes_with_a_size_and_a_forward_matrix(device, interp):
    volumes, sizes = noise([(5, 8, 9, 2), (7, 3, 40, 1)], np.float32), [(4, 9, 3), (8, 2, 35)]
    back = matrices(2, rank=3)
    for matrix in back:
        matrix[:, 3] += 1 / 512  # off the pixels' edges, where the rounding of an inverse would matter
    forward = [np.linalg.inv(np.vstack([matrix, [0, 0, 0, 1]]))[:3].astype(np.float32) for matrix in back]

    def graph(x, matrix, size):
        return fn.warp_affine(x, matrix=matrix, size=size, inverse_map=False, fill_value=-7.5, interp_type=interp)

    got = compute(device, graph, volumes, forward, list(np.float32(sizes) + 0.3), layout="DHWC")
    want = [warped(*case, interp=interp, fill=-7.5) for case in zip(volumes, back, sizes, strict=True)]
    assert_close(got, want, np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["FHWC", "FCHW"])
def test_a_matrix_for_each_frame_or_one_for_all(device, layout):
    videos, order = noise([(3, 9, 12, 3), (0, 4, 9, 3), (2, 5, 20, 3)]), ["FHWC".index(axis) for axis in layout]
    given = [np.array(matrices(3)), np.zeros((0, 2, 3), np.float32), np.array(matrices(1, seed=1))]

    def graph(x, m):
        return fn.warp_affine(x, fn.per_frame(m), fill_value=9), fn.warp_affine(x, matrix=given[2], fill_value=9)

    def expected(video, by_frame):
        frames = [warped(frame, matrix, fill=9) for frame, matrix in zip(video, itertools.cycle(by_frame))]
        return np.reshape(frames, video.shape).transpose(order)

    each, shared = compute(device, graph, [video.transpose(order) for video in videos], given, layout=layout)
    assert_close(each, list(map(expected, videos, given)))
    assert_close(shared, [expected(video, given[2]) for video in videos])


@pytest.mark.slow
def test_runs_of_a_large_batch_and_a_constant_input(device):
    (image,), given = noise([(120, 130, 3)]), matrices(12)
    got = compute(device, lambda m: fn.warp_affine(image, m, fill_value=200), given, num_threads=2)
    assert_close(got, [warped(image, matrix, fill=200) for matrix in given])


@pytest.mark.slow
def test_types_round_saturate_and_keep_large_integers(device):
    def graph(x, labels):
        halfway = fn.warp_affine(x, matrix=[1, 0, 0.5, 0, 1, 0], dtype=types.INT16, fill_value=1e9)
        return halfway, fn.rotate(labels, angle=180, interp_type=NN)

    values, labels = np.float32([[-2, -3, 6, -1e6, 0, np.nan, 32767]]), np.int32([[2**31 - 1, 2**24 + 1, -(2**30) - 1]])
    halfway, turned = compute(device, graph, [values], [labels])
    assert_same(halfway, [np.int16([[-3, 2, -32768, -32768, 0, 0, 32767]])])
    assert_same(turned, [labels[:, ::-1]])


@pytest.mark.slow
@pytest.mark.parametrize("interp", [NN, LINEAR])
def test_points_that_overflow_read_the_border(device, interp):
    images = noise([(9, 20, 3), (9, 20, 2), (9, 20, 3), (0, 20, 3)])
    given = list(np.float32([[3e38, -3e38, 3e38, 0, 1, 0]] * 2 + [[1, 0, 0, -3e38, 0, 0], [1, 0, 0, 0, 1, 0]]))
    given[0][1] = given[1][1] = -1e38  # infinities of both signs meet in the lower rows, and give NaN

    def graph(x, m):
        return fn.warp_affine(x, m, fill_value=200, interp_type=interp, size=[9, 20])

    got = compute(device, graph, images, given)
    assert [np.unique(one).tolist() for one in got] == [[200]] * 4


@pytest.mark.slow
def test_right_angles_move_pixels_exactly(device):
    images, turns = noise([(9, 300, 3), (12, 8, 1), (3, 4, 3), (0, 5, 3)], np.float32), [1, -2, 4003, 1]
    got = compute(device, lambda x, angle: fn.rotate(x, angle=angle), images, list(np.float32(turns) * 90))
    assert_same(got, list(map(np.rot90, images, turns)))
    (volume,) = noise([(3, 4, 5, 2)], np.float32)
    got = compute(device, lambda x: fn.rotate(x, angle=90, axis=[0, 0, 2]), [volume], layout="DHWC")
    assert_same(got, [np.rot90(volume, -1, axes=(1, 2))])


@pytest.mark.slow
def test_rotate_keeps_or_sets_or_finds_the_size(device):
    (image,), (cos, sin) = noise([(20, 31, 3)]), (np.cos(np.pi / 6), np.sin(np.pi / 6))
    ways = {(20, 31): {"keep_size": True}, (8, 50): {"size": [8, 50]}, (34, 37): {}}
    got = compute(device, lambda x: tuple(fn.rotate(x, angle=30, **way) for way in ways.values()), [image])
    for results, size in zip(got, ways, strict=True):
        points = (centres(size) - np.flip(size) / 2) @ np.array([[cos, sin], [-sin, cos]]) + [15.5, 10]
        assert_close(results, [sampled(image, points)])


@pytest.mark.slow
@pytest.mark.parametrize("border", ["constant", "reflect", "wrap"])
def test_perspective(device, border):
    images, matrix = noise([(20, 31, 3), (6, 5, 3)]), np.array([[1, 0.3, -9], [-0.2, 1.4, 2], [0.01, -0.005, 1]])
    fill = [10, 90, 250]

    def graph(x):
        warp, options = fn.experimental.warp_perspective, {"border_mode": border, "fill_value": fill}
        planar = fn.transpose(x, perm=[2, 0, 1])
        forward = warp(planar, np.linalg.inv(matrix), inverse_map=False, pixel_origin="center", **options)
        return warp(x, matrix=matrix, **options), fn.transpose(forward, perm=[1, 2, 0])

    def expected(image, shift):
        points = (centres(image.shape[:2]) - shift) @ matrix[:, :2].T + matrix[:, 2]
        options = {"fill": fill} if border == "constant" else {"border": border}
        return sampled(image, points[..., :2] / points[..., 2:] + shift, **options)

    for got, shift in zip(compute(device, graph, images, layout="HWC"), [0, 0.5], strict=True):
        assert_close(got, [expected(image, shift) for image in images])


@pytest.mark.slow
def test_sphere_and_water_bend_the_samples_that_the_mask_chooses(device):
    image, other = noise([(20, 31, 3), (6, 9, 3)])

    def graph(x, mask):
        options = {"mask": mask, "interp_type": LINEAR, "fill_value": 7}
        return fn.sphere(x, **options), fn.water(x, ampl_x=2, ampl_y=3, freq_x=0.5, freq_y=0.2, phase_y=1, **options)

    sphere, water = compute(device, graph, [image, other], list(np.int32([1, 0])))
    offsets, (y, x) = centres((20, 31)) - [15.5, 10], np.indices((20, 31))
    bulge = offsets * np.linalg.norm(offsets, axis=2, keepdims=True) / 15 + [15.5, 10]
    ripple = np.stack([x + 2 * np.sin(0.5 * y), y + 3 * np.cos(0.2 * x + 1)], axis=2)
    assert_close(sphere, [sampled(image, bulge, fill=7), other])
    assert_close(water, [sampled(image, ripple, fill=7), other])


def test_the_graph_shows_the_shapes_that_it_can():
    image, angle = np.zeros((20, 31, 3), np.uint8), fn.random.uniform()
    shear = fn.transforms.shear(shear=fn.random.uniform(shape=[2]))
    turns = [fn.rotate(image, **way) for way in ({"angle": 90}, {"angle": angle}, {"angle": angle, "keep_size": True})]
    pipeline = feedline.Pipeline(2)
    pipeline.set_outputs(*turns, fn.warp_affine(image, shear, size=[5, 6]), shear)
    graph = CheckedGraph(pipeline.to_dict())
    shapes = [graph.specs[name].shape for name in graph.document.outputs]
    assert shapes == [(31, 20, 3), (None, None, 3), (20, 31, 3), (5, 6, 3), (2, 3)]


IDENTITY = [1, 0, 0, 0, 1, 0]
REFUSED = {
    "give the matrix once": lambda x: fn.warp_affine(x),
    "has 4 values, but needs 6": lambda x: fn.warp_affine(x, matrix=[1, 0, 0, 1]),
    "is 3x2, not 2x3": lambda x: fn.warp_affine(x, np.ones((3, 2))),
    "has an inverse": lambda x: fn.warp_affine(x, matrix=[1, 2, 0, 2, 4, 0], inverse_map=False),
    "must be a finite number": lambda x: fn.rotate(x, angle=source([np.float32(np.nan)])),
    "must be positive": lambda x: fn.rotate(x, angle=1, size=[0, 4]),
    "pixels across": lambda x: fn.rotate(x, angle=1, size=[1e30, 4]),
    "GiB": lambda x: fn.rotate(x, angle=1, size=[1e7, 1e7]),
    "one of 'nn', 'linear'": lambda x: fn.rotate(x, angle=1, interp_type=types.INTERP_CUBIC),
    "Convert it with fn.cast": lambda x: fn.rotate(fn.cast(x, dtype=types.FLOAT16), angle=1),
    "needs an 'axis'": lambda x: fn.rotate(fn.reshape(x, layout="DHW"), angle=1),
    "no direction": lambda x: fn.rotate(fn.reshape(x, layout="DHW"), angle=1, axis=[0, 0, 0]),
    "needs a layout such as": lambda x: fn.rotate(fn.reshape(x, layout="WHC"), angle=1),
    "does not start with F": lambda x: fn.rotate(x, angle=fn.per_frame([1.0, 2.0])),
    "2 frames, and the sample has 4": lambda x: fn.rotate(fn.reshape(x, layout="FHW"), angle=fn.per_frame([1.0, 2.0])),
    "has no pixels": lambda x: fn.warp_affine(x[:0], matrix=IDENTITY, size=[2, 2]),
    "2 values for 3 channels": lambda x: fn.experimental.warp_perspective(x, np.eye(3), fill_value=[1, 2]),
    "not volumes": lambda x: fn.sphere(fn.reshape(x, layout="DHW")),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message):
    with pytest.raises(feedline.FeedlineError, match=message):
        compute("cpu", REFUSED[message], noise([(4, 5, 3)]), layout="HWC")
