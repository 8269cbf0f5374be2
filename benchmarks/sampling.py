"""Shows what an order costs a worker beyond a plain shuffle, for millions of samples and for a tenth as many.

The samples are the rows of a Parquet table, with uniform lengths. A worker's own code opens the stored listing and
reads batches from all over two epochs. Times are CPU time, and memory is what Python and NumPy have allocated.
"""

import argparse
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import feedline
from feedline import fn
from feedline._core.order import Rows
from feedline_server.data.listing.snapshot import dump_snapshot, load_snapshot
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import attach_dataset, list_dataset
from feedline_server.engine.compile.program import Program, task_for
from feedline_server.engine.core import Engine
from feedline_server.graph.ragged import Ragged

BATCH_SIZE = 1024
PLACES = 100  # in an epoch, at which a batch is read
HALVES = ["0.parquet", "1.parquet"]


def lengths(path: str | list[str] = HALVES, **options: Any) -> Any:
    return fn.readers.table(path=path, label_columns="length", **options)


def mixed(**options: Any) -> Any:
    return fn.readers.mix([lengths(half) for half in HALVES], [0.7, 0.3], **options)


# The first is what the others are compared with.
ORDERS: dict[str, Callable[[], Any]] = {
    "Shuffled": lambda: lengths(random_shuffle=True),
    "Groups of 32": lambda: lengths(group_by="length", group_size=32),
    "Groups of 1,024": lambda: lengths(group_by="length", group_size=1024),
    "Mixed": mixed,
    "Mixed, in groups of 1,024": lambda: mixed(group_by="length", group_size=1024),
}


class Cost(NamedTuple):
    held: int  # bytes, after both epochs
    peak: int
    opening: float  # seconds, from the stored listing to the first batch
    epoch_start: float  # seconds for the next epoch's first batch
    padding: float  # of each 32 rows


def make_data(folder: Path, samples: int) -> None:
    values = np.random.default_rng(0).uniform(0, 30, samples)
    for name, half in zip(HALVES, np.array_split(values, 2), strict=True):
        pq.write_table(pa.table({"length": half}), folder / name)


def measure(folder: Path, order: str, samples: int) -> Cost:
    pipeline, roots, engine = feedline.Pipeline(BATCH_SIZE), Roots([folder]), Engine(None, 2)
    pipeline.set_outputs(ORDERS[order]())
    snapshot = dump_snapshot(list_dataset(CheckedGraph(pipeline.to_dict()), roots, earlier=[]))

    def opened() -> Program:
        attach_dataset(graph := CheckedGraph(pipeline.to_dict()), load_snapshot(snapshot), roots)
        return Program(graph, on_gpu=False)

    def read(program: Program, epoch: int, step: int) -> np.ndarray:
        task = task_for([Rows(0, epoch, step * BATCH_SIZE, BATCH_SIZE)])
        batch = engine.prepare(program, task).places[0].value
        assert isinstance(batch, Ragged)
        return batch.data.reshape(-1, 32).copy()

    read(opened(), 0, 0)  # which compiles
    times = [time.process_time()]
    read(program := opened(), 0, 0)
    times.append(time.process_time())
    read(program, 1, 0)
    times.append(time.process_time())

    tracemalloc.start()
    program, steps = opened(), np.unique(np.linspace(0, samples // BATCH_SIZE - 1, PLACES).astype(int)).tolist()
    sums = sum(np.array([(rows := read(program, e, s)).mean(), rows.max(axis=1).mean()]) for e in (0, 1) for s in steps)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    opening, epoch_start = np.diff(times)
    return Cost(held, peak, opening, epoch_start, 1 - np.divide(*np.asarray(sums)))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=10_000_000)
    options = parser.parse_args(arguments)
    print("| | Samples | More bytes a sample | At the peak | First batch | The next epoch's | Padding |")
    print("|---" * 7 + "|")
    for samples in (options.samples // 10, options.samples):
        with tempfile.TemporaryDirectory() as folder:
            make_data(Path(folder), samples)
            costs = {order: measure(Path(folder), order, samples) for order in ORDERS}
        plain = costs["Shuffled"]
        for order, cost in costs.items():
            more = f"{(cost.held - plain.held) / samples:.1f} | {(cost.peak - plain.peak) / samples:.1f}"
            times = f"{cost.opening:.2f} s | {cost.epoch_start * 1000:.1f} ms"
            print(f"| {order} | {samples:,} | {more} | {times} | {cost.padding:.1%} |", flush=True)


if __name__ == "__main__":
    main()
