"""Which positions of an epoch a rank takes at each step. Pure arithmetic, and part of the checkpoint format."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

LAST_BATCH_POLICIES = ["partial", "pad", "drop"]
# A further policy, for DALI's full batches: ranks take turns at one stream of all the epochs.
SPAN_EPOCHS = "span"
GROUPS_ARE_CUT = (
    "a batch was filled from the next epoch, so later ones hold parts of two groups and need more padding. Give the "
    "reader pad_last_batch=True, or an iterator the last_batch_policy PARTIAL or DROP, or use a loader."
)


class Place(NamedTuple):
    epoch: int
    offset: int  # the positions of that epoch that all ranks have taken


_START = Place(0, 0)


class Sharding(NamedTuple):
    """A reader's own division of the data set into contiguous parts."""

    shard_id: int = 0
    num_shards: int = 1
    stick_to_shard: bool = False

    def bounds(self, samples: int, epoch: int) -> tuple[int, int]:
        """The positions that this shard covers in `epoch`, the end excluded."""
        part = self.shard_id if self.stick_to_shard else (self.shard_id + epoch) % self.num_shards
        return samples * part // self.num_shards, samples * (part + 1) // self.num_shards


class Run(NamedTuple):
    """Consecutive positions of an epoch."""

    epoch: int
    start: int
    length: int


_NO_RUN = Run(0, 0, 0)


@dataclass(frozen=True)
class Rows:
    """One batch: `count` positions from `start`, `padding` masked copies of `pad_position`, and then the `rest`."""

    seed: int
    epoch: int
    start: int
    count: int
    padding: int = 0
    pad_position: int = 0
    rest: tuple[Run, ...] = ()

    @property
    def size(self) -> int:
        return self.count + self.padding + sum(run.length for run in self.rest)


@dataclass(frozen=True)
class Schedule:
    """One rank's share of every epoch."""

    samples: int | None  # None for a pipeline without a reader, whose one epoch never ends
    sharding: Sharding
    batch_size: int
    rank: int = 0
    world_size: int = 1
    last_batch: str = "partial"

    @property
    def stride(self) -> int:
        return self.batch_size * self.world_size

    @property
    def is_divided(self) -> bool:
        """Whether others read the rest of each epoch."""
        return self.world_size > 1 or self.sharding.num_shards > 1

    def steps(self, offset: int = 0) -> int | None:
        """How many steps remain after `offset`. Every rank and every shard gets the same answer."""
        if self.samples is None:
            return None
        shards = self.sharding.num_shards
        if self.last_batch == "drop":
            return max(0, (self.samples // shards - offset) // self.stride)
        longest = -(-self.samples // shards)
        return max(0, -(-(longest - offset) // self.stride))

    def rows(self, seed: int, epoch: int, offset: int) -> Rows:
        if self.samples is None:
            return Rows(seed, epoch, offset + self.rank * self.batch_size, self.batch_size)
        begin, end = self.sharding.bounds(self.samples, epoch)
        if self.last_batch == SPAN_EPOCHS:
            first = begin + offset + self.rank * self.batch_size
            start, stop = max(first, begin), min(first + self.batch_size, end)
            return Rows(seed, epoch, start, max(0, stop - start))
        each, extra = divmod(min(self.stride, end - begin - offset), self.world_size)
        count = each + (self.rank < extra)
        start = begin + offset + self.rank * each + min(self.rank, extra)
        rows = self.batch_size if self.last_batch == "pad" else max(count, 1)
        return Rows(seed, epoch, start, count, rows - count, end - 1)

    def leaves_a_rank_empty(self, epoch: int, offset: int) -> bool:
        """Whether this step has fewer samples than ranks."""
        if self.samples is None:
            return False
        begin, end = self.sharding.bounds(self.samples, epoch)
        return end - begin - offset < self.world_size

    def next_epoch(self, place: Place) -> Place:
        """A step that spans epochs has begun before the next one, at a negative offset."""
        if self.last_batch != SPAN_EPOCHS or self.samples is None:
            return Place(place.epoch + 1, 0)
        begin, end = self.sharding.bounds(self.samples, place.epoch)
        return Place(place.epoch + 1, (place.offset - (end - begin)) % -self.stride)


@dataclass
class RowIterator(Iterator[Rows]):
    """One rank's batches from `place` on, and before `end_epoch`. A batch that spans epochs comes in parts."""

    schedule: Schedule
    seed: int
    place: Place = _START
    end_epoch: int | None = None

    def __next__(self) -> Rows:
        while self.end_epoch is None or self.place.epoch < self.end_epoch:
            epoch, offset = self.place
            if self.schedule.steps(offset) == 0:
                self.place = self.schedule.next_epoch(self.place)
                continue
            rows = self.schedule.rows(self.seed, epoch, offset)
            self.place = Place(epoch, offset + self.schedule.stride)
            if rows.count or rows.padding:
                return rows
        raise StopIteration

    def ahead(self) -> Self:
        """The same batches, to look at without moving on."""
        return replace(self)

    def has_ended(self) -> bool:
        return next(self.ahead(), None) is None


@dataclass
class FullBatches(RowIterator):
    """The same rows without their padding, cut into full batches, for epochs that never end.

    A batch is computed as one even if it spans epochs, since operators such as `pad` look across it.
    """

    left_over: Run = _NO_RUN  # of the rows before `place`

    def __next__(self) -> Rows:
        runs: list[Run] = []
        wanted = self.schedule.batch_size
        while wanted:
            while not self.left_over.length:
                rows = super().__next__()
                self.left_over = Run(rows.epoch, rows.start, rows.count)
            epoch, start, length = self.left_over
            taken = min(wanted, length)
            if runs and (runs[-1].epoch, runs[-1].start + runs[-1].length) == (epoch, start):
                runs[-1] = runs[-1]._replace(length=runs[-1].length + taken)
            else:
                runs.append(Run(epoch, start, taken))
            self.left_over, wanted = Run(epoch, start + taken, length - taken), wanted - taken
        return Rows(self.seed, *runs[0], rest=tuple(runs[1:]))
