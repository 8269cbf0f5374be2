"""Registers a data set of millions of samples, and one of a tenth of that size, to show what a listing costs.

The samples are tiny pictures with names like ImageNet's, in 1,000 classes. As files they are hard links to a few.
The service has run a small pipeline before, so that neither starting nor compiling counts.
"""

import argparse
import concurrent.futures
import contextlib
import importlib.util
import io
import json
import os
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx
import psutil
from PIL import Image

import feedline
from feedline import fn
from feedline_server.cli.local_service import local_service
from feedline_server.data.listing.snapshot import load_snapshot
from feedline_server.worker.settings import WorkerSettings

CLASSES = 1000
MOST_LINKS = 50_000  # ext4 allows a file 65,000
SHARD_SAMPLES = 10_000
READERS: dict[str, Callable[[str], Any]] = {
    "folders": lambda at: fn.readers.file(file_root=f"{at}/train", random_shuffle=True)[0],
    "list": lambda at: fn.readers.file(file_list=f"{at}/list.txt", random_shuffle=True)[0],
    "table": lambda at: fn.readers.table(
        path=f"{at}/table.csv", data_column="path", label_columns="class", random_shuffle=True
    )[0],
    "lines": lambda at: fn.readers.table(
        path=f"{at}/table.jsonl", data_column="path", label_columns="class", text_columns="text", random_shuffle=True
    )[0],
    "tars": lambda at: fn.readers.webdataset(paths=f"{at}/*.tar", ext="JPEG", random_shuffle=True),
}


def names(samples: int) -> Iterator[tuple[str, int]]:
    for number in range(samples):
        label = number * CLASSES // samples
        yield f"train/n{1440764 + 1013 * label:08}/n{1440764 + 1013 * label:08}_{number * 7919 % 10**7}.JPEG", label


def make_data(folder: Path, samples: int, kinds: Sequence[str]) -> None:
    """Unless an earlier run has."""
    picture = io.BytesIO()
    Image.new("L", (8, 8)).save(picture, "JPEG")
    folder.mkdir(exist_ok=True)
    if not (folder / "table.csv").exists():
        last_label = original = None
        for number, (name, label) in enumerate(names(samples)):
            if label != last_label:
                (folder / name).parent.mkdir(parents=True)
            if original and number % MOST_LINKS:
                os.link(original, f"{folder}/{name}")
            else:
                (original := folder / name).write_bytes(picture.getvalue())
            last_label = label
        with (folder / "list.txt").open("w") as file:
            file.writelines(f"{name} {label}\n" for name, label in names(samples))
        with (folder / "table.csv").open("w") as file:
            file.write("path,class\n")
            file.writelines(f"{name},{name.split('/')[1]}\n" for name, _ in names(samples))
    if "lines" in kinds and not (folder / "table.jsonl").exists():
        with (folder / "table.jsonl").open("w") as file:
            for name, _ in names(samples):
                print(json.dumps({"path": name, "class": name.split("/")[1], "text": f'"{name}" ' * 8}), file=file)
    if "tars" in kinds and not (folder / "0000.tar").exists():
        member, content = tarfile.TarInfo(), picture.getvalue()
        member.size = len(content)
        members = zip(range(samples), names(samples), strict=True)
        for shard in range(-(-samples // SHARD_SAMPLES)):
            with (folder / f"{shard:04}.tar").open("wb") as tar:
                for _, (_, (member.name, _)) in zip(range(SHARD_SAMPLES), members, strict=False):
                    tar.write(member.tobuf(tarfile.USTAR_FORMAT) + content.ljust(512, b"\0"))
                tar.write(bytes(1024))


def pipeline_for(kind: str, folder: str) -> feedline.Pipeline:
    pipeline = feedline.Pipeline(256)
    pipeline.set_outputs(fn.resize(fn.decoders.image(READERS[kind](folder)), size=[32, 32]))
    return pipeline


def memory_of(processes: Sequence[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def measure(root: Path, kind: str, samples: int) -> str:
    with (
        tempfile.TemporaryDirectory() as state,
        local_service([root], Path(state), WorkerSettings("cpu"), quiet=True) as service,
    ):
        client, worker = feedline.connect(service.url), psutil.Process(service.workers.processes[0].pid)
        client.register("small", pipeline_for(kind, str(CLASSES)))
        with client.loader("small") as loader:
            next(iter(loader))
        processes = [worker, *worker.children(recursive=True)]  # with the one that has listed, and will again
        before, peak, began = memory_of(processes), 0, time.perf_counter()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            registering = pool.submit(client.register, "large", pipeline_for(kind, str(samples)))
            while not concurrent.futures.wait([registering], 0.01).done:
                peak = max(peak, memory_of(processes) - before)
        found, listing_seconds = registering.result(), time.perf_counter() - began
        assert found["samples"] == samples
        began = time.perf_counter()
        assert client.register("large", pipeline_for(kind, str(samples)))["version"] == found["version"]
        again_seconds = time.perf_counter() - began
        began = time.perf_counter()
        with client.loader("large") as loader:
            next(iter(loader))
            first_seconds = time.perf_counter() - began
        snapshot = httpx.get(f"{service.url}/internal/v1/versions/{found['version']}/snapshot", timeout=60).content
    each = (f"{nbytes / samples:.0f}" for nbytes in (load_snapshot(snapshot)[0].nbytes, peak, len(snapshot)))
    times = f"{listing_seconds:.2f} s | {again_seconds:.2f} s"
    return f"| {kind} | {samples:,} | {times} | {' | '.join(each)} | {first_seconds:.2f} s |"


def measure_dali(root: Path, samples: int) -> str:
    from nvidia import dali

    pipeline = dali.Pipeline(256, num_threads=2, device_id=None)
    jpegs, _ = dali.fn.readers.file(file_root=f"{root}/{samples}/train", random_shuffle=True)
    pipeline.set_outputs(dali.fn.resize(dali.fn.decoders.image(jpegs), size=[32, 32]))
    began = time.perf_counter()
    pipeline.build()
    listing_seconds = time.perf_counter() - began
    pipeline.run()
    return f"| folders, DALI | {samples:,} | {listing_seconds:.2f} s | | | | | {time.perf_counter() - began:.2f} s |"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path, help="where to make the data sets, which stay for another run")
    parser.add_argument("--samples", type=int, default=5_000_000)
    parser.add_argument("--kinds", nargs="+", choices=list(READERS), default=list(READERS))
    parser.add_argument("--alone", action="store_true", help="leave DALI out")
    options = parser.parse_args(arguments)
    root, sizes = options.scratch.resolve(), (options.samples // 10, options.samples)
    root.mkdir(parents=True, exist_ok=True)
    for samples in (CLASSES, *sizes):
        make_data(root / str(samples), samples, options.kinds)
    print("| | Samples | Listing | Listing again | Bytes a sample | At the worker's peak | Stored | First batch |")
    print("|---" * 8 + "|")
    for kind in options.kinds:
        for samples in sizes:
            print(measure(root, kind, samples), flush=True)
    if not options.alone and importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"):
        for samples in sizes:
            print(measure_dali(root, samples), flush=True)


if __name__ == "__main__":
    main()
