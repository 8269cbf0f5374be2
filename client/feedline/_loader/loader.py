"""The Loader: one rank's batches, an epoch for each `for`."""

import contextlib
import functools
import itertools
import logging
import os
import threading
import time
import warnings
import weakref
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Self

import numpy as np

from feedline._arrays.batch import Batch
from feedline._arrays.frameworks import framework_for
from feedline._arrays.unpack import ragged_positions, spans_of
from feedline._core.deadline import Deadline
from feedline._core.order import LAST_BATCH_POLICIES, Rows, Schedule, Sharding
from feedline._core.schema import check_value
from feedline._core.settings import check_batch_size, check_seed
from feedline._fetch.bad_samples import BadSample, Skips
from feedline._fetch.connect import Connector
from feedline._fetch.ownership import Ownership
from feedline._fetch.pool import WorkerPool
from feedline._fetch.reporter import Reporter
from feedline._fetch.stats import LoaderStats
from feedline._fetch.stream import Arrival
from feedline._graph.inputs import refuse_inputs
from feedline._service.checkpoint import Checkpoint, check_counter
from feedline._service.job import agree
from feedline._service.ranks import group_may_follow, resolve_ranks
from feedline._service.readiness import POLL_SECONDS, Wanted, describe, wait_until_ready
from feedline._service.rest import ControlPlane
from feedline._service.sample_names import class_names, look_up
from feedline._transport.helper_link import HelperError
from feedline.errors import DataError, NotFoundError, StateError, UnavailableError

log = logging.getLogger("feedline")

_ONLY_PADDING = (
    "this rank has no sample left for the last step of '%s', so it gets one row of padding. Leave out the rows that "
    "are False in batch.mask wherever a sample must count only once, as in validation."
)
_LEFT_EARLY = (
    "this rank left an epoch of '%s' early, and goes on to the next. Unless all ranks did so, they now read different "
    "epochs: call set_epoch before each loop."
)


