"""What follows from a DataLoader's arguments together: its batches, its ranks and its seed."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from feedline._core.schema import brief, check_value
from feedline._core.settings import check_batch_size
from feedline._core.warning import warn_once
from feedline._service.ranks import group_may_follow, resolve_ranks
from feedline.errors import ArgumentError
from feedline.plugin._dataloader.order import parts_of

log = logging.getLogger("feedline")

# Whatever else takes a seed takes one of this size.
_DRAWN_SEEDS = 2**31
_GENERATOR_UNUSED = (
    "all ranks must have one seed, so it is %d and does not come from the generator. Pass seed= instead."
)


def batching(
    batch_size: Any, shuffle: Any, sampler: Any, batch_sampler: Any, drop_last: Any
) -> tuple[Any, int | None, bool]:
    """The sampler, the batch size and drop_last."""
    if sampler is not None and shuffle:
        raise ArgumentError("'sampler' decides the order, so shuffle=True cannot go with it. Leave one of them out.")
    if batch_sampler is not None:
        if batch_size != 1 or shuffle or sampler is not None or drop_last:
            raise ArgumentError("'batch_sampler' decides batch_size, shuffle, sampler and drop_last. Leave those out.")
        sampler, batch_size, drop_last = parts_of(batch_sampler)
    if batch_size is None and drop_last:
        raise ArgumentError("with batch_size=None there is no last batch to drop. Leave out 'drop_last'.")
    return sampler, None if batch_size is None else check_batch_size(batch_size), bool(drop_last)


def checked_callable(name: str, value: Any) -> Callable[..., Any] | None:
    if value is not None and not callable(value):
        raise ArgumentError(f"'{name}' must be a function, not {brief(value)}.")
    return value


class Ranks(NamedTuple):
    """As they were given."""

    rank: int | None
    world_size: int | None

    @classmethod
    def of(cls, rank: int | None, world_size: int | None, sampler: Any) -> "Ranks":
        """`sampler` is a DistributedSampler, or None."""
        if sampler is None:
            return cls(rank, world_size)
        if rank not in (None, sampler.rank) or world_size not in (None, sampler.num_replicas):
            raise ArgumentError(
                f"the DistributedSampler is rank {sampler.rank} of {sampler.num_replicas}, and the loader was given "
                f"rank={rank} and world_size={world_size}. Leave those two out."
            )
        return cls(sampler.rank, sampler.num_replicas)

    @property
    def are_implicit(self) -> bool:
        return self == (None, None)

    def now(self) -> tuple[int, int]:
        """A process group may start after the loader is made, as Lightning's does in `fit`."""
        return (0, 1) if group_may_follow(*self) else resolve_ranks(*self, reader_shards=1)


class Seed:
    """As in PyTorch, it is drawn only when it is needed, so making a loader does not change a model's weights."""

    def __init__(self, given: Any, sampler: Any, generator: Any) -> None:
        """`sampler` is a DistributedSampler, or None."""
        if not isinstance(generator, torch.Generator | None):
            raise ArgumentError(f"'generator' must be a torch.Generator, not {brief(generator)}.")
        self._given = None if given is None else check_value("seed", given, "int", minimum=0)
        self._shared = None if sampler is None else int(sampler.seed) % 2**63
        self._generator = generator
        self._drawn: int | None = None

    def among(self, world_size: int) -> int:
        if self._given is not None:
            return self._given
        if self._shared is not None:
            return self._shared
        if world_size > 1:
            if self._generator is not None:
                warn_once(_GENERATOR_UNUSED, 0)
            return 0
        if self._drawn is None:
            device = "cpu" if self._generator is None else self._generator.device
            self._drawn = int(torch.randint(_DRAWN_SEEDS, (), generator=self._generator, device=device))
        return self._drawn

    def resume(self, seed: int) -> None:
        if self._given not in (None, seed):
            log.warning("the loader goes on with the state's seed %d, and not with seed=%d", seed, self._given)
        self._given = seed
