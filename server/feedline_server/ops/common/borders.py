"""What lies beyond the ends of an axis. borders.cuh holds the same rules for the GPU."""

from feedline_server.native.primitives import native

CONSTANT, CLAMP, REFLECT_101, REFLECT_1001, WRAP = range(5)
KERNEL_NAMES = {"CONSTANT": CONSTANT, "CLAMP": CLAMP, "REFLECT_101": REFLECT_101, "WRAP": WRAP}
BORDERS = {
    **dict.fromkeys(["reflect_101", "reflect101", "101"], REFLECT_101),
    **dict.fromkeys(["reflect_1001", "reflect1001", "1001", "reflect"], REFLECT_1001),
    "wrap": WRAP,
    **dict.fromkeys(["clamp", "edge"], CLAMP),
    **dict.fromkeys(["constant", "const", "pad"], CONSTANT),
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
