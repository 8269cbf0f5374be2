"""The most memory that a loader takes in a worker, from the sizes of its largest batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from feedline._core.settings import QueueDepth
from feedline_server.engine.compile.program import Program
from feedline_server.worker.transport.base import Transport

# A `for` loop still holds one batch while it asks for the next.
SPARE_SLOTS = 2
# Its threads, gRPC's buffers, and the record of what it has asked for.
_STREAM_BYTES = 1 << 20
# For each row: an operator's shapes and arguments, and a decoder's parsed header with its Huffman tables.
_OPERATOR_ROW_BYTES, _DECODER_ROW_BYTES = 256, 8192


class BatchSizes(NamedTuple):
    """One batch's bytes."""

    host: int = 0  # all that the host stage can take for it
    kernels: int = 0
    output: int = 0
    kernel_lanes: int = 0  # how many such batches can be in kernels at once

    def covering(self, other: "BatchSizes") -> "BatchSizes":
        return BatchSizes(*map(max, self, other))


class Cost(NamedTuple):
    host: int
    gpu: int


def row_bytes(program: Program) -> int:
    """What the host stage keeps for each row of a batch, besides its data."""
    decoders = sum(op.schema.role == "decoder" for op in program.graph.operators)
    return _DECODER_ROW_BYTES * decoders + _OPERATOR_ROW_BYTES * len(program.operators)


def host_bytes(claimed: int, rows: int, each_row: int) -> int:
    """A batch that outgrows its arena's block holds up to twice what it claims."""
    return 2 * claimed + rows * each_row


@dataclass(frozen=True)
class CostModel:
    """What a number of lanes cost. A lane is room for one batch, from the start of its host stage to its delivery."""

    depth: QueueDepth
    on_gpu: bool
    transport: Transport

    def slots(self, lanes: int) -> int:
        return min(lanes, self.depth.gpu_size) + SPARE_SLOTS

    def slot_bytes(self, size: BatchSizes) -> int:
        return size.output + size.output // 4

    def cost(self, size: BatchSizes, lanes: int, idle_slots: Sequence[int] = ()) -> Cost:
        host, gpu = self.transport.cost([self.slot_bytes(size)] * self.slots(lanes) + [*idle_slots], size.output)
        host += _STREAM_BYTES + lanes * size.host
        kernels = min(lanes, size.kernel_lanes) * size.kernels
        return Cost(host, gpu + 2 * kernels) if self.on_gpu else Cost(host + kernels, gpu)
