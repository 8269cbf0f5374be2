"""Notices when a rank may be in another epoch than the rest of its job, and says what to compare with them.

No rank waits for another, so being ahead proves nothing. But ranks that have counted on from the same place, and have
finished equally many epochs since, must have finished the same one last.
"""

from typing import Any

from feedline._core.order import Place, Schedule
from feedline._core.warning import warn_once
from feedline._service.job import Stage

# Prefetching may read this far beyond the trainer, and not equally far on every rank.
_READ_AHEAD_STEPS = 16
# Ranks that are out of step stay so, and short epochs should not each cost a request.
_STEPS_BETWEEN_REPORTS = 200

_LEFT_EARLY = (
    "this rank left an epoch of %s early, and goes on to the next. Unless all ranks did so, they now read different "
    "epochs: call set_epoch before each loop."
)

Report = tuple[Stage, dict[str, Any]]


class Progress:
    """`is_read_ahead` says that batches are taken by a prefetcher, as tf.data's are, and not by the trainer."""

    def __init__(self, label: str, is_read_ahead: bool = False) -> None:
        self._label = label
        self._is_read_ahead = is_read_ahead
        self._start: Place | None = None  # of the latest loop
        self._steps_left = 0  # in its epoch
        self._count_from(Place(0, 0))

    def _count_from(self, place: Place) -> None:
        self._since = place
        self._unfinished = place  # what follows the last epoch that was finished
        self._finished = 0
        self._is_certain = True

    def note(self, schedule: Schedule, start: Place, step: int, is_chosen: bool) -> list[Report]:
        """A loop has its batch number `step`. It `is_chosen` if set_epoch or a checkpoint gave its `start`."""
        whole, steps = schedule.steps(), schedule.steps(start.offset)
        if whole is None or steps is None:
            return [("read", {"place": start})] if step == 1 else []
        if step >= steps:  # a tf.data iterator may have further epochs, which follow from its first
            return []
        well_inside = min(_READ_AHEAD_STEPS, steps // 2)
        if step == 0:
            self._begin(start, is_chosen, _READ_AHEAD_STEPS if self._is_read_ahead else well_inside)
        elif start != self._start:  # two iterators at once, which ranks may finish in either order
            self._is_certain = False
            return []
        self._steps_left = steps - step - 1
        if not self._steps_left and self._unfinished.epoch != start.epoch + 1:
            self._unfinished, self._finished = Place(start.epoch + 1, 0), self._finished + 1
        reports: list[Report] = []
        # A first batch alone may be one rank's look at the data.
        if step and step == (min(_READ_AHEAD_STEPS, steps - 1) if self._is_read_ahead else 1):
            reports.append(("read", {"place": start}))
        is_due = self._finished <= 2 or self._finished % -(-_STEPS_BETWEEN_REPORTS // whole) == 0
        if self._finished and is_due and self._is_certain:
            count = {"since": self._since, "finished": self._finished}
            if not self._steps_left:
                reports.append(("finish", count | {"settings": {"epoch": start.epoch}}))
            elif step == well_inside:
                reports.append(("continue", count | {"settings": {}}))
        return reports

    def _begin(self, start: Place, is_chosen: bool, read_ahead: int) -> None:
        if is_chosen and start != self._unfinished:
            self._count_from(start)
        elif self._steps_left and not is_chosen:
            warn_once(_LEFT_EARLY, self._label)
            if self._steps_left <= read_ahead:  # another rank may have left at the same step, and yet finished it
                self._is_certain = False
        self._start = start
