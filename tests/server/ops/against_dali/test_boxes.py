"""Detection, pasting and segmentation beside DALI on the CPU. Random operators are compared by their distributions."""

import importlib

import numpy as np
import pytest
from scipy import stats

import feedline
from tests.server.ops.regions import MASK, SSD, TWO, labels_for, random_boxes, random_regions, ssd_anchors
from tests.support import assert_same, noise

pytestmark = pytest.mark.dali


def from_both(graph, *inputs):
    """For Feedline and for DALI, each output's samples."""

    def run(package):
        def source(samples):
            return package.fn.external_source(lambda: samples)

        @package.pipeline_def(batch_size=len(inputs[0]), num_threads=1, device_id=None, seed=1, prefetch_queue_depth=1)
        def pipeline():
            results = graph(package.fn, *map(source, inputs))
            return tuple(results) if isinstance(results, list) else results

        return [[np.array(output.at(row)) for row in range(len(output))] for output in pipeline().run()]

    return run(feedline), run(importlib.import_module("nvidia.dali"))


def assert_agree(graph, *inputs, **tolerances):
    for got, want in zip(*from_both(graph, *inputs), strict=True):
        assert_same(got, want, **tolerances)


@pytest.mark.parametrize("ltrb", [False, True])
def test_moves(ltrb):
    def graph(fn, boxes, points):
        return [
            fn.bb_flip(boxes, ltrb=ltrb),
            fn.bb_flip(boxes, ltrb=ltrb, horizontal=0, vertical=1),
            fn.bbox_paste(boxes, ltrb=ltrb, ratio=2.7, paste_x=0.1),
            fn.coord_flip(points, layout="zyx", flip_z=1, center_x=3),
        ]

    boxes = [sample / 2 for sample in random_boxes([3, 0, 9])]
    assert_agree(graph, boxes, [sample[:, :3].copy() for sample in boxes], atol=1e-6)


@pytest.mark.parametrize("offset", [False, True])
def test_box_encoder(offset):
    boxes = [*random_boxes([0, 1, 40, 7, 7, 7]), TWO[[0, 0, 1]], TWO + 5]
    options = {"offset": offset, "scale": 300, "means": [0, 0.1, 0.2, 0.3], "stds": [0.1, 0.1, 0.2, 0.2]}

    def graph(fn, *inputs):
        return fn.box_encoder(*inputs, anchors=ssd_anchors().ravel().tolist(), **options)

    assert_agree(graph, boxes, labels_for(boxes), atol=1e-5, rtol=1e-5)


def test_paste_and_multi_paste():
    images = noise([(10, 30, 3), (33, 17, 3), (50, 20, 3)])
    arguments, _ = random_regions(images, [5, 1, 3], (40, 25))
    fractions = [np.float32([[0.3, 0.1], [0.5, 0.35]])] * 3

    def graph(fn, images, fractions, *parts):
        relative = dict.fromkeys(["in_anchors_rel", "shapes_rel", "out_anchors_rel"], fractions)
        return [
            fn.paste(images, ratio=1.3, paste_x=0.7, paste_y=0.1, min_canvas_size=20.5, fill_value=[-1, 2, 300]),
            fn.multi_paste(images, output_size=[40, 25], **dict(zip(arguments, parts, strict=True))),
            fn.multi_paste(images, in_ids=[2, 0], output_size=[70, 60], **relative),
        ]

    assert_agree(graph, images, fractions, *arguments.values())


@pytest.mark.parametrize("angle", [0, 0.3, -2])
def test_grid_mask(angle):
    def graph(fn, images):
        return fn.grid_mask(images, tile=23, ratio=0.4, angle=angle, shift_x=3.5, shift_y=-7.25)

    [[got]], [[want]] = from_both(graph, [np.ones((200, 300, 1), np.uint8)])
    assert (got != want).mean() < 1e-4  # DALI's sums in single precision move a pixel on an edge


def assert_alike(graph, sample):
    """Each output's length and first numbers have one distribution."""
    for got, want in zip(*from_both(graph, [sample] * 4000), strict=True):
        assert (got[0].dtype, got[0].ndim) == (want[0].dtype, want[0].ndim)
        ours, theirs = (np.array([[item.size, *np.resize(item, 6)] for item in side]).round(4) for side in (got, want))
        assert stats.ks_2samp(ours, theirs, method="asymp").statistic.max() < 0.05  # a chance of 1e-4


@pytest.mark.parametrize(
    ("boxes", "options"),
    [
        (TWO, SSD),
        (TWO, SSD | {"num_attempts": 50}),
        (TWO, {"scaling": [0.1, 0.3], "num_attempts": 20}),
        (TWO[:0], SSD),
        (TWO, SSD | {"all_boxes_above_threshold": False, "threshold_type": "overlap", "bbox_prune_threshold": 0.4}),
        (TWO, SSD | {"thresholds": [0.9], "allow_no_crop": False, "total_num_attempts": 30, "quiet": True}),
        (TWO, SSD | {"input_shape": [300, 120]}),
        # A power of two: DALI's rounding makes it reject some windows of any other fixed ratio.
        (TWO, {"scaling": [0.2, 0.9], "aspect_ratio": [2, 2], "input_shape": [30, 50], "shape_layout": "HW"}),
        (TWO, {"crop_shape": [40, 70], "input_shape": [100, 50], "thresholds": [0.1]}),
        (random_boxes([3], 3)[0], SSD),
        (random_boxes([3], 3)[0], {"scaling": [0.3, 1], "aspect_ratio": [1, 1, 0.5, 2, 0.8, 3]}),
    ],
)
def test_random_bbox_crop(boxes, options):
    assert_alike(lambda fn, boxes: fn.random_bbox_crop(boxes, output_bbox_indices=True, **options), boxes)


@pytest.mark.parametrize(
    "options",
    [
        {"ignore_class": True, "format": "box"},
        {"class_weights": [1, 3], "foreground_prob": 0.6, "output_class": True, "k_largest": 2},
        {"classes": [0, 2], "foreground_prob": 0.6, "output_class": True, "format": "start_end"},
        {"background": 1, "threshold": [2, 1], "output_class": True},
    ],
)
def test_random_object_bbox(options):
    assert_alike(lambda fn, mask: fn.segmentation.random_object_bbox(mask, **options), MASK)


def test_other_draws():
    def graph(fn, mask):
        return [
            fn.segmentation.random_mask_pixel(mask, foreground=1),
            fn.roi_random_crop(mask, crop_shape=[3, 2], roi_start=[1, 1], roi_end=[2, 6]),
            *fn.random_crop_generator(np.int32([300, 400, 3])),
            fn.random.beta(alpha=0.2, beta=0.2),
            fn.random.choice(mask, p=[0.1, 0.2, 0.3, 0.4, 0], shape=[2]),
        ]

    assert_alike(graph, MASK)
