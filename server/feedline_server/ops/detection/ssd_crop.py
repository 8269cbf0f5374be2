"""ssd_random_crop. The order in which it uses a sample's draws is part of the checkpoint format."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.data.order.rng import hashed
from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg, HostOperator, Input, Needs, Operator, Output, Plan, operator
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.native.primitives import inner, native
from feedline_server.ops.common.axes import assumed_layout, named_axes
from feedline_server.ops.detection.checks import require_label_for_each, require_table, width_of
from feedline_server.ops.detection.labels import describe_kept, kept_rows, leading_boxes
from feedline_server.ops.gather.base import Gather
from feedline_server.ops.gather.window import Window
from feedline_server.ops.random.base import RandomOperator

# One more outcome leaves the image whole.
_LEAST_OVERLAPS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9)
_SHORTEST_SIDE = 0.3


@operator("ssd_random_crop")
class SsdRandomCrop(RandomOperator, Gather):
    """Cut an image and its boxes to a random window, as SSD does. `random_bbox_crop` has more choices.

    One of the overlaps 0, 0.1, 0.3, 0.5, 0.7 and 0.9 is drawn, or no crop at all, and then `num_attempts` windows with
    0.3 to 1 of each side. The first one is taken whose sides, as fractions, are within a factor of 2, whose
    intersection over union with every box reaches the overlap, and that holds a box's centre. Otherwise all is drawn
    again, so an image without boxes stays whole.
    """

    data = Input("Images of any type. Without a layout they are HWC or HW.")
    boxes = Input("float32 `[N, 4]`: left, top, right and bottom, as fractions of the extents.", host_needs=Needs.DATA)
    labels = Input("Any tensors with a row for each box.", host_needs=Needs.DATA)
    result = Output("The window's pixels.")
    kept_boxes = Output("The boxes whose centres it holds, cut to it, as fractions of it.")
    kept_labels = Output("Their labels.")

    num_attempts: int = Arg("int", "Windows to try for each overlap drawn.", 1, minimum=1, maximum=10_000)

    follows_shapes = False

    def infer(self, images: Spec, boxes: Spec, labels: Spec) -> tuple[Spec, ...]:
        require_table(boxes, [4])
        axes = _width_and_height(images.layout, images.ndim)
        shape = tuple(None if axis in axes else extent for axis, extent in enumerate(images.shape))
        return replace(images, shape=shape), Spec(boxes.dtype, (None, 4)), describe_kept(labels)

    def split(self) -> Sequence[Operator]:
        pixels = copy.copy(self)
        pixels.node = replace(self.node, inputs=self.node.inputs[:2], outputs=self.node.outputs[:1])
        return [pixels, _KeptBoxes(self)]

    def plan(self, batch: Batch, images: Extents, boxes: Ragged) -> Plan:
        axes = _width_and_height(images.layout, images.shapes.shape[1])
        windows = self.search(batch, boxes)[0].reshape(-1, 2, 2)
        edges = (windows * images.shapes[:, None, axes] + 0.5).astype(np.int64)
        starts, extents = np.zeros_like(images.shapes), images.shapes.copy()
        starts[:, axes], extents[:, axes] = edges[:, 0], edges[:, 1] - edges[:, 0]
        return Plan(extents, Window.cut(images.shapes, starts, extents))

    def search(self, batch: Batch, boxes: Ragged) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Each sample's window and how many boxes it keeps, a flag for each box, and the kept boxes."""
        width_of(boxes, [4])
        batch.claim(10 * int(boxes.offsets[-1]))
        corners = boxes.spread().data.reshape(-1, 4)
        windows, left = np.empty((len(batch), 4)), np.zeros((len(batch), 1), np.int64)
        found = windows, left, np.empty(len(corners), bool), np.empty_like(corners)
        _search(self.sample_keys(batch), corners, boxes.offsets // 4, self.num_attempts, *found)
        return found


class _KeptBoxes(HostOperator):
    """The same draws lead it to the windows that the pixels are cut to."""

    def __init__(self, crop: SsdRandomCrop) -> None:
        self.node = replace(crop.node, args={}, inputs=crop.node.inputs[1:], outputs=crop.node.outputs[1:])
        self._search = crop.search

    def host_reads(self) -> list[str]:
        return list(self.node.inputs)

    def compute(self, batch: Batch, boxes: Ragged, labels: Ragged) -> tuple[Ragged, Ragged]:
        require_label_for_each(boxes, labels.shapes[:, 0])
        _, left, kept, moved = self._search(batch, boxes)
        return leading_boxes(moved, left), kept_rows(labels, kept, left)


def _width_and_height(layout: str, ndim: int) -> list[int]:
    layout = assumed_layout(layout, ndim, {2: "HW", 3: "HWC"})
    if not {"H", "W"} <= set(layout):
        raise ArgumentError(f"needs images, but the layout {layout!r} lacks H or W. Name the axes with fn.reshape.")
    return named_axes("WH", layout)


@native
def _search(
    keys: np.ndarray,
    corners: np.ndarray,
    edges: np.ndarray,
    attempts: int,
    windows: np.ndarray,
    left: np.ndarray,
    kept: np.ndarray,
    moved: np.ndarray,
) -> None:
    done = 0
    for row in range(len(keys)):
        window = windows[row]
        is_cut = _find_window(keys[row], corners[edges[row] : edges[row + 1]], attempts, window)
        if not is_cut:
            window[0], window[1], window[2], window[3] = 0.0, 0.0, 1.0, 1.0
        for box in range(edges[row], edges[row + 1]):
            kept[box] = not is_cut or _holds_centre(window, corners, box)
            if not kept[box]:
                continue
            for place in range(4):
                start, end = window[place % 2], window[place % 2 + 2]
                fraction = (corners[box, place] - start) / (end - start)
                moved[done, place] = min(max(fraction, 0.0), 1.0) if is_cut else fraction
            left[row, 0] += 1
            done += 1


@inner
def _find_window(key: np.uint64, boxes: np.ndarray, attempts: int, window: np.ndarray) -> bool:
    """Whether the image is cut. It ends, since one round in seven leaves the image whole."""
    drawn = 0
    while len(boxes):
        outcome = int(_draw(key, drawn) * (len(_LEAST_OVERLAPS) + 1))
        drawn += 1
        if outcome == len(_LEAST_OVERLAPS):
            break
        for _ in range(attempts):
            for axis in range(2):
                side = _SHORTEST_SIDE + (1 - _SHORTEST_SIDE) * _draw(key, drawn)
                window[axis] = (1 - side) * _draw(key, drawn + 1)
                window[axis + 2] = window[axis] + side
                drawn += 2
            if _suits(window, boxes, _LEAST_OVERLAPS[outcome]):
                return True
    return False


@inner
def _draw(key: np.uint64, counter: int) -> float:
    return (hashed(key, counter) >> np.uint64(11)) * 2.0**-53


@inner
def _suits(window: np.ndarray, boxes: np.ndarray, least: float) -> bool:
    width, height, keeps_any = window[2] - window[0], window[3] - window[1], False
    if width > 2 * height or height > 2 * width:
        return False
    for box in range(len(boxes)):
        shared, own = 1.0, 1.0
        for axis in range(2):
            start, end = boxes[box, axis], boxes[box, axis + 2]
            shared *= max(min(end, window[axis + 2]) - max(start, window[axis]), 0.0)
            own *= end - start
        if shared < least * (own + width * height - shared):
            return False
        keeps_any |= _holds_centre(window, boxes, box)
    return keeps_any


@inner
def _holds_centre(window: np.ndarray, boxes: np.ndarray, box: int) -> bool:
    x, y = (boxes[box, 0] + boxes[box, 2]) / 2, (boxes[box, 1] + boxes[box, 3]) / 2
    return window[0] <= x <= window[2] and window[1] <= y <= window[3]
