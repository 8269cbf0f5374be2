"""The private attributes of DALI's iterators that public programs' subclasses read and set."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline._core.order import Schedule
from feedline.errors import StateError
from feedline.pipeline import Pipeline
from feedline.plugin._epochs import Epochs, LastBatchPolicy


class DaliAttributes:
    """They follow the iterator's own state. To set one to what contradicts that is refused."""

    _first_batch = None  # the prepared batch always comes from `__next__`

    batch_size: int
    _epochs: Epochs
    _step: int

    def _describe(
        self,
        pipelines: Sequence[Pipeline | str],
        schedules: Sequence[Schedule],
        reader_name: str | None,
        policy: LastBatchPolicy,
        padded: bool,
    ) -> None:
        sharding, samples = schedules[0].sharding, schedules[0].samples or 0
        self._pipes, self._num_gpus = list(pipelines), len(pipelines)
        self._reader_name, self._last_batch_policy, self._last_batch_padded = reader_name, policy, padded
        self._shards_num, self._is_stick_to_shard = sharding.num_shards, sharding.stick_to_shard
        self._shards_id = np.array([schedule.sharding.shard_id for schedule in schedules])
        self._shard_sizes_per_gpu = np.diff(np.arange(sharding.num_shards + 1) * samples // sharding.num_shards)
        for pipeline in pipelines:
            if isinstance(pipeline, Pipeline):
                pipeline._has_iterator = True

    @property
    def size(self) -> int:
        """The samples in this epoch as DALI counts them, padding included, or -1 if that is not known."""
        return self._epochs.size

    @size.setter
    def size(self, value: int) -> None:
        # Subclasses keep their `size` argument under this name before they pass it on.
        if hasattr(self, "_epochs") and value != self.size:
            raise StateError(f"an iterator's size is fixed, here at {self.size}. Pass size={value} when you create it.")

    _size = size

    @property
    def _counter(self) -> int:
        taken = self._step * self.batch_size * (1 if self._reader_name else self._num_gpus)
        return max(taken, self.size) if self._finished else taken

    @_counter.setter
    def _counter(self, value: int) -> None:
        """A `reset` that does not call the inherited one starts the next epoch by setting this to 0."""
        if not hasattr(self, "_epochs") or value == self._counter:
            return
        if value or not self._finished:
            raise _refusal("_counter")
        self._next_epoch()

    @property
    def _counter_per_gpu(self) -> np.ndarray:
        return np.zeros(self._shards_num, np.int64)

    @_counter_per_gpu.setter
    def _counter_per_gpu(self, value: Any) -> None:
        if np.any(value):
            raise _refusal("_counter_per_gpu")

    def _rotate_shards(self) -> None:
        if not self._is_stick_to_shard:
            self._shards_id = (self._shards_id + 1) % self._shards_num

    @property
    def _finished(self) -> bool:
        raise NotImplementedError

    def _next_epoch(self) -> None:
        raise NotImplementedError


def _refusal(name: str) -> StateError:
    return StateError(
        f"setting '{name}' cannot move an iterator, which counts its own epochs. "
        "Read an epoch to its end and call the inherited reset(), or create a new iterator."
    )
