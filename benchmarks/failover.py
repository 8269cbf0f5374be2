"""Times the longest wait for a batch after one of two workers fails, beside that of an undisturbed stretch.

The work is the ResNet-50 input recipe, read as fast as the workers can make it.
"""

import itertools
import logging
import signal
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from workload import jpeg_files, parser_for, recipe

import feedline
from feedline_server.cli.local_service import local_service
from feedline_server.cli.trial import endless
from feedline_server.worker.settings import WorkerSettings

FAULTS = [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM]
# More than two workers can have made ahead.
BATCHES = 24


def longest_wait(batches: Iterator[feedline.Batch]) -> float:
    moments = [time.perf_counter(), *(time.perf_counter() for _ in itertools.islice(batches, BATCHES))]
    return max(later - earlier for earlier, later in itertools.pairwise(moments))


def waits(root: Path, device: str, transport: str, batch_size: int, fault: int) -> tuple[float, float]:
    """Before the fault, and after it."""
    with (
        tempfile.TemporaryDirectory() as state,
        local_service([root], Path(state), WorkerSettings(device), workers=2, quiet=True) as service,
    ):
        client, victim = feedline.connect(service.url), service.workers.processes[0]
        client.register("recipe", recipe(jpeg_files(root, 20_000), 224, batch_size=batch_size))
        with client.loader("recipe", transport=transport, workers=2) as loader:
            batches = endless(loader)
            while len(counts := loader.stats()["workers"].values()) < 2 or min(counts) < 4:
                next(batches)
            before = longest_wait(batches)
            victim.send_signal(fault)
            try:
                return before, longest_wait(batches)
            finally:
                victim.kill()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--transports", nargs="+", default=["shm", "tcp"])
    options = parser.parse_args(arguments)
    logging.getLogger("feedline").setLevel(logging.ERROR)
    print("| | Longest wait, undisturbed | After the fault | In the worst round |\n|---|---|---|---|")
    for fault, transport in itertools.product(FAULTS, options.transports):
        rounds = [
            waits(options.folder, options.device, transport, options.batch_size, fault) for _ in range(options.rounds)
        ]
        before, after = zip(*rounds, strict=True)
        figures = statistics.median(before), statistics.median(after), max(after)
        print(f"| {fault.name}, `{transport}` | " + " | ".join(f"{seconds:.2f} s" for seconds in figures) + " |")


if __name__ == "__main__":
    main()
