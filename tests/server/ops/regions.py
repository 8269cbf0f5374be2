"""Boxes, anchors, masks and regions to paste."""

import math

import numpy as np

# Class 1 has three objects, two of which meet only at a corner. Class 2 touches class 1.
MASK = np.uint8(
    [
        [1, 0, 1, 0, 0, 0],
        [1, 1, 1, 2, 2, 0],
        [0, 0, 0, 2, 2, 0],
        [1, 1, 0, 0, 0, 0],
        [0, 0, 1, 0, 0, 5],
    ]
)

SSD = {"thresholds": [0, 0.1, 0.3, 0.5, 0.7, 0.9], "scaling": [0.3, 1.0], "aspect_ratio": [0.5, 2.0]}
TWO = np.float32([[0.2, 0.3, 0.6, 0.7], [0.45, 0.1, 0.9, 0.5]])


def random_boxes(counts, ndim=2, seed=0):
    """Starts, then ends."""
    random = np.random.default_rng(seed)
    return [np.sort(random.random((count, 2, ndim), np.float32), axis=1).reshape(count, 2 * ndim) for count in counts]


def labels_for(boxes):
    return [np.arange(1, len(sample) + 1, dtype=np.int32) for sample in boxes]


def ssd_anchors():
    scales = np.array([21, 45, 99, 153, 207, 261, 315]) / 300
    centred = []
    for level, (cells, ratios) in enumerate(zip([38, 19, 10, 5, 3, 1], [1, 2, 2, 2, 1, 1], strict=True)):
        side, between = scales[level], math.sqrt(scales[level] * scales[level + 1])
        roots = [math.sqrt(ratio) ** sign for ratio in (2, 3)[:ratios] for sign in (1, -1)]
        for size in [(side, side), (between, between), *((side * root, side / root) for root in roots)]:
            centred += [((x + 0.5) / cells, (y + 0.5) / cells, *size) for y, x in np.ndindex(cells, cells)]
    centres, sizes = np.hsplit(np.array(centred), 2)
    return np.hstack([centres - sizes / 2, centres + sizes / 2]).astype(np.float32)


def random_regions(images, counts, canvas, seed=0):
    """Arguments of multi_paste, and its results."""
    random = np.random.default_rng(seed)
    arguments, results = {"in_ids": [], "in_anchors": [], "shapes": [], "out_anchors": []}, []
    for count in counts:
        ids = random.integers(len(images), size=count)
        sides = np.array([images[row].shape[-3:-1] for row in ids], np.int64).reshape(count, 2)
        sizes = random.integers(np.minimum(sides, canvas) + 1)
        starts, corners = random.integers(sides - sizes + 1), random.integers(canvas - sizes + 1)
        results.append(np.zeros((*images[0].shape[:-3], *canvas, 3), images[0].dtype))
        for row, (y, x), (h, w), (top, left) in zip(ids, starts, sizes, corners, strict=True):
            results[-1][..., top : top + h, left : left + w, :] = images[row][..., y : y + h, x : x + w, :]
        for samples, sample in zip(arguments.values(), (ids, starts, sizes, corners), strict=True):
            samples.append(sample.astype(np.int32))
    return arguments, results
