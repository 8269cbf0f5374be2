"""Times what a GPU worker's cores do for the ResNet-50 recipe, beside a plain Python loop that only reads the files.

The last row adds two of RandAugment's operations for each image.
With --device cpu no GPU is needed: every call to CUDA returns at once, so the rate is the most that the host side
allows, and leaves out the time inside those calls. With --device gpu they are real, and the GPU may be the limit.
The contenders take turns, round after round. Figures are medians, and a ratio is the median of the rounds' own ratios.
The time under the GIL is an upper bound: the process's CPU time, less that in native loops and the peer's system calls.
"""

import contextlib
import functools
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
from idle_gpu import idle_gpu
from numba.core.dispatcher import Dispatcher
from workload import jpeg_files, parser_for, recipe

import feedline
from feedline import fn
from feedline._core.order import Rows
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.admission import Admission
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from feedline_server.engine.compile.program import Program, task_for
from feedline_server.engine.core import Engine
from feedline_server.engine.device import Gpu
from feedline_server.engine.local import LocalJob
from feedline_server.engine.prefetch import Prefetcher
from feedline_server.worker.rpc.feed import queue_depth

PEER = "Python loop, reads only"

# Makes this many batches, and leaves nothing running.
Contender = Callable[[int], None]


def python_loop(folder: Path, files: list[str], batch_size: int) -> Contender:
    shuffled = [(str(folder / name), (folder / name).stat().st_size) for name in np.random.permutation(files)]
    entries, memory = itertools.cycle(shuffled), memoryview(bytearray(batch_size * max(size for _, size in shuffled)))

    def run(batches: int) -> None:
        for _ in range(batches):
            end = 0
            for path, size in itertools.islice(entries, batch_size):
                file = os.open(path, os.O_RDONLY)
                end += os.readv(file, [memory[end : end + size]])
                os.close(file)

    return run


def worker(engine: Engine, folder: Path, pipeline: feedline.Pipeline, reviews: bool) -> Contender:
    assert engine.gpu is not None
    graph = CheckedGraph(pipeline.to_dict())
    (listing,) = list_dataset(graph, Roots([folder]))
    program, workspace = Program(graph, on_gpu=True), engine.workspace()
    if not reviews:  # kernels that have not run leave nothing to review
        for op in program.operators:
            vars(op)["review"] = lambda params: False
    depth, rows = queue_depth(graph.document.depth, on_gpu=True), graph.document.batch_size
    slot = functools.cache(engine.gpu.workspace().scratch.make)
    admission = Admission[Any](depth, lambda nbytes: SimpleNamespace(target=lambda: slot(nbytes).address))
    prefetcher = Prefetcher(engine, admission)
    upcoming = (Rows(0, e, start, rows) for e in itertools.count() for start in range(0, len(listing) - rows + 1, rows))

    def prepare(part: Rows) -> Any:
        return engine.prepare(program, task_for([part]), workspace)

    def run(batches: int) -> None:
        for number in range(batches + depth.total):
            if number >= depth.total and (job := prefetcher.take()):
                prefetcher.finish(job)
                if job.error:
                    raise job.error
            if number < batches:
                admission.add(LocalJob(functools.partial(prepare, next(upcoming)), []))

    return run


@contextlib.contextmanager
def timing_calls_without_the_gil() -> Iterator[list[float]]:
    spent: list[float] = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: object) -> Any:
            began = time.thread_time()
            result = function(*args)
            spent.append(time.thread_time() - began)
            return result

        return call

    places = [(os, name) for name in ("open", "readv", "close")]
    for module in [module for name, module in sys.modules.items() if name.startswith("feedline_server")]:
        loops = {name: value for name, value in vars(module).items() if isinstance(value, Dispatcher)}
        places += [(module, name) for name, loop in loops.items() if loop.targetoptions.get("nogil")]
    with contextlib.ExitStack() as stack:
        for module, name in places:
            stack.enter_context(mock.patch.object(module, name, timed(getattr(module, name))))
        yield spent


def measure(run: Contender, batches: int) -> tuple[float, float, float]:
    """For one batch: the seconds that pass, of CPU time, and under the GIL."""
    started, computed = time.perf_counter(), time.process_time()
    run(batches)
    elapsed, computing = time.perf_counter() - started, time.process_time() - computed
    with timing_calls_without_the_gil() as released:
        computed = time.process_time()
        run(batches)
        held = time.process_time() - computed - sum(released)
    return elapsed / batches, computing / batches, held / batches


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--depth", type=int, default=queue_depth(None, on_gpu=True).gpu_size, help="of the queues")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batches", type=int, default=100, help="for each contender in each round")
    options = parser.parse_args()

    rows, real = options.batch_size, options.device == "gpu"
    files, settings = jpeg_files(options.folder, 80 * rows), {"batch_size": rows, "prefetch_queue_depth": options.depth}
    engine, reading = Engine(Gpu(0) if real else idle_gpu()), feedline.Pipeline(**settings)
    reading.set_outputs(fn.readers.file(files=files, random_shuffle=True)[1])
    contenders = {
        PEER: python_loop(options.folder, files, rows),
        "Feedline, reads only": worker(engine, options.folder, reading, real),
        "Feedline, host stage and launches": worker(engine, options.folder, recipe(files, 224, **settings), real),
        "Feedline, with RandAugment": worker(
            engine, options.folder, recipe(files, 224, augments=True, **settings), real
        ),
    }
    for run in contenders.values():
        run(4 * options.depth)
    rounds = [{name: measure(run, options.batches) for name, run in contenders.items()} for _ in range(options.rounds)]

    print(f"Batch {rows}, depth {options.depth}, {engine.threads} cores, {'a real' if real else 'no'} GPU\n")
    print("| | images/s | Ratio to the loop | CPU µs an image | GIL ms a batch |\n|---|---|---|---|---|")
    for name in contenders:
        elapsed, computing, held = map(statistics.median, zip(*(each[name] for each in rounds), strict=True))
        ratio = statistics.median(each[PEER][0] / each[name][0] for each in rounds)
        print(f"| {name} | {rows / elapsed:,.0f} | {ratio:.2f} | {1e6 * computing / rows:.1f} | {1e3 * held:.2f} |")


if __name__ == "__main__":
    main()
