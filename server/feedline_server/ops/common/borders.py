"""What lies beyond the ends of an axis. borders.cuh holds the same rules for the GPU."""

import numpy as np

from feedline_server.native.primitives import inner, native

CONSTANT, CLAMP, REFLECT_101, REFLECT_1001, WRAP = range(5)
KERNEL_NAMES = {"CONSTANT": CONSTANT, "CLAMP": CLAMP, "REFLECT_101": REFLECT_101, "WRAP": WRAP}
BORDERS = {
    **dict.fromkeys(["reflect_101", "reflect101", "101"], REFLECT_101),
    **dict.fromkeys(["reflect_1001", "reflect1001", "1001", "reflect"], REFLECT_1001),
    "wrap": WRAP,
    **dict.fromkeys(["clamp", "edge"], CLAMP),
    **dict.fromkeys(["constant", "const", "pad"], CONSTANT),
}
# The names that `border_mode` takes.
OPENCV_BORDERS = {
    "constant": CONSTANT,
    "replicate": CLAMP,
    "reflect": REFLECT_1001,
    "reflect_101": REFLECT_101,
    "wrap": WRAP,
}


@native
def fold(border: int, index: int, extent: int) -> int:
    """The position inside the axis whose value `index` has, or -1 for the fill value."""
    if 0 <= index < extent:
        return index
    if border == CONSTANT:
        return -1
    if border == CLAMP or extent == 1:
        return 0 if index < 0 else extent - 1
    if border == WRAP:
        return index % extent
    shared_end = int(border == REFLECT_101)
    period = 2 * (extent - shared_end)
    index %= period
    return index if index < extent else period - index - 1 + shared_end


@inner
def fill_margins(row: np.ndarray, border: int, before: int, width: int, after: int, channels: int) -> None:
    """`row` has `width` pixels between its two margins. The border is not CONSTANT."""
    for outside in range(before + after):
        pixel = outside if outside < before else outside + width
        inside = before + fold(border, pixel - before, width)
        for channel in range(channels):
            row[pixel * channels + channel] = row[inside * channels + channel]
