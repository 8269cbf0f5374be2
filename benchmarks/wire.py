"""Times the grpc transport beside bare grpcio streaming, with an idle trainer and with one that holds the GIL.

The batches are ready-made: the worker computes each of its slots once, and then sends it again and again. Bare grpcio
streams raw bytes from one buffer into another, with the helper's settings for malloc, and at the best of several chunk
sizes and connection counts. The busy trainer has a thread that spins in pure Python all the time. Every server and
every trainer is a process of its own. Contenders take turns, and a ratio is the median of those within each round.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import grpc
import numpy as np

import feedline
from feedline._transport.helper_link import KEEP_FREED_MEMORY
from feedline_server import cli
from feedline_server.control.server import ControlServer
from feedline_server.engine.core import Engine, Work
from feedline_server.engine.cpu import usable_cores

SAMPLE = [3, 224, 224]
SAMPLE_BYTES = 3 * 224 * 224 * 2
BARE = "Bare grpcio"
LOADERS: dict[str, dict[str, Any]] = {
    "`grpc`": {"transport": "grpc"},
    "`grpc`, `helper=False`": {"transport": "grpc", "helper": False},
    "`shm`": {"transport": "shm"},
    "`shm`, `helper=True`": {"transport": "shm", "helper": True},
}
# More than a loader prefetches, so that every slot has been touched and nothing that is counted came early.
SKIPPED_BATCHES = 8
BARE_OPTIONS = {
    "grpc.max_receive_message_length": -1,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.enable_http_proxy": 0,
    "SingleThreadedUnaryStream": 1,
}
servers: list[grpc.Server] = []


def serve_ready_made(url: str, folder: str) -> None:
    """Be a worker that leaves a slot as it is, once it has been filled."""
    start = Engine.start
    filled: dict[int, Work] = {}

    def start_once(engine: Engine, batch: Any, slot: np.ndarray) -> Work:
        if id(slot) not in filled:
            filled[id(slot)] = start(engine, batch, slot)
            weakref.finalize(slot, filled.pop, id(slot))
        return filled[id(slot)]

    sys.argv[1:] = ["worker", "--quiet", "--device", "cpu", "--control", url, "--data-root", folder]
    sys.argv += ["--batch-cache", "0"]  # every case reads the same batches, and a cached one is copied
    with mock.patch.object(Engine, "start", start_once):
        cli.main()


def serve_bare(nbytes: int) -> int:
    """Start a server in this process, and return its port."""
    batch = memoryview(np.ones(nbytes, np.uint8).data)

    def stream(request: bytes, _: object) -> Iterator[bytes]:
        size = int(request)
        return (bytes(batch[start : start + size]) for start in itertools.cycle(range(0, nbytes, size)))

    server = grpc.server(concurrent.futures.ThreadPoolExecutor(16))
    methods = {"Stream": grpc.unary_stream_rpc_method_handler(stream)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", methods)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    servers.append(server)
    return port


@contextlib.contextmanager
def trainer(busy: bool) -> Iterator[None]:
    def spin() -> None:
        while busy:
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        busy = False
        thread.join()


def bare_rate(port: int, nbytes: int, busy: bool, chunk: int, connections: int, seconds: float) -> float:
    def pull(target: np.ndarray) -> float:
        with grpc.insecure_channel(f"127.0.0.1:{port}", list(BARE_OPTIONS.items())) as channel:
            messages, received = channel.unary_stream("/Bare/Stream")(b"%d" % chunk), 0
            for duration in (seconds / 4, seconds):  # flow control takes a moment to open up
                started, before = time.perf_counter(), received
                while (elapsed := time.perf_counter() - started) < duration:
                    data = np.frombuffer(next(messages), np.uint8)
                    target[received % nbytes :][: len(data)] = data
                    received += len(data)
            return (received - before) / elapsed

    target = np.ones(nbytes + chunk, np.uint8)
    with trainer(busy), concurrent.futures.ThreadPoolExecutor(connections) as pool:
        return sum(pool.map(pull, [target] * connections))


def loader_rate(url: str, options: dict[str, Any], busy: bool, seconds: float) -> float:
    with feedline.connect(url).loader("ready", **options) as loader, trainer(busy):
        batches = iter(loader)
        for _ in range(SKIPPED_BATCHES):
            next(batches)
        started, received = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds:
            batch = next(batches)
            received += batch[0].nbytes
        return received / elapsed


def ratio(rates: Sequence[float], others: Sequence[float]) -> str:
    return f"{statistics.median(rate / other for rate, other in zip(rates, others, strict=True)):.2f}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch-size", type=int, default=256, help="float16 images of 224 x 224")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="for each contender in each round")
    options = parser.parse_args(arguments)
    nbytes, seconds = options.batch_size * SAMPLE_BYTES, options.seconds
    print(f"Batches of {nbytes / 1e6:.1f} MB over loopback; servers and trainer share {usable_cores()} cores")

    pipeline = feedline.Pipeline(options.batch_size)
    pipeline.set_outputs(feedline.fn.constant(fdata=[1.0], shape=SAMPLE, dtype=feedline.types.FLOAT16))
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        control = ControlServer(Path(folder), "127.0.0.1", 0)
        stack.callback(control.stop)
        worker = context.Process(target=serve_ready_made, args=(control.url, folder))
        worker.start()
        stack.callback(worker.join)
        stack.callback(worker.terminate)
        pools = [stack.enter_context(concurrent.futures.ProcessPoolExecutor(1, context)) for _ in range(3)]
        bare_server, bare_trainer, our_trainer = pools
        with mock.patch.dict(os.environ, KEEP_FREED_MEMORY):  # a pool starts its process at the first call
            bare_trainer.submit(int)
            port = bare_server.submit(serve_bare, nbytes).result()
        feedline.connect(control.url).register("ready", pipeline)

        turns: dict[tuple[str, bool], Callable[[], concurrent.futures.Future[float]]] = {}
        for busy in (False, True):
            bare = functools.partial(bare_rate, port, nbytes, busy)
            settings = itertools.product([1 << 18, 1 << 20, 1 << 22], [1, 2, 4, 8])
            tried = {pair: bare_trainer.submit(bare, *pair, seconds / 4).result() for pair in settings}
            chunk, count = max(tried, key=tried.__getitem__)
            print(f"{BARE} is best for {'a busy' if busy else 'an idle'} trainer with {count} x {chunk >> 10} KiB")
            turns[BARE, busy] = functools.partial(bare_trainer.submit, bare, chunk, count, seconds)
            for name, loader in LOADERS.items():
                turns[name, busy] = functools.partial(
                    our_trainer.submit, loader_rate, control.url, loader, busy, seconds
                )
        rates: dict[tuple[str, bool], list[float]] = {key: [] for key in turns}
        for _ in range(options.rounds):
            for key, turn in turns.items():
                rates[key].append(turn().result() / 1e9)

    print("| | Idle trainer, GB/s | Ratio to bare | Busy trainer, GB/s | Ratio to bare | Busy to idle |")
    print("|---|---|---|---|---|---|")
    for name in [BARE, *LOADERS]:
        cells = [
            f"{statistics.median(rates[name, busy]):.2f} | {ratio(rates[name, busy], rates[BARE, busy])}"
            for busy in (False, True)
        ]
        print(f"| {name} | {' | '.join(cells)} | {ratio(rates[name, True], rates[name, False])} |")


if __name__ == "__main__":
    main()
