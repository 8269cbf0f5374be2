"""Times `tcp` beside a bare socket and `grpc` beside bare grpcio, with an idle trainer and one that holds the GIL.

The batches are ready-made: the worker computes each of its slots once, and then sends it again and again. The bare
peers stream one buffer into another without any messages, at the best of several settings. The socket uses sendfile and
one recv_into for each batch, and grpcio has the helper's settings for malloc. The busy trainer has a thread that spins
in pure Python all the time. Every server and every trainer is a process of its own. Contenders take turns, and a ratio
is the median of those within each round.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import itertools
import mmap
import multiprocessing
import os
import socket
import ssl
import statistics
import subprocess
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
from feedline._transport.memfd import sealed_memfd
from feedline_server import cli
from feedline_server.control.server import ControlServer
from feedline_server.engine.core import Engine, Work
from feedline_server.engine.machine import usable_cores
from feedline_server.net.access import Access

SAMPLE = [3, 224, 224]
SAMPLE_BYTES = 3 * 224 * 224 * 2
SOCKET, GRPCIO = "Bare socket", "Bare grpcio"
# Each with its peer.
LOADERS: dict[str, tuple[str, dict[str, Any]]] = {
    "`tcp`": (SOCKET, {"transport": "tcp"}),
    "`grpc`": (GRPCIO, {"transport": "grpc"}),
    "`shm`": (SOCKET, {"transport": "shm"}),
    "`shm`, `helper=True`": (SOCKET, {"transport": "shm", "helper": True}),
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


def serve_ready_made(url: str, folder: str, pem: str | None) -> None:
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
    sys.argv += ["--tls-cert", pem, "--ca-cert", pem] if pem else []
    with mock.patch.object(Engine, "start", start_once):
        cli.main()


def make_certificate(folder: str) -> str:
    """A file with a key and its certificate, which is its own authority."""
    names = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", "-", *names]
    (pem := Path(folder, "wire.pem")).write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)
    return str(pem)


def serve_socket(nbytes: int, pem: str | None) -> int:
    """Start a server in this process, and return its port."""
    batch = mmap.mmap(descriptor := sealed_memfd(nbytes, "the benchmark"), nbytes)
    batch.write(b"\1" * nbytes)
    listener = socket.create_server(("127.0.0.1", 0))
    if pem:
        (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(pem)
        listener = context.wrap_socket(listener, server_side=True)

    def stream(connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            sent = 0
            while True:
                if pem:
                    connection.sendall(batch)
                else:
                    sent += os.sendfile(connection.fileno(), descriptor, sent % nbytes, nbytes - sent % nbytes)

    def accept() -> None:
        while True:
            threading.Thread(target=stream, args=[listener.accept()[0]], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return listener.getsockname()[1]


def serve_grpcio(nbytes: int, pem: str | None) -> int:
    """Start a server in this process, and return its port."""
    batch = memoryview(np.ones(nbytes, np.uint8).data)

    def stream(request: bytes, _: object) -> Iterator[bytes]:
        size = int(request)
        return (bytes(batch[start : start + size]) for start in itertools.cycle(range(0, nbytes, size)))

    server = grpc.server(concurrent.futures.ThreadPoolExecutor(16))
    methods = {"Stream": grpc.unary_stream_rpc_method_handler(stream)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", methods)])
    if pem:
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([[Path(pem).read_bytes()] * 2]))
    else:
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


def socket_rate(port: int, nbytes: int, pem: str | None, busy: bool, seconds: float, connections: int) -> float:
    def pull(target: memoryview) -> float:
        connection = socket.create_connection(("127.0.0.1", port))
        if pem:
            connection = ssl.create_default_context(cafile=pem).wrap_socket(connection, server_hostname="localhost")
        with connection:
            received, flags = 0, 0 if pem else socket.MSG_WAITALL
            for duration in (seconds / 4, seconds):
                started, before = time.perf_counter(), received
                while (elapsed := time.perf_counter() - started) < duration:
                    received += connection.recv_into(target[received % len(target) :], 0, flags)
            return (received - before) / elapsed

    stripes = [stripe.data for stripe in np.array_split(np.ones(nbytes, np.uint8), connections)]
    with trainer(busy), concurrent.futures.ThreadPoolExecutor(connections) as pool:
        return sum(pool.map(pull, stripes))


def grpcio_rate(
    port: int, nbytes: int, pem: str | None, busy: bool, seconds: float, connections: int, chunk: int
) -> float:
    def connect(address: str, options: list[tuple[str, int]]) -> grpc.Channel:
        if pem:
            return grpc.secure_channel(address, grpc.ssl_channel_credentials(Path(pem).read_bytes()), options)
        return grpc.insecure_channel(address, options)

    def pull(target: np.ndarray) -> float:
        with connect(f"127.0.0.1:{port}", list(BARE_OPTIONS.items())) as channel:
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


def loader_rate(url: str, pem: str | None, options: dict[str, Any], busy: bool, seconds: float) -> float:
    with feedline.connect(url, ca_cert=pem).loader("ready", **options) as loader, trainer(busy):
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
    parser.add_argument("--tls", action="store_true", help="encrypt everything; needs the openssl program")
    options = parser.parse_args(arguments)
    nbytes, seconds = options.batch_size * SAMPLE_BYTES, options.seconds
    print(f"Batches of {nbytes / 1e6:.1f} MB over loopback; servers and trainer share {usable_cores()} cores")

    pipeline = feedline.Pipeline(options.batch_size)
    pipeline.set_outputs(feedline.fn.constant(fdata=[1.0], shape=SAMPLE, dtype=feedline.types.FLOAT16))
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        pem = make_certificate(folder) if options.tls else None
        control = ControlServer(Path(folder), "127.0.0.1", 0, Access(tls_cert=pem))
        stack.callback(control.stop)
        worker = context.Process(target=serve_ready_made, args=(control.url, folder, pem))
        worker.start()
        stack.callback(worker.join)
        stack.callback(worker.terminate)
        pools = [stack.enter_context(concurrent.futures.ProcessPoolExecutor(1, context)) for _ in range(3)]
        bare_server, bare_trainer, our_trainer = pools
        with mock.patch.dict(os.environ, KEEP_FREED_MEMORY):  # a pool starts its process at the first call
            bare_trainer.submit(int)
            socket_port = bare_server.submit(serve_socket, nbytes, pem).result()
            grpcio_port = bare_server.submit(serve_grpcio, nbytes, pem).result()
        feedline.connect(control.url, ca_cert=pem).register("ready", pipeline)

        # The settings are a count of connections, and for grpcio the size of a chunk.
        peers: dict[str, tuple[Callable[..., float], list[tuple[int, ...]]]] = {
            SOCKET: (functools.partial(socket_rate, socket_port), [(1,), (2,), (4,)]),
            GRPCIO: (
                functools.partial(grpcio_rate, grpcio_port),
                list(itertools.product([1, 2, 4, 8], [1 << 18, 1 << 20, 1 << 22])),
            ),
        }
        turns: dict[tuple[str, bool], Callable[[], concurrent.futures.Future[float]]] = {}
        for busy in (False, True):
            for name, (rate, settings) in peers.items():
                bare = functools.partial(bare_trainer.submit, rate, nbytes, pem, busy)
                tried = {setting: bare(seconds / 4, *setting).result() for setting in settings}
                best = max(tried, key=tried.__getitem__)
                print(f"{name} is best for {'a busy' if busy else 'an idle'} trainer with {' x '.join(map(str, best))}")
                turns[name, busy] = functools.partial(bare, seconds, *best)
            for name, (_, loader) in LOADERS.items():
                turns[name, busy] = functools.partial(
                    our_trainer.submit, loader_rate, control.url, pem, loader, busy, seconds
                )
        rates: dict[tuple[str, bool], list[float]] = {key: [] for key in turns}
        for _ in range(options.rounds):
            for key, turn in turns.items():
                rates[key].append(turn().result() / 1e9)

    print("| | Idle trainer, GB/s | Ratio to bare | Busy trainer, GB/s | Ratio to bare | Busy to idle |")
    print("|---|---|---|---|---|---|")
    for name in [*peers, *LOADERS]:
        peer = LOADERS[name][0] if name in LOADERS else name
        cells = [
            f"{statistics.median(rates[name, busy]):.2f} | {ratio(rates[name, busy], rates[peer, busy])}"
            for busy in (False, True)
        ]
        print(f"| {name} | {' | '.join(cells)} | {ratio(rates[name, True], rates[name, False])} |")


if __name__ == "__main__":
    main()
