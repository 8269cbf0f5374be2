"""An engine: a device and the threads that all of a process's pipelines share."""

import concurrent.futures
from collections.abc import Callable
from typing import Protocol

import numpy as np

from feedline.errors import DeviceError
from feedline_server.engine.cpu import CpuKernels, Runs, usable_cores
from feedline_server.engine.device import Gpu
from feedline_server.engine.gpu import start_on_gpu
from feedline_server.engine.program import Prepared, Program, Step
from feedline_server.graph.context import Batch, Task
from feedline_server.graph.declaration import HostOperator, KernelOperator, as_tuple
from feedline_server.graph.document import blaming
from feedline_server.graph.ragged import Extents

# Enough to overlap the waits of slow storage. They have their own pool, or they would queue behind kernels.
_READ_THREADS = 4
_LEAST_ROWS_A_READ = 16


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
        self._cpu = CpuKernels(self.threads)
        self._reads = concurrent.futures.ThreadPoolExecutor(_READ_THREADS, "feedline-read")

    def prepare(self, program: Program, task: Task) -> Prepared:
        """The host stage: read, draw, parse headers and work out every shape."""

        def in_parallel(work: Callable[[slice], None]) -> None:
            rows = len(task.positions)
            Runs(self._reads, work, rows, min(_READ_THREADS, rows // _LEAST_ROWS_A_READ)).wait()

        batch, steps = Batch(task, in_parallel), []
        values = batch.values
        for op in program.operators:
            names, inputs = op.node.outputs, [values[name] for name in op.node.inputs]
            with program.naming_samples(task), blaming(op.node.label):
                if isinstance(op, HostOperator):
                    values.update(zip(names, as_tuple(op.compute(batch, *inputs)), strict=True))
                    continue
                assert isinstance(op, KernelOperator)
                plan = op.plan(batch, *inputs)
                step = Step(op, plan.params, Extents.of(program.specs[names[0]], plan.shapes))
                if op in program.in_host_stage:
                    result = step.result.on_host(self.gpu.pinned(step.result.nbytes) if self.gpu else None)
                    self._cpu.start([step], values, [(names[0], result)]).wait()
                    values[names[0]] = result
                else:
                    values[names[0]] = step.result
                    steps.append(step)
        return Prepared(program, task, values, steps)

    def start(self, batch: Prepared, destination: np.ndarray | int) -> Work:
        """The kernel stage. The destination is host bytes or, on a GPU, may be a device address."""
        if self.gpu:
            return start_on_gpu(self.gpu, batch, destination)
        assert isinstance(destination, np.ndarray)
        targets = [(name, value.on_host(destination[offset:])) for name, value, offset in batch.places]
        return self._cpu.start(batch.steps, batch.values, targets)


def choose_gpu(device: str, ordinal: int) -> tuple[Gpu | None, str]:
    """The GPU for "auto", "cpu" or "gpu", or None for the CPU; and the reason."""
    if device == "cpu":
        return None, "the CPU, as asked"
    try:
        gpu = Gpu(ordinal)
    except DeviceError as error:
        if device == "gpu":
            raise DeviceError(f"a GPU was asked for, but none can be used: {error}") from None
        return None, f"the CPU, because no GPU can be used: {error}"
    return gpu, f"GPU {ordinal} ({gpu.name}), {'as asked' if device == 'gpu' else 'because it is there'}"
