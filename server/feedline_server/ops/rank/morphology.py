"""experimental.dilate and experimental.erode. A rectangle's extreme is that of its columns' extremes."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, operator
from feedline_server.graph.kernel import Kernel, Stream
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged
from feedline_server.native.primitives import copy_bytes, inner, native, pointer
from feedline_server.ops.common.axes import shown
from feedline_server.ops.common.borders import CLAMP, CONSTANT, KERNEL_NAMES, OPENCV_BORDERS, fill_margins, fold
from feedline_server.ops.common.images import THREADS, WALK, grid_over
from feedline_server.ops.common.pieces import Pieces
from feedline_server.ops.rank.base import RankFilter


class _Morphology(RankFilter):
    mask_size: PerSample = Arg(
        "int", "The rectangle's width and height.", [3, 3], many=True, per_sample=True, minimum=1
    )
    anchor: PerSample = Arg(
        "int",
        "The x and y in the rectangle that lie over the result's pixel. -1 is half the side, rounded down.",
        [-1, -1],
        many=True,
        per_sample=True,
        minimum=-1,
    )
    iterations: int = Arg("int", "The rectangle reaches this many times as far in each direction.", 1, minimum=0)
    border_mode: str = Arg(
        "str",
        'What lies around `abcd`: "constant" (nothing that counts), "replicate" (`aa abcd dd`), "reflect" '
        '(`ba abcd dc`), "reflect_101" (`cb abcd cb`) or "wrap" (`cd abcd ab`).',
        "constant",
        choices=list(OPENCV_BORDERS),
    )

    takes_greatest: ClassVar[bool]

    @property
    def _border(self) -> int:
        # A window that crosses an edge holds the pixel at that edge, so repeating it adds nothing.
        return CLAMP if (border := OPENCV_BORDERS[self.border_mode]) == CONSTANT else border

    def pairs(self) -> list[PerSample]:
        return [self.mask_size, self.anchor]

    def reach(self, sides: np.ndarray, *pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        size, anchor = map(np.trunc, pairs)
        refuse_rows(
            anchor >= size, lambda row: f"the anchor {shown(anchor[row])} lies outside a mask of {shown(size[row])}."
        )
        before = np.where(anchor < 0, size // 2, anchor)
        # Twice a side holds all of its pixels, whatever the border.
        return np.minimum(before * self.iterations, 2 * sides), np.minimum(
            (size - 1 - before) * self.iterations, 2 * sides
        )

    def cpu(self, params: Pieces, inputs: Sequence[Ragged], out: Ragged) -> None:
        _extremes(params.placed(inputs[0], out), self._border, self.takes_greatest, np.empty(0, out.dtype))

    def plan_for_gpu(self, batch: Batch, params: Pieces, inputs: Sequence[Any], result: Extents) -> tuple[Pieces, int]:
        return params, result.nbytes

    def gpu(self, stream: Stream, params: Pieces, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        if not len(table := params.placed(inputs[0], out)):
            return
        kernel = Kernel.of("rank/extremes.cu", "extremes", Piece=table.dtype, Element=out.dtype, **WALK, **KERNEL_NAMES)
        arguments = [stream.upload(table), stream.allocate(out.nbytes), self._border, int(self.takes_greatest)]
        for axis in (1, 0):
            stream.launch(kernel, grid_over(table, table["width"] * table["channels"]), THREADS, [*arguments, axis])


@operator("experimental.dilate")
class Dilate(_Morphology):
    """Replace each value by the greatest of its channel in a rectangle around it.

    The rectangle and its anchor may differ between frames, if `per_frame` marks them.
    """

    takes_greatest = True


@operator("experimental.erode")
class Erode(_Morphology):
    """Replace each value by the least of its channel in a rectangle around it.

    The rectangle and its anchor may differ between frames, if `per_frame` marks them.
    """

    takes_greatest = False


@inner
def _include(target: int, source: int, count: int, takes_greatest: bool, element: np.ndarray) -> None:
    best, values = pointer(target, element), pointer(source, element)
    if takes_greatest:
        for i in range(count):
            best[i] = values[i] if values[i] > best[i] else best[i]
    else:
        for i in range(count):
            best[i] = values[i] if values[i] < best[i] else best[i]


@native
def _extremes(pieces: np.ndarray, border: int, takes_greatest: bool, element: np.ndarray) -> None:
    """`element` only gives the type."""
    for piece in pieces:
        (left, up), (right, down), height, channels = piece.before, piece.after, piece.height, piece.channels
        count, pixel_bytes = piece.width * channels, channels * element.itemsize
        row, row_bytes = np.empty(count + (left + right) * channels, element.dtype), count * element.itemsize
        start = np.int64(row.ctypes.data)
        for line in range(piece.planes * height):
            y, target = line % height, piece.target + line * row_bytes
            for step in range(-up, down + 1):
                source = piece.source + (line - y + fold(border, y + step, height)) * row_bytes
                if step == -up:
                    copy_bytes(start + left * pixel_bytes, source, row_bytes)
                else:
                    _include(start + left * pixel_bytes, source, count, takes_greatest, element)
            fill_margins(row, border, left, piece.width, right, channels)
            copy_bytes(target, start, row_bytes)
            for step in range(1, left + right + 1):
                _include(target, start + step * pixel_bytes, count, takes_greatest, element)
