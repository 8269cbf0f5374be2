"""The most memory that a loader or a runner's call takes in a worker, from the sizes of its largest batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from feedline_server.engine.compile.program import Program
from feedline_server.engine.memory.arenas import with_room
from feedline_server.engine.read_threads import MOST_HOST_THREADS
from feedline_server.worker.transport.base import Transport

# Its threads, gRPC's buffers, and the record of what it has asked for.
_STREAM_BYTES = 1 << 20
# For each row: an operator's shapes and arguments, and a decoder's parsed header with its Huffman tables.
_OPERATOR_ROW_BYTES, _DECODER_ROW_BYTES = 256, 8192


class BatchSizes(NamedTuple):
    """One batch's bytes."""

    inputs: int = 0  # a call's samples
    tables: int = 0  # what describes its rows
    host: int = 0  # what its host stage claims
    kernels: int = 0  # what its kernels work in
    outputs: int = 0
    shared: bool = False  # its kernels run on the threads for shared batches

    @property
    def host_stage(self) -> int:
        """A batch that outgrows its arena's block holds up to twice what it claims."""
        return self.tables + 2 * self.host

    def covering(self, other: "BatchSizes") -> "BatchSizes":
        return BatchSizes._make(map(max, self, other))


class Cost(NamedTuple):
    host: int
    gpu: int


def row_bytes(program: Program) -> int:
    decoders = sum(op.schema.role == "decoder" for op in program.graph.operators)
    return _DECODER_ROW_BYTES * decoders + _OPERATOR_ROW_BYTES * len(program.operators)


@dataclass(frozen=True)
class CostModel:
    """The defaults are those of a call, which has one batch and one buffer for its outputs."""

    on_gpu: bool
    transport: Transport
    most_launched: int = 1
    spare_slots: int = 0

    def slots(self, batches: int) -> int:
        return min(batches, self.most_launched) + self.spare_slots

    def cost(self, sizes: BatchSizes, batches: int = 1, idle_slots: Sequence[int] = ()) -> Cost:
        slots = [with_room(sizes.outputs)] * self.slots(batches) + [*idle_slots]
        host, gpu = self.transport.cost(slots, max(sizes.inputs, sizes.outputs))
        host += _STREAM_BYTES + with_room(sizes.inputs) + batches * sizes.host_stage
        kernels = min(batches, self.most_launched + sizes.shared * MOST_HOST_THREADS) * sizes.kernels
        # On a GPU kernels work in an arena too.
        return Cost(host, gpu + 2 * kernels) if self.on_gpu else Cost(host + kernels, gpu)
