"""Plans a round for a batch, in a number of NumPy calls that does not grow with its cases."""

from collections.abc import Mapping, Sequence

import numpy as np

from feedline._core.schema import Ref
from feedline_server.graph.context import Batch, SampleError, refuse_rows
from feedline_server.graph.declaration import KernelOperator, Plan
from feedline_server.graph.document import Node, blaming
from feedline_server.graph.ragged import Extents, Ragged
from feedline_server.ops.augment.on_cpu import augment_on_cpu
from feedline_server.ops.augment.on_gpu import augment_on_gpu
from feedline_server.ops.augment.operations import PIECE, Case, Operation, Round, Sampling
from feedline_server.ops.colour.equalize import refuse_uncountable
from feedline_server.ops.common.borders import CONSTANT
from feedline_server.ops.gather.subscript import outside_axis
from feedline_server.ops.image.base import MAX_EXTENT
from feedline_server.ops.transforms.matrices import applied


class Augment(KernelOperator):
    """Each sample takes the first case whose number in `equals` its predicate has, or else the last case.

    `reads` gives, for the predicate and each value that the cases name, one that has just this operator's rows.
    """

    cpu = staticmethod(augment_on_cpu)
    gpu = staticmethod(augment_on_gpu)

    def __init__(
        self, node: Node, predicate: str, equals: Sequence[int], cases: Sequence[Case], reads: Mapping[str, str]
    ) -> None:
        refs = {name: Ref(own) for name, own in reads.items()}
        self.node = Node("augment", node.label, node.inputs, refs, node.outputs)
        self._predicate, self._equals, self._cases, self._reads = predicate, np.array(equals), cases, reads
        self._sampling = next((case.sampling for case in cases if case.sampling), Sampling(True, CONSTANT, 0))
        # One table has the entries of all cases.
        counts = np.array([len(case.lookup.values) for case in cases])
        self._firsts = np.cumsum(counts) - counts
        self._matrices = np.zeros((counts.sum(), *PIECE["matrix"].shape))
        for first, case in zip(self._firsts, cases, strict=True):
            entries, width = case.lookup.values.shape
            self._matrices[first : first + entries, :width] = case.lookup.values
        self._operations = np.array([case.operation for case in cases])
        self._centred = np.array([case.is_centred for case in cases])
        scales = [case.scale for case in cases]
        self._scaled = {scale: np.array([own == scale for own in scales]) for scale in scales if scale}
        names = dict.fromkeys(name for case in cases for name in case.lookup.indices)
        self._axes = {name: np.array([_axis(case, name) for case in cases]).T for name in names}

    def plan(self, batch: Batch, source: Extents) -> Plan:
        matches = np.ones((len(batch), len(self._cases)), bool)
        matches[:, :-1] = self._numbers(batch, self._predicate)[:, None] == self._equals
        cases = matches.argmax(axis=1)
        operations, sides = self._operations[cases], source.shapes[:, -3:-1]
        pixels = sides[:, 0] * sides[:, 1]
        refuse_uncountable(pixels * (operations >= Operation.CONTRAST))
        refuse_rows(
            (sides > MAX_EXTENT) & (operations == Operation.WARP)[:, None],
            lambda row: f"the input is over the limit of {MAX_EXTENT:,} pixels across.",
        )
        matrices = self._matrices[self._entries(batch, cases)]
        self._place_warps(batch, matrices[:, :6].reshape(-1, 2, 3), cases, sides)

        frames = source.counts // np.maximum(3 * pixels, 1) * (operations != Operation.NOTHING)
        batch.claim(int(frames.sum()) * PIECE.itemsize)
        samples = np.arange(len(batch)).repeat(frames)
        table = np.zeros(len(samples), PIECE)
        table["height"], table["width"] = sides[samples].T
        table["pixels"], table["operation"], table["matrix"] = pixels[samples], operations[samples], matrices[samples]
        earlier_frames = np.arange(len(samples)) - samples.searchsorted(samples)
        table["source"] = table["target"] = 3 * table["pixels"] * earlier_frames
        return Plan(source.shapes, Round(samples, table, self._sampling))

    def _numbers(self, batch: Batch, name: str, place: int = 0) -> np.ndarray:
        value = batch.values[self._reads[name]]
        assert isinstance(value, Ragged)
        return value.data[value.starts + place]

    def _entries(self, batch: Batch, cases: np.ndarray) -> np.ndarray:
        entries = self._firsts[cases]
        for name, axis in self._axes.items():
            extents, strides = axis[:, cases]
            index = self._numbers(batch, name) * np.minimum(strides, 1.0)
            if (outside := (index < -extents) | (index >= extents)).any():
                row = int(outside.argmax())
                lookup = self._cases[cases[row]].lookup
                with blaming(lookup.label):
                    raise SampleError(row, outside_axis(index[row], list(lookup.indices).index(name), extents[row]))
            entries += index.astype(np.int64) % extents * strides
        return entries

    def _place_warps(self, batch: Batch, matrices: np.ndarray, cases: np.ndarray, sides: np.ndarray) -> None:
        """Give the offsets what depends on the sample."""
        for scale, has_it in self._scaled.items():
            rows = has_it[cases]
            # Two float32 multiply exactly in float64, so the table gets the product that float32 gives.
            matrices[rows, :, 2] *= self._numbers(batch, *scale)[rows, None].astype(np.float32)
        rows = self._centred[cases]
        centres = sides[rows, ::-1] / 2
        matrices[rows, :, 2] = centres - applied(matrices[rows, :, :2], centres)


def _axis(case: Case, name: str) -> tuple[int, int]:
    """The extent and the stride of the axis of its table that a value indexes. The stride is 0 if there is none."""
    stride = 1
    for own, extent in reversed(case.lookup.indices.items()):
        if own == name:
            return extent, stride
        stride *= extent
    return 1, 0
