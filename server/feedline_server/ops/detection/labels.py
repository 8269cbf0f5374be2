"""The labels of the boxes that an operator keeps."""

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.ragged import Ragged, Spec


def describe_kept(labels: Spec) -> Spec:
    if labels.ndim == 0:
        raise ArgumentError("the labels are scalars, but need a row for each box.")
    return Spec(labels.dtype, (None, *labels.shape[1:]))


def kept_rows(labels: Ragged, kept: np.ndarray, left: np.ndarray) -> Ragged:
    """`kept` has a flag for each box of the batch, and `left` is a column of how many each sample keeps."""
    shapes = labels.shapes
    if shapes.shape[1] > 1:
        kept = np.repeat(kept, np.repeat(shapes[:, 1:].prod(axis=1), shapes[:, 0]))
        left = np.hstack([left, shapes[:, 1:]])
    return Ragged.from_flat(labels.spread().data[kept], left)


def leading_boxes(room: np.ndarray, left: np.ndarray) -> Ragged:
    """The boxes that a loop has written to the first rows of `room`."""
    return Ragged.from_flat(room[: left.sum()].ravel(), np.hstack([left, np.full_like(left, room.shape[1])]))
