"""A round on a GPU: one launch counts the levels of the images that need it, and one more writes every result."""

import functools
from collections.abc import Sequence

import numpy as np

from feedline_server.graph.kernel import Kernel, Stream, grid_for, table_of
from feedline_server.graph.ragged import DeviceRagged
from feedline_server.ops.augment.operations import PIECE, Operation, Round
from feedline_server.ops.colour.equalize import LEVELS, count_on_gpu
from feedline_server.ops.common import borders
from feedline_server.ops.warp.parts import FARTHEST

# Enough that making a table of levels is a small part of a block's work.
_PIXELS_A_JOB = 8192


def augment_on_gpu(stream: Stream, plan: Round, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
    if not len(table := plan.placed(inputs[0], out)):
        return
    pixels, histograms = table["pixels"], 0
    if len(counted := np.flatnonzero(table["operation"] >= Operation.CONTRAST)):
        table["histogram"][counted] = firsts = 3 * np.arange(len(counted))
        ones, sources = np.ones_like(counted), table["source"][counted]
        columns = {"planes": ones, "pixels": pixels[counted], "channels": 3 * ones, "histogram": firsts}
        _, histograms = count_on_gpu(stream, table_of(source=sources, target=sources, **columns))
    is_linear, border, fill = plan.sampling
    kernel = _kernel(is_linear, border, is_narrow=int(pixels.max()) < 1 << 29)
    arguments = stream.upload(table), histograms, np.float32(fill)
    stream.launch(kernel, grid_for(-(-pixels // _PIXELS_A_JOB)), LEVELS, arguments)


@functools.cache
def _kernel(is_linear: bool, border: int, is_narrow: bool) -> Kernel:
    return Kernel.of(
        "augment/augment.cu",
        "augment",
        Piece=PIECE,
        In=np.dtype(np.uint8),
        Offset=np.dtype(np.int32 if is_narrow else np.int64),
        LINEAR=is_linear,
        BORDER=border,
        FARTHEST=FARTHEST,
        LEVELS=LEVELS,
        PIXELS=_PIXELS_A_JOB,
        **Operation.__members__,
        **borders.KERNEL_NAMES,
    )
