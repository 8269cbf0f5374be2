"""Watches a worker's memory while it serves the ResNet-50 recipe, and holds it against what the worker has set aside.

Growth is counted from when the worker has served a few batches of one image, so that its code is loaded and compiled.
A second worker gets ten times the data set. The exit status is 1 if the first is over its budget.
Linux only. Device memory is that of the whole GPU, so nothing else should be running on it.
"""

import contextlib
import itertools
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from PIL import Image
from workload import jpeg_files, parser_for, recipe

import feedline
from feedline_server.cli.local_service import local_service
from feedline_server.cli.trial import endless
from feedline_server.worker.rpc.feed import queue_depth
from feedline_server.worker.settings import WorkerSettings

MIB = 1 << 20
CLASS_SIZE = 1000
# What a worker reports is at most this old.
HEARTBEAT_SECONDS = 1.5


def link_dataset(files: list[Path], folder: Path, count: int) -> int:
    """Fill class folders with hard links, and return the size of their listing."""
    listing = 0
    for number, file in zip(range(count), itertools.cycle(files)):
        name = f"{number // CLASS_SIZE:05}/{number:08}.jpg"
        if not number % CLASS_SIZE:
            (folder / name).parent.mkdir(parents=True)
        os.link(file, folder / name)
        listing += 20 + len(name)
    return listing


def budgets(worker: dict[str, Any], files: list[Path], on_gpu: bool) -> dict[str, int]:
    """What the worker says that it has set aside, and what its threads may take besides."""
    image = max(3 * width * height for width, height in (Image.open(file).size for file in files))
    host = worker["usage"]["memory_used"] + worker["threads"] * 4 * max(image, 2 * MIB)
    return {"Host": host, "Device": worker["usage"]["gpu_memory_used"]} if on_gpu else {"Host": host}


def memory_of(worker: psutil.Process, on_gpu: bool) -> dict[str, int]:
    maps = worker.memory_maps()
    segments = sum(each.size for each in maps if "memfd:feedline" in each.path)
    pinned = sum(each.size for each in maps if each.path.startswith("/dev/zero"))  # as CUDA maps it
    rest = sum(each.rss for each in maps if "memfd:feedline" not in each.path and not each.path.startswith("/dev/zero"))
    found = {"Host": segments + pinned + rest, "of which shared segments": segments}
    if on_gpu:
        import cupy

        free, total = cupy.cuda.runtime.memGetInfo()
        found |= {"of which pinned": pinned, "Device": total - free}
    return found


def batches_of(client: feedline.Client, on_gpu: bool, count: int, **options: Any) -> Iterator[feedline.Batch]:
    with client.loader("recipe", framework="cupy" if on_gpu else "numpy", zero_copy=True, **options) as loader:
        yield from itertools.islice(endless(loader), count)


@contextlib.contextmanager
def warm_worker(
    data: Path, pipeline: feedline.Pipeline, device: str, cache: int
) -> Iterator[tuple[feedline.Client, psutil.Process]]:
    with (
        tempfile.TemporaryDirectory() as state,
        local_service([data], Path(state), WorkerSettings(device, file_cache=cache), quiet=True) as service,
    ):
        client = feedline.connect(service.url)
        client.register("recipe", pipeline)
        for _ in batches_of(client, device == "gpu", 20, batch_size=1):
            pass
        wait_until_idle(client)
        yield client, psutil.Process(service.workers.processes[0].pid)


def wait_until_idle(client: feedline.Client) -> None:
    time.sleep(HEARTBEAT_SECONDS)
    while client.workers()[0]["loaders"]:
        time.sleep(0.1)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--batch-size", type=int, help="default: 256 on a GPU and 8 on the CPU")
    parser.add_argument("--batches", type=int, default=10_000)
    parser.add_argument("--depth", type=int, help="the pipeline's prefetch_queue_depth; default: the worker's choice")
    parser.add_argument("--samples", type=int, default=50_000, help="in the smaller data set")
    parser.add_argument("--cache-mib", type=int, default=0, help="the worker's --file-cache")
    options = parser.parse_args()

    on_gpu, cache, count = options.device == "gpu", options.cache_mib * MIB, options.batches
    rows = options.batch_size or (256 if on_gpu else 8)
    pipeline = recipe(None, 224, batch_size=rows, prefetch_queue_depth=options.depth)
    marks = sorted({max(1, count * tenths // 10) for tenths in (1, 5, 10)})
    with tempfile.TemporaryDirectory() as name:
        scratch, originals = Path(name), enumerate(jpeg_files(options.folder))
        files = [Path(shutil.copy(options.folder / file, scratch / f"{number}.jpg")) for number, file in originals]
        listings = [link_dataset(files, scratch / f"x{times}", times * options.samples) for times in (1, 10)]
        with warm_worker(scratch / "x1", pipeline, options.device, cache) as (client, worker):
            base, seen = memory_of(worker, on_gpu), {}
            for number, _ in enumerate(batches_of(client, on_gpu, count, last_batch="drop"), 1):
                if number in marks or not number % max(1, count // 100):
                    seen[number] = memory_of(worker, on_gpu)
                if number == count:
                    time.sleep(HEARTBEAT_SECONDS)
                    budget = budgets(client.workers()[0], files, on_gpu)
                    budget["Host"] -= listings[0]  # it is part of the base
            del _
            wait_until_idle(client)
            closed = memory_of(worker, on_gpu)
        with warm_worker(scratch / "x10", pipeline, options.device, cache) as (_, worker):
            larger = memory_of(worker, on_gpu)["Host"]

    depth = queue_depth(None, on_gpu).gpu_size if options.depth is None else options.depth
    print(f"Batch {rows}, depth {depth}, device {options.device}. MiB: a base, and the growth from it\n")
    titles = ["Base", *(f"Batch {mark:,}" for mark in marks), "Highest", "Budget", "Loader closed"]
    print(f"| | {' | '.join(titles)} |\n{'|---' * (len(titles) + 1)}|")
    highest = {kind: max(each[kind] for each in seen.values()) - base[kind] for kind in base}
    for kind, start in base.items():
        growth = [seen[mark][kind] - start for mark in marks]
        cells = [start, *growth, highest[kind], budget.get(kind), closed[kind] - start]
        print(f"| {kind} | {' | '.join('' if cell is None else f'{cell / MIB:,.1f}' for cell in cells)} |")
    print("\n| Samples | Listing MiB | Base MiB |\n|---|---|---|")
    for times, listing, host in zip((1, 10), listings, (base["Host"], larger), strict=True):
        print(f"| {times * options.samples:,} | {listing / MIB:,.1f} | {host / MIB:,.1f} |")
    if over := [kind for kind in budget if highest[kind] > budget[kind]]:
        sys.exit(f"Over budget: {', '.join(over)}")


if __name__ == "__main__":
    main()
