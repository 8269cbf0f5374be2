"""Warps on a GPU, in one launch for the batch."""

import numpy as np

from feedline_server.graph.kernel import Kernel, Stream, grid_for
from feedline_server.graph.ragged import DeviceRagged
from feedline_server.ops.common import borders
from feedline_server.ops.warp.parts import FARTHEST, PART, PERSPECTIVE, SPHERE, WATER, Warp

# A block takes a square of the result, so that what it reads lies close together whatever the angle.
_THREADS, _SIDE = 256, 32
_MOST_UNROLLED = 4


def warp_on_gpu(stream: Stream, warp: Warp, source: DeviceRagged, target: DeviceRagged) -> None:
    if not len(parts := warp.with_offsets(source, target)):
        return
    channels = int(parts["channels"][0])
    kernel = Kernel.of(
        "warp/warp.cu",
        "warp",
        Part=PART,
        In=source.dtype,
        Out=target.dtype,
        Offset=np.dtype(np.int32 if max(source.counts.max(), target.counts.max()) < 1 << 31 else np.int64),
        LINEAR=warp.is_linear,
        HAS_DEPTH=warp.has_depth,
        BORDER=warp.border,
        CHANNELS=channels if channels <= _MOST_UNROLLED and (parts["channels"] == channels).all() else 0,
        BENDS=bool(parts["bend"].any()),
        PERSPECTIVE=PERSPECTIVE,
        SPHERE=SPHERE,
        WATER=WATER,
        THREADS=_THREADS,
        SIDE=_SIDE,
        FARTHEST=FARTHEST,
        **borders.KERNEL_NAMES,
    )
    grid = grid_for(parts["planes"] * (-(-parts["extents"] // [1, _SIDE, _SIDE])).prod(axis=1))
    tables = stream.upload(parts), stream.upload(warp.fill)
    stream.launch(kernel, grid, _THREADS, [source.pointer, target.pointer, *tables, len(warp.fill)])
