"""Compiles the recipe's CPU loops into the cache on disk, on several cores, while the demo's service starts.

A process compiles one loop at a time, and only when a batch reaches it. So forks each run a part of the recipe.
"""

import contextlib
import importlib.util
import os
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from feedline import Pipeline, fn, types
from feedline_server.engine.machine import usable_cores
from feedline_server.ops import operators
from feedline_server.recipe import photo_files, to_model_input

_SAY_SECONDS = 15


def _decoding() -> list[Any]:
    return [fn.decoders.image(types.Constant(np.fromfile(photo_files()[0], np.uint8)))]


def _reading_and_resizing() -> list[Any]:
    contents, _ = fn.readers.file(files=list(map(str, photo_files())), random_shuffle=True)
    image = types.Constant(np.zeros((32, 32, 3), np.uint8), layout="HWC")
    return [contents, *fn.random_crop_generator([32, 32]), to_model_input(image)]


# They take about equally long, and share few loops.
PARTS = _decoding, _reading_and_resizing


@contextlib.contextmanager
def compiling_ahead(device: str) -> Iterator[Iterator[float]]:
    """Gives what waits for the forks, and now and then yields the seconds so far. Enter it before any threads."""
    forks: list[int] = []

    def wait() -> Iterator[float]:
        began = said_at = time.monotonic()
        while forks:
            if os.waitpid(forks[-1], os.WNOHANG)[0]:
                forks.pop()
            elif (now := time.monotonic()) >= said_at + _SAY_SECONDS:
                yield (said_at := now) - began
            else:
                time.sleep(0.02)

    try:
        if usable_cores() > 1 and (device == "cpu" or not importlib.util.find_spec("cupy")):
            operators()  # imported once for all
            forks += (os.fork() or _run_in_fork(part) for part in PARTS)
        yield wait()
    finally:
        for fork in forks:
            os.kill(fork, signal.SIGKILL)
            os.waitpid(fork, 0)


def run(part: Callable[[], list[Any]]) -> None:
    pipeline = Pipeline(2, num_threads=1, prefetch_queue_depth=1)
    pipeline.set_outputs(*part())
    pipeline.run()


def _run_in_fork(part: Callable[[], list[Any]]) -> NoReturn:
    """An error is not shown, since the worker will meet it too."""
    try:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        run(part)
    finally:
        os._exit(0)
