"""element_extract and sequence_rearrange, which copy whole frames with the kernels of `cat`."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, SampleError, refuse_rows
from feedline_server.graph.declaration import Arg, Input, KernelOperator, Operator, Output, Plan, operator
from feedline_server.graph.kernel import Stream, table_of
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec, Stored
from feedline_server.ops.common.axes import INTEGERS, require_type
from feedline_server.ops.common.pieces import Pieces
from feedline_server.ops.join.kernels import copy_on_cpu, copy_on_gpu
from feedline_server.ops.rows import RowCopy

_SEQUENCES = "Tensors whose first axis counts frames. A layout must start with F."
# Its rows of the tables, and the arrays that lead to them.
_BYTES_A_FRAME = 256


def _require_frames(source: Spec) -> None:
    if not source.ndim:
        raise ArgumentError("needs sequences, but the samples are scalars.")
    if source.layout[:1] not in ("", "F"):
        raise ArgumentError(f"the layout {source.layout!r} must start with F. Use fn.transpose or fn.reshape first.")


def _no_such_frame(argument: str, frame: int, length: int) -> str:
    return f"'{argument}' asks for frame {frame}, but the sequence has {length} frames, counted from 0."


@operator("element_extract")
class ElementExtract(RowCopy):
    """Take frames out of sequences, each as an output of its own."""

    data = Input(_SEQUENCES)
    element = Output("That frame of each sample, without the first axis.", for_each="element_map")

    element_map: list[int] = Arg("int", "The frames to take.", required=True, many=True, minimum=0)

    follows_shapes = True
    copies_a_part = True

    def check(self) -> None:
        if not self.element_map:
            raise ArgumentError("'element_map' is empty. Give at least one frame.")

    def infer(self, source: Spec) -> tuple[Spec, ...]:
        _require_frames(source)
        if (length := source.shape[0]) is not None and max(self.element_map) >= length:
            raise ArgumentError(_no_such_frame("element_map", max(self.element_map), length))
        return (Spec(source.dtype, source.shape[1:], source.layout[1:]),) * len(self.element_map)

    def split(self) -> Sequence[Operator]:
        parts = [copy.copy(self) for _ in self.element_map]
        for part, frame, output in zip(parts, self.element_map, self.node.outputs, strict=True):
            part.element_map, part.node = [frame], replace(self.node, outputs=[output])
        return parts

    def plan(self, batch: Batch, source: Extents) -> Plan:
        (frame,), lengths = self.element_map, source.shapes[:, 0]
        refuse_rows(lengths <= frame, lambda row: _no_such_frame("element_map", frame, lengths[row]))
        return Plan(source.shapes[:, 1:], source.counts // lengths * (frame * source.dtype.itemsize))

    def sources(self, params: np.ndarray, inputs: Sequence[Stored]) -> np.ndarray:
        return inputs[0].addresses + params


@operator("sequence_rearrange")
class SequenceRearrange(KernelOperator):
    """Put the frames of sequences in another order. Frames may be repeated or left out."""

    data = Input(_SEQUENCES)
    result = Output("The new sequences.")

    new_order: PerSample = Arg(
        "int",
        "For each new frame, the old one. Lists may differ in length, but none may be empty.",
        required=True,
        many=True,
        per_sample=True,
        minimum=0,
    )

    follows_shapes = True
    copies_a_part = True

    def infer(self, source: Spec) -> Spec:
        _require_frames(source)
        order = self.new_order
        if order.spec:
            require_type(order.spec.dtype, INTEGERS, "'new_order'")
            if order.spec.ndim > 1:
                raise ArgumentError(f"'new_order' must be a list for each sample, but has {order.spec.ndim} axes.")
        elif not order.constant:
            raise ArgumentError("'new_order' is empty. Give at least one frame.")
        elif (length := source.shape[0]) is not None and max(order.constant) >= length:
            raise ArgumentError(_no_such_frame("new_order", max(order.constant), length))
        return replace(source, shape=(order.length if order.ref else len(order.constant), *source.shape[1:]))

    def plan(self, batch: Batch, source: Extents) -> Plan:
        ref = self.new_order.ref
        frames = batch.values[ref].offsets[-1] if ref else len(batch) * len(self.new_order.constant)
        batch.claim(_BYTES_A_FRAME * int(frames))
        order, shapes = self.new_order.ragged(batch), source.shapes.copy()
        refuse_rows(order.counts == 0, lambda row: "'new_order' is empty. Give at least one frame.")
        rows = np.repeat(np.arange(len(batch)), order.counts)
        lengths = shapes[rows, 0]
        if (beyond := order.data >= lengths).any():
            first = beyond.argmax()
            raise SampleError(int(rows[first]), _no_such_frame("new_order", int(order.data[first]), lengths[first]))
        sizes, places = source.counts[rows] // lengths, np.arange(len(rows)) - order.offsets[rows]
        shapes[:, 0] = order.counts
        table = table_of(source=order.data.astype(np.int64) * sizes, target=places * sizes, count=sizes)
        return Plan(shapes, Pieces(rows, table))

    def cpu(self, params: Pieces, inputs: Sequence[Ragged], out: Ragged) -> None:
        copy_on_cpu(*_copies(params, inputs[0], out))

    def gpu(self, stream: Stream, params: Pieces, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        copy_on_gpu(stream, *_copies(params, inputs[0], out))


def _copies(frames: Pieces, source: Stored, out: Stored) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """To the kernels, each frame is a sample."""
    table, size = frames.table, out.dtype.itemsize
    targets, sources = out.addresses[frames.samples], source.addresses[frames.samples]
    return targets + table["target"] * size, sources + table["source"] * size, table["count"].copy(), size
