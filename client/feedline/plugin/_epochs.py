"""Cuts the endless streams of an iterator's pipelines into epochs. Pure arithmetic."""

import enum
from collections.abc import Sequence
from dataclasses import replace

from feedline._core.order import Schedule


class LastBatchPolicy(enum.Enum):
    """What becomes of an epoch's last batch when too few samples are left for it."""

    FILL = 0  # with copies of the last sample if the reader pads, or else with the next epoch's first samples
    DROP = 1
    PARTIAL = 2


class Epochs:
    """Epochs that last until a source ends, and the base of the others."""

    size = -1  # the iterator's attribute
    steps: int | None = None  # in the current epoch
    surplus = 0  # batches that the streams hold between the last step and the next epoch

    @property
    def length(self) -> int | None:
        return self.steps

    def rows(self, step: int) -> Sequence[int] | None:
        """How many rows of each pipeline's batch belong to the epoch, or None for all. A pipeline may be left out."""
        return None

    def advance(self) -> None:
        """Move on to the next epoch."""

    def start_afresh(self) -> None:
        """A source has begun again, so nothing of this epoch was read ahead."""

    @property
    def progress(self) -> int:
        """What a checkpoint keeps of it."""
        return 0

    def resume(self, progress: int) -> None:
        while self.progress < progress:
            self.advance()


class PaddedEpochs(Epochs):
    """A reader's epochs, in streams that are padded so that each epoch starts a batch."""

    def __init__(self, schedules: Sequence[Schedule], policy: LastBatchPolicy, size: int) -> None:
        self._schedules, self._policy, self._epoch, self.size = schedules, policy, 0, size
        self.steps = padded = schedules[0].steps() or 0
        if policy is LastBatchPolicy.DROP:
            self.steps = replace(schedules[0], last_batch="drop").steps() or 0
            self.surplus = padded - self.steps

    def rows(self, step: int) -> Sequence[int] | None:
        if self._policy is not LastBatchPolicy.PARTIAL:
            return None
        return [schedule.rows(0, self._epoch, step * schedule.stride).count for schedule in self._schedules]

    def advance(self) -> None:
        self._epoch += 1

    @property
    def progress(self) -> int:
        return self._epoch


class SpanningEpochs(Epochs):
    """A reader's epochs, in streams whose batches run on into the next. One lasts until every shard has been read."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._epoch = self._taken = 0
        self._due = [0] * schedule.sharding.num_shards  # for each shard, the samples of all epochs so far
        self.advance()

    def advance(self) -> None:
        schedule, steps = self._schedule, 0
        while not steps:  # a batch may hold several epochs of a small data set
            for shard in range(len(self._due)):
                begin, end = schedule.sharding._replace(shard_id=shard).bounds(schedule.samples or 0, self._epoch)
                self._due[shard] += end - begin
            self._epoch += 1
            steps = -(-max(self._due) // schedule.stride) - self._taken
        self._taken += steps
        self.steps, self.size = steps, steps * schedule.batch_size

    @property
    def progress(self) -> int:
        return self._epoch


class CountedEpochs(Epochs):
    """Epochs of `size` samples, counted through the pipelines' batches in turn."""

    _ahead: int  # samples of this epoch that the last one's final batch held

    def __init__(self, size: int, pipelines: int, batch_size: int, policy: LastBatchPolicy, padded: bool) -> None:
        self.size, self._batch_size, self._policy = size, batch_size, policy
        self._stride = pipelines * batch_size
        self._spans = policy is LastBatchPolicy.FILL and not padded
        self.surplus = int(policy is LastBatchPolicy.DROP and size % self._stride > 0)
        self.start_afresh()

    @property
    def length(self) -> int:
        return -(-self.size // self._stride) - self.surplus

    def rows(self, step: int) -> Sequence[int] | None:
        left = self.size - step * self._stride
        if self._policy is not LastBatchPolicy.PARTIAL or left >= self._stride:
            return None
        return [min(self._batch_size, left - start) for start in range(0, left, self._batch_size)]

    def advance(self) -> None:
        if self._spans:
            self.resume((self._ahead + (self.steps or 0) * self._stride) % self.size)

    @property
    def progress(self) -> int:
        return self._ahead

    def resume(self, progress: int) -> None:
        if self._spans:
            self._ahead, self.steps = progress, -(-(self.size - progress) // self._stride)

    def start_afresh(self) -> None:
        self._ahead, self.steps = 0, self.length
