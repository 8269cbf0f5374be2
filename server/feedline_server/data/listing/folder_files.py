"""Adds the files of folders to a listing, many at a time. Threads ask a disk about them while the next are found."""

import bisect
import itertools
import os
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from feedline_server.data.listing.folders import Filter, LeftOut
from feedline_server.data.listing.listing import ListingBuilder
from feedline_server.data.listing.shards import in_order
from feedline_server.data.storage.entries import Entries
from feedline_server.data.storage.status import Status
from feedline_server.data.storage.stores import urls
from feedline_server.data.storage.system_calls import fill_statuses

# Up to 16 runs are under way, and each costs some Python.
_RUN = 512
_UNKNOWN = -1  # in place of a size


class Run(NamedTuple):
    """Samples of one folder."""

    entries: Entries
    paths: bytes  # as the listing writes them, each with a zero behind it
    prefix: int  # the bytes of each that come before its name
    label: int | None


def runs_of(entries: Entries, prefix: str, label: int | None, is_sample: Filter, left_out: LeftOut) -> Iterator[Run]:
    for start in range(0, len(entries.files), _RUN):
        names = entries.files[start : start + _RUN]
        if len(samples := list(filter(is_sample, names))) < len(names):
            for name in itertools.filterfalse(is_sample, names):
                left_out.add(name)
        if samples:
            paths = prefix + f"\0{prefix}".join(samples) + "\0"
            yield Run(entries, os.fsencode(paths), len(os.fsencode(prefix)), label)


def add_runs(builder: ListingBuilder, runs: Iterable[Run]) -> None:
    for run, statuses in in_order(_with_statuses, runs, threading.Event()):
        # Here and not on the threads, which would only fight for the GIL.
        if unknown := np.flatnonzero(statuses[:, 0] == _UNKNOWN).tolist():
            paths = run.paths.split(b"\0")
            for row in unknown:
                name = os.fsdecode(paths[row][run.prefix :])
                statuses[row] = run.entries.status(bisect.bisect_left(run.entries.files, name))
        ends = np.flatnonzero(np.frombuffer(run.paths, np.uint8) == 0) - np.arange(len(statuses))
        builder.add_files(run.paths.replace(b"\0", b""), ends, run.label, Status(*statuses.T))


def _with_statuses(run: Run) -> tuple[Run, np.ndarray]:
    statuses = np.full((run.paths.count(0), len(Status._fields)), _UNKNOWN, np.int64)
    if not urls.is_url(run.entries.folder):
        fill_statuses(statuses, run.entries.folder, run.paths, run.prefix)
    return run, statuses
