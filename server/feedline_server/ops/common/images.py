"""What the operators share that take each plane of an image by itself. images.cuh walks their pieces on a GPU."""

from collections.abc import Sequence

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import refuse_rows
from feedline_server.graph.kernel import grid_for
from feedline_server.graph.ragged import Extents
from feedline_server.ops.common.axes import one_of
from feedline_server.ops.common.pieces import PieceCutter

LAYOUTS = ("HW", "HWC", "CHW", "FHW", "FHWC", "FCHW")
THREADS, _SIDE = 256, 32
WALK = {"THREADS": THREADS, "SIDE": _SIDE}  # the constants of images.cuh
# The kernels keep positions along an axis in 32 bits, with room for a border.
_LONGEST = 1 << 28


def image_layout(given: str, ndim: int, allowed: Sequence[str] = LAYOUTS) -> str:
    """Without one, the first of `allowed` that has so many axes."""
    layout = given or next((layout for layout in allowed if len(layout) == ndim), "")
    if layout not in allowed:
        found = f"the layout {given!r}" if given else f"{ndim} axes"
        raise ArgumentError(f"the input has {found}, and must be {one_of(allowed)}. See fn.reshape and fn.transpose.")
    return layout


def channels_of(shapes: np.ndarray, layout: str) -> np.ndarray:
    """Those that are interleaved."""
    return shapes[:, layout.index("W") + 1 :].prod(axis=1)


def image_columns(cutter: PieceCutter, source: Extents, layout: str) -> dict[str, np.ndarray]:
    """Each piece as `planes` of `height` by `width` pixels, with interleaved `channels`."""
    first, channels = layout.index("H"), channels_of(source.shapes, layout)
    height, width = source.shapes[:, first : first + 2].T
    longest = np.maximum(height, width * channels)
    refuse_rows(longest > _LONGEST, lambda row: f"an axis holds {longest[row]:,} values; the limit is {_LONGEST:,}.")
    planes, own = cutter.share(source.shapes[:, :first].prod(axis=1)), cutter.samples
    return {"planes": planes, "height": height[own], "width": width[own], "channels": channels[own]}


def grid_over(table: np.ndarray, columns: np.ndarray) -> tuple[int, int]:
    """For `for_each_place`."""
    return grid_for(table["planes"] * -(-table["height"] // _SIDE) * -(-columns // _SIDE))
