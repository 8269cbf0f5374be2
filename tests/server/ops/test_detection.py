import itertools

import numpy as np
import pytest

import feedline
from feedline import fn
from tests.server.ops.regions import SSD, TWO, labels_for, random_boxes, ssd_anchors
from tests.support import assert_same, compute


def sized(boxes):
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def shared_and_own(boxes, others):
    """The volumes of each pair's intersection, of the boxes and of the others."""
    (start, end), (low, high) = np.split(boxes[:, None], 2, axis=2), np.split(others[None], 2, axis=2)
    shared = (np.minimum(end, high) - np.maximum(start, low)).clip(0).prod(axis=2)
    return shared, (end - start).prod(axis=2), (high - low).prod(axis=2)


def iou(boxes, others):
    shared, own, other = shared_and_own(boxes, others)
    return shared / (own + other - shared)


@pytest.mark.parametrize("ltrb", [False, True])
def test_flipped_and_pasted_boxes(ltrb):
    boxes, spell = random_boxes([3, 0, 1, 2]), (lambda box: box) if ltrb else sized
    flags = [np.int32(flag) for flag in (1, 1, 0, 7)]

    def graph(boxes, flag, vertical, ratio):
        return (
            fn.bb_flip(boxes, ltrb=ltrb, horizontal=flag, vertical=vertical),
            fn.bbox_paste(boxes, ltrb=ltrb, ratio=ratio, paste_x=0.25, paste_y=1),
        )

    others = [np.int32(1 - flag) for flag in flags], [np.float32(flag + 1) for flag in flags]
    flipped, pasted = compute("cpu", graph, [spell(sample) for sample in boxes], flags, *others)
    for sample, flag, *got in zip(boxes, flags, flipped, pasted, strict=True):
        mirrored = np.where([flag != 0, flag != 1] * 2, 1 - sample[:, [2, 3, 0, 1]], sample)
        moved = (sample + np.float32([0.25, 1, 0.25, 1]) * int(flag)) / int(flag + 1)
        assert_same(got, [spell(mirrored), spell(moved)], atol=1e-6)


def test_coord_flip_of_constant_points():
    points = np.float32([[1, 2, 3], [4, 5, 6]])

    def graph(flag):
        return fn.coord_flip(points, layout="zxy", flip_z=flag, center_z=10, center_x=0), fn.coord_flip(points[:, :2])

    mixed, plain = compute("cpu", graph, [np.int32(0), np.int32(1)])
    assert [sample.tolist() for sample in mixed] == [[[1, -2, 3], [4, -5, 6]], [[19, -2, 3], [16, -5, 6]]]
    assert plain[1].tolist() == [[0, 2], [-3, 5]]


def encoded(boxes, labels, anchors, criteria):
    def centred(boxes):
        return np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])

    if not len(boxes):
        return centred(anchors), np.zeros(len(anchors), np.int32), centred(anchors)
    overlaps = iou(boxes, anchors)
    overlaps[np.arange(len(boxes)), -1 - overlaps[:, ::-1].argmax(axis=1)] = 2
    owners, matched = -1 - overlaps[::-1].argmax(axis=0), overlaps.max(axis=0) > criteria
    return (
        np.where(matched[:, None], centred(boxes)[owners], centred(anchors)),
        labels[owners] * matched,
        centred(anchors),
    )


