"""Carries out a Folding on a GPU, in one launch for the batch. reduce.cu explains tiles, steps and splits."""

import numpy as np

from feedline_server.graph.kernel import Kernel, Launch, Stream, grid_for, once_a_plan, table_of
from feedline_server.graph.ragged import DeviceRagged
from feedline_server.ops.reductions import folding as kinds
from feedline_server.ops.reductions.folding import Folding

_THREADS = 256
_RESULTS_A_THREAD = 4
# A block works together on few columns, if they lie in runs that give most of its threads something to load.
_MOST_SHARED_COLUMNS = 64
_LEAST_SHARED_SPAN = 1024
# Steps a job: 128 KiB for a block that works together, and about as much for one whose threads work alone.
_STEPS = 32
_MOST_JOBS = 1024


def reduce_on_gpu(
    stream: Stream, folding: Folding, source: DeviceRagged, centres: DeviceRagged | None, out: DeviceRagged
) -> None:
    launch, scratch_bytes, counters = _lay_out(folding, source.dtype, out.dtype)
    columns = {"source": source.addresses, "target": out.addresses}
    if centres is not None:
        columns |= {"centres": centres.addresses, "centre_step": centres.counts != 1}
    if scratch_bytes:
        columns["partials"] = launch.table["partials"] + stream.allocate(scratch_bytes)
        columns["arrivals"] = launch.table["arrivals"] + stream.upload(np.zeros(counters, np.uint32))
    identity = folding.identity(source.dtype)[0]
    stream.launch(launch.kernel, launch.grid, _THREADS, [stream.upload(launch.table_with(**columns)), identity])


@once_a_plan
def _lay_out(folding: Folding, source: np.dtype, target: np.dtype) -> tuple[Launch, int, int]:
    """Also the bytes of partial totals and the number of counters that it needs. The table has offsets into both."""
    extents, rows = folding.extents, len(folding.extents)
    depth, columns = extents[:, -2], extents[:, -1]
    outer, spans = extents[:, :-1:2].prod(axis=1), extents[:, 1:-2:2].prod(axis=1)
    together = (columns <= _MOST_SHARED_COLUMNS) & (depth * columns >= _LEAST_SHARED_SPAN)
    # A step of the block is a whole number of rows, so that each of a thread's lanes stays in one column.
    lanes = 16 // source.itemsize
    period = np.lcm(np.clip(columns, 1, _MOST_SHARED_COLUMNS), lanes)
    stride = _THREADS * lanes // period * period
    steps_a_span = np.where(together, -(-depth * columns // stride), depth)
    tiles = np.where(together, outer, -(-outer * columns // (_THREADS * _RESULTS_A_THREAD)))
    steps = spans * steps_a_span
    splits = np.clip(-(-steps // _STEPS), 1, np.maximum(_MOST_JOBS // np.maximum(tiles, 1), 1))
    partials, counters = (splits > 1) * splits * outer * columns, (splits > 1) * tiles
    samples = table_of(
        **dict.fromkeys(["source", "target", "centres", "centre_step"], np.zeros(rows, np.int64)),
        divisor=np.ones(rows) if folding.divisors is None else folding.divisors,
        extents=extents,
        results=outer * columns,
        stride=together * stride,
        steps_a_span=np.maximum(steps_a_span, 1),
        steps=steps,
        tiles=tiles,
        splits=splits,
        partials=(np.cumsum(partials) - partials) * 8,
        arrivals=(np.cumsum(counters) - counters) * 4,
    )
    # 32 bits hold a lane's share of 8-bit elements, since a batch has at most 2^35 of them.
    narrow = folding.kind != kinds.SQUARES and source.itemsize == 1
    ordered = folding.kind in (kinds.MIN, kinds.MAX)
    kernel = Kernel.of(
        "reductions/reduce.cu",
        "reduce",
        Sample=samples.dtype,
        In=source,
        Lane=np.dtype(f"{source.kind}4") if narrow else source if ordered else folding.total,
        Total=folding.total,
        Out=target,
        KIND=folding.kind,
        **{name: getattr(kinds, name) for name in ("SUM", "SQUARES", "MIN", "MAX")},
        DIVIDE=folding.divisors is not None,
        ROOT=folding.root,
        THREADS=_THREADS,
        RESULTS=_RESULTS_A_THREAD,
    )
    return Launch(kernel, grid_for(tiles * splits), samples), int(partials.sum()) * 8, int(counters.sum())
