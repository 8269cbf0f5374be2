"""One Run call, from start to end on the call's own thread. The worker keeps nothing that a later result depends on."""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import grpc
import numpy as np

from feedline._core.order import Rows
from feedline._core.schema import ENUMS, brief
from feedline._core.settings import check_pipeline_name
from feedline._graph.external_source import check_sample_type
from feedline._graph.inputs import common_rows, require_names
from feedline._transport.chunks import IncomingChunks, encode_chunks
from feedline.errors import ArgumentError, DataError
from feedline.v1 import worker_pb2 as wire
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import sample_count
from feedline_server.engine.compile.program import Prepared, Program, task_for
from feedline_server.engine.fair_share import FairQueue
from feedline_server.engine.job import explained
from feedline_server.engine.memory.arenas import ALIGNMENT
from feedline_server.graph.context import Task
from feedline_server.graph.document import blaming
from feedline_server.graph.ragged import MAX_AXES, Extents, Ragged, Spec
from feedline_server.worker.memory.call_buffers import CallBuffers
from feedline_server.worker.memory.cost import BatchSizes, row_bytes
from feedline_server.worker.programs.with_inputs import ProgramsWithInputs
from feedline_server.worker.rpc.feed import MAX_COUNTER
from feedline_server.worker.state import WorkerState

_ACCEPTED = wire.RunResponse(accepted=wire.Accepted()).SerializeToString()

# As `parse_run_message` gives them.
Requests = Iterator[wire.RunRequest | np.ndarray]


def serve_run(requests: Requests, state: WorkerState, caller: str, chunk_bytes: int) -> Generator[bytes, None, None]:
    """Yields serialized responses. The calls of one `caller` have one share of the threads and the GPU."""
    with contextlib.suppress(grpc.RpcError):  # the caller has gone
        first = next(requests, None)
        if not (isinstance(first, wire.RunRequest) and first.HasField("call")):
            raise ArgumentError("expected 'call' as the stream's first message.")
        call = first.call
        if call.suspicion not in wire.Suspicion.values():
            raise ArgumentError(f"the worker does not know suspicion {call.suspicion}.")
        with state.versions.using(check_pipeline_name(call.pipeline), call.version, call.digest) as programs:
            if not isinstance(programs, ProgramsWithInputs):
                raise ArgumentError(f"pipeline '{call.pipeline}' takes no inputs. Read it with Feed, as a loader does.")
            run = _Run(call, programs, state, state.queue_of(caller))
            with state.call_buffers.using() as buffers:
                buffers.reserve(BatchSizes(inputs=run.inputs.nbytes, tables=run.inputs.table_bytes))
                yield _ACCEPTED
                try:
                    batch, outputs = run.answer(IncomingChunks(requests), buffers)
                except Exception as error:
                    if not isinstance(error, grpc.RpcError):
                        state.totals.add_failure(call.pipeline)
                    raise explained(error) from None
                state.totals.add_batch(call.pipeline, batch)
                yield wire.RunResponse(batch=batch).SerializeToString()
                yield from encode_chunks(outputs, chunk_bytes)


class _Run:
    def __init__(self, call: wire.Call, programs: ProgramsWithInputs, state: WorkerState, queue: FairQueue) -> None:
        self.inputs = _Inputs(programs.graph, call.inputs)
        self._rows = _rows_of(call, self.inputs.rows, programs.graph)
        self._suspicion = call.suspicion
        self._programs = programs
        self._state = state
        self._queue = queue

    def answer(self, chunks: IncomingChunks, buffers: CallBuffers) -> tuple[wire.Batch, list[np.ndarray]]:
        """The batch, and each output's bytes. Its working memory is free again on return."""
        fed = self.inputs.receive(chunks, buffers.inputs.room_for(self.inputs.nbytes))
        task = replace(task_for([self._rows]), fed=fed)
        program = self._programs.program_for(task, self._state.engine)
        batch = self._prepare(program, task, buffers)
        self._compute(batch, destination := buffers.outputs.room_for(batch.nbytes))
        answer = wire.Batch(indices=program.indices(batch.task).tobytes(), mask=batch.task.mask.tobytes())
        for _, output, _ in batch.places:
            shapes = output.shapes
            answer.outputs.add(
                dtype=output.dtype.name, offset=answer.size, ndim=shapes.shape[1], shapes=shapes.tobytes()
            )
            answer.size += output.nbytes
        # Without the gaps between them, which hold what other calls left there.
        return answer, [destination[offset:][: output.nbytes] for _, output, offset in batch.places]

    def _prepare(self, program: Program, task: Task, buffers: CallBuffers) -> Prepared:
        engine, inputs, workspace = self._state.engine, self.inputs, buffers.workspace._replace(queue=self._queue)
        buffers.reserve(BatchSizes(tables=inputs.table_bytes + inputs.rows * row_bytes(program)))
        self._state.check_batch(program, task, self._suspicion)
        batch = engine.prepare(program, task, workspace, lambda claimed: buffers.reserve(BatchSizes(host=claimed)))
        uploads = inputs.nbytes if engine.gpu else 0
        buffers.reserve(BatchSizes(kernels=batch.kernel_bytes + uploads, outputs=batch.nbytes))
        return batch

    def _compute(self, batch: Prepared, destination: np.ndarray) -> None:
        with contextlib.ExitStack() as stack:
            if launch_limit := self._state.launch_limit:
                launch_limit.add(self._queue, wait=True)
                stack.callback(launch_limit.remove, self._queue)
            with batch.program.naming_samples(batch.task):
                self._state.engine.start(batch, destination).wait()


