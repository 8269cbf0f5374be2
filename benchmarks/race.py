"""Times pipelines side by side.

Each contender lives in a process of its own for the whole race, on the same cores. They take turns, round after round,
so that a slow spell of the machine falls on all of them. The result is the median of the rounds, with each contender's
ratio to DALI in the same round. DALI's settings first race one another, and the fastest goes on.
"""

import argparse
import concurrent.futures
import contextlib
import importlib.util
import itertools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import feedline
from feedline._core.settings import DEFAULT_DEPTH
from feedline_server.cli.local_service import local_service
from feedline_server.cli.trial import endless
from feedline_server.engine.machine import usable_cores
from feedline_server.worker.rpc.feed import queue_depth
from feedline_server.worker.settings import WorkerSettings

_FIRST_EPOCH_BATCHES = 16


def in_new_process(function: Any, *arguments: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@dataclass(frozen=True)
class Settings:
    """What may be tuned without changing a result."""

    threads: int
    pipelines: int = 1
    depth: int | None = None  # None leaves it to the package
    mmap: bool = True
    hardware_load: float | None = None  # the share of a GPU's JPEG engines; None on the CPU

    def for_pipeline(self) -> dict[str, Any]:
        device_id = None if self.hardware_load is None else 0
        depth = {} if self.depth is None else {"prefetch_queue_depth": self.depth}
        return {"num_threads": self.threads, "device_id": device_id, "seed": 0, **depth}


# Builds one definition with Feedline or with DALI. It crosses to other processes, so it must pickle.
Graph = Callable[[Any, Settings], Any]


@dataclass(frozen=True)
class Contender:
    name: str
    start: Callable[[], list[Iterator[Any]]]  # endless sources of batches, each of which gets a thread
    # How many batches a source may have prefetched while it rested, and how many it finishes at the same moment.
    ahead: int
    together: int = 1
    warm_up: int = 0  # batches before its first turn
    most: int | None = None  # if given, each turn has new sources, and times no more batches than this


def parser_for(description: str | None, batch_size: int, seconds: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch-size", type=int, default=batch_size)
    parser.add_argument("--cores", type=int, help="keep everything, service and peers alike, to so many cores")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=seconds, help="for each contender in each round")
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--only", default="", help="of the contenders besides DALI, only those whose names hold this")
    return parser


class Race:
    def __init__(
        self, parser: argparse.ArgumentParser, options: argparse.Namespace, on_gpu: bool = False, warm_up: int = 0
    ) -> None:
        """`warm_up` is how many batches Feedline needs to have seen every file."""
        if options.cores is not None:
            allowed = sorted(os.sched_getaffinity(0))
            if not 1 <= options.cores <= len(allowed):
                parser.error(f"--cores must be from 1 to {len(allowed)}, not {options.cores}")
            os.sched_setaffinity(0, allowed[: options.cores])  # which every process started from here inherits
        self._options, self._on_gpu, self._warm_up = options, on_gpu, warm_up
        self._failed: list[str] = []
        self.cores = usable_cores()
        self._plain = Settings(self.cores, hardware_load=0.65 if on_gpu else None)
        print(f"batch {options.batch_size}, {self.cores} cores, {'GPU' if on_gpu else 'CPU'}")

    def has_peer(self, module: str) -> bool:
        if self._options.alone:
            return False
        found = importlib.util.find_spec(module.partition(".")[0]) and importlib.util.find_spec(module)
        if not found:
            print(f"{module} is left out: it is not installed")
        return bool(found)

    @contextlib.contextmanager
    def served(self, graph: Graph, folder: Path, transports: Sequence[str]) -> Iterator[list[Contender]]:
        """A trainer for each transport, while a service runs. They read the same batches, and must not share them."""
        settings = WorkerSettings("gpu" if self._on_gpu else "cpu", batch_cache=0)
        with (
            tempfile.TemporaryDirectory() as state,
            local_service([folder], Path(state), settings, quiet=True) as service,
        ):
            feedline.connect(service.url).register("race", graph(feedline, self._plain))
            ahead = queue_depth(None, self._on_gpu).total
            starts = {f"Feedline over {way}": partial(_loader, service.url, way) for way in transports}
            yield [Contender(name, start, ahead, warm_up=self._warm_up) for name, start in starts.items()]
            if hits := sum(worker["usage"]["cache_hits"] for worker in feedline.connect(service.url).workers()):
                raise RuntimeError(f"the rates through the service are void: {hits} batches came from its cache")

    @contextlib.contextmanager
    def first_epoch(self, graph_of: Callable[[list[str]], Graph], jpegs: Sequence[str]) -> Iterator[list[Contender]]:
        """A trainer whose worker sees every file for the first time.

        A worker knows a file by its bytes, for each pipeline. So this reads copies that differ in a comment, and
        registers a new pipeline for each turn.
        """
        name, ahead = "Feedline over shm, first epoch", queue_depth(None, self._on_gpu).total
        if self._on_gpu or self._options.only not in name:  # a GPU decodes every epoch alike
            yield []
            return
        # With those before the timed ones, and those that are prefetched meanwhile.
        count = (_FIRST_EPOCH_BATCHES + 2 * ahead + 2) * self._options.batch_size
        with tempfile.TemporaryDirectory() as state, tempfile.TemporaryDirectory() as folder:
            copies = [f"{folder}/{number}.jpg" for number in range(count)]
            for number, (copy, original) in enumerate(zip(copies, itertools.cycle(jpegs))):
                data = Path(original).read_bytes()
                Path(copy).write_bytes(
                    data[:2] + b"\xff\xfe\0\x0a%08d" % number + data[2:] if data[:2] == b"\xff\xd8" else data
                )
            os.sync()  # or the system would write them during the race
            with local_service(
                [Path(folder)], Path(state), WorkerSettings("cpu", batch_cache=0), quiet=True
            ) as service:
                start = partial(_new_loader, service.url, graph_of(copies), self._plain)
                yield [Contender(name, start, ahead, most=_FIRST_EPOCH_BATCHES)]

    def run(self, graph: Graph, others: Sequence[Contender] = (), unit: str = "images") -> None:
        """Print a table of the graph in-process, on Feedline and on DALI, and of the others."""
        local = _in_process("Feedline in-process", "feedline", graph, self._plain)
        contenders = [*others, replace(local, warm_up=self._warm_up)]
        contenders = [contender for contender in contenders if self._options.only in contender.name]
        if self.has_peer("nvidia.dali"):
            trials = [_in_process(f"DALI with {one}", "nvidia.dali", graph, one) for one in self._dali_settings()]
            tried = self._rates(trials, min(self._options.rounds, 3), self._options.seconds / 2)
            finished = [trial for trial in trials if trial.name in tried]
            if best := max(finished, key=lambda trial: statistics.median(tried[trial.name]), default=None):
                print(f"the fastest is {best.name}")
                contenders.append(replace(best, name="DALI"))
        rates = self._rates(contenders, self._options.rounds, self._options.seconds)
        print(f"\n| | {unit}/s | Range | Ratio to DALI |\n|---|---|---|---|")
        for name, own in rates.items():
            ratios = [rate / peer for rate, peer in zip(own, rates.get("DALI", []), strict=False)]
            ratio = f"{statistics.median(ratios):.2f}" if ratios else ""
            print(f"| {name} | {statistics.median(own):,.0f} | {min(own):,.0f} to {max(own):,.0f} | {ratio} |")
        if self._failed:
            sys.exit(f"These failed: {', '.join(self._failed)}")

    def _dali_settings(self) -> list[Settings]:
        cores, half, third = self.cores, -(-self.cores // 2), -(-self.cores // 3)
        if self._on_gpu:
            tried = [
                (cores, 1, 1.0),
                (cores, 1, 0.75),
                (half, 2, 0.75),
                (third, 3, 0.75),
                (third, 3, 1.0),
                (5, 3, 0.75),
            ]
            return [Settings(threads, count, 3, True, load) for threads, count, load in dict.fromkeys(tried)]
        unmapped = [(cores, 1, 3), (2 * cores, 1, 2), (half, 2, 2)]
        return [self._plain, *(Settings(threads, count, depth, False) for threads, count, depth in unmapped)]

    def _rates(self, contenders: Sequence[Contender], rounds: int, seconds: float) -> dict[str, list[float]]:
        """Prints each turn's rate as it comes. A contender that fails is left out, and noted in `_failed`."""
        rates: dict[str, list[float]] = {contender.name: [] for contender in contenders}
        with contextlib.ExitStack() as stack:
            lanes: dict[str, Connection] = {}
            for number, contender in itertools.product(range(rounds), contenders):
                if (name := contender.name) not in rates:
                    continue
                try:
                    if not number:
                        lanes[name] = stack.enter_context(_started(contender, self._on_gpu))
                        _turn(lanes[name], 0)  # to warm up
                    rates[name].append(_turn(lanes[name], seconds) * self._options.batch_size)
                    print(f"round {number + 1}, {name}: {rates[name][-1]:,.0f} a second", flush=True)
                except (EOFError, ConnectionError):
                    print(f"round {number + 1}, {name}: failed", flush=True)
                    self._failed.append(name)
                    del rates[name]
        return rates


@contextlib.contextmanager
def _started(contender: Contender, on_gpu: bool) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_contend, args=(contender, on_gpu, theirs))
    with ours, theirs:
        process.start()
        theirs.close()
        try:
            yield ours
        except BaseException:
            process.kill()  # it may be the one that hangs
            raise
    process.join()


def _turn(lane: Connection, seconds: float) -> float:
    lane.send(seconds)
    return lane.recv()


def _in_process(name: str, package: str, graph: Graph, settings: Settings) -> Contender:
    queues = 2 if package == "feedline" else 1  # which has one of that depth behind each stage
    return Contender(
        name, partial(_pipelines, package, graph, settings), queues * (settings.depth or DEFAULT_DEPTH.gpu_size)
    )


def _pipelines(package: str, graph: Graph, settings: Settings) -> list[Iterator[Any]]:
    return [iter(graph(importlib.import_module(package), settings).run, None) for _ in range(settings.pipelines)]


def _new_loader(url: str, graph: Graph, settings: Settings) -> list[Iterator[Any]]:
    feedline.connect(url).register(name := f"race-{uuid.uuid4().hex}", graph(feedline, settings))
    return _loader(url, "shm", name)


def _loader(url: str, transport: str, name: str = "race") -> list[Iterator[Any]]:
    framework = "cupy" if transport == "cuda" else "numpy"
    client = feedline.connect(url, timeout=300)  # the first batch may wait for compiling, on one core
    loader = client.loader(name, transport=transport, framework=framework, last_batch="drop")
    return [endless(loader)]


def _contend(contender: Contender, on_gpu: bool, referee: Connection) -> None:
    """Answers each number of seconds with the batches a second in such a turn, until the referee leaves."""
    sources = contender.start()
    for batches, _ in itertools.product(sources, range(contender.warm_up)):
        next(batches)

    def turn(seconds: float, batches: Iterator[Any]) -> float:
        for _ in range(contender.ahead + 2):
            next(batches)
        started, count = time.perf_counter(), 0
        while not count or (time.perf_counter() - started < seconds and count != contender.most):
            for _ in range(contender.together):
                next(batches)
            count += contender.together
        if on_gpu:  # a batch may be handed over before its kernels, or its copy, have run
            importlib.import_module("cupy").cuda.Device().synchronize()
        return count / (time.perf_counter() - started)

    with concurrent.futures.ThreadPoolExecutor(len(sources)) as pool, contextlib.suppress(EOFError):
        while True:
            rate = sum(pool.map(partial(turn, referee.recv()), sources))
            time.sleep(contender.ahead * len(sources) / rate)  # its prefetching must not run into the next turn
            if contender.most:
                sources = contender.start()
            referee.send(rate)
