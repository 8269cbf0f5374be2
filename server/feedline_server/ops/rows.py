"""permute_batch and batch_permutation, and the base of the operators that move whole samples between rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.data.order import rng
from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, HostOperator, Input, KernelOperator, Output, Plan, operator
from feedline_server.graph.kernel import Stream
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec
from feedline_server.ops.join.kernels import copy_on_cpu, copy_on_gpu
from feedline_server.ops.random.base import RandomOperator


class RowCopy(KernelOperator):
    """Each sample of its result is a copy of one sample of an input."""

    def sources(self, params: np.ndarray, inputs: Sequence[Ragged | DeviceRagged]) -> np.ndarray:
        """The address of each."""
        raise NotImplementedError

    def cpu(self, params: np.ndarray, inputs: Sequence[Ragged], out: Ragged) -> None:
        copy_on_cpu(out.addresses, self.sources(params, inputs), out.counts, out.dtype.itemsize)

    def gpu(self, stream: Stream, params: np.ndarray, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        copy_on_gpu(stream, out.addresses, self.sources(params, inputs), out.counts, out.dtype.itemsize)


@operator("permute_batch")
class PermuteBatch(RowCopy):
    """Give each row the sample of another row. Rows may be repeated or left out.

    Its result depends on which samples share a batch, and so on the batch size and the number of ranks.
    """

    data = Input("Any tensors.")
    result = Output("The samples in their new order.")

    indices: PerSample = Arg(
        "int",
        "The row that each row takes: a list as long as the batch, or a node such as `batch_permutation`.",
        required=True,
        many=True,
        per_sample=True,
        minimum=0,
    )

    reads_other_rows = True

    def infer(self, source: Spec) -> Spec:
        if self.indices.length not in (None, 1) or (self.indices.spec and self.indices.spec.dtype.kind not in "iu"):
            raise ArgumentError("the node given for 'indices' must hold one integer for each sample.")
        return replace(source, value=None)

    def plan(self, batch: Batch, source: Extents) -> Plan:
        given = self.indices.values(batch).astype(np.int64)
        rows = given.ravel() if self.indices.ref else given[0]
        if len(rows) != len(batch):
            raise ArgumentError(
                f"'indices' has {len(rows)} values, but this batch has {len(batch)} samples. "
                "fn.batch_permutation suits batches of any size."
            )
        refuse_rows(rows >= len(batch), lambda row: f"a batch of {len(batch)} samples has no row {rows[row]}.")
        return Plan(source.shapes[rows], rows)

    def sources(self, params: np.ndarray, inputs: Sequence[Ragged | DeviceRagged]) -> np.ndarray:
        return inputs[0].addresses[params]


@operator("batch_permutation")
class BatchPermutation(RandomOperator, HostOperator):
    """Draw a row of the batch for each row, for `permute_batch`.

    Padding and stand-ins for bad samples are drawn like any other row.
    """

    branch = Input("Any value of the branch whose rows are drawn. Inside an `if`, Python passes one.", optional=True)
    rows = Output("One int32 for each sample.")

    allow_repetitions: bool = Arg("bool", "Draw each row on its own, so that some come twice and some never.", False)
    no_fixed_points: bool = Arg("bool", "No row draws itself, unless it is alone in its batch.", False)

    def infer(self, *inputs: Spec) -> Spec:
        return Spec(np.dtype(np.int32), ())

    def compute(self, batch: Batch, *inputs: Extents) -> Ragged:
        own = np.arange(len(batch))
        # Padding repeats a position, so the row goes into the key too.
        row_keys = rng.derive(self.sample_keys(batch), own)
        avoid = self.no_fixed_points and len(own) > 1
        if self.allow_repetitions:
            drawn = (rng.uniform(row_keys, 1) * (len(own) - avoid)).astype(np.int64)
            return Ragged.from_dense((drawn + (avoid & (drawn >= own))).astype(np.int32))
        # At least a third of all permutations have no fixed point.
        while ((drawn := np.argsort(row_keys, kind="stable")) == own).any() and avoid:
            row_keys = rng.derive(row_keys, own)
        return Ragged.from_dense(drawn.astype(np.int32))
