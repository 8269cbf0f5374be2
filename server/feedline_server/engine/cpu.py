"""The kernel stage on the CPU: a batch is cut into runs of rows, and one thread takes a run through all steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from feedline_server.engine.compile.branches import Branches
from feedline_server.engine.compile.program import PlannedKernel
from feedline_server.engine.fair_share import FairPool, FairQueue
from feedline_server.graph.context import SampleError
from feedline_server.graph.document import blaming
from feedline_server.graph.ragged import Extents, Ragged
from feedline_server.graph.runs import Runs

# A run's results. Each run holds the GIL for about 0.1 ms, which at this size is 1% of the ResNet recipe's work and so
# leaves room for dozens of threads. The kernels themselves took the same time with any size from 2 to 16 MiB.
_RUN_BYTES = 1 << 23
_LEAST_RUN_BYTES = 1 << 18
# The same for a run that only copies into the batch. That takes 0.03 ms for each MiB, and no memory of its own.
_COPY_RUN_BYTES = 1 << 25
_LEAST_COPY_RUN_BYTES = 1 << 23


class CpuKernels:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.pool = FairPool(threads, "feedline-cpu")

    def bytes_at_once(self, result: Extents) -> int:
        """The most memory that a value takes which exists only within each run."""
        largest = int(result.counts.max()) * result.dtype.itemsize
        return min(result.nbytes, self.threads * max(largest, _RUN_BYTES))

    def start(
        self,
        queue: FairQueue,
        row_count: int,
        steps: Sequence[PlannedKernel],
        values: Mapping[str, Extents],
        targets: Sequence[tuple[str, Ragged]],
        storage: Callable[[str], str],
        branches: Branches | None = None,
    ) -> Runs:
        """Run `steps` on `values`, and leave each value named in `targets` in the batch given with it.

        Without `branches`, all of them have the same rows.
        """
        direct = {storage(name): target for name, target in targets}
        results = {step.op.node.outputs[0]: step.result for step in steps}
        whole = {name: results[name].on_host(target.data) for name, target in direct.items() if name in results}

        def work(run: slice) -> None:
            made: dict[str, Ragged] = {}

            def rows_of(name: str) -> slice:
                return branches.within(run, name) if branches else run

            def part(name: str) -> Any:
                if name in made:
                    return made[name]
                if (rows := rows_of(name)).start == rows.stop:
                    return None
                value = values[name].part(rows)
                return value.on_host(made[storage(name)].data) if storage(name) in made else value

            for step in steps:
                node = step.op.node
                if (rows := rows_of(name := node.outputs[0])).start == rows.stop:
                    continue
                out = whole[name].part(rows) if name in whole else step.result.part(rows).on_host()
                inputs: list[Any] = [values[one] if step.op.reads_other_rows else part(one) for one in node.inputs]
                try:
                    step.op.cpu(step.op.params_for_run(step.params, rows_of), inputs, out)
                except Exception as error:
                    if isinstance(error, SampleError):
                        error.row, error.value = error.row + rows.start, name
                        error.row = int(branches.rows_of(name)[error.row]) if branches else error.row
                    with blaming(node.label):  # only now, since each run would pay for it
                        raise
                made[name] = out
            for name, target in targets:
                if storage(name) not in made or target is not direct[storage(name)]:
                    target.part(run).data[:] = part(name).data

        nbytes = sum(_bytes_of_work(step, values) for step in steps) or sum(target.nbytes for _, target in targets)
        only_copies = len(whole) == len(steps) and all(step.op.copies_a_part for step in steps)
        least, most = (_LEAST_COPY_RUN_BYTES, _COPY_RUN_BYTES) if only_copies else (_LEAST_RUN_BYTES, _RUN_BYTES)
        rounds = -(-nbytes // (most * self.threads))
        count = min(rounds * self.threads, nbytes // least)
        count = 1 if any(step.op.across_batch for step in steps) else max(1, min(count, row_count))
        return Runs(queue.submit, work, [row_count * number // count for number in range(count + 1)])


def _bytes_of_work(step: PlannedKernel, values: Mapping[str, Extents]) -> int:
    """A reduction's work lies in its input, and a decoder's in its result."""
    inputs = () if step.op.copies_a_part else step.op.node.inputs
    return max([step.result.nbytes, *(values[name].nbytes for name in inputs)])