def _rows_of(call: wire.Call, count: int, graph: CheckedGraph) -> Rows:
    if max(call.epoch, call.position) > MAX_COUNTER:
        raise ArgumentError(f"a call's epoch and position may be at most {MAX_COUNTER:,}.")
    if (samples := sample_count(graph)) is None:
        return Rows(call.seed, call.epoch, call.position, count)
    begin, end = graph.sharding.bounds(samples, call.epoch)
    if call.position + count > end - begin:
        raise ArgumentError(
            f"the call has {count:,} rows from position {call.position:,}, and {graph.row_readers[0].node.label} has "
            f"only {end - begin:,} samples in an epoch. Send fewer, or start at a lower position."
        )
    return Rows(call.seed, call.epoch, begin + call.position, count)


class _Declared(NamedTuple):
    label: str
    spec: Spec
    size: int
    offset: int  # of its samples, in the call's memory


class _Inputs:
    """Raises unless a call's inputs suit the graph's sources. Nothing that the caller says of them is trusted.

    Attributes:
        nbytes: The memory that the samples take.
        table_bytes: What their extents and offsets take besides.
    """

    def __init__(self, graph: CheckedGraph, inputs: Sequence[wire.Input]) -> None:
        values = {source.input_name: value for value, source in graph.external_sources.items()}
        require_names([each.name for each in inputs], list(values))
        self.rows = common_rows(inputs)
        self.nbytes = self.table_bytes = 0
        self._inputs: dict[str, _Declared] = {}
        for each in inputs:
            with blaming(label := f"input '{each.name}'"):
                if (value := values[each.name]) in self._inputs:
                    raise ArgumentError("it is given twice.")
                if each.dtype not in ENUMS["dtype"]:
                    raise DataError(
                        f"its dtype is {brief(each.dtype)}, and must be one of {', '.join(ENUMS['dtype'])}."
                    )
                if each.ndim > MAX_AXES:
                    raise DataError(f"its samples have {each.ndim} axes, and the limit is {MAX_AXES}.")
                dtype, shape = np.dtype(each.dtype), (None,) * each.ndim
                layout = check_sample_type([(dtype, shape)], each.layout, graph.external_sources[value].declared).layout
            self._inputs[value] = _Declared(label, Spec(dtype, shape, layout), each.size, self.nbytes)
            self.nbytes += each.size + -each.size % ALIGNMENT
            self.table_bytes += 16 * self.rows * (each.ndim + 1)

    def receive(self, chunks: IncomingChunks, memory: np.ndarray) -> dict[str, Ragged]:
        """Each source's batch, by its value."""
        fed = {}
        for value, declared in self._inputs.items():
            with blaming(declared.label):
                fed[value] = self._receive(chunks, declared, memory[declared.offset :][: declared.size])
        if not chunks.has_ended():
            raise ArgumentError(f"{declared.label}: more follows its {declared.size:,} bytes, which end the call.")
        return fed

    def _receive(self, chunks: IncomingChunks, declared: _Declared, memory: np.ndarray) -> Ragged:
        spec, size = declared.spec, declared.size
        shapes = np.empty((self.rows, spec.ndim), "<i8")  # not in `memory`, for a program keeps its last shapes
        if not chunks.fill(shapes.reshape(-1).view(np.uint8)):
            raise ArgumentError(f"the data ends before the extents of its {self.rows:,} samples do.")
        if (negative := (shapes < 0).any(axis=1)).any():
            row = int(negative.argmax())
            raise ArgumentError(f"sample {row} has the shape {shapes[row].tolist()}. No extent may be negative.")
        with np.errstate(all="ignore"):  # in floats, which cannot wrap round
            needed = shapes.prod(axis=1, dtype=np.float64).sum() * spec.dtype.itemsize
        if needed != size:
            raise ArgumentError(f"its shapes add up to {needed:,.0f} bytes, and its header declares {size:,}.")
        batch = Extents.of(spec, shapes).on_host(memory)
        if not chunks.fill(memory):
            raise ArgumentError(f"the data ends before the {size:,} bytes that its header declares.")
        if spec.dtype == np.bool_:
            np.minimum(memory, 1, out=memory)  # native code relies on that
        return batch
