"""The search of random_bbox_crop. A window is a row of starts and a row of sizes, as fractions of the image.

The order in which it uses a sample's draws is part of the checkpoint format.
"""

from typing import NamedTuple

import numpy as np

from feedline_server.data.order.rng import hashed
from feedline_server.native.primitives import inner, native

# A ratio that was just imposed must pass, whatever the rounding.
_SLACK = 1 + 1e-6
# For each axis a size and a place, then the order of the axes and the threshold.
_DRAWS_AN_ATTEMPT = 8
_PLACE, _ORDER, _THRESHOLD = 3, 6, 7


class Rules(NamedTuple):
    """No arrays, whose references would be counted in every call."""

    over_union: bool
    every_box: bool
    least_share: float  # NaN keeps boxes by their centres
    fixed_size: bool
    smallest: float
    largest: float
    attempts: int
    total: int


@native
def find_windows(
    keys: np.ndarray,
    corners: np.ndarray,
    edges: np.ndarray,
    images: np.ndarray,
    crops: np.ndarray,
    thresholds: np.ndarray,
    ratios: np.ndarray,
    rules: Rules,
    windows: np.ndarray,
    kept: np.ndarray,
) -> None:
    """Fill in each sample's window, and for each box whether that keeps it.

    `edges` bounds each sample's boxes. A threshold of NaN stands for no crop. With a < b, `ratios[a, b]` is the least
    and the greatest of extent a over extent b.
    """
    window, draws = np.empty((2, windows.shape[2])), np.empty(_DRAWS_AN_ATTEMPT)
    for row in range(len(keys)):
        boxes, own = corners[edges[row] : edges[row + 1]], kept[edges[row] : edges[row + 1]]
        chosen, image, crop = windows[row], images[row], crops[row]
        threshold, best, suits = 0.0, -1.0, False
        for attempt in range(rules.total):
            for place in range(_DRAWS_AN_ATTEMPT):
                draws[place] = (hashed(keys[row], attempt * _DRAWS_AN_ATTEMPT + place) >> np.uint64(11)) * 2.0**-53
            if attempt % rules.attempts == 0:
                if suits:
                    break
                threshold = thresholds[int(draws[_THRESHOLD] * len(thresholds))]
                if np.isnan(threshold):
                    best = -1.0
                    break
            if not _draw_window(draws, image, crop, ratios, rules, window):
                continue
            overlap, keeps_any = _judge(window, boxes, rules, own)
            # As in DALI, a threshold's last window that reaches it decides, which sets how often the image stays whole.
            if overlap >= threshold or overlap > best:
                best, suits = overlap, overlap >= threshold and keeps_any
                for axis in range(len(image)):
                    chosen[0, axis], chosen[1, axis] = window[0, axis], window[1, axis]
        if best >= 0:
            _judge(chosen, boxes, rules, own)
            continue
        for axis in range(len(image)):
            chosen[0, axis], chosen[1, axis] = 0.0, 1.0
        for box in range(len(own)):
            own[box] = True


@inner
def _draw_window(
    draws: np.ndarray, image: np.ndarray, crop: np.ndarray, ratios: np.ndarray, rules: Rules, window: np.ndarray
) -> bool:
    """Whether its ratios are allowed."""
    ndim, sizes = len(image), window[1]
    if rules.fixed_size:
        for axis in range(ndim):
            room = image[axis] - crop[axis]
            start = min(room, 0.0) + np.floor(draws[_PLACE + axis] * (abs(room) + 1))
            window[0, axis], sizes[axis] = start / image[axis], crop[axis] / image[axis]
        return True
    longest = 0.0
    for axis in range(ndim):
        sizes[axis] = (rules.smallest + draws[axis] * (rules.largest - rules.smallest)) * image[axis]
        longest = max(longest, sizes[axis])
    _impose_ratios(int(draws[_ORDER] * 6), ratios, sizes)
    imposed = 0.0
    for axis in range(ndim):
        imposed = max(imposed, sizes[axis])
        for other in range(axis + 1, ndim):
            ratio = sizes[axis] / sizes[other]
            if not ratios[axis, other, 0] / _SLACK <= ratio <= ratios[axis, other, 1] * _SLACK:
                return False
    for axis in range(ndim):
        sizes[axis] *= longest / imposed / image[axis]
        window[0, axis] = draws[_PLACE + axis] * (1 - sizes[axis])
        if not sizes[axis] > 0:
            return False
    return True


@inner
def _impose_ratios(order: int, ratios: np.ndarray, sizes: np.ndarray) -> None:
    """Where only one ratio is allowed, the later axis follows the earlier, in the one of six orders given."""
    ndim = len(sizes)
    first, step = order % ndim, 1 if order < 3 else ndim - 1
    for earlier in range(ndim):
        for later in range(earlier + 1, ndim):
            leader, follower = (first + earlier * step) % ndim, (first + later * step) % ndim
            low, high = min(leader, follower), max(leader, follower)
            ratio = ratios[low, high, 0]
            if ratio == ratios[low, high, 1]:
                sizes[follower] = sizes[leader] / ratio if leader == low else sizes[leader] * ratio


@inner
def _judge(window: np.ndarray, boxes: np.ndarray, rules: Rules, kept: np.ndarray) -> tuple[float, bool]:
    """The overlap that must reach the threshold, and whether a box is kept. Without boxes, any window suits."""
    least, most, keeps_any = 1.0, 0.0, False
    for box in range(len(boxes)):
        shared, own, whole, centred = 1.0, 1.0, 1.0, True
        for axis in range(window.shape[1]):
            start, end = boxes[box, 0, axis], boxes[box, 1, axis]
            low, high = window[0, axis], window[0, axis] + window[1, axis]
            shared *= max(min(end, high) - max(start, low), 0.0)
            own, whole = own * (end - start), whole * window[1, axis]
            centred &= low <= (start + end) / 2 < high
        overlap = shared / (own + whole - shared if rules.over_union else own) if shared > 0 else 0.0
        least, most = min(least, overlap), max(most, overlap)
        kept[box] = centred if np.isnan(rules.least_share) else shared > 0 and shared / own >= rules.least_share
        keeps_any |= kept[box]
    return (least if rules.every_box else most, keeps_any) if len(boxes) else (1.0, True)
