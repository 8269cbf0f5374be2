import numpy as np
import pytest
from scipy import ndimage

from feedline import fn
from tests.support import assert_same, compute, spread

MODES = {"constant": "constant", "replicate": "nearest", "reflect": "reflect", "reflect_101": "mirror", "wrap": "wrap"}
TYPES = ["uint8", *(pytest.param(dtype, marks=pytest.mark.slow) for dtype in ("uint16", "float32"))]
SHAPES = [(1, 1, 1), (3, 2, 3), (9, 50, 3), (35, 7, 5), (0, 4, 3)]


def images_of(dtype, shapes=SHAPES):
    random = np.random.default_rng(0)
    return [spread(random, shape, dtype) for shape in shapes]


def extreme(op, image, size=(3, 3), anchor=(-1, -1), border="constant"):
    """For HWC. `size` and `anchor` are by x and y."""
    origin = [0 if place < 0 else place - side // 2 for side, place in zip(size, anchor, strict=True)]
    pick, fill = (ndimage.maximum_filter, -np.inf) if op == "dilate" else (ndimage.minimum_filter, np.inf)
    options = {"mode": MODES[border], "cval": fill, "origin": origin[::-1], "axes": (0, 1)}
    return pick(image.astype(np.float64), size[::-1], **options).astype(image.dtype)


@pytest.mark.parametrize("dtype", TYPES)
def test_median_against_scipy(device, dtype):
    images = images_of(dtype, [*SHAPES, *SHAPES[1:4]])
    sizes = np.int32([(3, 3), (3, 3), (3, 3), (3, 3), (3, 3), (17, 19), (5, 3), (1, 7)])
    got = compute(device, lambda x, s: fn.experimental.median_blur(x, window_size=s), images, list(sizes), layout="HWC")
    pairs = zip(images, sizes, strict=True)
    assert_same(got, [ndimage.median_filter(image, (h, w, 1), mode="nearest") for image, (w, h) in pairs])


def test_median_takes_each_plane_of_each_frame_by_itself(device):
    videos = images_of("uint8", [(2, 3, 6, 7), (3, 1, 4, 9)])
    got = compute(device, lambda x: fn.experimental.median_blur(x, window_size=5), videos, layout="FCHW")
    assert_same(got, [ndimage.median_filter(video, (1, 1, 5, 5), mode="nearest") for video in videos])


@pytest.mark.parametrize("op", ["dilate", "erode"])
@pytest.mark.parametrize(
    ("border", "dtype"),
    [
        *((border, "uint8") for border in MODES),
        *(pytest.param("constant", *t.values, marks=t.marks) for t in TYPES[1:]),
    ],
)
def test_morphology_against_scipy(device, op, border, dtype):
    images = images_of(dtype)
    sizes, anchors = np.int32([[(3, 3), (2, 9), (4, 3), (5, 6), (1, 1)], [(-1, -1), (1, 8), (-1, 0), (4, -1), (0, 0)]])

    def graph(x, size, anchor):
        return getattr(fn.experimental, op)(x, mask_size=size, anchor=anchor, border_mode=border)

    got = compute(device, graph, images, list(sizes), list(anchors), layout="HWC")
    assert_same(got, [extreme(op, *given, border) for given in zip(images, sizes, anchors, strict=True)])


@pytest.mark.parametrize("iterations", [0, 3, 2**31 - 1])
def test_iterations_repeat_the_filter(device, iterations):
    want = images = images_of("uint8", [(12, 14, 2)])
    for _ in range(min(iterations, 14)):
        want = [extreme("erode", want[0], (2, 3))]
    got = compute(device, lambda x: fn.experimental.erode(x, mask_size=[2, 3], iterations=iterations), images)
    assert_same(got, want)


def test_a_mask_for_each_frame(device):
    videos = images_of("uint8", [(2, 6, 7, 3), (3, 8, 4, 1)])
    sizes = [np.int32([(1, 4), (3, 2), (5, 5)][: len(video)]) for video in videos]
    got = compute(
        device, lambda x, s: fn.experimental.dilate(x, mask_size=fn.per_frame(s)), videos, sizes, layout="FHWC"
    )
    pairs = zip(videos, sizes, strict=True)
    assert_same(got, [np.stack([extreme("dilate", *one) for one in zip(*pair, strict=True)]) for pair in pairs])
