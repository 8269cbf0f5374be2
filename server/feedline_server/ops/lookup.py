"""lookup_table"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg, Input, KernelOperator, Output, Plan, operator
from feedline_server.graph.kernel import Kernel, Stream
from feedline_server.graph.lowering import CompositeOperator, Lowering
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec
from feedline_server.native.primitives import native, pointer
from feedline_server.ops.common.axes import INTEGERS, require_type
from feedline_server.ops.common.convert import convert
from feedline_server.ops.common.groups import THREADS, by_groups, group_width
from feedline_server.ops.common.pieces import Pieces
from feedline_server.ops.constant import Const


@operator("lookup_table")
class LookupTable(CompositeOperator):
    """Replace each element by the value that a table has for it."""

    data = Input("Integers.")
    result = Output("The values, in the same shapes and layout.")

    keys: list[int] = Arg("int", "Of a repeated key, the last counts.", [], many=True, minimum=0, maximum=65535)
    values: np.ndarray = Arg("float", "A value for each key.", [], many=True, finite=False)
    default_value: np.ndarray = Arg("float", "The value for any other element.", 0.0, finite=False)
    dtype: np.dtype = Arg("dtype", "The type that the values are converted to, as by `cast`.", "float32")

    def check(self) -> None:
        if len(self.keys) != len(self.values):
            raise ArgumentError(f"there are {len(self.keys)} keys and {len(self.values)} values. Give one for each.")

    def infer(self, source: Spec) -> Spec:
        require_type(source.dtype, INTEGERS)
        return replace(source, dtype=self.dtype)

    def lower(self, parts: Lowering, source: str) -> None:
        table = np.full(max(self.keys, default=-1) + 2, self.default_value)
        for key, value in zip(self.keys, self.values, strict=True):
            table[key] = value
        parts.add(_Lookup, source, parts.add(Const, numbers=convert(table, self.dtype)))


class _Lookup(KernelOperator):
    """The second input is a constant table, whose last value serves every element that is not a place before it."""

    follows_shapes = True

    def infer(self, keys: Spec, table: Spec) -> Spec:
        return replace(keys, dtype=table.dtype)

    def plan(self, batch: Batch, keys: Extents, table: Extents) -> Plan:
        return Plan(keys.shapes, Pieces.of_samples(count=keys.counts))

    def cpu(self, params: Pieces, inputs: Sequence[Ragged], out: Ragged) -> None:
        keys, table = inputs
        _look_up(params.placed(keys, out), np.empty(0, keys.dtype), table.data.view(f"u{out.dtype.itemsize}"))

    def gpu(self, stream: Stream, params: Pieces, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        keys, table = inputs
        samples = params.placed(keys, out)
        types = {"Sample": samples.dtype, "Key": keys.dtype, "Value": np.dtype(f"u{out.dtype.itemsize}")}
        kernel = Kernel.of("lookup.cu", "look_up", **types)
        arguments = [stream.upload(samples), table.pointer, table.size - 1]
        stream.launch(*by_groups(kernel, group_width([keys.dtype, out.dtype]), out.counts), THREADS, arguments)


@native
def _look_up(samples: np.ndarray, key: np.ndarray, table: np.ndarray) -> None:
    """`key` only gives the type of the keys."""
    last = np.uint64(len(table) - 1)
    for sample in samples:
        keys, values = pointer(sample.source, key), pointer(sample.target, table)
        for i in range(sample.count):
            values[i] = table[min(np.uint64(keys[i]), last)]
