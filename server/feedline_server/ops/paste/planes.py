"""Sees any image, video or volume as planes of rows of pixels."""

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.native.primitives import inner, pointer
from feedline_server.ops.common.axes import assumed_layout

_ASSUMED = {2: "HW", 3: "HWC", 4: "FHWC"}


def image_layout(layout: str, ndim: int) -> str:
    if layout and "HW" not in layout:
        raise ArgumentError(f"needs a layout with H and then W, not {layout!r}. Reorder the axes with fn.transpose.")
    return assumed_layout(layout, ndim, _ASSUMED)


def height_axis(layout: str, ndim: int) -> int:
    """The width's is the next."""
    return image_layout(layout, ndim).index("HW")


def as_planes(shapes: np.ndarray, axis: int) -> np.ndarray:
    """Each sample's planes, height, width and elements in a pixel."""
    return np.column_stack(
        [shapes[:, :axis].prod(axis=1), shapes[:, axis : axis + 2], shapes[:, axis + 2 :].prod(axis=1)]
    )


@inner
def clear_bytes(target: int, count: int) -> None:
    memory = pointer(target, np.uint8)
    for place in range(count):
        memory[place] = 0
