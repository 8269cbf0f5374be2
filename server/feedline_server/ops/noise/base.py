"""What the noise operators share."""

from collections.abc import Sequence

import numpy as np

from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Input, KernelOperator, Output, Plan
from feedline_server.graph.kernel import Kernel, Stream
from feedline_server.graph.ragged import DeviceRagged, Extents, Spec
from feedline_server.native.floats import DOUBLE, SINGLE, converter
from feedline_server.ops.common.axes import INTEGERS, require_type
from feedline_server.ops.common.groups import THREADS, by_groups
from feedline_server.ops.common.pieces import Pieces
from feedline_server.ops.random.base import RandomOperator

# Elements at a time on the CPU, which stay in the first cache.
RUN = 2048
# Drawing takes far longer than moving the data, so wider groups would only make the kernels larger.
_WIDTH = 4


class Noise(RandomOperator, KernelOperator):
    data = Input("Numbers of any type, shape and layout.")
    result = Output("The noisy samples, of the same type.")

    def columns(self, batch: Batch, source: Extents) -> dict[str, np.ndarray]:
        """What its kernels need to know of each sample, besides `source`, `target`, `count` and `key`."""
        return {arg.name: getattr(self, arg.name).values(batch) for arg in self.schema.args if arg.per_sample}

    def kernel_types(self, dtype: np.dtype) -> dict[str, np.dtype]:
        return {"Element": dtype, "Real": _real(dtype)}

    def infer(self, source: Spec) -> Spec:
        require_type(source.dtype, (*INTEGERS, "float16", "float32", "float64"))
        return source

    def plan(self, batch: Batch, source: Extents) -> Plan:
        keys = self.sample_keys(batch).view(np.int64)
        return Plan(source.shapes, Pieces.of_samples(count=source.counts, key=keys, **self.columns(batch, source)))

    def gpu(self, stream: Stream, params: Pieces, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        name, samples = self.schema.name.removeprefix("noise."), params.placed(inputs[0], out)
        kernel = Kernel.of(f"noise/{name}.cu", f"{name}_noise", Sample=samples.dtype, **self.kernel_types(out.dtype))
        stream.launch(*by_groups(kernel, _WIDTH, out.counts), THREADS, [stream.upload(samples)])


def through_floats(dtype: np.dtype) -> tuple[np.ndarray, int, int, int]:
    """For a CPU loop: room for a run, the loops that fill and empty that, and the size of an element."""
    real = _real(dtype)
    return np.empty(RUN, real), converter(dtype, real), converter(real, dtype), dtype.itemsize


def _real(dtype: np.dtype) -> np.dtype:
    return SINGLE if np.can_cast(dtype, SINGLE) else DOUBLE
