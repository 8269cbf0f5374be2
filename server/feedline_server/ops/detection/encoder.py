"""box_encoder"""

import functools

import numpy as np
from numba import float32

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, as_single
from feedline_server.graph.declaration import Arg, HostOperator, Input, Needs, Output, operator
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.native.primitives import copy_bytes, inner, native
from feedline_server.ops.common.axes import require_type
from feedline_server.ops.detection.checks import refuse_boxes, require_label_for_each, require_table, width_of, written


@operator("box_encoder")
class BoxEncoder(HostOperator):
    """Match boxes with anchors, as SSD does, so that every sample has one box and one label for each anchor.

    An anchor takes the box that it overlaps most, if their intersection over union exceeds `criteria`. Each box also
    takes the anchor that it overlaps most, however little. The later box or anchor wins a tie.
    """

    boxes = Input("float32 `[N, 4]`: left, top, right and bottom.", host_needs=Needs.DATA)
    labels = Input("int32, one for each box.", host_needs=Needs.DATA)
    encoded_boxes = Output("For each anchor, the centre's x and y, the width and the height of its box, or its own.")
    encoded_labels = Output("For each anchor, the label of its box, or 0.")

    anchors: list[float] = Arg("float", "Left, top, right and bottom of one after another.", many=True, required=True)
    criteria: float = Arg("float", "The overlap that a match must exceed.", 0.5, minimum=0, maximum=1)
    offset: bool = Arg(
        "bool",
        "Give a box relative to its anchor: the centre's shift over the anchor's size, then the logarithm of their "
        "sizes' ratio, less `means` and over `stds`. An anchor without a box gets zeros.",
        False,
    )
    means: list[float] = Arg("float", "With `offset`: for x, y, width and height.", [0.0] * 4, many=True)
    stds: list[float] = Arg("float", "With `offset`: for x, y, width and height.", [1.0] * 4, many=True)
    scale: float = Arg("float", "With `offset`: multiplies boxes and anchors first, which affects only rounding.", 1.0)

    def check(self) -> None:
        if not self.anchors or len(self.anchors) % 4:
            raise ArgumentError(f"'anchors' has {len(self.anchors)} values. Give four for each of one or more anchors.")
        for name in ("means", "stds"):
            if len(getattr(self, name)) != 4:
                raise ArgumentError(f"'{name}' has {len(getattr(self, name))} values. Give four.")
        if not as_single([*self.stds, self.scale]).all():
            raise ArgumentError(f"'stds' and 'scale' must not be 0, but are {self.stds} and {self.scale}.")

    def infer(self, boxes: Spec, labels: Spec) -> tuple[Spec, Spec]:
        require_table(boxes, [4])
        require_type(labels.dtype, ["int32"], "the input of labels")
        count = len(self.anchors) // 4
        return Spec(boxes.dtype, (count, 4)), Spec(labels.dtype, (count,))

    def compute(self, batch: Batch, *inputs: Ragged) -> tuple[Ragged, Ragged]:
        width_of(inputs[0], [4])
        require_label_for_each(inputs[0], inputs[1].counts)
        batch.claim(int(inputs[0].offsets[-1]) * 16)
        boxes, labels = inputs[0].spread().data.reshape(-1, 4).copy(), inputs[1].spread().data.copy()
        refuse_boxes(~np.isfinite(boxes), inputs[1].counts, lambda box: f"the box {written(boxes[box])} is not finite.")
        sides, targets, unmatched = self._tables
        count = len(targets)
        coded, classes = (
            batch.room_for(Extents.of(Spec(source.dtype, ()), np.tile(shape, (len(batch), 1))))
            for source, shape in zip(inputs, ([count, 4], [count]), strict=True)
        )
        rules = as_single(self.criteria)[()], self.offset, as_single([self.means, self.stds])
        given = boxes, self._centred(boxes), labels, sides, targets, unmatched, *rules
        spans = np.stack([inputs[1].offsets[:-1], inputs[1].offsets[1:]], axis=1)
        results = coded.data.reshape(-1, count, 4), classes.data.reshape(-1, count)
        nbytes = coded.counts * coded.dtype.itemsize
        batch.in_parallel(lambda rows: _encode(*given, spans[rows], results[0][rows], results[1][rows]), nbytes)
        return coded, classes

    @functools.cached_property
    def _tables(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The anchors: a row for each side and one of areas; by centre and size; and as they come out without a box."""
        anchors = as_single(self.anchors).reshape(-1, 4)
        with np.errstate(over="ignore", invalid="ignore"):
            areas = (anchors[:, 2:] - anchors[:, :2]).prod(axis=1)
        targets = self._centred(anchors)
        sides = np.ascontiguousarray(np.vstack([anchors.T, areas]))
        return sides, targets, np.zeros_like(targets) if self.offset else targets

    def _centred(self, boxes: np.ndarray) -> np.ndarray:
        near, far = boxes[:, :2], boxes[:, 2:]
        with np.errstate(over="ignore", invalid="ignore"):
            return np.hstack([(near + far) / 2, far - near]) * np.float32(self.scale if self.offset else 1)


@native
def _encode(
    boxes: np.ndarray,
    centred: np.ndarray,
    labels: np.ndarray,
    sides: np.ndarray,
    anchors: np.ndarray,
    unmatched: np.ndarray,
    criteria: float,
    offset: bool,
    norms: np.ndarray,
    spans: np.ndarray,
    coded: np.ndarray,
    classes: np.ndarray,
) -> None:
    count = len(anchors)
    overlaps, best, owners = np.empty(count, np.float32), np.empty(count, np.float32), np.empty(count, np.int32)
    for row in range(len(spans)):
        first = spans[row, 0]
        for anchor in range(count):
            best[anchor] = 0
            classes[row, anchor] = 0
        for box in range(first, spans[row, 1]):
            _measure(boxes[box], sides, overlaps)
            nearest = _compete(box - first, overlaps, best, owners)
            best[nearest], owners[nearest] = 2, box - first  # more than any overlap
        copy_bytes(coded[row].ctypes.data, unmatched.ctypes.data, unmatched.nbytes)
        for anchor in range(count):
            if best[anchor] > criteria:
                box = first + owners[anchor]
                classes[row, anchor] = labels[box]
                for part in range(4):
                    value = centred[box, part]
                    if offset:
                        size = anchors[anchor, 2 + part % 2]
                        value = (value - anchors[anchor, part]) / size if part < 2 else np.log(value / size)
                        value = (value - norms[0, part]) / norms[1, part]
                    coded[row, anchor, part] = value


@inner
def _measure(box: np.ndarray, sides: np.ndarray, overlaps: np.ndarray) -> None:
    """The box's intersection over union with each anchor, which is never negative or NaN."""
    left, top, right, bottom, zero = box[0], box[1], box[2], box[3], float32(0)
    area = (right - left) * (bottom - top)
    lefts, tops, rights, bottoms, areas = sides[0], sides[1], sides[2], sides[3], sides[4]
    for anchor in range(len(overlaps)):
        width = max(min(right, rights[anchor]) - max(left, lefts[anchor]), zero)
        height = max(min(bottom, bottoms[anchor]) - max(top, tops[anchor]), zero)
        overlap = width * height / (area + areas[anchor] - width * height)
        overlaps[anchor] = overlap if overlap > zero else zero


@inner
def _compete(box: int, overlaps: np.ndarray, best: np.ndarray, owners: np.ndarray) -> int:
    """Give the box the anchors that no earlier one overlaps more, and return the one that it overlaps most."""
    # Such floats are in the order of their bits, and the maximum of integers vectorises.
    bits, most, own = overlaps.view(np.int32), np.int32(0), np.int32(box)
    for anchor in range(len(overlaps)):
        overlap, held, owner = overlaps[anchor], best[anchor], owners[anchor]
        best[anchor] = overlap if overlap >= held else held
        owners[anchor] = own if overlap >= held else owner
    for anchor in range(len(bits)):
        most = max(most, bits[anchor])
    nearest = np.int32(0)
    for anchor in range(len(bits)):
        nearest = max(nearest, np.int32(anchor) if bits[anchor] == most else np.int32(0))
    return int(nearest)
