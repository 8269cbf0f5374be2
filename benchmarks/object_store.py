"""Times the ResNet-50 input recipe on the CPU from an S3 store with latency, beside the same files on the local disk.

Each image is one object and one signed request, and one worker serves both pipelines in turns, as race.py describes.
The store is slow_store.py on 127.0.0.1, without TLS. It shares the cores, so its CPU time counts against the rate.
"""

import contextlib
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from race import Contender, Race, parser_for
from slow_store import serve
from workload import folder_of_jpegs, jpeg_files, recipe

import feedline
from feedline_server.cli.local_service import local_service
from feedline_server.cli.trial import endless
from feedline_server.worker.settings import WorkerSettings

_BUCKET = "s3://images"
# So that the end of an epoch is as rare as in training.
_LEAST_EPOCH = 20_000


class Comparison(Race):
    def compare(self, local: Contender, remote: Contender) -> None:
        rates = self._rates([local, remote], self._options.rounds, self._options.seconds)
        print("\n| | images/s | Range | Ratio to local files |\n|---|---|---|---|")
        for name, own in rates.items():
            ratio = statistics.median(rate / other for rate, other in zip(own, rates[local.name], strict=True))
            print(f"| {name} | {statistics.median(own):,.0f} | {min(own):,.0f} to {max(own):,.0f} | {ratio:.2f} |")


@contextlib.contextmanager
def store(folder: Path, latency: float) -> Iterator[Connection]:
    """Processes that start in the block find this store, and none of the user's own AWS settings."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(folder, latency, theirs))
    process.start()
    theirs.close()
    try:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            del os.environ[name]
        os.environ |= {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ours.recv()}",
            "AWS_ACCESS_KEY_ID": "benchmark",
            "AWS_SECRET_ACCESS_KEY": "benchmark",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        yield ours
    finally:
        ours.close()
        process.join()


def loader(url: str, name: str) -> list[Iterator[Any]]:
    return [endless(feedline.connect(url).loader(name, transport="shm", last_batch="drop"))]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__, batch_size=256, seconds=4)
    parser.add_argument("folder", type=folder_of_jpegs, help="JPEG files, at any depth")
    parser.add_argument("--latency", type=float, default=20, help="of each request, in milliseconds")
    options = parser.parse_args(arguments)

    race, files = Comparison(parser, options), jpeg_files(options.folder, _LEAST_EPOCH)
    with (
        store(options.folder, options.latency / 1000) as server,
        tempfile.TemporaryDirectory() as state,
        local_service([options.folder, _BUCKET], Path(state), WorkerSettings("cpu"), quiet=True) as service,
    ):
        client = feedline.connect(service.url)
        client.register("local", recipe(files, 224, batch_size=options.batch_size))
        client.register("s3", recipe([f"{_BUCKET}/{name}" for name in files], 224, batch_size=options.batch_size))
        server.send(None)
        before = server.recv()
        race.compare(
            Contender("Local files", partial(loader, service.url, "local"), ahead=4),
            Contender(f"S3 with {options.latency:g} ms of latency", partial(loader, service.url, "s3"), ahead=4),
        )
        server.send(None)
        requests, seconds = (now - then for now, then in zip(server.recv(), before, strict=True))
    print(f"\nThe store answered {requests:,} requests, with {1e6 * seconds / requests:.0f} us of CPU time for each.")


if __name__ == "__main__":
    main()
