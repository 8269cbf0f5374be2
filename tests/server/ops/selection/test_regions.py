"""ssd_random_crop, bbox_rotate and segmentation.select_masks"""

import itertools

import numpy as np
import pytest

import feedline
from feedline import fn
from feedline.errors import FeedlineError
from tests.server.ops.regions import random_boxes
from tests.support import assert_same, compute

BOXES = np.float32([[0.1, 0.2, 0.7, 0.8], [0.4, 0.3, 0.95, 0.9]])
POLYGONS = np.int32([[5, 0, 3], [-1, 3, 7], [2, 7, 10], [5, 10, 13]])
VERTICES = np.arange(26.0).reshape(13, 2)


def run(package, graph, *inputs):
    with package.Pipeline(len(inputs[0]), 1, None, seed=1) as pipeline:
        nodes = [package.fn.external_source(itertools.repeat(samples)) for samples in inputs]
        pipeline.set_outputs(*graph(package.fn, *nodes))
    return [[np.array(output.at(row)) for row in range(len(output))] for output in pipeline.run()]


def places(height, width):
    """An image whose pixels hold their x and y."""
    return np.stack(np.mgrid[:height, :width][::-1], axis=-1).astype(np.uint8)


def numbered(boxes):
    return [np.arange(len(sample), dtype=np.int32) for sample in boxes]


def test_ssd_random_crop_cuts_pixels_and_boxes_to_one_window(device):
    boxes = random_boxes([0, 1, 2, 5] * 6)
    images = [places(120 + row, 200 - row) for row in range(len(boxes))]
    results = compute(device, lambda *x: tuple(fn.ssd_random_crop(*x, num_attempts=3)), images, boxes, numbered(boxes))
    for image, old, crop, new, labels in zip(images, boxes, *results, strict=True):
        (left, top), (height, width, _) = crop[0, 0].astype(int), crop.shape
        assert np.array_equal(crop, image[top : top + height, left : left + width])
        moved = (old.reshape(-1, 2, 2) * image.shape[1::-1] - [left, top]) / [width, height]
        np.testing.assert_allclose(new, moved[labels].clip(0, 1).reshape(-1, 4), atol=0.03)
        off_centre = np.abs(moved.mean(axis=1) - 0.5).max(axis=1)
        assert set(np.flatnonzero(off_centre < 0.47)) <= set(labels) <= set(np.flatnonzero(off_centre < 0.53))
        assert len(new) if len(old) else crop.shape == image.shape
    assert sum(crop.shape != image.shape for crop, image in zip(results[0], images, strict=True)) > 5


@pytest.mark.dali
@pytest.mark.parametrize("attempts", [1, 20])
def test_ssd_random_crop_has_the_distribution_of_dali(attempts):
    def means(package):
        inputs = ([sample] * 3000 for sample in (places(40, 40), BOXES, np.int32([0, 1])))
        crops, _, labels = run(package, lambda fn, *x: fn.ssd_random_crop(*x, num_attempts=attempts), *inputs)
        windows = np.array([[*crop.shape[:2], *crop[0, 0]] for crop in crops]) / 40
        return [*windows.mean(axis=0), (windows[:, :2] == 1).all(axis=1).mean(), np.mean(list(map(len, labels))) / 2]

    # Four standard errors of the share of whole images, and of the others.
    differences = np.abs(np.subtract(means(feedline), means(pytest.importorskip("nvidia.dali"))))
    assert (differences < [0.02, 0.02, 0.02, 0.02, 0.05, 0.02]).all()


@pytest.mark.parametrize("options", [{}, {"keep_size": True}, {"size": [70, 90]}])
def test_a_rotated_box_bounds_its_rotated_pixels(options):
    image, angles = np.zeros((60, 80, 1), np.uint8), [np.float32(angle) for angle in (0, 20, 90, -130)]
    image[20:35, 30:60] = 255

    def graph(angle):
        box = np.float32([[30, 20, 60, 35]])
        moved = fn.bbox_rotate(box, angle=angle, input_shape=[60, 80], bbox_normalized=False, **options)
        return moved, fn.rotate(image, angle=angle, fill_value=0, **options)

    for box, turned in zip(*compute("cpu", graph, angles), strict=True):
        ys, xs, _ = np.nonzero(turned > 100)
        np.testing.assert_allclose(box[0], [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], atol=1.1)


