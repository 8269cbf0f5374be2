import numpy as np
import pytest
from scipy import ndimage

from feedline import fn, types
from tests.support import assert_same, compute, noise


def places(height, width):
    """An image whose pixels hold their own y and x."""
    return np.moveaxis(np.mgrid[:height, :width], 0, -1).astype(np.int16, order="C")


def jittered(device, images, seed=0, **arguments):
    return compute(device, lambda x: fn.jitter(x, **arguments), images, layout="HWC", seed=seed)


@pytest.mark.parametrize(("degree", "steps"), [(None, [-1, 0]), (1, [0]), (5, [-2, -1, 0, 1, 2])])
def test_jitter_draws_each_pair_of_steps_equally_often(device, degree, steps):
    image = places(40, 300)
    (got,) = jittered(device, [image], nDegree=degree)
    assert np.abs(got - image).max() == -steps[0]  # at the edges too, so nothing is filled or wraps round
    pairs, counts = np.unique((got - image)[2:-2, 2:-2].reshape(-1, 2), axis=0, return_counts=True)
    assert pairs.tolist() == [[y, x] for y in steps for x in steps]
    assert np.abs(counts - counts.mean()).max() < 5 * np.sqrt(counts.mean())


def test_jitter_depends_on_the_seed_and_the_sample_alone(device):
    images = [places(9, 300)] * 3
    got = jittered(device, images, nDegree=7)
    # Checkpoints rely on these.
    assert got[0][4, 255:258].tolist() == [[2, 254], [7, 253], [7, 256]]
    assert_same(got, jittered("cpu", images, nDegree=7, interp_type=types.INTERP_LINEAR, fill_value=9))
    assert (got[0] != got[1]).mean() > 0.7 and (got[0] != jittered(device, images, 1, nDegree=7)[0]).mean() > 0.7


def test_jitter_leaves_masked_samples(device):
    images = [places(5, 6), places(7, 3)]
    got = compute(device, lambda x, mask: fn.jitter(x, mask=mask), images, list(np.int32([0, 1])), layout="HWC")
    assert [(one == image).all() for one, image in zip(got, images, strict=True)] == [True, False]


def maps_for(shapes, seed):
    """Points inside and outside, by x and by y."""
    random = np.random.default_rng(seed)
    return [[random.uniform(-2, shape[axis] + 2, shape).astype(np.float32) for shape in shapes] for axis in (-1, -2)]


def remapped(image, xs, ys, order=1, shift=0.5):
    points = np.float64([ys, xs]) - shift
    planes = [
        ndimage.map_coordinates(plane, points, float, order, "grid-constant") for plane in image.transpose(2, 0, 1)
    ]
    return np.stack(planes, axis=-1)


@pytest.mark.parametrize(
    ("dtype", "order", "origin"),
    [("uint8", 1, None), ("uint8", 0, "center"), pytest.param("float32", 1, "center", marks=pytest.mark.slow)],
)
def test_remap_against_scipy(device, dtype, order, origin):
    sizes = [(1, 1), (5, 300), (37, 9)]
    images, maps = noise([(*size, 3) for size in sizes], dtype), maps_for(sizes, 0)
    options = {"pixel_origin": origin, "interp": None if order else types.INTERP_NN}
    got = compute(device, lambda *inputs: fn.experimental.remap(*inputs, **options), images, *maps, layout="HWC")
    for one, *given in zip(got, images, *maps, strict=True):
        assert one.dtype == dtype
        slack = 0.01 + 0.5 * (dtype == "uint8") if order else 0
        np.testing.assert_allclose(one, remapped(*given, order, 0 if origin else 0.5), 0, slack)


def test_remap_takes_a_map_for_each_frame_or_one_for_all(device):
    videos = noise([(3, 6, 10, 3), (2, 9, 8, 3)])
    xs, ys = maps_for([video.shape[:3] for video in videos], 1)
    ys = [one[0, :, :, None] for one in ys]
    xs[0][0, 0, :3] = np.nan, np.inf, -1e30
    got = compute(device, lambda v, x, y: fn.experimental.remap(v, fn.per_frame(x), y), videos, xs, ys, layout="FHWC")
    for one, video, own, shared in zip(got, videos, xs, ys, strict=True):
        own = np.nan_to_num(own, nan=-9).clip(-9, 99)
        want = [remapped(frame, x, shared[..., 0]) for frame, x in zip(video, own, strict=True)]
        np.testing.assert_allclose(one, want, 0, 0.51)
