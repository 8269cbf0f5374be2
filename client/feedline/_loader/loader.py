"""The Loader: one rank's batches, an epoch for each `for`."""

import contextlib
import threading
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Self

from feedline._arrays.batch import Batch
from feedline._core.order import Place
from feedline._core.warning import warn_once
from feedline._fetch.bad_samples import BadSample
from feedline._fetch.fetcher import Share
from feedline._loader.misuse import RefusesMisuse
from feedline._loader.position import Loop, Position
from feedline._loader.progress import Progress
from feedline._loader.rank import Rank
from feedline._service.checkpoint import Checkpoint, check_counter
from feedline._service.readiness import Wanted, describe
from feedline._service.sample_names import class_names, look_up
from feedline.errors import NotFoundError, StateError

_ONLY_PADDING = (
    "the last step of '%s' has no sample for some ranks, so each of those gets one row of padding. Leave out the rows "
    "that are False in batch.mask (a DataLoader's own `mask`) wherever a sample must count only once, as in validation."
)


class Loader(RefusesMisuse):
    """Get one from `Client.loader`. Threads that share it take turns.

    Attributes:
        name, version, seed, batch_size: What it was opened with, after defaults.
        classes: The class names in label order, if the data set names its classes.
    """

    version: str
    seed: int
    batch_size: int
    classes: list[str]
    _share: Share
    batch_sampler = None  # Lightning reads this of whatever has a `sampler`

    def __init__(self, rank: Rank, share: Share | None = None) -> None:
        self.name = rank.name
        self._rank = rank
        self._fetcher = rank.fetcher()
        self._position = Position()
        self._progress = Progress(f"'{self.name}'")
        self._lock = threading.RLock()
        self._switch_to(share or rank.join(can_follow_group=True))

    @property
    def rank(self) -> int:
        """This trainer's number."""
        self._follow_group()
        return self._share.schedule.rank

    @property
    def world_size(self) -> int:
        """How many trainers share each epoch."""
        self._follow_group()
        return self._share.schedule.world_size

    def __len__(self) -> int:
        """The steps in a whole epoch."""
        self._follow_group()
        if (steps := self._share.schedule.steps()) is None:
            raise TypeError(f"pipeline '{self.name}' has no reader, so its stream is endless and has no length.")
        return steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Batch]:
        with self._locked():
            self._follow_group()
            return _Epoch(self, self._position.begin_loop())

    def loop_from(self, place: Place, is_chosen: bool) -> Iterator[Batch]:
        """For a plugin that counts epochs itself. `is_chosen` says that set_epoch or a checkpoint gave the place."""
        with self._locked():
            return _Epoch(self, self._position.begin_loop_at(place, is_chosen))

    def twin(self) -> "Loader":
        """For a plugin with two loops at once: another loader on the same share, which other ranks need not open."""
        return Loader(self._rank, self._share)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next `for`. A loaded checkpoint of that epoch keeps its place."""
        self._position.set_epoch(check_counter("epoch", epoch))

    @property
    def sampler(self) -> "_Sampler":
        """Has `set_epoch`, for Lightning and other code that tells a DataLoader its epoch this way."""
        return _Sampler(self._position)

    def state_dict(self) -> dict[str, Any]:
        """JSON values that mark the place after the last batch handed out. All ranks give the same."""
        place = self._position.checkpoint(self._share.schedule)
        return Checkpoint(self.name, self.version, self.seed, *place, self._share.description["digest"]).to_json()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Switch to the state's version and seed. The next `for` starts at its place."""
        with self._locked():
            saved = Checkpoint.from_json(state)
            self._follow_group()
            share = self._rank.resume(self._share, saved)
            if share.description["version"] != self.version:
                self._switch_to(share)
                self._fetcher.skips.forget()
            self._share, self.seed = share, share.seed
            self._position.resume(Place(saved.epoch, saved.offset))

    def sample_names(self, indices: Any) -> list[str | None]:
        """The path or key of each of `batch.indices`, or None for padding. This asks the control plane."""
        control = self._rank.control
        try:
            samples = look_up(control, self.name, self.version, indices)
        except NotFoundError:  # the version may be gone, and another have its digest
            version = describe(control, self.name, Wanted.of(self._share.description), graph=False)["version"]
            samples = look_up(control, self.name, version, indices)
        return [sample["name"] if sample else None for sample in samples]

    def class_names(self, labels: Any, column: str | None = None) -> list[str]:
        """The name of each label. `column` chooses among a table's label columns, and the default is its first."""
        return class_names(self._share.description, labels, column)

    def stats(self) -> dict[str, Any]:
        """Totals from the first request to the latest batch. A `wait_share` near 0 means that input keeps up."""
        return self._fetcher.stats()

    @property
    def bad_samples(self) -> list[BadSample]:
        """Those that `on_error="skip"` has met, each once, up to 100,000."""
        return list(self._fetcher.skips.listed.values())

    @property
    def transport(self) -> str:
        """The transport in use: "cuda", "shm", "tcp" or "grpc"."""
        return self._fetcher.stats()["transport"]

    def close(self) -> None:
        """Give everything back to the workers. Batches that are still held stay valid."""
        self._fetcher.close()
        self._rank.leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise StateError("a loader cannot be pickled. Open one in each process, and save its state_dict().")

    def _switch_to(self, share: Share) -> None:
        self._fetcher.open(share)
        self._share, self.seed, self.batch_size = share, share.seed, share.schedule.batch_size
        self.version, self.classes = share.description["version"], share.description["classes"]
        if share.schedule.steps() == 0:
            message = f"'{self.name}' has too few samples for one full step, so last_batch='drop' leaves no batches"
            warnings.warn(message, stacklevel=4)

    def _follow_group(self) -> None:
        if not self._fetcher.is_closed and (share := self._rank.follow_group(self._share)):
            self._fetcher.require_usable()
            self._switch_to(share)

    def _locked(self) -> contextlib.AbstractContextManager[object]:
        self._fetcher.require_usable()  # first, since a fork may have copied a lock that was held
        return self._lock

    def _next_batch(self, loop: Loop) -> Batch | None:
        """None at the epoch's end. After an error the same batch comes next: nothing is skipped in silence."""
        undo = None
        try:
            with self._locked():
                if (batch := self._fetch(loop)) is not None:
                    undo = self._position.undo_for(loop)
                    self._position.advance(loop, self._share.schedule.stride)
        except BaseException:  # Ctrl-C, after which a checkpoint must not count a batch that the trainer never got
            if undo:
                undo()
            raise
        return batch

    def _fetch(self, loop: Loop) -> Batch | None:
        share, position, schedule = self._share, self._position, self._share.schedule
        if schedule.steps(loop.offset) == 0:
            position.end_loop(loop)
            return None
        if loop is not position.loop:
            raise StateError(
                f"this loop over '{self.name}' cannot finish its epoch, since iter() or load_state_dict() has been "
                "called on the loader meanwhile. Open a second loader to look at a batch, or leave the loop first."
            )
        batch = self._fetcher.fetch(position.upcoming(loop, schedule, share.seed), loop.offset // schedule.stride)
        if schedule.is_divided:
            self._watch_ranks(loop)
        return batch

    def _watch_ranks(self, loop: Loop) -> None:
        schedule = self._share.schedule
        step = (loop.offset - loop.start.offset) // schedule.stride
        self._rank.report(self._share, self._progress.note(schedule, loop.start, step, loop.is_chosen))
        # On every rank, since often only rank 0's log is kept.
        if schedule.last_batch == "partial" and schedule.leaves_a_rank_empty(loop.start.epoch, loop.offset):
            warn_once(_ONLY_PADDING, self.name)


class _Epoch(Iterator[Batch]):
    """It is no generator, because one that has raised would next report the end of the epoch."""

    def __init__(self, loader: Loader, loop: Loop) -> None:
        self._loader, self._loop = loader, loop
        self._ended = False

    def __next__(self) -> Batch:
        if self._ended or (batch := self._loader._next_batch(self._loop)) is None:
            self._ended = True
            raise StopIteration
        return batch


class _Sampler:
    """From a checkpoint at an epoch's end, Lightning loads no loader's state. It only calls this, after `iter`."""

    def __init__(self, position: Position) -> None:
        self._position = position

    def set_epoch(self, epoch: int) -> None:
        self._position.set_epoch_of_loop(check_counter("epoch", epoch))
