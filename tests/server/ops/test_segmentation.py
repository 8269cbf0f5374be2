import collections
import itertools

import numpy as np
import pytest
from scipy import ndimage

import feedline
from feedline import fn
from tests.server.ops.random.drawing import draw
from tests.server.ops.regions import MASK
from tests.support import assert_same, compute, noise

CUP, BAR, DOT, SQUARE, FIVE = (0, 0, 2, 3, 1), (3, 0, 4, 2, 1), (4, 2, 5, 3, 1), (1, 3, 3, 5, 2), (4, 5, 5, 6, 5)
WHOLE = (0, 0, 5, 6, 0)


def shares(rows):
    return {row: count / len(rows) for row, count in collections.Counter(map(tuple, rows.tolist())).items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({}, {CUP: 1 / 9, BAR: 1 / 9, DOT: 1 / 9, SQUARE: 1 / 3, FIVE: 1 / 3}),
        ({"foreground_prob": 0.4, "classes": [2, 3]}, {SQUARE: 0.4, WHOLE: 0.6}),
        ({"classes": [5, 1, 2, 9], "class_weights": [3, 0, 1, 50]}, {FIVE: 0.75, SQUARE: 0.25}),
        ({"class_weights": [1, 4], "k_largest": 2}, {CUP: 0.1, BAR: 0.1, SQUARE: 0.8}),
        ({"class_weights": [0, 1, 1], "background": 2, "k_largest": 1}, {CUP: 1}),
        ({"threshold": [1, 2]}, {CUP: 0.25, BAR: 0.25, SQUARE: 0.5}),
        ({"threshold": [9, 1]}, {WHOLE: 1}),
        ({"classes": [0], "threshold": [2, 2], "foreground_prob": 0.5}, {(0, 3, 5, 6, 0): 0.5, (0, 0, 5, 6, -1): 0.5}),
    ],
)
def test_which_object_is_drawn(options, want):
    mask = MASK.copy()
    if options.get("classes") == [0]:
        mask[2, :3] = mask[3, 2] = 7  # which leaves one large object of class 0
    outputs = draw(*fn.segmentation.random_object_bbox(mask, format="box", output_class=True, **options))
    assert shares(np.column_stack(outputs)) == pytest.approx(want, abs=0.012)


@pytest.mark.slow
def test_objects_of_all_classes_alike_and_the_formats():
    def boxes(**options):
        return fn.segmentation.random_object_bbox(MASK, ignore_class=True, k_largest=3, seed=1, **options)

    box, anchor, shape, start, end = draw(boxes(format="box"), *boxes(), *boxes(format="start_end"))
    assert shares(box) == pytest.approx({item[:4]: 1 / 3 for item in (CUP, SQUARE, BAR)}, abs=0.012)
    assert_same([np.hstack([anchor, anchor + shape]), np.hstack([start, end])], [box, box])


