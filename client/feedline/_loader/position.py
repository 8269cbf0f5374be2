"""Where a loader is in its epochs, and where its next `for` starts. Pure state: nothing here waits or fetches."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from feedline._core.order import Place, RowIterator, Rows, Schedule


@dataclass(eq=False)
class Loop:
    """One `for`."""

    start: Place
    offset: int  # of its next batch
    is_chosen: bool  # set_epoch or a checkpoint gave its start, which else follows from the loop before


class Position:
    def __init__(self) -> None:
        self.loop: Loop | None = None  # the only one that may go on
        self._saved = Place(0, 0)  # what a checkpoint records
        self._next_start = Place(0, 0)
        self._next_is_set = False  # by set_epoch, since the current loop began
        self._next_is_chosen = False
        self._resumed: Place | None = None  # a loaded checkpoint that no batch has followed yet
        self._is_unstarted = False  # the current loop has given no batch

    def begin_loop(self) -> Loop:
        self.loop = Loop(self._next_start, self._next_start.offset, self._next_is_chosen)
        self._saved, self._next_is_set, self._is_unstarted = self._next_start, False, True
        return self.loop

    def begin_loop_at(self, place: Place, is_chosen: bool) -> Loop:
        self._next_start, self._next_is_chosen = place, is_chosen
        return self.begin_loop()

    def set_epoch(self, epoch: int) -> None:
        place = self._resumed if self._resumed and self._resumed.epoch == epoch else Place(epoch, 0)
        self._saved = self._next_start = place
        self._next_is_set = self._next_is_chosen = True

    def set_epoch_of_loop(self, epoch: int) -> None:
        """This also moves a loop that has given no batch, and never goes back before a loaded checkpoint."""
        # After a checkpoint from an epoch's last step, Lightning names that epoch once more.
        self.set_epoch(max(epoch, self._resumed.epoch) if self._resumed else epoch)
        self._move_unstarted_loop()

    def resume(self, place: Place) -> None:
        self._saved = self._next_start = self._resumed = place
        self._next_is_chosen = True
        self._move_unstarted_loop()
        if not self._is_unstarted:
            self.loop = None

    def checkpoint(self, schedule: Schedule) -> Place:
        """After an epoch's last batch, it is the start of the next."""
        epoch, offset = self._saved
        return Place(epoch + 1, 0) if offset and schedule.steps(offset) == 0 else self._saved

    def upcoming(self, loop: Loop, schedule: Schedule, seed: int) -> Iterator[Rows]:
        """The rest of the loop's batches, then those of the epoch that will most likely follow."""
        here = Place(loop.start.epoch, loop.offset)
        following = self._next_start if self._next_is_set else Place(here.epoch + 1, 0)
        return itertools.chain(*(RowIterator(schedule, seed, at, at.epoch + 1) for at in (here, following)))

    def advance(self, loop: Loop, positions: int) -> None:
        loop.offset += positions
        self._saved, self._resumed, self._is_unstarted = Place(loop.start.epoch, loop.offset), None, False
        if not self._next_is_set:
            self._next_start, self._next_is_chosen = Place(loop.start.epoch + 1, 0), False

    def undo_for(self, loop: Loop) -> Callable[[], None]:
        """The call that comes back to the present place."""
        state, offset = vars(self).copy(), loop.offset

        def undo() -> None:
            vars(self).update(state)
            loop.offset = offset

        return undo

    def end_loop(self, loop: Loop) -> None:
        if loop is self.loop and self._resumed == loop.start:  # too little was left of that epoch for one step
            self.advance(loop, 0)
            self._next_is_chosen = True

    def _move_unstarted_loop(self) -> None:
        if self.loop and self._is_unstarted:
            self.loop.start, self.loop.offset = self._next_start, self._next_start.offset
            self.loop.is_chosen, self._next_is_set = True, False