@pytest.mark.slow
def test_box_encoder_with_the_anchors_of_ssd():
    # Enough samples for several threads, and boxes that tie or overlap nothing.
    boxes = [*random_boxes([0, 1, 30] + [2] * 130), TWO[[0, 0, 1]], TWO + 5]
    anchors, labels, means, stds = ssd_anchors(), labels_for(boxes), [0.1, 0, 0.2, 0], [0.1, 0.1, 0.2, 0.3]
    assert len(anchors) == 8732

    def graph(*inputs):
        options = {"anchors": anchors.ravel().tolist(), "criteria": 0.4}
        offsets, _ = fn.box_encoder(*inputs, **options, offset=True, means=means, stds=stds, scale=300)
        return *fn.box_encoder(*inputs, **options), offsets

    for sample, own, coded, classes, offsets in zip(boxes, labels, *compute("cpu", graph, boxes, labels), strict=True):
        want, want_classes, plain = encoded(sample, own, anchors, np.float32(0.4))
        assert_same([coded, classes], [want, want_classes])
        shifts = np.hstack([(want[:, :2] - plain[:, :2]) / plain[:, 2:], np.log(want[:, 2:] / plain[:, 2:])])
        np.testing.assert_allclose(offsets, (shifts - means) / stds * (classes > 0)[:, None], atol=2e-4, rtol=1e-5)


def crops(boxes, **options):
    def graph(boxes):
        return tuple(fn.random_bbox_crop(boxes, output_bbox_indices=True, **options))

    anchors, shapes, kept, indices = compute("cpu", graph, boxes)
    return np.array(anchors), np.array(shapes), kept, indices


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ndim", "kind", "every", "share"),
    list(itertools.product([2, 3], ["iou", "overlap"], [False, True], [None, 0, 0.6])),
)
def test_windows_suit_their_boxes(ndim, kind, every, share):
    boxes = [0.25 + np.repeat(np.float32([0, 0.3]), ndim) + box / 5 for box in random_boxes([1, 2, 5] * 20, ndim)]
    boxes = [sample if every else np.vstack([sample, random_boxes([4], ndim)[0]]) for sample in boxes]
    rules = {"threshold_type": kind, "all_boxes_above_threshold": every, "bbox_prune_threshold": share}
    results = crops(boxes, **SSD | {"thresholds": [0.15], "allow_no_crop": False}, **rules)
    for sample, anchor, shape, kept, indices in zip(boxes, *results, strict=True):
        assert (anchor >= 0).all() and (anchor + shape <= 1 + 1e-6).all() and shape.min() >= 0.3
        assert shape.max() / shape.min() <= 2.00001
        window = np.hstack([anchor, anchor + shape])[None]
        shared, own, _ = shared_and_own(sample, window)
        overlaps = iou(sample, window) if kind == "iou" else shared / own
        assert (overlaps.min() if every else overlaps.max()) >= 0.15 - 1e-6
        centres = (sample[:, :ndim] + sample[:, ndim:]) / 2
        stay = ((centres >= anchor) & (centres < anchor + shape)).all(axis=1)
        stay = stay if share is None else ((shared > 0) & (shared / own >= share))[:, 0]
        assert indices.tolist() == np.flatnonzero(stay).tolist() != []
        assert_same([kept], [((sample[stay] - np.tile(anchor, 2)) / np.tile(shape, 2)).clip(0, 1)], atol=1e-6)


@pytest.mark.slow
def test_labels_and_layouts_follow_the_boxes():
    boxes = random_boxes([4, 0, 7] * 10)
    labels = [np.int64([[place, -place] for place in range(len(sample))]).reshape(-1, 2) for sample in boxes]
    *_, plain, indices = crops(boxes, seed=3, **SSD)

    def graph(shuffled, labels, sizes):
        _, _, kept, kept_labels = fn.random_bbox_crop(shuffled, labels, bbox_layout="yHxW", seed=3, **SSD)
        return kept, kept_labels, fn.random_bbox_crop(sizes, ltrb=False, seed=3, **SSD)[2]

    order = [1, 3, 0, 2]
    got = compute("cpu", graph, [sized(sample)[:, order] for sample in boxes], labels, list(map(sized, boxes)))
    assert_same(got[0], [sized(sample)[:, order] for sample in plain], atol=1e-6)
    assert_same(got[1], [own[chosen] for own, chosen in zip(labels, indices, strict=True)])
    assert_same(got[2], list(map(sized, plain)), atol=1e-6)
    assert sum(map(len, plain)) < sum(map(len, boxes))


