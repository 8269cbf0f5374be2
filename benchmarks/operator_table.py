"""Times filters, sums, joins and arithmetic in-process, beside DALI if that is installed.

The input is 720x1280x3 images, or volumes of 128^3, already on the device, and a time is that of a whole `run()`.
The two take turns, round after round. Times are medians, and a ratio is the median of the rounds' own ratios.
A share is the bytes that an operator must read and write, over those that a plain copy moves in the same time.
On a GPU the kernel is also timed alone, since a whole `run()` spends some of its time in Python.
"""

import argparse
import concurrent.futures
import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np

import feedline
from feedline_server.engine.device import Gpu, GpuStream
from feedline_server.engine.gpu import queue_work
from feedline_server.engine.machine import usable_cores

# More than either contender has finished ahead while it rested.
SKIPPED_BATCHES = 3
REPLAYS = 20


@dataclass(frozen=True)
class Row:
    name: str
    dtype: str
    traffic: float  # bytes read and written, for each byte of the input
    graph: Callable[[Any, Any], Any]  # of `fn` and the input
    is_volume: bool = False


def blur(*shape: int) -> Callable[[Any, Any], Any]:
    weights = np.random.default_rng(0).random(shape, np.float32) / np.float32(np.prod(shape))
    return lambda fn, x: fn.filter(x, weights)


ROWS = [
    Row("filter 3x3, uint8", "u1", 2, blur(3, 3)),
    Row("filter 7x7, uint8", "u1", 2, blur(7, 7)),
    Row("filter 3x3, float32", "f4", 2, blur(3, 3)),
    Row("filter 3x3x3, float32", "f4", 2, blur(3, 3, 3), is_volume=True),
    Row("sum of all, uint8", "u1", 1, lambda fn, x: fn.reductions.sum(x)),
    Row("sum over H and W, uint8", "u1", 1, lambda fn, x: fn.reductions.sum(x, axes=[0, 1])),
    Row("sum of all, float32", "f4", 1, lambda fn, x: fn.reductions.sum(x)),
    Row("sum over C, float32", "f4", 4 / 3, lambda fn, x: fn.reductions.sum(x, axes=[2])),
    Row("cat on axis 0, uint8", "u1", 4, lambda fn, x: fn.cat(x, x, axis=0)),
    Row("cat on channels, uint8", "u1", 4, lambda fn, x: fn.cat(x, x, axis=2)),
    Row("stack on a last axis, float32", "f4", 4, lambda fn, x: fn.stack(x, x, axis=3)),
    Row("`(x*a + b)*x - c`, float32", "f4", 2, lambda fn, x: (x * 0.5 + 1.0) * x - 2.0),
]


def pipeline_of(package: Any, row: Row, data: Any, on_gpu: bool) -> Any:
    @package.pipeline_def(batch_size=data.shape[0], num_threads=usable_cores(), device_id=0 if on_gpu else None, seed=0)
    def graph() -> Any:
        layout, device = "DHW" if row.is_volume else "HWC", "gpu" if on_gpu else "cpu"
        return row.graph(
            package.fn, package.fn.external_source(lambda: data, device=device, no_copy=True, layout=layout)
        )

    return graph()


def seconds_a_run(pipeline: Any, seconds: float) -> tuple[float, float]:
    """By the clock, and in the CPU time of all threads."""
    for _ in range(SKIPPED_BATCHES):
        pipeline.run()
    started, used, count = time.perf_counter(), time.process_time(), 0
    while (elapsed := time.perf_counter() - started) < seconds or count < SKIPPED_BATCHES:
        pipeline.run()
        count += 1
    used = time.process_time() - used
    time.sleep(SKIPPED_BATCHES * elapsed / count)  # its prefetching must not run into the next turn
    return elapsed / count, used / count


def take_turns(pipelines: Sequence[Any], rounds: int, seconds: float) -> np.ndarray:
    """`seconds_a_run` for each round and pipeline."""
    return np.array([[seconds_a_run(one, seconds) for one in pipelines] for _ in range(rounds)])


