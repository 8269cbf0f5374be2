"""Gets the batches of one pipeline version from its workers, in any order that the caller asks for."""

import contextlib
import itertools
import logging
import os
import time
import weakref
from collections.abc import Collection, Iterator
from typing import Any, Self

import numpy as np

from feedline._arrays.batch import Batch
from feedline._arrays.frameworks import framework_for
from feedline._arrays.span import Span
from feedline._arrays.strings import string_positions, texts_and_faults
from feedline._arrays.unpack import output_positions, spans_of
from feedline._core.deadline import Deadline
from feedline._core.order import Rows
from feedline._core.sources import source_ends
from feedline._fetch.bad_samples import Skips
from feedline._fetch.connect import Connector, Purpose
from feedline._fetch.connect import Share as Share
from feedline._fetch.faults import Search, is_of_the_worker
from feedline._fetch.options import LoaderOptions
from feedline._fetch.ownership import Ownership
from feedline._fetch.pool import RefusedError, WorkerPool
from feedline._fetch.stats import LoaderStats, Reporter
from feedline._service.readiness import POLL_SECONDS
from feedline._service.sample_names import look_up
from feedline._service.worker_list import Directory
from feedline._transport.connection import Arrival
from feedline._transport.helper_link import HelperError
from feedline.errors import DataError, FeedlineError, StateError, UnavailableError
from feedline.v1 import worker_pb2 as wire

log = logging.getLogger("feedline")

_NAMING_SECONDS = 2


