"""Times one loader on two CPU workers against the same loader on one. The work is the ResNet-50 input recipe.

Each worker is pinned to a core of its own. The trainer is a separate process, on the cores that are left; where there
are only two, it shares the workers'. The two cases take turns, and the ratio is the median of those within each round.
"""

import concurrent.futures
import contextlib
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from workload import jpeg_files, parser_for, recipe

import feedline
from feedline_server.cli.local_service import local_service
from feedline_server.cli.trial import endless
from feedline_server.worker.settings import WorkerSettings

# Twice what two workers may be asked for at once: after that, both have warmed up and been timed.
SKIPPED_BATCHES = 16


def pin(process: int, cores: Collection[int]) -> None:
    """Every thread, and so also those that they start later."""
    for thread in os.listdir(f"/proc/{process}/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


def images_a_second(url: str, transport: str, workers: int, seconds: float) -> float:
    with feedline.connect(url).loader("recipe", transport=transport, workers=workers, last_batch="drop") as loader:
        batches = itertools.islice(endless(loader), SKIPPED_BATCHES, None)
        next(batches)
        started, images = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds:
            images += sum(len(next(batches).mask) for _ in range(workers))  # whole turns, as workers finish together
        if len(used := loader.stats()["workers"]) != workers:
            raise RuntimeError(f"the loader should read from {workers} workers, and reads from {used}")
        return images / elapsed


def main(arguments: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__, devices=["cpu"])
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4, help="for each case in each round")
    options = parser.parse_args(arguments)
    root, cores = options.folder, sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        parser.error("two workers need two cores")
    # Every other one where there are enough, since some machines number the two threads of one core in a row.
    theirs = cores[:4:2] if len(cores) >= 4 else cores[:2]
    rest = [core for core in cores if core not in theirs]
    where = f"on cores {rest}" if rest else "SHARES those cores, as there are no others"
    print(f"Batch {options.batch_size}; workers on cores {theirs}; the trainer {where}")

    rates: dict[str, list[list[float]]] = {"shm": [], "tcp": []}
    with contextlib.ExitStack() as stack:
        state = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        settings = WorkerSettings("cpu", threads=1, batch_cache=0)  # each case reads the same batches
        service = stack.enter_context(local_service([root], state, settings, workers=2, quiet=True))
        for worker, core in zip(service.workers.processes, theirs, strict=True):
            pin(worker.pid, [core])
        pin(os.getpid(), rest or cores)  # the control plane, and the trainer that starts from here
        trainer = stack.enter_context(concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        pipeline = recipe(jpeg_files(root, 20_000), 224, batch_size=options.batch_size)
        feedline.connect(service.url).register("recipe", pipeline)
        trainer.submit(images_a_second, service.url, "shm", 2, 0.1).result()  # compiles the kernels
        for _, transport in itertools.product(range(options.rounds), rates):
            turns = [trainer.submit(images_a_second, service.url, transport, n, options.seconds) for n in (1, 2)]
            rates[transport].append([turn.result() for turn in turns])

    print("| | One worker, images/s | Two workers | Ratio | Range of the ratio |\n|---|---|---|---|---|")
    for transport, rounds in rates.items():
        one, two = (statistics.median(column) for column in zip(*rounds, strict=True))
        ratios = sorted(both / alone for alone, both in rounds)
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"| `{transport}` | {one:,.0f} | {two:,.0f} | {statistics.median(ratios):.2f} | {spread} |")


if __name__ == "__main__":
    main()
