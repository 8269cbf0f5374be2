"""The base of the operators that plan a Window."""

from collections.abc import Sequence

import numpy as np

from feedline_server.graph.declaration import Input, KernelOperator, Output
from feedline_server.graph.kernel import Kernel, Stream, table_of
from feedline_server.graph.ragged import DeviceRagged, Ragged
from feedline_server.ops.common import borders
from feedline_server.ops.common.groups import THREADS, by_groups
from feedline_server.ops.gather.on_cpu import gather_on_cpu
from feedline_server.ops.gather.window import Window

_INSIDE = -1


class Gather(KernelOperator):
    data = Input("Any tensors.")
    result = Output("The new samples.")

    follows_shapes = True

    def cpu(self, params: Window, inputs: Sequence[Ragged], out: Ragged) -> None:
        gather_on_cpu(params, inputs[0], out)

    def gpu(self, stream: Stream, params: Window, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        size = out.dtype.itemsize
        samples = table_of(
            source=inputs[0].addresses + params.offsets * size,
            target=out.addresses,
            count=out.counts,
            **{name: getattr(params, name) for name in ("extents", "starts", "lengths", "strides")},
        )
        fills, holes = (0 if part is None else part.shape[1] for part in (params.fills, params.holes))
        kernel = Kernel.of(
            "gather/gather.cu",
            "gather",
            Sample=samples.dtype,
            T=np.dtype(f"u{size}"),
            BORDER=params.border if params.leaves_source.any() else _INSIDE,
            INSIDE=_INSIDE,
            FILL_AXIS=params.fill_axis,
            HOLES=holes > 0,
            **borders.KERNEL_NAMES,
        )
        tables = [0 if part is None else stream.upload(part) for part in (samples, params.fills, params.holes)]
        reach = int(max(inputs[0].counts.max(), (np.abs(params.starts) + params.extents + params.lengths).max()))
        stream.launch(*by_groups(kernel, min(4, 16 // size), out.counts, reach), THREADS, [*tables, fills, holes])
