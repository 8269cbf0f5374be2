"""An engine: a device and the threads that all of a process's pipelines share."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from feedline_server.engine.compile.branches import Branches
from feedline_server.engine.compile.program import Computed, PlannedKernel, Prepared, Program
from feedline_server.engine.compile.scopes import Regroup
from feedline_server.engine.cpu import CpuKernels
from feedline_server.engine.device import Gpu
from feedline_server.engine.fair_share import FairQueue
from feedline_server.engine.gpu import GpuWork
from feedline_server.engine.machine import usable_cores, usable_memory
from feedline_server.engine.memory.arenas import Arena, Block, Workspace, host_array, host_block
from feedline_server.engine.memory.batch_limit import BatchLimit
from feedline_server.engine.memory.handover import Handover
from feedline_server.engine.read_threads import ReadThreads
from feedline_server.graph.context import Batch, Task
from feedline_server.graph.declaration import HostOperator, KernelOperator, Operator, ViewOperator, as_tuple
from feedline_server.graph.document import blaming
from feedline_server.graph.ragged import Extents, Ragged

# Work on no more than this is done sooner than another thread wakes.
_FEW_BYTES = 1 << 14


class Work(Protocol):
    """Kernels in flight."""

    def cancel(self) -> None:
        """Skip what has not begun. `wait` must still be called."""

    def wait(self) -> None:
        """Return, or raise, only when nothing writes to the destination any more."""


class Engine:
    def __init__(self, gpu: Gpu | None, threads: int | None = None) -> None:
        self.gpu = gpu
        self.threads = threads or usable_cores()
        self.host_memory = usable_memory()
        self._cpu = CpuKernels(self.threads)
        self._reads = ReadThreads(self.threads)

    def workspace(self) -> Workspace:
        """Memory for one consumer's batches to use in turn, and its share of the threads."""
        memory = self.gpu.workspace() if self.gpu else Workspace.of(host_block, host_block)
        return memory._replace(queue=self._cpu.pool.queue())

    def block(self, nbytes: int) -> Block:
        """Memory on the engine's device, for `compute`."""
        return self.gpu.block(nbytes) if self.gpu else host_block(nbytes)

    def prepare(
        self,
        program: Program,
        task: Task,
        workspace: Workspace | None = None,
        reserve: Callable[[int], None] | None = None,
        handover: Handover | None = None,
    ) -> Prepared:
        """The host stage: read, draw, parse headers and work out every shape. Several may run at once.

        `reserve` is told the host stage's bytes so far, before they are allocated, and may raise. This stage needs no
        GPU, even for a program that is meant for one. With `handover`, outputs that it finishes need no destination.
        """
        host_bytes = kernel_bytes = 0

        def read(rows: int, work: Callable[[slice], float]) -> None:
            waits.append(self._reads.run(work, rows, program.read_histories[len(waits)]))

        def claim(nbytes: int) -> None:
            nonlocal host_bytes
            host_bytes += nbytes
            if reserve:
                reserve(host_bytes)
            on_host.claim(nbytes)

        waits: list[float] = []
        workspace = workspace or self.workspace()
        queue = self._queue_of(workspace)
        on_host = BatchLimit(self.host_memory, "memory that this process may use")
        for_kernels = BatchLimit(self.gpu.memory, "GPU's memory") if self.gpu else on_host
        allocate = Arena(workspace.host).array
        batch = Batch(task, partial(read, len(task.positions)), claim, allocate, queue.submit, memo=program.memo)
        branches, steps = Branches(program.graph.scopes, batch.values, len(batch)), []
        delivered = set(map(program.storage, program.outputs))
        with self._reads.host_stage(), program.naming_samples(task):
            for op in program.operators:
                name = op.node.outputs[0]
                rows = branches.rows_for(op)
                if not len(rows):
                    continue
                own = batch
                if len(rows) < len(batch):
                    own = replace(batch, task=task.part(rows), read=partial(read, len(rows)))
                if handover and op in program.in_host_stage and not delivered.isdisjoint(op.node.outputs):
                    own = replace(own, allocate=handover.allocator(name))
                try:
                    if isinstance(op, Regroup):
                        step = _regroup(program, own, op, branches)
                    else:
                        step = self._visit(program, own, op, queue)
                    if not step:
                        continue
                    whole = program.on_gpu or name in delivered
                    for_kernels.claim(nbytes := step.result.nbytes if whole else self._cpu.bytes_at_once(step.result))
                    if program.on_gpu:
                        inputs = [batch.values[value] for value in step.op.node.inputs]
                        params, scratch = step.op.plan_for_gpu(own, step.params, inputs, step.result)
                        for_kernels.claim(scratch)
                        step = PlannedKernel(step.op, params, step.result)
                        kernel_bytes += nbytes + scratch
                    elif not whole:
                        kernel_bytes += nbytes
                    steps.append(step)
                except Exception:
                    with branches.locating(name), blaming(op.node.label):  # only now, since each node would pay for it
                        raise
        uploads = host_bytes if self.gpu else 0
        planned = program, task, batch.values, sum(waits)
        finished = handover.outputs([batch.values[name] for name in program.outputs]) if handover else {}
        remaining = steps, branches, workspace, kernel_bytes + uploads
        return Prepared(*planned, *remaining, python_times=batch.python_times, handed_over=finished)

    def _queue_of(self, workspace: Workspace) -> FairQueue:
        return workspace.queue or self._cpu.pool.queue()

    def _visit(self, program: Program, batch: Batch, op: Operator, queue: FairQueue) -> PlannedKernel | None:
        """Add an operator's results to the batch's values, and return what is left to the kernel stage."""
        values, name = batch.values, op.node.outputs[0]
        inputs: list[Any] = [values[value] for value in op.node.inputs]
        if isinstance(op, HostOperator):
            values.update(zip(op.node.outputs, as_tuple(op.compute(batch, *inputs)), strict=True))
            return None
        assert isinstance(op, KernelOperator | ViewOperator)
        params, extents = program.planned(op, batch, inputs)
        if isinstance(op, ViewOperator):
            values[name] = extents.on_host(inputs[0].data) if isinstance(inputs[0], Ragged) else extents
            return None
        step = PlannedKernel(op, params, extents)
        if op not in program.in_host_stage:
            values[name] = step.result
            return step
        result = values[name] = batch.room_for(step.result)
        if max(value.nbytes for value in (result, *inputs)) <= _FEW_BYTES:
            op.cpu(params, inputs, result)
        else:
            self._cpu.start(queue, len(result), [step], values, [(name, result)], program.storage).wait()
        return None

    def start(self, batch: Prepared, destination: np.ndarray | int) -> Work:
        """The kernel stage. The destination is host bytes or, on a GPU, may be a device address."""
        if self.gpu:
            return GpuWork(self.gpu, batch, destination)
        assert isinstance(destination, np.ndarray)
        targets = [(name, value.on_host(destination[offset:])) for name, value, offset in batch.places]
        queue, rows = self._queue_of(batch.workspace), len(batch.task.positions)
        return self._cpu.start(queue, rows, batch.steps, batch.values, targets, batch.program.storage, batch.branches)

    def compute(self, batch: Prepared, block: Block) -> Computed:
        """The kernel stage, to its end. The result keeps nothing of the batch's workspace."""
        began = time.perf_counter()
        with batch.program.naming_samples(batch.task):
            self.start(batch, block.address if self.gpu else host_array(block, block.address, batch.nbytes)).wait()
        outputs = {name: Extents(v.dtype, v.layout, v.shapes, v.offsets, v.repeated) for name, v, _ in batch.places}
        planned = batch.program, batch.task, outputs, batch.storage_seconds
        return Computed(*planned, block, time.perf_counter() - began, python_times=batch.python_times)

    def copy(self, batch: Computed, destination: np.ndarray | int) -> None:
        """Returns when the copy is complete."""
        # Only the outputs: the gaps between them may hold what the block was used for before.
        parts = [(offset, value.nbytes) for _, value, offset in batch.places]
        if not self.gpu:
            assert isinstance(destination, np.ndarray)
            for offset, nbytes in parts:
                destination[offset : offset + nbytes] = host_array(None, batch.block.address + offset, nbytes)
            return
        address = destination if isinstance(destination, int) else destination.ctypes.data
        with self.gpu.selected():
            stream = self.gpu.stream()
            try:
                for offset, nbytes in parts:
                    stream.copy(address + offset, batch.block.address + offset, nbytes)
            finally:
                stream.wait()


def _regroup(program: Program, batch: Batch, op: Regroup, branches: Branches) -> PlannedKernel | None:
    """As `Engine._visit`."""
    values, name = batch.values, op.node.outputs[0]
    step = PlannedKernel(*branches.plan(op, program.specs[name]))
    inputs: list[Any] = [values[value] for value in step.op.node.inputs]
    on_host = all(isinstance(value, Ragged) for value in inputs)
    if on_host and len(op.pieces) == 1 and inputs[0].repeated:
        # The same array, since a GPU knows a constant by its identity.
        values[name] = replace(inputs[0], shapes=step.result.shapes, offsets=step.result.offsets)
    elif op in program.in_host_stage or (on_host and step.result.nbytes <= _FEW_BYTES):
        result = values[name] = batch.room_for(step.result)
        step.op.cpu(step.params, inputs, result)
    else:
        values[name] = step.result
        return step
    return None