class Loader:
    """Get one from `Client.loader`. Threads that share it take turns.

    Attributes:
        name, version, seed, batch_size: What it was opened with, after defaults.
        classes: The class names in label order, if the data set names its classes.
    """

    batch_sampler = None  # Lightning reads this of whatever has a `sampler`

    def __init__(
        self,
        control: ControlPlane,
        name: str,
        *,
        rank: int | None,
        world_size: int | None,
        version: Wanted,
        skips: Skips,
        workers: int | None,
        helper: bool | None,
        timeout: float,
        batch_size: int | None = None,
        seed: int | None = None,
        last_batch: str = "partial",
        ragged: Any = (),
        transport: str = "auto",
        framework: str = "numpy",
        device: Any = None,
        zero_copy: bool | None = None,
    ) -> None:
        self.name = name
        self._control = control
        self._timeout = timeout
        self._wanted_ranks = rank, world_size
        batch_size = None if batch_size is None else check_batch_size(batch_size)
        self._wanted_ragged = list(ragged) if isinstance(ragged, Iterator) else ragged
        self._last_batch = check_value("last_batch", last_batch, "str", choices=LAST_BATCH_POLICIES)
        self._framework = framework_for(framework, device)
        self._reporter = Reporter()
        self._connector = Connector(
            control, self._framework, transport, zero_copy, workers, helper, timeout, skips.on_error, self._reporter
        )
        self._skips = skips
        self._pid = os.getpid()
        self._closed = False
        self._turn = threading.RLock()
        self._stats = LoaderStats()
        # Each of these is an epoch and an offset in it.
        self._place = (0, 0)  # what a checkpoint records
        self._upcoming = (0, 0)  # where the next `for` starts
        self._resumed: tuple[int, int] | None = None  # a loaded checkpoint that no batch has followed yet
        self._unstarted: tuple[int, int] | None = None  # where the current `for` starts, until its first batch
        self._upcoming_is_set = False  # by set_epoch, since the current `for` began
        self._iterations = 0
        self._has_compared = version.is_agreed  # what it reads with what the other ranks do
        self._hang_up: weakref.finalize | None = None
        self._wanted_seed = None if seed is None else check_seed(seed)
        self._version_is_fixed = version.is_fixed
        description = wait_until_ready(control, name, version, timeout)
        self.seed: int = description["seed"] if self._wanted_seed is None else self._wanted_seed
        self.batch_size: int = batch_size or description["batch_size"]
        self._switch_to(description if version.is_agreed else self._agreed(description))

    @property
    def rank(self) -> int:
        """This trainer's number."""
        self._follow_group()
        return self._schedule.rank

    @property
    def world_size(self) -> int:
        """How many trainers share each epoch."""
        self._follow_group()
        return self._schedule.world_size

    def __len__(self) -> int:
        """The steps in a whole epoch."""
        self._follow_group()
        if (steps := self._schedule.steps()) is None:
            raise TypeError(f"pipeline '{self.name}' has no reader, so its stream is endless and has no length.")
        return steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        with self._in_turn():
            self._follow_group()
            left_early = self._place != self._upcoming and self._schedule.steps(self._place[1])
            if left_early and self._schedule.world_size > 1:
                _warn_once(_LEFT_EARLY, self.name)
            self._iterations += 1
            self._start_at_upcoming()
            return _Epoch(self, self._iterations, *self._upcoming)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next `for`. A loaded checkpoint of that epoch keeps its place."""
        epoch = check_counter("epoch", epoch)
        self._place = self._upcoming = self._resumed if self._resumed and self._resumed[0] == epoch else (epoch, 0)
        self._upcoming_is_set = True

    @property
    def sampler(self) -> "_Sampler":
        """Has `set_epoch`, for Lightning and other code that tells a DataLoader its epoch this way."""
        return _Sampler(self)

    def state_dict(self) -> dict[str, Any]:
        """JSON values that mark the place after the last batch handed out. All ranks give the same."""
        epoch, offset = self._place
        if offset and self._schedule.steps(offset) == 0:
            epoch, offset = epoch + 1, 0
        return Checkpoint(self.name, self.version, self.seed, epoch, offset, self._description["digest"]).to_json()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Switch to the state's version and seed. The next `for` starts at its place."""
        with self._in_turn():
            saved = Checkpoint.from_json(state)
            if self._wanted_seed not in (None, saved.seed):
                raise StateError(
                    f"the state has the seed {saved.seed}, and the loader was opened with seed={self._wanted_seed}. "
                    "Leave out 'seed' to resume, or use set_epoch to go on in another order."
                )
            description = saved.version_for(self._control, self._description, self._version_is_fixed, self._timeout)
            place = {"seed": saved.seed, "epoch": saved.epoch, "offset": saved.offset}
            agree(self._control, "resume", description, (self.rank, self.world_size), place)
            if description["version"] != self.version:
                self._switch_to(description)
                self._skips.forget()
            self.seed, self._has_compared = saved.seed, False
            self._place = self._upcoming = self._resumed = saved.epoch, saved.offset
            if self._unstarted:
                self._start_at_upcoming()
            else:
                self._iterations += 1

    def sample_names(self, indices: Any) -> list[str | None]:
        """The path or key of each of `batch.indices`, or None for padding. This asks the control plane."""
        try:
            samples = look_up(self._control, self.name, self.version, indices)
        except NotFoundError:  # the version may be gone, and another have its digest
            version = describe(self._control, self.name, Wanted.of(self._description), graph=False)["version"]
            samples = look_up(self._control, self.name, version, indices)
        return [sample["name"] if sample else None for sample in samples]

    def class_names(self, labels: Any, column: str | None = None) -> list[str]:
        """The name of each label. `column` chooses among a table's label columns, and the default is its first."""
        return class_names(self._description, labels, column)

    def stats(self) -> dict[str, Any]:
        """Totals from the first request to the latest batch. A `wait_share` near 0 means that input keeps up."""
        return self._stats.totals() | {"skipped": self._skips.count} | self._connector.describe(self._pool)

    @property
    def bad_samples(self) -> list[BadSample]:
        """Those that `on_error="skip"` has met, each once, up to 100,000."""
        return list(self._skips.listed.values())

    @property
    def transport(self) -> str:
        """The transport in use: "cuda", "shm" or "grpc"."""
        return self._pool.nearest.transport

    def close(self) -> None:
        """Give everything back to the workers. Batches that are still held stay valid."""
        if not self._closed and os.getpid() == self._pid:
            self._closed = True
            self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise StateError("a loader cannot be pickled. Open one in each process, and save its state_dict().")

    def _ranks_for(self, description: Mapping[str, Any]) -> tuple[int, int] | None:
        """None while a process group may still decide them."""
        shards = description["sharding"]["num_shards"]
        undecided = shards == 1 and group_may_follow(*self._wanted_ranks)
        return None if undecided else resolve_ranks(*self._wanted_ranks, shards)

    def _agreed(self, description: Mapping[str, Any]) -> Mapping[str, Any]:
        """The version that the job's ranks settle on."""
        refuse_inputs(description)
        settings = {"seed": self.seed, "batch_size": self.batch_size, "last_batch": self._last_batch}
        is_fixed = self._version_is_fixed or self._resumed is not None
        version = agree(self._control, "open", description, self._ranks_for(description) or (0, 1), settings, is_fixed)
        if version == description["version"]:
            return description
        message = "'%s' is read at version %s and not %s, since another rank of this job has begun with that"
        log.warning(message, self.name, version, description["version"])
        return wait_until_ready(self._control, self.name, Wanted(version), self._timeout)

    def _switch_to(self, description: Mapping[str, Any]) -> None:
        refuse_inputs(description)
        sharding, ranks = Sharding(**description["sharding"]), self._ranks_for(description)
        undecided, (rank, world_size) = ranks is None, ranks or (0, 1)
        names = [output["name"] for output in description["outputs"]]
        ragged = ragged_positions(self._wanted_ragged, names)
        self._use(
            self._connector.connect(description, self.seed, self.batch_size, rank, world_size, Deadline(self._timeout))
        )
        self._reporter.introduce(rank, world_size, self.batch_size)
        self.version: str = description["version"]
        self.classes: list[str] = description["classes"]
        self._description, self._ranks_undecided, self._names, self._ragged = description, undecided, names, ragged
        self._schedule = Schedule(description["samples"], sharding, self.batch_size, rank, world_size, self._last_batch)
        if self._schedule.steps() == 0:
            message = f"'{self.name}' has too few samples for one full step, so last_batch='drop' leaves no batches"
            warnings.warn(message, stacklevel=4)

    def _start_at_upcoming(self) -> None:
        self._place = self._unstarted = self._upcoming
        self._upcoming_is_set = False

    def _follow_group(self) -> None:
        """Lightning starts its process group in `fit`, after a script has opened its loaders."""
        if self._ranks_undecided and not self._closed and resolve_ranks(None, None, 1) != (0, 1):
            self._require_usable()
            self._switch_to(self._agreed(self._description))

    def _fix_ranks(self) -> None:
        self._follow_group()
        self._ranks_undecided = False

    def _use(self, pool: WorkerPool) -> None:
        if self._hang_up:
            self._disconnect()
        self._pool, self._hang_up = pool, weakref.finalize(self, pool.hang_up)

    def _reconnect(self, deadline: Deadline) -> None:
        ranks = self._schedule.rank, self._schedule.world_size
        lost = self._pool.nearest if self._pool.broken else None
        self._use(self._connector.connect(self._description, self.seed, self.batch_size, *ranks, deadline, lost))

    def _disconnect(self) -> None:
        assert self._hang_up is not None
        self._hang_up.detach()
        self._pool.close()

    def _require_usable(self) -> None:
        if os.getpid() != self._pid:
            raise StateError(
                "this loader was opened before a fork and belongs to the parent. Open one in this process."
            )
        if self._closed:
            raise StateError("the loader is closed.")

    def _in_turn(self) -> contextlib.AbstractContextManager[object]:
        self._require_usable()  # first, since a fork may have copied a lock that was held
        return self._turn

    def _rows_from(self, epoch: int, offset: int) -> Iterator[Rows]:
        """This epoch's batches, then those of the epoch that will most likely follow."""
        schedule = self._schedule
        following = self._upcoming if self._upcoming_is_set else (epoch + 1, 0)
        for number, start in ((epoch, offset), following):
            for step in itertools.islice(itertools.count(), schedule.steps(start)):
                yield schedule.rows(self.seed, number, start + step * schedule.stride)

    def _batch_at(self, epoch: int, offset: int) -> Batch:
        # That finds ranks which loaded no state. A first batch alone may be one rank's look at the data.
        if not (self._has_compared or self._unstarted):
            ranks, began = (self._schedule.rank, self._schedule.world_size), (epoch, offset - self._schedule.stride)
            agree(self._control, "read", self._description, ranks, {"seed": self.seed}, place=began)
            self._has_compared = True
        batch = self._receive(self._rows_from(epoch, offset), offset // self._schedule.stride)
        if self._last_batch == "partial" and batch.indices[0] < 0:
            _warn_once(_ONLY_PADDING, self.name)
        self._advance(epoch, offset + self._schedule.stride)
        return batch

    def _receive(self, wanted: Iterator[Rows], step: int = 0, on_host: Collection[int] = ()) -> Batch:
        """The first of `wanted`, with those after it on their way. The plugins' iterators bring their own order."""
        asked_at, fill = time.perf_counter(), self._pool.fill
        window = list(itertools.islice(wanted, self._pool.horizon + 1))
        arrival, ownership = self._persist(window)
        try:
            spans = spans_of(arrival.batch, self._names, self._ragged, on_host)
            self._skips.admit(arrival.batch, self._schedule.samples)
        except DataError:
            if arrival.release:
                arrival.release()
            raise
        outputs = ownership.take(arrival, spans)
        self._pool.prefetch(window[1:])
        indices = np.frombuffer(arrival.batch.indices, "<i8").copy()
        mask = np.frombuffer(arrival.batch.mask, np.bool_).copy()
        samples, has_all = int(mask.sum()), self._connector.has_all_workers(self._pool)
        self._stats.add(asked_at, samples, arrival)
        self._reporter.add(asked_at, samples, arrival, window[0].epoch, fill, has_all)
        return Batch(outputs, self._names, indices, mask, window[0].epoch, step, self._framework.name)

    def _persist(self, window: list[Rows]) -> tuple[Arrival, Ownership]:
        """Whenever the last stream is lost, find workers anew, until the timeout."""
        deadline, losses = Deadline(self._timeout), 0
        while True:
            if self._connector.outdated(self._pool):
                self._reconnect(deadline)
            try:
                return self._pool.receive(window, deadline)
            except HelperError as error:
                if losses:
                    raise
                log.warning("a new helper process is started: %s", error)
            except UnavailableError as error:
                if not (self._pool.broken and deadline.left):
                    raise
                if self._pool.nearest.ending:
                    log.warning("the last worker is lost, and the loader looks for another: %s", error)
            time.sleep(min(POLL_SECONDS * losses, deadline.left))
            losses += 1

    def _advance(self, epoch: int, offset: int) -> None:
        self._place, self._resumed, self._unstarted = (epoch, offset), None, None
        if not self._upcoming_is_set:
            self._upcoming = epoch + 1, 0


@functools.cache
def _warn_once(message: str, name: str) -> None:
    log.warning(message, name)


class _Epoch:
    """After an error, `next` asks for the same batch again: nothing is skipped in silence."""

    def __init__(self, loader: Loader, iteration: int, epoch: int, offset: int) -> None:
        self._loader = loader
        self._iteration = iteration
        self._epoch = epoch
        self._offset = offset
        self._ended = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        if self._ended:
            raise StopIteration
        with self._loader._in_turn():
            return self._next()

    def _next(self) -> Batch:
        loader = self._loader
        if loader._iterations != self._iteration:
            if self._ended or loader._schedule.steps(self._offset) == 0:
                raise StopIteration
            raise StateError(
                f"this loop over '{loader.name}' cannot finish its epoch, since iter() or load_state_dict() has been "
                "called on the loader meanwhile. Open a second loader to look at a batch, or leave the loop first."
            )
        self._epoch, self._offset = loader._unstarted or (self._epoch, self._offset)
        if loader._schedule.steps(self._offset) == 0:
            self._ended = True
            if loader._resumed == (self._epoch, self._offset):  # too little was left of it for one step
                loader._advance(self._epoch, self._offset)
            raise StopIteration
        batch = loader._batch_at(self._epoch, self._offset)
        self._offset += loader._schedule.stride
        return batch


class _Sampler:
    """From a checkpoint at an epoch's end, Lightning loads no loader's state. It only calls this, after `iter`."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        """Like the loader's, but it also moves an iterator that has yielded nothing, and never undoes a checkpoint."""
        loader, epoch = self._loader, check_counter("epoch", epoch)
        # After a checkpoint from an epoch's last step, Lightning names that epoch once more.
        loader.set_epoch(max(epoch, loader._resumed[0]) if loader._resumed else epoch)
        if loader._unstarted:
            loader._start_at_upcoming()
