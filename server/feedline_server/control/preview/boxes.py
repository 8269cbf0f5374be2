"""Finds a sample's boxes, in any of the forms that the detection operators give."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feedline._graph.python_function import FUNCTION_OPERATORS
from feedline_server.control.preview.labels import class_name
from feedline_server.control.preview.lineage import Output, Producer

_MOST_BOXES = 100
_MOST_ROWS = 1 << 18
# Boxes that are fractions of their image may overshoot it, but not as far as this. Boxes in pixels do.
_LARGEST_FRACTION = 2
_SAME_BOX = 2e-3
_BOX_OUTPUTS = {"readers.coco": 1, "random_bbox_crop": 2, "ssd_random_crop": 1}
_BOX_OUTPUTS |= dict.fromkeys(("box_encoder", "bb_flip", "bbox_paste", "bbox_rotate"), 0)
# After these, what an earlier operator says of the order of a box's numbers may no longer hold.
_REORDERING = ("cat", "stack", "subscript", "coord_transform", *FUNCTION_OPERATORS, "custom_operator")


class Box(NamedTuple):
    corners: tuple[float, ...]  # left, top, right and bottom, as fractions of the image
    label: int | None
    name: str


def box_count(output: Output, shape: tuple[int, ...]) -> int | None:
    """None unless the output can hold boxes."""
    if "H" in output.layout or output.dtype.kind == "b":
        return None
    if len(shape) == 2 and shape[1] == 4:
        return shape[0]
    if (origin := _origin(output)) and len(shape) == 1 and shape[0] % 4 == 0:
        return shape[0] // 4
    # As SSD's loss takes them.
    return shape[1] if origin and len(shape) == 2 and shape[0] == 4 else None


def find_boxes(
    output: Output, tensor: np.ndarray, labels: np.ndarray | None, classes: Sequence[str], size: tuple[int, int]
) -> list[Box]:
    """`size` is the image's width and height. Padding, anchors without an object and repeats are left out."""
    table = tensor.T if tensor.ndim == 2 and tensor.shape[1] != 4 else tensor.reshape(-1, 4)
    table, origin = table[:_MOST_ROWS].astype(np.float64), _origin(output)
    labels = None if labels is None else labels.ravel()[:_MOST_ROWS]
    with np.errstate(all="ignore"):
        if origin and origin.name == "box_encoder" and len(table) * 4 == len(origin.op.anchors):
            corners = _decoded(origin, table, labels)
        else:
            corners = _corners(origin, table)
        rows = np.flatnonzero(np.isfinite(corners).all(axis=1) & (corners[:, 2:] > corners[:, :2]).all(axis=1))
    if corners[rows].max(initial=0) > _LARGEST_FRACTION:
        corners = corners / np.tile(size, 2)
    boxes: list[Box] = []
    while len(rows) and len(boxes) < _MOST_BOXES:
        label = None if labels is None else int(labels[rows[0]])
        boxes.append(Box(tuple(corners[rows[0]].tolist()), label, "" if label is None else class_name(label, classes)))
        differs = np.abs(corners[rows] - corners[rows[0]]).max(axis=1) > _SAME_BOX
        rows = rows[differs if labels is None else differs | (labels[rows] != label)]
    return boxes


def _origin(output: Output) -> Producer | None:
    """The operator that says in which form the boxes are."""
    producer = output.nearest(*_BOX_OUTPUTS, *_REORDERING)
    return producer if producer and _BOX_OUTPUTS.get(producer.name) == producer.output else None


def _corners(origin: Producer | None, table: np.ndarray) -> np.ndarray:
    if origin and getattr(origin.op, "bbox_layout", None):
        layout = origin.op.bbox_layout
    elif origin and hasattr(origin.op, "ltrb"):
        layout = "xyXY" if origin.op.ltrb else "xyWH"
    else:
        layout = "xyWH" if (table[:, 2:] < table[:, :2]).any() else "xyXY"
    sized = "W" in layout
    near, far = np.hsplit(table[:, [layout.index(axis) for axis in ("xyWH" if sized else "xyXY")]], 2)
    return np.hstack([near, near + far if sized else far])


def _decoded(encoder: Producer, table: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
    """Undoes box_encoder, with NaN for the anchors that have no box."""
    near, far = np.hsplit(np.reshape(encoder.op.anchors, (-1, 4)), 2)
    middles, extents = (near + far) / 2, far - near
    if encoder.op.offset:
        matched = table.any(axis=1)
        shifts, scales = np.hsplit(table * encoder.op.stds + encoder.op.means, 2)
        centres, sizes = middles + shifts * extents, np.exp(scales) * extents
    else:
        matched = ~np.isclose(table, np.hstack([middles, extents]), atol=1e-6).all(axis=1)
        centres, sizes = np.hsplit(table, 2)
    if labels is not None:
        matched = labels != 0
    return np.where(np.reshape(matched, (-1, 1)), np.hstack([centres - sizes / 2, centres + sizes / 2]), np.nan)
