"""Gets a preview's samples from a worker.

The worker computes whole batches. Only the tensors that are drawn are read from it, one sample at a time.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from feedline._arrays.span import Span
from feedline._arrays.unpack import spans_of
from feedline._core.deadline import Deadline
from feedline._core.order import Place, RowIterator
from feedline._fetch.fetcher import Fetcher, Share
from feedline._fetch.options import LoaderOptions
from feedline._service.credentials import Credentials
from feedline._service.worker_list import Directory
from feedline._service.worker_ranking import Worker
from feedline._transport.connection import Arrival
from feedline.errors import AccessError, LimitError, UnavailableError
from feedline_server.net.access import Access

T = TypeVar("T")

MAX_SAMPLE_BYTES = 128 << 20
# A batch's descriptor comes in one message, with an index, a mask and the extents of every row.
_MAX_DESCRIPTOR_BYTES = 16 << 20
# A worker may have to load the version, but one that cannot be reached should not hold a preview's turn for long.
_OPEN_SECONDS = 30.0
_READ_ATTEMPTS = 3
# Each read is a call. A frame in the layout CFHW takes one for each channel.
_MOST_BLOCKS = 4


class Sample:
    """One row of a batch. It can be read only while the worker holds that batch.

    Attributes:
        index: Its place in the data set.
        fault: Why it is a bad sample, if it is one. Its tensors are then a stand-in's.
    """

    def __init__(self, arrival: Arrival, spans: Sequence[Span], row: int) -> None:
        batch = arrival.batch
        bad = next((bad for bad in batch.bad_samples if bad.row == row), None)
        self.index = bad.index if bad else int(np.frombuffer(batch.indices, "<i8")[row])
        self.fault = bad.reason if bad else None
        self._read_into: Any = arrival.memory  # as GrpcOnDemand gives it
        self._spans, self._row = spans, row
        self._tensors: dict[int, np.ndarray] = {}
        self._taken = 0  # bytes

    def shape(self, output: int) -> tuple[int, ...]:
        return tuple(self._spans[output].shapes[self._row].tolist())

    def read(self, output: int) -> np.ndarray:
        if output not in self._tensors:
            self._tensors[output] = tensor = self._room_for(output, self.shape(output))
            self._fill(output, 0, tensor)
        return self._tensors[output]

    def pick(self, output: int, axis: int, places: Sequence[int]) -> np.ndarray:
        """As `np.take` of the tensor, but the rest is not read."""
        shape = self.shape(output)
        if (blocks := math.prod(shape[:axis])) > _MOST_BLOCKS or len(places) == shape[axis]:
            return self.read(output).take(places, axis)
        picked = self._room_for(output, (*shape[:axis], len(places), *shape[axis + 1 :]))
        starts = (block * shape[axis] + place for block in range(blocks) for place in places)
        for start, part in zip(starts, picked.reshape(blocks * len(places), -1), strict=True):
            self._fill(output, start * part.nbytes, part)
        return picked

    def head(self, output: int, most: int) -> np.ndarray:
        """The first bytes of an output."""
        memory = np.empty(min(most, math.prod(self.shape(output)) * self._spans[output].dtype.itemsize), np.uint8)
        self._fill(output, 0, memory)
        return memory

    def _room_for(self, output: int, shape: tuple[int, ...]) -> np.ndarray:
        span = self._spans[output]
        self._taken += math.prod(shape) * span.dtype.itemsize
        if self._taken > MAX_SAMPLE_BYTES:
            raise LimitError(
                f"with '{span.name}' of shape {list(self.shape(output))}, sample {self.index} takes "
                f"{self._taken / 2**20:,.1f} MiB, and a preview draws up to {MAX_SAMPLE_BYTES >> 20} MiB. "
                "Crop or resize it."
            )
        return np.empty(shape, span.dtype)

    def _fill(self, output: int, start: int, array: np.ndarray) -> None:
        span = self._spans[output]
        offset = span.offset + int(span.shapes[: self._row].prod(axis=1).sum()) * span.dtype.itemsize
        if array.size:
            self._read_into(offset + start, array.reshape(-1).view(np.uint8))


@dataclasses.dataclass(frozen=True)
class Selection:
    """The positions from `start` to `stop`, which count from the beginning of the reader's shard."""

    share: Share
    epoch: int
    start: int
    stop: int


