"""What a loader knows of the samples that it has skipped, and when there are too many to go on."""

import collections
import logging
from dataclasses import dataclass

import numpy as np

from feedline._core.sources import sources_of
from feedline.errors import DataError
from feedline.v1 import worker_pb2 as wire

log = logging.getLogger("feedline")

# A share of everything since the start would let a mount that is lost late go unnoticed for hours.
_LATEST_SAMPLES = 1000
_DEFAULT_SHARE = 0.1
# So that by default a few bad files do not stop a tiny data set.
_ALWAYS_ALLOWED = 8
_MOST_LISTED = 100_000
_MOST_LOGGED = 100


@dataclass(frozen=True)
class BadSample:
    """A sample that cannot be read or processed.

    Attributes:
        index: Its index in the data set.
        name: Its path or key.
        reason: The message that `on_error="raise"` gives, with the operator and the cause.
        source: As in `Batch.sources`.
    """

    index: int
    name: str
    reason: str
    source: int = 0


def bad_samples_of(batch: wire.Batch, source_ends: np.ndarray) -> list[BadSample]:
    sources = sources_of(np.array([bad.index for bad in batch.bad_samples], np.int64), source_ends).tolist()
    return [
        BadSample(bad.index, bad.name.decode(errors="surrogateescape"), bad.reason, source)
        for bad, source in zip(batch.bad_samples, sources, strict=True)
    ]


class Skips:
    def __init__(self, max_bad_share: float | None) -> None:
        self.count = 0
        self.listed: dict[int, BadSample] = {}
        self._share = max_bad_share
        self._rows = 0
        self._latest = collections.deque[tuple[int, int]]()  # how many rows came before each, and its index

    def forget(self) -> None:
        """For another version, whose indices mean other samples."""
        self.listed.clear()
        self._latest.clear()

    def admit(self, batch: wire.Batch, samples: int | None, source_ends: np.ndarray) -> None:
        """Record the batch's bad samples, or else raise DataError. `samples` is the size of the data set."""
        if batch.bad_samples:
            found = bad_samples_of(batch, source_ends)
            places = [(self._rows + bad.row, bad.index) for bad in batch.bad_samples]
            self._require_few(places, len(batch.mask), samples or 0, found[-1])
            self._latest += places
            self.count += len(found)
            for sample in found:
                self._list(sample)
        self._rows += len(batch.mask)

    def _require_few(self, places: list[tuple[int, int]], rows: int, samples: int, last: BadSample) -> None:
        window = min(max(_LATEST_SAMPLES, rows), samples)
        while self._latest and self._latest[0][0] < self._rows + rows - window:
            self._latest.popleft()
        # A small data set's bad samples come round again within the window.
        bad = len({index for _, index in (*self._latest, *places)})
        share = _DEFAULT_SHARE if self._share is None else self._share
        if bad / window > share and (self._share is not None or bad > _ALWAYS_ALLOWED):
            raise DataError(
                f"skipping has given up: {bad:,} of the latest {window:,} samples are bad, and max_bad_share is "
                f"{share:g}. Has a mount been lost? If not, `feedline check` lists them. The last was {last.reason}"
            )

    def _list(self, sample: BadSample) -> None:
        if sample.index in self.listed or len(self.listed) == _MOST_LISTED:
            return
        self.listed[sample.index] = sample
        if len(self.listed) <= _MOST_LOGGED:
            more = " Further ones are only in loader.bad_samples." * (len(self.listed) == _MOST_LOGGED)
            log.warning("a bad sample is skipped: %s%s", sample.reason, more)
