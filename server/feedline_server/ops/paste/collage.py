"""Lays rectangular pieces of images on canvases of zeros. A later piece covers an earlier one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from feedline_server.graph.kernel import Kernel, Stream, table_of
from feedline_server.graph.ragged import DeviceRagged, Ragged, Stored
from feedline_server.native.primitives import native
from feedline_server.native.strided_copy import copy_items
from feedline_server.ops.common.groups import THREADS, by_groups
from feedline_server.ops.common.pieces import RowParams
from feedline_server.ops.paste.planes import clear_bytes

# All but `top` and `height` count elements. The first three are in the source, and the rest on the canvas.
FIELDS = ("start", "plane_step", "row_step", "top", "left", "height", "width")


@dataclass(frozen=True)
class Collage(RowParams):
    """Samples with fewer pieces than others have empty ones at the end."""

    canvases: np.ndarray  # for each sample: planes, height, and elements in a row
    pieces: np.ndarray  # sample, piece, one of FIELDS
    rows: np.ndarray | None  # of the one input, for each piece; or else piece N is from the own row of input N

    def addressed(self, inputs: Sequence[Stored]) -> np.ndarray:
        """`pieces`, with addresses as their starts."""
        sources = np.stack([item.addresses for item in inputs], axis=1)
        pieces = self.pieces.copy()
        pieces[..., 0] *= inputs[0].dtype.itemsize
        pieces[..., 0] += sources if self.rows is None else sources[self.rows, 0]
        return pieces


def collage_on_cpu(collage: Collage, inputs: Sequence[Ragged], out: Ragged) -> None:
    _lay(out.addresses, collage.canvases, collage.addressed(inputs), out.dtype.itemsize)


def collage_on_gpu(stream: Stream, collage: Collage, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
    samples = table_of(target=out.addresses, count=out.counts, extents=collage.canvases)
    pieces = collage.addressed(inputs).reshape(-1).view([(name, np.int64) for name in FIELDS])
    size = out.dtype.itemsize
    kernel = Kernel.of("paste/collage.cu", "collage", Sample=samples.dtype, Piece=pieces.dtype, T=np.dtype(f"u{size}"))
    reach = max(int(item.counts.max()) for item in inputs)
    args = [stream.upload(samples), stream.upload(pieces), collage.pieces.shape[1]]
    stream.launch(*by_groups(kernel, min(4, 16 // size), out.counts, reach), THREADS, args)


@native
def _lay(targets: np.ndarray, canvases: np.ndarray, pieces: np.ndarray, size: int) -> None:
    for row in range(len(targets)):
        planes, rows, line = canvases[row, 0], canvases[row, 1], canvases[row, 2] * size
        if planes * rows * line == 0:
            continue
        # What lies under a piece that fills the canvas need not be written.
        first = pieces.shape[1] - 1
        while first >= 0 and (pieces[row, first, 5] < rows or pieces[row, first, 6] * size < line):
            first -= 1
        if first < 0:
            clear_bytes(targets[row], planes * rows * line)
        for number in range(max(first, 0), pieces.shape[1]):
            start, plane_step, row_step, top, left, height, width = pieces[row, number]
            for plane in range(planes):
                target = targets[row] + (plane * rows + top) * line + left * size
                copy_items(target, line, start + plane * plane_step * size, row_step * size, height, width * size)
