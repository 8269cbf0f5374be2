"""Trying a pipeline out: a service of one's own, endless batches, and their rate."""

import contextlib
import itertools
import secrets
import signal
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import feedline
from feedline_server.net.access import Access
from feedline_server.worker.settings import WorkerSettings

_Batch = TypeVar("_Batch")

# As many as a worker may have prefetched, which would flatter the rate.
_SKIPPED_BATCHES = 8


def unwind_on_signals() -> None:
    """So that temporary state is removed, even in a background job, which starts ignoring SIGINT."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)


@contextlib.contextmanager
def private_service(folder: Path, device: str) -> Iterator[feedline.Client]:
    """It has a token, so that other users of the machine cannot read the folder through it."""
    from feedline_server.cli.local_service import local_service

    access, settings = Access(token=secrets.token_hex()), WorkerSettings(device, batch_cache=0)
    with (
        tempfile.TemporaryDirectory(prefix="feedline-demo-") as state,
        local_service([folder], Path(state), settings, access=access, quiet=True) as service,
    ):
        yield feedline.connect(service.url, token=access.token, ca_cert="", client_cert="", client_key="")


def endless(loader: Iterable[_Batch]) -> Iterator[_Batch]:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def rate_of(batches: Iterator[feedline.Batch], seconds: float) -> float:
    """Samples a second."""
    for _ in range(_SKIPPED_BATCHES):
        next(batches)
    started, samples = time.perf_counter(), 0
    while not samples or time.perf_counter() - started < seconds:
        samples += int(next(batches).mask.sum())
    return samples / (time.perf_counter() - started)