def seconds_on(gpu: Gpu, work: Callable[[GpuStream], object]) -> float:
    times = []
    for _ in range(3):
        stream, started = gpu.stream(), time.perf_counter()
        for _ in range(REPLAYS):
            work(stream)
        stream.wait()
        times.append((time.perf_counter() - started) / REPLAYS)
    return min(times)


def kernel_seconds(gpu: Gpu, pipeline: feedline.Pipeline) -> float:
    """Notes the launch for one batch, and then makes it over and over."""
    run = pipeline._built()
    batch = run._engine._prepare(run._sources.read(), run._engine._cursor.take)
    stream, destination = gpu.stream(), gpu.block(batch.nbytes)
    with mock.patch.object(stream, "launch") as noted:
        queue_work(stream, batch, destination.address)
    _tables = list(stream._in_use)  # or `wait` would free them
    stream.wait()
    (launch,) = noted.call_args_list
    return seconds_on(gpu, lambda replay: replay.launch(*launch.args))


def copy_rate(gpu: Gpu | None, nbytes: int) -> float:
    """Bytes read and written a second, by the GPU or by all cores."""
    if gpu:
        source, target = gpu.block(nbytes), gpu.block(nbytes)
        return 2 * nbytes / seconds_on(gpu, lambda stream: stream.copy(target.address, source.address, nbytes))
    sources, targets = np.ones((2, usable_cores(), nbytes // usable_cores()), np.uint8)
    with concurrent.futures.ThreadPoolExecutor(usable_cores()) as pool:
        times = []
        for _ in range(5):
            started = time.perf_counter()
            list(pool.map(np.copyto, targets, sources))
            times.append(time.perf_counter() - started)
    return 2 * nbytes / min(times)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--batch-size", type=int, default=64, help="of images; a batch of volumes has a quarter")
    parser.add_argument("--shrink", type=int, default=1, help="divide the extents by this, for a quick trial")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1, help="for each contender in each round")
    parser.add_argument("--only", default="", help="only the rows whose names hold this")
    parser.add_argument("--alone", action="store_true", help="leave DALI out")
    options = parser.parse_args(arguments)

    gpu = Gpu(0) if options.device == "gpu" else None
    has_dali = not options.alone and importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")
    peak = copy_rate(gpu, (1 << 30) // options.shrink**3)
    print(
        f"{gpu.name if gpu else 'CPU'}, {usable_cores()} cores, batch {options.batch_size}, copy {peak / 1e9:,.1f} GB/s"
    )
    columns = ["Operator", "ms", "Share", *["Kernel ms", "Kernel share"] * bool(gpu), "DALI ms", "Ratio to DALI"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    ratios = []
    for row in (row for row in ROWS if options.only in row.name):
        images = (options.batch_size, 720 // options.shrink, 1280 // options.shrink, 3)
        shape = (max(options.batch_size // 4, 1), *[128 // options.shrink] * 3) if row.is_volume else images
        data = np.random.default_rng(0).integers(0, 256, shape, np.uint8).astype(row.dtype, copy=False)
        data = importlib.import_module("cupy").asarray(data) if gpu else data
        # DALI filters no volumes on the CPU.
        packages = [
            feedline,
            *([importlib.import_module("nvidia.dali")] if has_dali and (gpu or not row.is_volume) else []),
        ]
        pipelines = [pipeline_of(package, row, data, bool(gpu)) for package in packages]
        times = take_turns(pipelines, options.rounds, options.seconds)[..., 0]
        own = [np.median(times[:, 0]), *([kernel_seconds(gpu, pipelines[0])] if gpu else [])]
        cells = [f"{1000 * took:,.2f} | {row.traffic * data.nbytes / took / peak:.0%}" for took in own]
        if len(packages) > 1:
            ratios.append(np.median(times[:, 1] / times[:, 0]))
        peer = f"{1000 * np.median(times[:, 1]):,.2f} | {ratios[-1]:.2f}" if len(packages) > 1 else " | "
        print(f"| {' | '.join([row.name, *cells, peer])} |", flush=True)
    if ratios:
        print(f"\nThe geometric mean of the {len(ratios)} ratios is {statistics.geometric_mean(ratios):.2f}.")


if __name__ == "__main__":
    main()
