"""cast"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg, Input, KernelOperator, Output, Plan, operator
from feedline_server.graph.kernel import Kernel, Stream
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec
from feedline_server.ops.convert import convert

_THREADS = 256
_ELEMENTS_A_BLOCK = 4 * _THREADS
# Conversion makes several passes, and this many elements stay in the cache between them.
_CPU_RUN = 1 << 16


def cast_kernel(source: np.dtype, target: np.dtype) -> Kernel:
    return Kernel.of(Path(__file__).with_name("cast.cu"), "cast", In=source, Out=target)


@operator("cast")
class Cast(KernelOperator):
    """Convert to another element type.

    Conversion to an integer rounds to nearest, halves away from zero, and saturates.
    """

    data = Input("Any tensors.")
    converted = Output("The same shapes and layout, in the new type.")

    dtype: np.dtype = Arg("dtype", "The type to convert to.", required=True)

    def infer(self, *inputs: Spec) -> Spec:
        return replace(inputs[0], dtype=self.dtype)

    def plan(self, batch: Batch, *inputs: Extents) -> Plan:
        return Plan(inputs[0].shapes)

    def cpu(self, params: Any, inputs: Sequence[Ragged], out: Ragged) -> None:
        for start in range(0, out.size, _CPU_RUN):
            out.data[start : start + _CPU_RUN] = convert(inputs[0].data[start : start + _CPU_RUN], self.dtype)

    def gpu(self, stream: Stream, params: Any, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        grid = (-(-out.size // _ELEMENTS_A_BLOCK),)
        stream.launch(
            cast_kernel(inputs[0].dtype, out.dtype), grid, _THREADS, [inputs[0].pointer, out.pointer, out.size]
        )
