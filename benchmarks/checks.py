"""Shows what it costs to check samples against their listing: in listing, in listing again, and in each read.

The files are in the page cache. All figures are CPU time, so they leave out the wait for a disk.
"""

import argparse
import io
import os
import tarfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import feedline
from feedline import fn
from feedline._core.order import Rows
from feedline_server.data.listing.listing import Listing
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from feedline_server.engine.compile.program import Program, task_for
from feedline_server.engine.core import Engine

FILE_BYTES, MEMBER_BYTES = 3000, 110_000
SHARDS = 5
READERS: dict[str, Callable[..., Any]] = {
    "Small files": lambda **more: fn.readers.file(file_root="files", random_shuffle=True, **more)[0],
    "One shard": lambda **more: fn.readers.webdataset(paths="0.tar", ext="jpg", random_shuffle=True, **more),
    "Five shards": lambda **more: fn.readers.webdataset(paths="*.tar", ext="jpg", random_shuffle=True, **more),
}


def make_data(root: Path, files: int, members: int) -> None:
    """The shards are hard links to one."""
    for number in range(files):
        (folder := root / "files" / str(number // 1000)).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.jpg").write_bytes(os.urandom(FILE_BYTES))
    with tarfile.open(root / "0.tar", "w") as archive:
        for number in range(members):
            (member := tarfile.TarInfo(f"{number}.jpg")).size = MEMBER_BYTES
            archive.addfile(member, io.BytesIO(os.urandom(MEMBER_BYTES)))
    for number in range(1, SHARDS):
        os.link(root / "0.tar", root / f"{number}.tar")


def listed(root: Path, results: Any, earlier: Sequence[Listing]) -> tuple[CheckedGraph, float]:
    pipeline = feedline.Pipeline(256)
    pipeline.set_outputs(results)
    graph, began = CheckedGraph(pipeline.to_dict()), time.process_time()
    list_dataset(graph, Roots([root]), earlier=earlier)
    return graph, time.process_time() - began


def read_microseconds(graph: CheckedGraph) -> float:
    """For a sample, in the best of five passes."""
    engine, program, seconds = Engine(None, 2), Program(graph, on_gpu=False), []
    workspace, count = engine.workspace(), min(len(graph.readers[0].listing), 8192)
    for epoch in range(5):
        began = time.process_time()
        for start in range(0, count, 256):
            engine.prepare(program, task_for([Rows(0, epoch, start, min(256, count - start), 0, start)]), workspace)
        seconds.append(time.process_time() - began)
    return min(seconds) / count * 1e6


def measure(root: Path, kind: str, checksums: bool | None) -> str:
    listed(root, READERS[kind](checksums=checksums), [])  # which compiles, and fills the page cache
    graph, first = listed(root, READERS[kind](checksums=checksums), [])
    listing = graph.readers[0].listing
    again = listed(root, READERS[kind](checksums=checksums), [listing])[1]
    assert listing.checks
    summed = "All" if listing.checks.is_whole else "Nothing"
    data = f"{len(listing):,} samples, {listing.sizes.sum() / 1e9:.1f} GB"
    return f"| {kind}: {data} | {summed} | {first:.2f} s | {again:.2f} s | {read_microseconds(graph):.1f} µs |"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path, help="where to make the data sets, which stay for another run")
    parser.add_argument("--files", type=int, default=200_000)
    parser.add_argument("--members", type=int, default=9000, help="in each shard")
    options = parser.parse_args(arguments)
    if not (options.scratch / "0.tar").exists():
        make_data(options.scratch, options.files, options.members)
    print("| Data set | Summed | First listing | Listing again | Reading a sample |\n" + "|---" * 5 + "|")
    for kind in READERS:
        for checksums in (False, None):
            print(measure(options.scratch, kind, checksums), flush=True)


if __name__ == "__main__":
    main()