@pytest.mark.slow
def test_windows_in_pixels():
    whole = [np.float32([[0, 0, 1, 1]])] * 300
    anchors, shapes, kept, _ = crops(whole, crop_shape=[8, 6], input_shape=[10, 4], shape_layout="HW")
    assert (shapes == [6, 8]).all() and set(map(tuple, anchors)) == set(itertools.product([-2, -1, 0], [0, 1, 2]))
    assert_same(kept, [np.float32([[-x / 6, 0, (4 - x) / 6, 1]]) for x, _ in anchors], atol=1e-6)
    _, shapes, _, _ = crops(whole, scaling=[0.1, 0.4], aspect_ratio=[2, 2], input_shape=[100, 200], allow_no_crop=False)
    np.testing.assert_allclose(shapes[:, 0] * 100 / (shapes[:, 1] * 200), 2, rtol=1e-6)


@pytest.mark.slow
def test_a_search_that_cannot_succeed_ends():
    hopeless = {"scaling": [0.4, 0.4], "allow_no_crop": False}
    anchors, _, _, _ = crops([TWO[:1]] * 4, thresholds=[1], **hopeless)
    np.testing.assert_allclose(anchors, [[0.2, 0.3]] * 4, atol=0.02)  # the best of many
    anchors, shapes, kept, _ = crops([TWO], aspect_ratio=[2, 3], **hopeless)
    assert_same([anchors[0], shapes[0], kept[0]], [np.float32([0, 0]), np.float32([1, 1]), TWO])


@pytest.mark.slow
def test_windows_are_frozen():
    anchors, shapes, _, _ = crops([TWO] * 3, seed=5, num_attempts=3, **SSD | {"allow_no_crop": False})
    assert np.hstack([anchors, shapes]).ravel().tolist() == pytest.approx(
        [0.21576, 0.00364, 0.50567, 0.95326, 0.13977, 0.00375, 0.65373, 0.44156, 0.02184, 0.02225, 0.81428, 0.9611],
        abs=1e-5,
    )


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (lambda x: fn.bb_flip(TWO[:, :3]), "four numbers for each box"),
        (lambda x: fn.bb_flip(np.int32(TWO)), "must be float32"),
        (lambda x: fn.bbox_paste(x, ratio=0.5), "1 or more"),
        (lambda x: fn.coord_flip(x), r"need \[N, 1\], \[N, 2\] or \[N, 3\]"),
        (lambda x: fn.coord_flip(TWO[:, :2], layout="xz"), "in any order"),
        (lambda x: fn.box_encoder(x, [1, 2], anchors=[0, 0, 1])[0], "3 values"),
        (lambda x: fn.box_encoder(x, [1], anchors=[0, 0, 1, 1])[0], "2 boxes, but 1 labels"),
        (lambda x: fn.box_encoder(TWO * np.inf, [1, 2], anchors=[0, 0, 1, 1])[0], "not finite"),
        (lambda x: fn.random_bbox_crop(TWO * 300)[0], r"\[60, 90, 180, 210\] must lie between 0 and 1"),
        (lambda x: fn.random_bbox_crop(x, [1, 2, 3])[0], "2 boxes, but 3 labels"),
        (lambda x: fn.random_bbox_crop(x, crop_shape=[2, 2])[0], "needs 'input_shape'"),
        (lambda x: fn.random_bbox_crop(x, input_shape=[2, 2, 3])[0], "3 values"),
        (lambda x: fn.random_bbox_crop(x, scaling=[0.5, 0.3])[0], "a lower end"),
        (lambda x: fn.random_bbox_crop(x, bbox_layout="xyXH")[0], "'bbox_layout' must be"),
        (lambda x: fn.random_bbox_crop(x, bbox_layout="xyzXYZ")[0], r"need \[N, 6\]"),
    ],
)
def test_refusals(graph, message):
    with pytest.raises(feedline.FeedlineError, match=message):
        compute("cpu", graph, [TWO])