class _LiveWorkers(Directory):
    def __init__(self, live_workers: Callable[[], Sequence[Worker]], credentials: Credentials) -> None:
        super().__init__("this service", credentials)
        self._live_workers = live_workers

    def _list(self, timeout: float) -> Sequence[Worker]:
        return self._live_workers()


def map_samples(
    use: Callable[[Sample], T],
    selection: Selection,
    live_workers: Callable[[], Sequence[Worker]],
    access: Access,
    deadline: Deadline,
) -> list[T]:
    """What `use` makes of each sample."""
    if not live_workers():
        raise UnavailableError("no worker is up to compute the samples. Start `feedline worker`.")
    _refuse_huge_batches(selection.share)
    results: list[T] = []
    losses = 0
    try:
        with contextlib.closing(_open(selection.share, live_workers, access, deadline)) as fetcher:
            while selection.start + len(results) < selection.stop:
                try:
                    _use_next_batch(use, selection, fetcher, deadline, results)
                except UnavailableError:  # the fetcher replaces a lost worker, but not a read that broke off
                    losses += 1
                    if losses == _READ_ATTEMPTS or not deadline.left:
                        raise
    except AccessError as error:  # as a 401, it would tell the caller that their own token is wrong
        raise UnavailableError(f"the control plane cannot call the worker: {error}") from None
    except UnavailableError:
        if deadline.left:
            raise
        raise too_late(deadline) from None
    return results


def too_late(deadline: Deadline) -> UnavailableError:
    return UnavailableError(
        f"the preview was not ready within {deadline.seconds:g} s. A worker that is compiling its kernels goes on with "
        "that, so try again."
    )


def _use_next_batch(
    use: Callable[[Sample], T], selection: Selection, fetcher: Fetcher, deadline: Deadline, results: list[T]
) -> None:
    share, size = selection.share, selection.share.schedule.batch_size
    step, first_row = divmod(selection.start + len(results), size)
    rows_left = selection.stop - step * size
    order = RowIterator(share.schedule, share.seed, Place(selection.epoch, step * size))
    names = [output["name"] for output in share.description["outputs"]]
    with fetcher.borrow(itertools.islice(order, math.ceil(rows_left / size)), deadline) as arrival:
        spans = spans_of(arrival.batch, names, ragged=range(len(names)), on_host=())
        for row in range(first_row, min(size, rows_left)):
            results.append(use(Sample(arrival, spans, row)))


def _open(share: Share, live_workers: Callable[[], Sequence[Worker]], access: Access, deadline: Deadline) -> Fetcher:
    options = LoaderOptions(on_error="skip", workers=1, helper=False, timeout=min(_OPEN_SECONDS, deadline.left))
    # Without --ca-cert: this daemon's certificate, which the workers of `serve` share, or the public ones.
    authorities = [access.tls_cert, None] if access.tls_cert and not access.ca_cert else [access.ca_cert]
    refusals = []
    for trusted in authorities:
        shown = dataclasses.replace(access.credentials(), ca_cert=trusted, tls_only=bool(access.tls_cert))
        try:
            return Fetcher(_LiveWorkers(live_workers, shown), options, "preview").open(share)
        except AccessError as error:
            refusals.append(str(error))
    raise AccessError(refusals[0])


def _refuse_huge_batches(share: Share) -> None:
    row_bytes = 9 + 8 * sum(len(output["shape"]) for output in share.description["outputs"])
    if (rows := share.schedule.rows(share.seed, 0, 0).count) * row_bytes > _MAX_DESCRIPTOR_BYTES:
        raise LimitError(
            f"a batch of '{share.description['name']}' has {rows:,} samples, and with its outputs a preview takes up "
            f"to {_MAX_DESCRIPTOR_BYTES // row_bytes:,}. Register it with a smaller batch_size."
        )