@pytest.mark.slow
@pytest.mark.parametrize(
    "shapes",
    [[(40,), (1,), (0,)], [(6, 7, 1), (3, 4, 5), (4, 1, 6), (3, 0, 2), (1, 1, 1)], [(2, 3, 3, 4), (1, 9, 1, 1)]],
)
def test_objects_are_those_that_scipy_finds(shapes):
    masks = [(sample.astype(np.int16) // 52 - 1).clip(-1, 1) for sample in noise(shapes)]

    def graph(mask):
        return tuple(fn.segmentation.random_object_bbox(mask, format="start_end", output_class=True))

    rows = np.column_stack([np.array(output) for output in compute("cpu", graph, masks * 600)])
    for place, mask in enumerate(masks):
        found = [(label, ndimage.find_objects(ndimage.label(mask == label)[0])) for label in set(mask.flat) - {0}]
        want = {(*(s.start for s in box), *(s.stop for s in box), label) for label, boxes in found for box in boxes}
        assert set(shares(rows[place :: len(masks)])) == (want or {(*[0] * mask.ndim, *mask.shape, 0)})


@pytest.mark.slow
def test_large_masks_on_several_threads_with_classes_for_each_sample(device):
    masks = [np.zeros((1, 200 + row, 200, 200), np.uint8) for row in range(3)]
    for row, mask in enumerate(masks):
        mask[0, 10:20, 30:45, 60:200], mask[0, 150, 151, row] = 1, 2
    classes = [np.int32([1]), np.int32([3, 2]), np.int32([])]

    def graph(mask, classes):
        box = fn.segmentation.random_object_bbox(mask, classes=classes, format="box")
        return box, fn.segmentation.random_mask_pixel(mask, foreground=1, value=2)

    boxes, pixels = (np.array(output).tolist() for output in compute(device, graph, masks, classes))
    assert boxes == [[0, 10, 30, 60, 1, 20, 45, 200], [0, 150, 151, 1, 1, 151, 152, 2], [0, 0, 0, 0, 1, 202, 200, 200]]
    assert pixels == [[0, 150, 151, row] for row in range(3)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "chosen"),
    [
        ({}, MASK >= 0),
        ({"foreground": 1}, MASK > 0),
        ({"foreground": 1, "threshold": 1.0}, MASK > 1),
        ({"foreground": 1, "value": 0}, MASK == 0),
        ({"foreground": 1, "value": 4}, MASK >= 0),
    ],
)
def test_random_mask_pixel(options, chosen):
    (pixels,) = draw(fn.segmentation.random_mask_pixel(MASK, **options))
    assert pixels.dtype == np.int64
    assert shares(pixels) == pytest.approx({tuple(at): 1 / chosen.sum() for at in np.argwhere(chosen)}, abs=0.012)


@pytest.mark.slow
def test_foreground_pixels_that_lie_far_apart():
    mask, places = np.zeros(13_000, bool), [0, 4095, 4096, 12_288, 12_999]
    mask[places] = True
    (pixels,) = draw(fn.segmentation.random_mask_pixel(mask, foreground=1), batch_size=2000)
    assert shares(pixels) == pytest.approx({(place,): 0.2 for place in places}, abs=0.035)


def test_roi_random_crop():
    region = {"crop_shape": [4, 2, 3], "roi_start": [1, 2, 5]}
    free, *bound = draw(
        fn.roi_random_crop(roi_end=[2, 6, 8], **region),
        fn.roi_random_crop(roi_shape=[1, 4, 3], in_shape=[4, 6, 9], **region),
        fn.roi_random_crop(np.zeros((4, 6, 9)), roi_end=[2, 6, 8], **region),
    )
    assert free.dtype == np.int64
    assert shares(free) == pytest.approx(
        dict.fromkeys(itertools.product([-2, -1, 0, 1], [2, 3, 4], [5]), 1 / 12), abs=0.01
    )
    for anchors in bound:
        assert shares(anchors) == pytest.approx({(0, y, 5): 1 / 3 for y in (2, 3, 4)}, abs=0.012)


@pytest.mark.slow
def test_random_crop_generator_draws_the_windows_of_random_resized_crop():
    def graph(images):
        options = {"seed": 4, "random_area": [0.2, 0.5]}
        anchor, shape = fn.random_crop_generator(images.shape(), **options)
        cut = fn.slice(images, start=anchor, shape=shape, axes=[0, 1])
        nearest = {"size": [9, 9], "interp_type": feedline.types.INTERP_NN}
        return fn.resize(cut, **nearest), fn.random_resized_crop(images, **nearest, **options), shape

    got, want, shapes = compute("cpu", graph, noise([(50, 70, 3), (90, 40, 3)]), layout="HWC")
    assert_same(got, want)
    assert shapes[0].dtype == np.int32 and 0.19 < shapes[0].prod() / 3500 < 0.51


@pytest.mark.slow
def test_draws_are_frozen():
    box = fn.segmentation.random_object_bbox(MASK, format="box", foreground_prob=0.8)
    pixel = fn.segmentation.random_mask_pixel(MASK, foreground=1)
    anchor = fn.roi_random_crop(crop_shape=[50], roi_start=[60], roi_shape=[1])
    assert np.hstack(draw(box, pixel, anchor, batch_size=2, runs=2)).tolist() == [
        [0, 0, 5, 6, 1, 1, 49],
        [4, 5, 5, 6, 0, 0, 19],
        [4, 5, 5, 6, 1, 1, 26],
        [0, 0, 5, 6, 2, 4, 22],
    ]


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (lambda x: fn.segmentation.random_object_bbox(x * 1.0)[0], "the mask is float32"),
        (lambda x: fn.segmentation.random_object_bbox(x, classes=[1], class_weights=[1, 2])[0], "2 values for 1"),
        (lambda x: fn.segmentation.random_object_bbox(x, classes=[1], background=1)[0], "holds the background"),
        (lambda x: fn.segmentation.random_object_bbox(x, classes=[1], ignore_class=True)[0], "exclude each other"),
        (lambda x: fn.segmentation.random_object_bbox(x, threshold=[1, 1, 1])[0], "3 values"),
        (lambda x: fn.segmentation.random_mask_pixel(x, value=1, threshold=2), "exclude each other"),
        (lambda x: fn.segmentation.random_mask_pixel(np.zeros((0, 2))), "no pixel"),
        (lambda x: fn.roi_random_crop(x, crop_shape=[6, 2], roi_start=[0, 0], roi_end=[1, 1]), "does not fit"),
        (lambda x: fn.roi_random_crop(x, crop_shape=[2, 2], roi_start=[0, 0], roi_end=[1, 7]), "leaves the shape"),
        (lambda x: fn.roi_random_crop(crop_shape=[2], roi_start=[3], roi_end=[1]), "ends before it starts"),
        (lambda x: fn.roi_random_crop(crop_shape=[2], roi_start=[3]), "has no end"),
        (lambda x: fn.random_crop_generator(x)[0], r"Pass images.shape\(\)"),
        (lambda x: fn.random_crop_generator([-1, 4])[0], "must be from 0"),
    ],
)
def test_refusals(graph, message):
    with pytest.raises(feedline.FeedlineError, match=message):
        compute("cpu", graph, [MASK])
