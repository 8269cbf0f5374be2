"""Where a DataLoader's loops are in their epochs. Pure state: nothing here waits or fetches.

As in PyTorch, several loops may run at once. Each takes the next epoch when it is first asked for a batch, since
Lightning calls `set_epoch` after `iter`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from feedline._core.order import Place, Schedule
from feedline._service.checkpoint import check_counter


@dataclass(eq=False)
class Pass:
    """One loop's way through an epoch."""

    schedule: Schedule
    start: Place
    is_chosen: bool  # set_epoch or a checkpoint gave its start
    may_be_a_look: bool  # if it ends at its first batch, the next loop reads the same epoch
    outer: "Pass | None"  # the one that was under way when it began
    steps: int = 0  # batches handed out
    is_over: bool = False

    @property
    def place(self) -> Place:
        return Place(self.start.epoch, self.start.offset + self.steps * self.schedule.stride)

    @property
    def steps_left(self) -> int:
        return self.schedule.steps(self.place.offset) or 0


class Epochs:
    """Attributes:
    begun: How many loops have given a batch.
    resumes: How many checkpoints have been loaded.
    """

    def __init__(self, sampler: Any = None) -> None:
        """`sampler` is a DistributedSampler, whose `set_epoch` the program may call."""
        self.begun = self.resumes = 0
        self._next, self._next_is_chosen = Place(0, 0), False
        self._resumed: Place | None = None  # a loaded checkpoint that no loop has gone on from
        self._newest: Pass | None = None  # the last to begin, since the place was set
        self._latest: Pass | None = None  # the last to give a batch, likewise
        self._sampler = sampler
        self._seen: int | None = None
        self._follow_sampler()

    def set_epoch(self, epoch: int, may_go_back: bool = True) -> None:
        """After a checkpoint from an epoch's last step, Lightning names that epoch once more, and may not go back."""
        epoch = check_counter("epoch", epoch)
        self._follow_sampler()
        self._choose_epoch(epoch, may_go_back)

    def resume(self, place: Place) -> None:
        self._follow_sampler()
        self._next, self._next_is_chosen, self._resumed = place, True, place
        self._newest = self._latest = None
        self.resumes += 1

    def checkpoint(self) -> Place:
        """After an epoch's last batch, it is the start of the next."""
        self._follow_sampler()
        if not (loop := self._latest):
            return self._next
        if loop.steps == 1 and loop.is_over and loop.outer and not loop.outer.is_over:
            loop = loop.outer
        return loop.place if loop.steps_left else self._looked_at() or self._next

    def begin(self, schedule: Schedule, begun_before: int) -> Pass:
        """It counts only from its first `advance`. `begun_before` is `begun` as it was at the loop's `iter`."""
        self._follow_sampler()
        latest = self._latest
        outer = latest.outer if latest and latest.is_over else latest
        outer = None if outer and outer.is_over else outer
        # Not if both were made before either began, as by zip(loader, loader).
        if begun_before == self.begun and (start := self._looked_at()):
            return Pass(schedule, start, True, False, outer)
        # One rank alone may look at a batch, and must then still read what the others do.
        return Pass(schedule, self._next, self._next_is_chosen, self._next_is_chosen or schedule.world_size > 1, outer)

    def advance(self, loop: Pass) -> None:
        """For each batch, and once for a loop that has none."""
        if not loop.steps:
            self.begun += 1
            self._next, self._next_is_chosen, self._newest = Place(loop.start.epoch + 1, 0), False, loop
        self._latest = loop
        loop.steps += 1
        if loop.steps > 1 or not loop.steps_left:
            self._resumed = None

    def _looked_at(self) -> Place | None:
        loop = self._newest
        return loop.start if loop and loop.may_be_a_look and loop.steps == 1 and loop.steps_left else None

    def _choose_epoch(self, epoch: int, may_go_back: bool) -> None:
        resumed = self._resumed
        if resumed and (epoch == resumed.epoch or (epoch < resumed.epoch and not may_go_back)):
            self._next = resumed
        else:
            self._next = Place(epoch, 0)
        self._next_is_chosen, self._newest, self._latest = True, None, None

    def _follow_sampler(self) -> None:
        """Its epoch is swapped for an equal number that can be recognised, so that set_epoch(0) after a look shows."""
        sampler = self._sampler
        if sampler is None or sampler.epoch is self._seen:
            return
        self._choose_epoch(check_counter("epoch", sampler.epoch), may_go_back=False)
        if type(sampler.epoch) is not _SeenEpoch:
            sampler.epoch = _SeenEpoch(sampler.epoch)
        self._seen = sampler.epoch

    def __getstate__(self) -> dict[str, Any]:
        self._follow_sampler()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._sampler is not None:
            self._seen = self._sampler.epoch = _SeenEpoch(self._sampler.epoch)


class _SeenEpoch(int):
    def __reduce__(self) -> tuple[Callable[[int], int], tuple[int]]:
        return int, (int(self),)


class Sampler:
    """A loader's `sampler`, unless it was given a DistributedSampler. It has the attributes of the one given."""

    def __init__(self, epochs: Epochs, given: Any, count: Callable[[], int]) -> None:
        self._epochs, self._given, self._count = epochs, given, count

    def set_epoch(self, epoch: int) -> None:
        self._epochs.set_epoch(epoch, may_go_back=False)

    def __len__(self) -> int:
        return self._count()

    def __iter__(self) -> Any:
        raise TypeError("the workers compute this loader's order. loader.indices has that of the latest batch.")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._given, name):
            raise AttributeError(f"the loader's sampler has no attribute '{name}'.")
        return getattr(self._given, name)