def test_a_box_of_everything_has_the_size_of_the_rotated_image():
    def graph(angle):
        options = {"angle": angle, "input_shape": [31, 50], "bbox_normalized": False, "remove_threshold": 0}
        return fn.bbox_rotate(np.float32([[-99, -99, 199, 199]]), **options), fn.rotate(places(31, 50), angle=angle)

    boxes, images = compute("cpu", graph, list(np.arange(-360, 361, 7.5, dtype=np.float32)))
    assert [box.tolist() for box in boxes] == [[[0, 0, *image.shape[1::-1]]] for image in images]


@pytest.mark.dali
@pytest.mark.parametrize("mode", ["expand", "halfway", "fixed"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"keep_size": True, "remove_threshold": 0.8, "bbox_layout": "xyWH"},
        {"size": [50.7, 90], "bbox_normalized": False, "shape_layout": "WHC"},
    ],
)
def test_bbox_rotate_agrees_with_dali(mode, options):
    random = np.random.default_rng(0)
    boxes = [sample * (1 if options.get("bbox_normalized", True) else 80) for sample in random_boxes([0, 1, 9, 30] * 3)]
    angles = list(np.float32([0, 90, 180, *random.uniform(-360, 360, 9)]))

    def graph(fn, boxes, labels, angle, shape):
        return fn.bbox_rotate(boxes, labels, angle=angle, input_shape=shape, mode=mode, **options)

    inputs = boxes, numbered(boxes), list(map(np.array, angles)), list(random.integers(60, 200, (12, 3)))
    ours, theirs = (run(package, graph, *inputs) for package in (feedline, pytest.importorskip("nvidia.dali")))
    assert_same(ours[1], theirs[1])
    assert_same(ours[0], theirs[0], atol=1e-4)


def test_select_masks_keeps_every_polygon_of_a_mask():
    def graph(ids):
        return tuple(fn.segmentation.select_masks(ids, POLYGONS, VERTICES))

    polygons, vertices = compute("cpu", graph, [np.int32(ids) for ids in ([2, -1], [], [5])])
    assert [sample.tolist() for sample in polygons] == [[[2, 0, 3], [-1, 3, 7]], [], [[5, 0, 3], [5, 3, 6]]]
    assert_same(vertices, [np.float32(VERTICES[rows]) for rows in ([7, 8, 9, 3, 4, 5, 6], [], [0, 1, 2, 10, 11, 12])])


@pytest.mark.dali
@pytest.mark.parametrize("reindex", [False, True])
def test_select_masks_agrees_with_dali_on_masks_of_one_polygon(reindex):
    def graph(fn, *inputs):
        return fn.segmentation.select_masks(*inputs, reindex_masks=reindex)

    inputs = [np.int32(ids) for ids in ([2, -1, 5], [], [5])], [POLYGONS[1:]] * 3, [VERTICES + row for row in range(3)]
    for ours, theirs in zip(
        *(run(p, graph, *inputs) for p in (feedline, pytest.importorskip("nvidia.dali"))), strict=True
    ):
        assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (lambda: fn.segmentation.select_masks([2, 5, 2], POLYGONS, VERTICES), "the mask 2 twice"),
        (lambda: fn.segmentation.select_masks([3], POLYGONS, VERTICES), "the mask 3, but no polygon"),
        (lambda: fn.segmentation.select_masks([5], POLYGONS, VERTICES[:12]), "outside the vertices"),
        (lambda: fn.segmentation.select_masks([5], POLYGONS[:, :2], VERTICES), r"need \[N, 3\]"),
        (lambda: fn.ssd_random_crop(places(4, 4), BOXES, [1]), "2 boxes, but 1 labels"),
        (lambda: fn.ssd_random_crop([1, 2], BOXES, [1, 2]), "Decode files first"),
        (lambda: fn.bbox_rotate(BOXES, [1], angle=1, input_shape=[4, 4]), "2 boxes, but 1 labels"),
        (lambda: fn.bbox_rotate(BOXES, [1, 2], angle=1, input_shape=[4]), "too few for 'HW'"),
        (lambda: fn.bbox_rotate(BOXES, [1, 2], angle=1, input_shape=[0, 4]), "no image's shape"),
        (lambda: fn.bbox_rotate(BOXES, [1, 2], angle=1, input_shape=[4, 4], size=[2, 2], keep_size=True), "exclude"),
    ],
)
def test_refusals(graph, message):
    with pytest.raises(FeedlineError, match=message):
        run(feedline, lambda fn, _: graph(), [np.int32(0)])
