"""Where a reader is after it has given so many rows, and the reverse. Part of the checkpoint format."""

from typing import NamedTuple

import numpy as np

from feedline._core.order import Schedule, Sharding


class Rounds(NamedTuple):
    """A reader's epochs, one after another. Each is padded to a multiple of `padded_to` rows, unless that is 0."""

    samples: int
    sharding: Sharding
    padded_to: int

    def rows_before(self, epochs: np.ndarray, positions: np.ndarray) -> np.ndarray:
        begins, ends = self.bounds(epochs)
        if self.padded_to:
            earlier = epochs * self._padded_rows
        elif self.sharding.stick_to_shard:
            earlier = epochs * (ends - begins)
        else:
            earlier = self.samples * (self.sharding.shard_id + epochs) // self.sharding.num_shards - self._first[0]
        return earlier + np.maximum(positions - begins, 0)

    def places(self, rows_before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The epochs and the positions. Padding has the last position of its shard."""
        (begin, end), shards = self._first, self.sharding.num_shards
        if self.padded_to or self.sharding.stick_to_shard:
            epochs, offsets = np.divmod(rows_before, self._padded_rows if self.padded_to else end - begin)
            begins, ends = self.bounds(epochs)
            return epochs, np.minimum(begins + offsets, ends - 1)
        laps, positions = np.divmod(begin + rows_before, self.samples)
        return laps * shards + ((positions + 1) * shards - 1) // self.samples - self.sharding.shard_id, positions

    def bounds(self, epochs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`Sharding.bounds`, for many epochs."""
        shard, shards, sticks = self.sharding
        parts = (shard + epochs * (not sticks)) % shards
        return self.samples * parts // shards, self.samples * (parts + 1) // shards

    @property
    def _first(self) -> tuple[int, int]:
        return self.sharding.bounds(self.samples, 0)

    @property
    def _padded_rows(self) -> int:
        return (Schedule(self.samples, self.sharding, self.padded_to).steps() or 0) * self.padded_to
