"""What the noise operators share."""

from collections.abc import Sequence

import numpy as np

from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Input, KernelOperator, Output, Plan
from feedline_server.graph.kernel import Kernel, Stream, copied, table_of
from feedline_server.graph.ragged import DeviceRagged, Extents, Spec, Stored
from feedline_server.native.floats import DOUBLE, SINGLE, converter
from feedline_server.ops.common.axes import INTEGERS, require_type
from feedline_server.ops.common.groups import THREADS, by_groups
from feedline_server.ops.random.base import RandomOperator

# Elements at a time on the CPU, which stay in the first cache.
RUN = 2048
# Drawing takes far longer than moving the data, so wider groups would only make the kernels larger.
_WIDTH = 4


class Noise(RandomOperator, KernelOperator):
    """Its params are a table with a row for each sample."""

    data = Input("Numbers of any type, shape and layout.")
    result = Output("The noisy samples, of the same type.")

    kernel_name: str  # also that of its file

    def columns(self, batch: Batch, source: Extents) -> dict[str, np.ndarray]:
        """What its kernels need to know of each sample, besides `source`, `target`, `count` and `key`."""
        raise NotImplementedError

    def kernel_types(self, dtype: np.dtype) -> dict[str, np.dtype]:
        return {"Element": dtype, "Real": _real(dtype)}

    def infer(self, source: Spec) -> Spec:
        require_type(source.dtype, (*INTEGERS, "float16", "float32", "float64"))
        return source

    def plan(self, batch: Batch, source: Extents) -> Plan:
        unplaced = dict.fromkeys(["source", "target"], np.zeros(len(source), np.int64))
        keys = self.sample_keys(batch).view(np.int64)
        return Plan(source.shapes, table_of(**unplaced, count=source.counts, key=keys, **self.columns(batch, source)))

    def gpu(self, stream: Stream, params: np.ndarray, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        file = f"noise/{self.kernel_name}.cu"
        kernel = Kernel.of(file, f"{self.kernel_name}_noise", Sample=params.dtype, **self.kernel_types(out.dtype))
        stream.launch(*by_groups(kernel, _WIDTH, out.counts), THREADS, [stream.upload(placed(params, inputs[0], out))])


def placed(params: np.ndarray, source: Stored, target: Stored) -> np.ndarray:
    table = copied(params)
    table["source"], table["target"] = source.addresses, target.addresses
    return table


def through_floats(dtype: np.dtype) -> tuple[np.ndarray, int, int, int]:
    """For a CPU loop: room for a run, the loops that fill and empty that, and the size of an element."""
    real = _real(dtype)
    return np.empty(RUN, real), converter(dtype, real), converter(real, dtype), dtype.itemsize


def _real(dtype: np.dtype) -> np.dtype:
    return SINGLE if np.can_cast(dtype, SINGLE) else DOUBLE
