"""bbox_rotate"""

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, HostOperator, Input, Needs, Output, operator
from feedline_server.graph.ragged import Ragged, Spec
from feedline_server.native.primitives import inner, native
from feedline_server.ops.common.axes import shown
from feedline_server.ops.detection.checks import require_label_for_each, require_table, width_of
from feedline_server.ops.detection.labels import describe_kept, kept_rows, leading_boxes

# How much of a box's growth each mode takes back.
_TAKEN_BACK = {"expand": 0.0, "halfway": 0.5, "fixed": 1.0}
# A box that touches the edge has lost nothing, whatever the rounding.
_SLACK = 1e-9


@operator("bbox_rotate")
class BboxRotate(HostOperator):
    """Move boxes to where `rotate`, given the same `angle`, `keep_size` and `size`, puts their image.

    They are cut to the result. One that loses too much by that is removed, as is one without area.
    """

    bboxes = Input("float32 `[N, 4]`.", host_needs=Needs.DATA)
    labels = Input("Any tensors with a row for each box.", optional=True, host_needs=Needs.DATA)
    kept_boxes = Output("The boxes that are left, in their new places.")
    kept_labels = Output("Their labels.", only_if="labels")

    angle: PerSample = Arg("float", "In degrees, counter-clockwise.", required=True, per_sample=True)
    input_shape: PerSample = Arg("int", "The image's shape before it turns.", required=True, many=True, per_sample=True)
    shape_layout: str = Arg("str", "The names of that shape's first axes, with H and W among them.", "HW")
    bbox_layout: str = Arg("str", "Two corners, or a corner and a size.", "xyXY", choices=["xyXY", "xyWH"])
    bbox_normalized: bool = Arg("bool", "Whether boxes are fractions of the extents, and not pixels.", True)
    keep_size: bool = Arg("bool", "The rotated image has the size that it had.", False)
    size: PerSample = Arg("float", "The rotated image's height and width.", [], many=True, per_sample=True, minimum=1)
    mode: str = Arg(
        "str",
        "Whether a box grows to hold its turned corners, grows by half of that, or keeps its size.",
        "expand",
        choices=list(_TAKEN_BACK),
    )
    remove_threshold: float = Arg("float", "The share of its area that a box must keep.", 0.1, minimum=0, maximum=1)

    def check(self) -> None:
        self.refuse_together("keep_size", "size")
        if not {"H", "W"} <= set(self.shape_layout):
            raise ArgumentError(f"'shape_layout' must name H and W, as \"HWC\" does, not {self.shape_layout!r}.")

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        require_table(inputs[0], [4])
        if self.input_shape.ref is None:
            self._sides(None)
        if "size" in self.node.args:
            self.size.columns(None, 2, "axes")
        return Spec(inputs[0].dtype, (None, 4)), *map(describe_kept, inputs[1:])

    def compute(self, batch: Batch, boxes: Ragged, *labels: Ragged) -> tuple[Ragged, ...]:
        width_of(boxes, [4])
        for each in labels:
            require_label_for_each(boxes, each.shapes[:, 0])
        batch.claim(10 * int(boxes.offsets[-1]))
        angles, sides = np.array(self.angle.values(batch)), self._sides(batch)
        if "size" in self.node.args:
            canvas = np.floor(self.size.columns(batch, 2, "axes")[:, ::-1])
        else:
            canvas = sides if self.keep_size else np.zeros_like(sides)
        numbers = boxes.spread().data.reshape(-1, 4)
        left, kept, moved = np.zeros((len(batch), 1), np.int64), np.empty(len(numbers), bool), np.empty_like(numbers)
        rules = self.bbox_layout == "xyWH", self.bbox_normalized, _TAKEN_BACK[self.mode], self.remove_threshold
        _rotate(numbers, boxes.offsets // 4, angles, sides, np.ascontiguousarray(canvas), rules, left, kept, moved)
        return leading_boxes(moved, left), *(kept_rows(each, kept, left) for each in labels)

    def _sides(self, batch: Batch | None) -> np.ndarray:
        """The images' widths and heights."""
        shapes, axes = self.input_shape.values(batch), [self.shape_layout.index(name) for name in "WH"]
        if max(axes) >= shapes.shape[1]:
            raise ArgumentError(f"'input_shape' has {shapes.shape[1]} values, too few for {self.shape_layout!r}.")
        sides = np.ascontiguousarray(shapes[:, axes])
        refuse_rows(sides < 1, lambda row: f"'input_shape' is {shown(shapes[row])}, which is no image's shape.")
        return sides


@native
def _rotate(
    boxes: np.ndarray,
    edges: np.ndarray,
    angles: np.ndarray,
    sides: np.ndarray,
    canvas: np.ndarray,
    rules: tuple[bool, bool, float, float],
    left: np.ndarray,
    kept: np.ndarray,
    moved: np.ndarray,
) -> None:
    """A box is worked on as its centre, in pixels from the image's, and its size. A canvas of 0 is made to fit."""
    sized, normalized, taken_back, least = rules
    turn, centre, size, grown, done = np.empty((2, 2)), np.empty(2), np.empty(2), np.empty(2), 0
    for row in range(len(angles)):
        _turn(angles[row], sides[row], turn, canvas[row])
        for box in range(edges[row], edges[row + 1]):
            for axis in range(2):
                unit = sides[row, axis] if normalized else 1.0
                size[axis] = boxes[box, axis + 2] * unit - (0.0 if sized else boxes[box, axis] * unit)
                centre[axis] = boxes[box, axis] * unit + (size[axis] - sides[row, axis]) / 2
            for axis in range(2):
                grown[axis] = abs(turn[axis, 0] * size[0]) + abs(turn[axis, 1] * size[1])
            lies_across = (size[0] < size[1]) != (grown[0] < grown[1])
            area, inside = 1.0, 1.0
            for axis in range(2):
                side = grown[axis] + taken_back * (size[1 - axis if lies_across else axis] - grown[axis])
                limit = canvas[row, axis]
                start = turn[axis, 0] * centre[0] + turn[axis, 1] * centre[1] + (limit - side) / 2
                start, end = min(max(start, 0.0), limit), min(max(start + side, 0.0), limit)
                area, inside = area * side, inside * (end - start)
                unit = limit if normalized else 1.0
                moved[done, axis], moved[done, axis + 2] = start / unit, (end - start if sized else end) / unit
            kept[box] = area > 0 and inside >= (least - _SLACK) * area
            left[row, 0] += kept[box]
            done += kept[box]


@inner
def _turn(degrees: float, sides: np.ndarray, turn: np.ndarray, canvas: np.ndarray) -> None:
    """Fill in the matrix, and a canvas of 0, as `rotate` has them. Its NumPy takes longer than all the boxes do."""
    radians = np.float64(np.float32(degrees * np.float32(np.pi / 180)))
    cos, sin = np.cos(radians), np.sin(radians)
    if degrees % 90 == 0:
        cos, sin = np.rint(cos), np.rint(sin)
    turn[0, 0], turn[0, 1], turn[1, 0], turn[1, 1] = cos, sin, -sin, cos
    for axis in range(2):
        if canvas[axis] == 0:
            least = np.ceil(abs(cos) * sides[axis] + abs(sin) * sides[1 - axis] - 0.01)
            canvas[axis] = least + (least + sides[axis if abs(cos) >= abs(sin) else 1 - axis]) % 2
