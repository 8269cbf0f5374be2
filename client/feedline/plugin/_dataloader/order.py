"""Reads from PyTorch's samplers which samples an epoch has. They are never iterated, so no state need be saved."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils import data

from feedline._core.schema import brief
from feedline.errors import ArgumentError

# Each is an index and a weight in the registration.
_MOST_WEIGHTED_DRAWS = 1 << 23
_WAY_OUT = (
    "Pass the indices as a list or a SubsetRandomSampler, or a WeightedRandomSampler. To group samples, write a data "
    "set whose items are whole batches, and pass batch_size=None."
)


@dataclass(frozen=True)
class Order:
    """An epoch is the first `samples` of the entries, once those are shuffled or drawn by weight."""

    samples: int
    shuffles: bool = False
    indices: list[int] | None = field(default=None, repr=False)  # each entry's index in the data set, if not its own
    weights: list[float] | None = field(default=None, repr=False)

    def entries(self, dataset: Any) -> Any:
        return dataset if self.indices is None else data.Subset(dataset, self.indices)

    def reader_options(self) -> dict[str, Any]:
        return {"shuffle_after_epoch": self.shuffles} if self.weights is None else {"weights": self.weights}


def require_map_style(dataset: Any) -> None:
    has_items = hasattr(dataset, "__getitem__") and not isinstance(dataset, str | type)
    if isinstance(dataset, data.IterableDataset) or (hasattr(dataset, "__iter__") and not has_items):
        raise ArgumentError(
            f"the {type(dataset).__name__} is an iterable data set, and any worker may be asked for any sample. Give "
            "it __len__ and __getitem__ instead, or load it without streaming. Tar shards, TFRecords and Parquet "
            "tables have readers of their own in feedline.fn.readers."
        )
    if not (has_items and hasattr(dataset, "__len__")):
        raise ArgumentError(f"the data set must be an object with __len__ and __getitem__, not {brief(dataset)}.")


def order_of(dataset: Any, sampler: Any, shuffle: bool) -> Order:
    """As the data set and the sampler are now."""
    length, kind = len(dataset), type(sampler)
    if sampler is None:
        return Order(length, shuffle)
    if kind is data.SequentialSampler:
        return Order(count := len(sampler), False, _first(count, length))
    if kind is data.RandomSampler:
        return _random(sampler, length)
    if kind is data.DistributedSampler:
        count = len(sampler.dataset)
        left_out = count % sampler.num_replicas if sampler.drop_last else 0
        return Order(count - left_out, bool(sampler.shuffle), _first(count, length))
    if kind is data.SubsetRandomSampler:
        return Order(len(sampler), True, _checked(sampler.indices, length))
    if kind is data.WeightedRandomSampler:
        return _weighted(sampler, length)
    if kind in (list, tuple, range) or hasattr(sampler, "__array__"):
        return Order(len(indices := _checked(sampler, length)), False, indices)
    if kind is data.BatchSampler:
        raise ArgumentError(
            "'sampler' is a BatchSampler, and each sample is asked for alone. Pass it as batch_sampler."
        )
    raise ArgumentError(
        f"the sampler is a {kind.__name__}, whose order cannot be computed from a seed and an epoch. Of PyTorch's own, "
        f"only the classes themselves are known, and not their subclasses. {_WAY_OUT}"
    )


def parts_of(batch_sampler: Any) -> tuple[Any, int, bool]:
    """Its sampler, batch size and drop_last."""
    if type(batch_sampler) is not data.BatchSampler:
        raise ArgumentError(
            f"'batch_sampler' is a {type(batch_sampler).__name__}, and must be PyTorch's BatchSampler itself. For "
            "batches of your own, write a data set whose items are whole batches, and pass batch_size=None."
        )
    return batch_sampler.sampler, batch_sampler.batch_size, batch_sampler.drop_last


def _random(sampler: Any, length: int) -> Order:
    count = len(sampler.data_source)
    if sampler.replacement or sampler.num_samples > count:
        raise ArgumentError(
            f"the RandomSampler draws {sampler.num_samples:,} of {count:,} samples with repeats, and an epoch has each "
            "at most once. Pass shuffle=True and loop over more epochs, or use a WeightedRandomSampler."
        )
    return Order(sampler.num_samples, True, _first(count, length))


def _weighted(sampler: Any, length: int) -> Order:
    weights, draws = sampler.weights.tolist(), sampler.num_samples
    if not sampler.replacement:
        raise ArgumentError(
            "the WeightedRandomSampler has replacement=False, and weighted epochs repeat their heavy samples. Pass "
            "replacement=True, or draw the indices yourself and pass them as a list."
        )
    if not any(weights):
        raise ArgumentError("the WeightedRandomSampler has no weight above 0, so there is nothing to draw.")
    indices = _first(len(weights), length)
    if draws <= len(weights):
        return Order(draws, True, indices, weights)
    if draws > _MOST_WEIGHTED_DRAWS:
        raise ArgumentError(
            f"the WeightedRandomSampler has num_samples={draws:,}, and the limit is {_MOST_WEIGHTED_DRAWS:,} or the "
            "number of its weights. Lower it, and loop over more epochs."
        )
    copies = -(-draws // len(weights))  # a reader draws as many samples as it has entries
    return Order(draws, True, list(range(len(weights))) * copies, weights * copies)


def _first(count: int, length: int) -> list[int] | None:
    if count > length:
        raise ArgumentError(f"the sampler is for {count:,} samples, and the data set has {length:,}. Build it anew.")
    return None if count == length else list(range(count))


def _checked(given: Any, length: int) -> list[int]:
    listed = given.tolist() if hasattr(given, "tolist") else given
    try:
        indices = np.asarray(listed)
    except ValueError:
        indices = np.array(None)
    if indices.ndim != 1 or (len(indices) and indices.dtype.kind not in "iu"):
        raise ArgumentError(f"the sampler's indices must be integers, not {brief(given)}. {_WAY_OUT}")
    if len(outside := indices[(indices < -length) | (indices >= length)]):
        raise ArgumentError(f"the sampler has the index {outside[0]}, and the data set has {length:,} samples.")
    return np.where(indices < 0, indices + length, indices).tolist()
