"""Times `feedline demo` from its start to its first batch: on a new installation, and once the loops are compiled.

A new installation has an empty Numba cache. Python's own bytecode is there, as pip leaves it.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence


def measure(cache: str) -> tuple[float, float]:
    """The seconds to the first batch, and the CPU seconds of all processes to the end, some ten batches later."""
    command = [sys.executable, "-m", "feedline_server", "demo", "--device", "cpu", "--seconds", "0"]
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as demo:
        assert demo.stdout
        times = [time.perf_counter() - began for line in demo.stdout if line.startswith("Batch")]
    if demo.returncode:
        sys.exit(demo.returncode)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return times[0], after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cores", type=int, default=2)
    options = parser.parse_args(arguments)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
    rows: dict[str, list[tuple[float, float]]] = {"A new installation": [], "Later runs": []}
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as cache:
            for results in rows.values():
                results.append(measure(cache))
    print(f"| On {len(os.sched_getaffinity(0))} cores | First batch | Range | CPU time |\n" + "|---" * 4 + "|")
    for name, results in rows.items():
        waits, work = zip(*results, strict=True)
        spread = f"{min(waits):.1f} to {max(waits):.1f} s"
        print(f"| {name} | {statistics.median(waits):.1f} s | {spread} | {statistics.median(work):.1f} s |")


if __name__ == "__main__":
    main()
