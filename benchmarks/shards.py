"""Times tar shards and TFRecord files against the same JPEG files lying loose, all from the page cache.

The contenders take turns in one process, round after round. Figures are medians, and a ratio is the median of the
rounds' own ratios to the loose files. The three copies of the data set are written to a temporary folder.
"""

import io
import os
import statistics
import struct
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import google_crc32c
from workload import jpeg_files, parser_for

import feedline
from feedline import fn, tfrecord, types
from feedline_server.recipe import MEAN, STD

PEER = "Loose files"
SHARDS = 4
DEPTH = 2


def varint(number: int) -> bytes:
    return bytes([number & 127 | 128]) + varint(number >> 7) if number > 127 else bytes([number])


def field(number: int, payload: bytes) -> bytes:
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def record(jpeg: bytes, label: int) -> bytes:
    features = {b"jpg": field(1, field(1, jpeg)), b"cls": field(3, field(1, varint(label)))}
    data = field(1, b"".join(field(1, field(1, name) + field(2, value)) for name, value in features.items()))
    sums = [(part, google_crc32c.value(part)) for part in (struct.pack("<Q", len(data)), data)]
    return b"".join(part + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32) for part, crc in sums)


def write_copies(source: Path, samples: int, folder: Path) -> None:
    names = jpeg_files(source, samples)[:samples]
    for shard in range(SHARDS):
        with (
            tarfile.open(folder / f"{shard}.tar", "w") as archive,
            (folder / f"{shard}.tfrecord").open("wb") as records,
        ):
            for number in range(samples * shard // SHARDS, samples * (shard + 1) // SHARDS):
                jpeg, label = (source / names[number]).read_bytes(), number * 10 // samples
                (loose := folder / f"loose/{label}/{number:08}.jpg").parent.mkdir(parents=True, exist_ok=True)
                loose.write_bytes(jpeg)
                records.write(record(jpeg, label))
                for extension, data in (("cls", b"%d" % label), ("jpg", jpeg)):
                    member = tarfile.TarInfo(f"{number:08}.{extension}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
    # The size of the pieces that a file was written in decides how fast its pages are copied, so all are read afresh.
    for path in (path for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while file.read(1 << 24):
                pass


def readers(folder: Path) -> dict[str, Callable[[], Any]]:
    features = {
        "jpg": tfrecord.FixedLenFeature([], tfrecord.string),
        "cls": tfrecord.FixedLenFeature([1], tfrecord.int64),
    }
    tars: Any = {"paths": folder / "*.tar", "ext": ["jpg", "cls"], "random_shuffle": True}
    records: Any = {"path": folder / "*.tfrecord", "features": features, "random_shuffle": True}
    return {
        PEER: lambda: fn.readers.file(file_root=folder / "loose", random_shuffle=True),
        "Tar shards": lambda: fn.readers.webdataset(**tars, numbers="cls"),
        "Tar shards, labels as bytes": lambda: fn.readers.webdataset(**tars),
        "TFRecord": lambda: fn.readers.tfrecord(**records).values(),
    }


def pipeline_for(reader: Callable[[], Any], decodes: bool, device: str, batch_size: int) -> feedline.Pipeline:
    jpegs, labels = reader()
    pipeline = feedline.Pipeline(batch_size, prefetch_queue_depth=DEPTH, seed=0)
    if decodes:
        images = fn.decoders.image_random_crop(jpegs, device="mixed" if device == "gpu" else "cpu")
        images = fn.resize(images, size=[224, 224])
        flip = fn.random.coin_flip()
        pipeline.set_outputs(
            fn.crop_mirror_normalize(images, dtype=types.FLOAT16, mirror=flip, mean=MEAN, std=STD), labels
        )
    else:
        pipeline.set_outputs(labels)  # the reader runs in full, and its bytes are not copied out again
    return pipeline


def turn(pipeline: feedline.Pipeline, seconds: float) -> tuple[float, float]:
    """Images a second, and CPU seconds an image."""
    ahead = 2 * DEPTH
    for _ in range(ahead + 1):
        pipeline.run()
    started, computed, batches = time.perf_counter(), time.process_time(), 0
    while not batches or time.perf_counter() - started < seconds:
        pipeline.run()
        batches += 1
    elapsed, computing = time.perf_counter() - started, time.process_time() - computed
    time.sleep(ahead * elapsed / batches)  # its prefetching must not run into the next turn
    return batches * pipeline.batch_size / elapsed, computing / (batches * pipeline.batch_size)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--samples", type=int, default=4000, help="the folder's files are repeated to make so many")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="for each contender in each round")
    options = parser.parse_args()

    print(f"{options.samples:,} images, batch {options.batch_size}, {options.device.upper()}\n")
    print("| Work | Storage | images/s | Ratio to loose files | CPU µs an image |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        write_copies(options.folder, options.samples, Path(folder))
        for work in ("Reader alone", "ResNet recipe"):
            pipelines = {
                name: pipeline_for(reader, work == "ResNet recipe", options.device, options.batch_size)
                for name, reader in readers(Path(folder)).items()
            }
            durations = [0] + [options.seconds] * options.rounds  # the first round only warms up
            rounds = [{name: turn(one, seconds) for name, one in pipelines.items()} for seconds in durations][1:]
            for name in pipelines:
                rate, computing = map(statistics.median, zip(*(each[name] for each in rounds), strict=True))
                ratio = statistics.median(each[name][0] / each[PEER][0] for each in rounds)
                print(f"| {work} | {name} | {rate:,.0f} | {ratio:.2f} | {1e6 * computing:.1f} |")


if __name__ == "__main__":
    main()
