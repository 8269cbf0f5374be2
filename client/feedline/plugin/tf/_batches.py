"""Cuts a source's rows into a FeedlineDataset's batches, by its policy for the last batch of an epoch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._arrays.span import aligned_bytes
from feedline._core.order import LAST_BATCH_POLICIES, FullBatches, Place, RowIterator, Run, Schedule
from feedline._core.schema import check_value
from feedline._service.ranks import resolve_ranks
from feedline.errors import ArgumentError, DataError
from feedline.plugin.tf._sources import Cursor, Part, Source

_NO_RUN = Run(0, 0, 0)


@dataclass(frozen=True)
class Batching:
    source: Source
    schedule: Schedule
    fills: bool  # a short batch is completed with the next epoch's first samples
    with_mask: bool
    ragged: frozenset[int] = frozenset()  # the outputs that stay sequences of samples

    @property
    def sizes(self) -> set[int] | None:
        """The numbers of rows that this rank's batches can have, or None if only the data can tell."""
        schedule = self.schedule
        if self.source.external:
            return None
        if self.fills or schedule.last_batch != "partial" or schedule.samples is None:
            return {schedule.batch_size}
        steps = schedule.steps() or 0
        # A reader's shards rotate, so each of them can come up.
        ends = [
            schedule.rows(0, epoch, step * schedule.stride)
            for epoch in range(schedule.sharding.num_shards)
            for step in (0, steps - 1)
        ]
        return {rows.count + (rows.padding if self.with_mask else 0) for rows in ends}


def plan_batches(
    source: Source,
    epochs: int | None,
    last_batch: str | None,
    with_mask: bool,
    rank: int | None,
    world_size: int | None,
) -> Batching:
    if source.external:
        if last_batch is not None or with_mask or rank not in (None, 0) or world_size not in (None, 1):
            raise ArgumentError(
                "a pipeline with an external source gives the batches that the source does. Leave out last_batch, "
                "with_mask, input_context, rank and world_size, and divide the data in the source."
            )
        return Batching(source, Schedule(None, source.sharding, source.batch_size), False, False)
    if epochs is not None and source.samples is None:
        raise ArgumentError("a pipeline without a reader is one endless epoch. Leave out 'epochs', and use take(n).")
    default = "pad" if source.reader_pads else "fill" if epochs is None else "partial"
    choices = ["fill", *LAST_BATCH_POLICIES]
    policy = default if last_batch is None else check_value("last_batch", last_batch, "str", choices=choices)
    fills = policy == "fill"
    if fills and epochs is not None:
        raise ArgumentError(
            "last_batch='fill' takes from the next epoch, so it is for an endless dataset. "
            "With 'epochs', choose 'partial', 'pad' or 'drop'."
        )
    ranks = resolve_ranks(rank, world_size, source.sharding.num_shards)
    schedule = Schedule(source.samples, source.sharding, source.batch_size, *ranks, "partial" if fills else policy)
    if schedule.steps() == 0:
        raise ArgumentError(
            f"{source.samples} samples are too few for one full step, so last_batch='drop' leaves no batches. "
            "Use a smaller batch_size, or another last_batch."
        )
    shards = schedule.world_size * source.sharding.num_shards
    if fills and source.samples is not None and source.samples < shards:
        raise ArgumentError(
            f"{source.samples} samples are too few for {shards} ranks: some could never fill a batch. "
            "Use fewer ranks, or last_batch='pad'."
        )
    return Batching(source, schedule, fills, with_mask)


class Batches:
    """One iterator's batches. Rows leave only through `advance`, so an error loses none."""

    def __init__(self, batching: Batching, order: RowIterator, left_over: Run = _NO_RUN) -> None:
        self._batching = batching
        self._order = FullBatches(order.schedule, order.seed, order.place, None, left_over) if batching.fills else order
        self._cursor: Cursor | None = None
        self._waiting: Part | None = None
        self._fed: Mapping[str, Any] = {}

    def feed(self, samples: Mapping[str, Any]) -> None:
        """The next batch's inputs. They take the place of a batch that failed."""
        self._fed, self._waiting = samples, None

    def peek(self) -> list[Any]:
        """The next batch's outputs, and its mask if that is wanted. Raises StopIteration after the last."""
        batching = self._batching
        if self._cursor is None:
            self._cursor = batching.source.open(self._order)
        part = self._waiting = self._waiting or self._cursor.take(self._fed)
        arrays = [
            samples if position in batching.ragged else _dense(samples, position, output.name)
            for position, (samples, output) in enumerate(zip(part.outputs, batching.source.outputs, strict=True))
        ]
        if batching.with_mask:
            return [*arrays, part.mask]
        real = len(part.mask) - int(part.padding.sum())
        return [array[:real] for array in arrays] if batching.schedule.last_batch == "partial" else arrays

    def advance(self) -> tuple[Place, Run]:
        """Returns where another `Batches` would go on."""
        self._waiting, self._fed, order = None, {}, self._order
        return order.place, order.left_over if isinstance(order, FullBatches) else _NO_RUN


def _dense(output: Any, position: int, name: str) -> np.ndarray:
    blocks = [sample[None] for sample in output] if isinstance(output, list) else [output]
    if len(blocks) == 1:
        return blocks[0]
    shape, dtype = blocks[0].shape[1:], blocks[0].dtype
    for block in blocks:
        if block.shape[1:] != shape:
            raise DataError(
                f"the samples of output {position} ('{name}') differ in shape: {list(shape)} and "
                f"{list(block.shape[1:])}. A batch is one tensor, so resize or crop them alike, or use batch_size=1."
            )
    nbytes = sum(block.nbytes for block in blocks)
    # TensorFlow adopts an aligned array, and copies any other while it holds the GIL.
    result = aligned_bytes(nbytes).view(dtype).reshape(sum(map(len, blocks)), *shape)
    return np.concatenate(blocks, out=result)