class Fetcher:
    """For one thread at a time. One that is dropped without `close` still ends its streams.

    For a "check", positions are indices into the data set, and batches have no outputs. For a "preview", batches stay
    on the worker, to be read in parts. Both take them with `borrow`.
    """

    def __init__(self, directory: Directory, options: LoaderOptions, purpose: Purpose = "train") -> None:
        self.skips = Skips(options.max_bad_share)
        self.is_closed = False
        self._directory, self._options, self._purpose = directory, options, purpose
        self._framework = framework_for(options.framework, options.device)
        self._stats, self._reporter = LoaderStats(), Reporter()
        self._connector = Connector(directory, options, purpose, self._framework, self._reporter)
        self._pid = os.getpid()
        self._hang_up: weakref.finalize | None = None

    def open(self, share: Share) -> Self:
        """Connect to workers, in place of any so far. After an error, nothing has changed."""
        names = [output["name"] for output in share.description["outputs"]]
        ragged = output_positions(self._options.ragged, names, "ragged")
        strings = string_positions(self._options.strings, share.description["outputs"])
        self._connect(share, self._connector.search())
        if self._purpose != "preview":
            self._reporter.introduce(share.schedule.rank, share.schedule.world_size, share.schedule.batch_size)
        self._share, self._names, self._ragged, self._strings = share, names, ragged, strings
        self._source_ends = source_ends(share.description)
        return self

    def fetch(self, upcoming: Iterator[Rows], step: int = 0, on_host: Collection[int] = ()) -> Batch:
        """The first of `upcoming`, with those after it on their way. The outputs in `on_host` stay off a GPU."""
        try:
            return self._fetch(upcoming, step, on_host)
        except FeedlineError:
            raise
        except BaseException:
            # Ctrl-C, or another signal's handler, may raise anywhere in the records. So the next call starts afresh.
            self._pool.broken = True
            self._pool.hang_up()
            raise

    @contextlib.contextmanager
    def borrow(self, upcoming: Iterator[Rows], deadline: Deadline | None = None) -> Iterator[Arrival]:
        """Like `fetch`, but the batch stays as it has arrived, and its slot goes back when the block ends."""
        window = self._window(upcoming)
        arrival, _ = self._receive(window, self._connector.search(deadline))
        try:
            yield arrival
        finally:
            arrival.release()
        self._pool.prefetch(window[1:])

    def stats(self) -> dict[str, Any]:
        return self._stats.totals() | {"skipped": self.skips.count} | self._connector.describe(self._pool)

    def reset_stats(self) -> None:
        self._stats = LoaderStats()

    def require_usable(self) -> None:
        if os.getpid() != self._pid:
            raise StateError(
                "this loader was opened before a fork and belongs to the parent. Open one in this process."
            )
        if self.is_closed:
            raise StateError("the loader is closed.")

    def close(self) -> None:
        """Batches that are still held stay valid."""
        if not self.is_closed and os.getpid() == self._pid:
            self.is_closed = True
            self._disconnect()

    def _fetch(self, upcoming: Iterator[Rows], step: int, on_host: Collection[int]) -> Batch:
        asked_at, fill = time.perf_counter(), self._pool.fill
        window = self._window(upcoming)
        arrival, ownership = self._receive(window, self._connector.search())
        try:
            if window[0].rest and len(arrival.batch.mask) != window[0].size:  # it ignores fields that it does not know
                raise StateError("a worker is too old to compute a batch that spans epochs. Upgrade the workers.")
            spans = spans_of(arrival.batch, self._names, self._ragged, on_host, self._strings)
        except (DataError, StateError):
            arrival.release()
            raise
        outputs = ownership.take(arrival, spans)
        try:
            for position in self._strings:
                outputs[position] = self._texts(arrival.batch, outputs[position], spans[position])
            self.skips.admit(arrival.batch, self._share.schedule.samples, self._source_ends)
        except FeedlineError:
            outputs.clear()  # or the traceback would keep the slot
            raise
        batch = Batch(
            outputs, self._names, arrival.batch, window[0].epoch, step, self._framework.name, self._source_ends
        )
        samples, has_all = int(batch.mask.sum()), self._connector.has_all_workers(self._pool)
        self._stats.add(asked_at, samples, arrival)
        self._reporter.add(asked_at, samples, arrival, window[0].epoch, fill, has_all)
        self._pool.prefetch(window[1:])  # last, so that it carries the report and no long step holds that back
        return batch

    def _texts(self, batch: wire.Batch, flat: np.ndarray, span: Span) -> list[str]:
        """One that is not UTF-8 is a bad sample. If those are skipped, it is added to the batch's and left empty."""
        texts, faults = texts_and_faults(flat, span.shapes, f"the output '{span.name}'")
        indices, mask = np.frombuffer(batch.indices, "<i8"), np.frombuffer(batch.mask, np.bool_).copy()
        rows = [row for row in faults if mask[row]]
        doubt = " If this output is no text, name the others in 'strings'." * (self._options.strings is True)
        for row, name in zip(rows, self._sample_names(indices[rows]), strict=True):
            reason = f"sample {indices[row]}{f' ({name})' * bool(name)}: {faults[row]}{doubt}"
            if self._options.on_error != "skip":
                raise DataError(reason)
            batch.bad_samples.add(row=row, index=int(indices[row]), name=os.fsencode(name), reason=reason)
            mask[row] = False
        batch.mask = mask.tobytes()
        return texts

    def _sample_names(self, indices: np.ndarray) -> list[str]:
        """Empty if the control plane does not answer soon, since training goes on without it."""
        about = self._share.description
        with contextlib.suppress(FeedlineError):
            if len(indices):
                samples = look_up(self._directory.control(_NAMING_SECONDS), about["name"], about["version"], indices)
                return [sample["name"] if sample else "" for sample in samples]
        return [""] * len(indices)

    def _window(self, upcoming: Iterator[Rows]) -> list[Rows]:
        self.require_usable()
        return list(itertools.islice(upcoming, self._pool.horizon + 1))

    def _receive(self, window: list[Rows], search: Search) -> tuple[Arrival, Ownership]:
        """Whenever the last stream is lost or its worker refuses, find workers anew, until the deadline."""
        deadline, losses, refused = search.deadline, 0, False
        while True:
            if refused or self._connector.outdated(self._pool):
                self._connect(self._share, search, self._pool if refused or self._pool.broken else None)
                refused = False
            try:
                return self._pool.receive(window, deadline)
            except RefusedError as refusal:
                search.add(refusal.address, refusal.fault)
                refused = self._pool.nearest.address in search.refusals
                continue
            except HelperError as error:
                if losses:
                    raise
                log.warning("a new helper process is started: %s", error)
            except FeedlineError as error:
                if not (self._pool.broken and is_of_the_worker(error)):
                    raise
                if not isinstance(error, UnavailableError):
                    search.add(self._pool.nearest.address, error)
                elif not deadline.left:
                    if search.cause:
                        last = f"The last to be asked, at {self._pool.nearest.address}, had not answered."
                        raise UnavailableError(f"{search.timed_out()} {last}") from None
                    raise
                else:
                    search.announce("the last worker is lost, and the loader looks for another: %s", error)
            time.sleep(min(POLL_SECONDS * losses, deadline.left))
            losses += 1

    def _connect(self, share: Share, search: Search, failed: WorkerPool | None = None) -> None:
        if (pool := self._connector.connect(share, search, failed)) is failed:
            return
        self._disconnect()
        self._pool: WorkerPool = pool
        self._hang_up = weakref.finalize(self, pool.hang_up)

    def _disconnect(self) -> None:
        if self._hang_up:
            self._hang_up.detach()
            self._pool.close()
