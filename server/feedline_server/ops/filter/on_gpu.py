"""Filters on a GPU, in one launch for the batch."""

from collections.abc import Sequence

import numpy as np

from feedline_server.graph.kernel import Kernel, Stream, grid_for, once_a_plan
from feedline_server.graph.ragged import DeviceRagged
from feedline_server.ops.common import borders
from feedline_server.ops.filter.parts import Parts

_THREADS = 256
_WARPS = _THREADS // 32
# What unrolled.cu is compiled for. Its weights and sums must fit a thread's registers.
_MOST_TAPS, _LONGEST_SIDES, _MOST_CHANNELS = 49, (3, 7, 7), 4
_MOST_SUMS, _MOST_PRODUCTS = 64, 2048
# Result planes that a block of unrolled.cu gives. It loads the planes under the filter only once for all of them.
_DEPTH = 8


def filter_on_gpu(stream: Stream, plan: Parts, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
    if len(parts := plan.addressed(inputs, out)):
        kernel, grid = _kernel_and_grid(plan, inputs[0].dtype, out.dtype)
        stream.launch(kernel, grid, _THREADS, [stream.upload(parts), plan.border])


@once_a_plan
def _kernel_and_grid(plan: Parts, source: np.dtype, target: np.dtype) -> tuple[Kernel, tuple[int, int]]:
    parts = plan.table
    taps, channels = parts["taps"][0].tolist(), int(parts["channels"][0])
    alike = (parts["taps"] == taps).all() and (parts["channels"] == channels).all()
    is_small = np.prod(taps) <= _MOST_TAPS and np.less_equal(taps, _LONGEST_SIDES).all() and channels <= _MOST_CHANNELS
    if alike and is_small:
        name, tile = "unrolled", _unrolled_tile(taps, channels, source)
    else:
        name, tile = "any_size", {"DEPTH": 1, "ROWS": 2, "COLUMNS": 4}
    kernel = Kernel.of(
        f"filter/{name}.cu",
        f"filter_{name}",
        Part=parts.dtype,
        In=source,
        Out=target,
        THREADS=_THREADS,
        **tile,
        **borders.KERNEL_NAMES,
    )
    extents = parts["extents"] * np.stack([np.ones_like(parts["channels"])] * 2 + [parts["channels"]], axis=1)
    tiles = -(-extents // [tile["DEPTH"], _WARPS * tile["ROWS"], 32 * tile["COLUMNS"]])
    return kernel, grid_for(parts["planes"] * tiles.prod(axis=1))


def _unrolled_tile(taps: list[int], channels: int, source: np.dtype) -> dict[str, int]:
    # Each of these gives a tile of about 18 KiB.
    rows, columns = {1: (8, 8), 2: (4, 8), 4: (4, 4)}[source.itemsize]
    while taps[0] * rows * columns > _MOST_SUMS or np.prod(taps) * rows * columns > _MOST_PRODUCTS:
        rows //= 2
    sizes = dict(zip(("TAPS_Z", "TAPS_Y", "TAPS_X"), taps, strict=True))
    return {"DEPTH": _DEPTH if taps[0] > 1 else 1, "ROWS": rows, "COLUMNS": columns, "CHANNELS": channels, **sizes}
