"""preemphasis_filter"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feedline_server.graph.context import Batch, PerSample
from feedline_server.graph.declaration import Arg, Input, Output, Plan, operator
from feedline_server.graph.kernel import Kernel, Stream, table_of
from feedline_server.graph.lowering import CompositeOperator, Lowering
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec
from feedline_server.native.primitives import native, pointer
from feedline_server.ops.cast import as_type
from feedline_server.ops.common.groups import THREADS, by_groups, group_width
from feedline_server.ops.common.owned import OwnedKernel

# The place of the value that stands before the first, or -1 for a zero.
_BEFORE = {"zero": -1, "clamp": 0, "reflect": 1}


@operator("preemphasis_filter")
class PreemphasisFilter(CompositeOperator):
    """Strengthen high frequencies: `x[t] - preemph_coeff * x[t - 1]`."""

    data = Input("Signals of one channel. Several axes are taken as one, but a decoder's channels are refused.")
    result = Output("The same shapes and layout.")

    preemph_coeff: PerSample = Arg("float", "How much of the previous value is taken away.", 0.97, per_sample=True)
    border: str = Arg("str", "What `x[-1]` is: 0, `x[0]` or `x[1]`.", "clamp", choices=list(_BEFORE))
    dtype: np.dtype = Arg("dtype", "The type to convert to, as `cast` does.", "float32")

    def infer(self, source: Spec) -> Spec:
        return replace(source, dtype=self.dtype)

    def lower(self, parts: Lowering, source: str) -> None:
        signal = as_type(parts, source, "float64" if parts.specs[source].dtype == np.float64 else "float32")
        as_type(parts, parts.add(_Difference, signal, owner=self, before=_BEFORE[self.border]), self.dtype)


class _Difference(OwnedKernel):
    owner: PreemphasisFilter
    before: int

    def plan(self, batch: Batch, source: Extents) -> Plan:
        return Plan(source.shapes, self.owner.preemph_coeff.values(batch).astype(source.dtype))

    def cpu(self, params: np.ndarray, inputs: Sequence[Ragged], out: Ragged) -> None:
        _subtract_previous(inputs[0].addresses, out.addresses, out.counts, params, self.before)

    def gpu(self, stream: Stream, params: np.ndarray, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        samples = table_of(source=inputs[0].addresses, target=out.addresses, count=out.counts, coefficient=params)
        kernel = Kernel.of("audio/preemphasis.cu", "subtract_previous", Sample=samples.dtype, T=out.dtype)
        arguments = [stream.upload(samples), self.before]
        stream.launch(*by_groups(kernel, group_width([out.dtype]), out.counts), THREADS, arguments)


@native
def _subtract_previous(
    sources: np.ndarray, targets: np.ndarray, counts: np.ndarray, coefficients: np.ndarray, before: int
) -> None:
    for row in range(len(counts)):
        source, target = pointer(sources[row], coefficients), pointer(targets[row], coefficients)
        count, coefficient = counts[row], coefficients[row]
        if count:
            target[0] = source[0] if before < 0 else source[0] - coefficient * source[min(before, count - 1)]
        for i in range(1, count):
            target[i] = source[i] - coefficient * source[i - 1]
