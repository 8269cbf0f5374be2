"""What all readers share: a listing, and the map from an epoch's positions to its entries."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from feedline._core.order import Schedule, Sharding
from feedline._core.schema import brief
from feedline.errors import ArgumentError, DataError, StateError
from feedline_server.data.listing.listing import Listing, Progress
from feedline_server.data.listing.rows import take_rows
from feedline_server.data.order import rng, split
from feedline_server.data.order.grouped import GroupedOrder
from feedline_server.data.order.weighted import WeightedOrder, sample_weights
from feedline_server.data.storage.roots import Roots
from feedline_server.graph.context import Batch, Task
from feedline_server.graph.declaration import Arg, HostOperator, Ignored
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.readers.fetch.cache import CachePartition
from feedline_server.ops.readers.fetch.sources import CheckedSource, Source

BYTES = Spec(np.dtype(np.uint8), (None,))


def require_fit(fits: object) -> None:
    """For `learn`, which may be given a snapshot that is damaged or another reader's."""
    if not fits:
        raise StateError("the data set snapshot does not fit this reader. Register the pipeline again.")


class Reader(HostOperator):
    role = "reader"
    needs_consumers = True

    random_shuffle: bool = Arg("bool", "Visit the whole shard in a new random order each epoch.", False)
    shuffle_after_epoch: bool = Arg("bool", "Permute the data set each epoch, before it is cut into shards.", False)
    shuffle_after_epoch_seed: int | None = Arg(
        "int",
        "The seed of `shuffle_after_epoch` and of weighted epochs. Shards must agree on it, "
        "so with several the default is 0 and not the pipeline's seed.",
    )
    split_bounds: list[float] | None = Arg(
        "float",
        "Beyond DALI: read only the samples whose names hash into this part of 0 to 1, as (0.0, 0.9) and (0.9, 1.0) do "
        "for training and validation. See docs/guides/sampling.md.",
        name="split",
        many=True,
        minimum=0,
        maximum=1,
    )
    chosen_indices: list[int] | None = Arg(
        "int",
        "Beyond DALI: read only these samples, in this order. They count in what filters and `split` leave.",
        name="indices",
        many=True,
        are_indices=True,
        minimum=-(2**48),
        maximum=2**48,
    )
    limit: int | None = Arg("int", "Beyond DALI: read only the first so many of the samples that are left.", minimum=1)
    weights: list[float] | None = Arg(
        "float",
        "Beyond DALI: how often to draw each sample, relative to the others. Weighted epochs are always shuffled.",
        many=True,
        minimum=0,
    )
    class_weights: list[float] | None = Arg(
        "float", "Beyond DALI: a factor on the weights of the samples of each label, from 0.", many=True, minimum=0
    )
    balance_classes: bool = Arg("bool", "Beyond DALI: draw every class equally often.", False)
    group_by: str | None = Arg(
        "str",
        'Beyond DALI: what the samples of a group are alike in: "size" in bytes, "aspect_ratio", or a column. '
        "Grouped epochs are always shuffled. See docs/guides/sampling.md.",
    )
    group_size: int | None = Arg(
        "int", "Beyond DALI: how many positions in a row form a group. Usually the rows of all ranks' step.", minimum=1
    )
    shard_id: int = Arg("int", "Which contiguous part of the data set to start with.", 0, minimum=0)
    num_shards: int = Arg("int", "How many parts to cut the data set into.", 1, minimum=1)
    stick_to_shard: bool = Arg("bool", "Keep the same part, instead of moving to the next each epoch.", False)
    pad_last_batch: bool = Arg(
        "bool", "In-process only: fill an epoch's last batch with its last sample. A Loader has `last_batch`.", False
    )
    seed: int = Arg("int", "Replaces the pipeline's seed for shuffling.", -1, minimum=-1)
    checksums: bool | None = Arg(
        "bool",
        "Beyond DALI: whether listing reads every sample or none, for a checksum that each read must match. By default "
        "a service reads all that is not in a bucket, once. False lets another copy of the files go unverified. See "
        "docs/guides/storage.md.",
    )

    dont_use_mmap = Ignored("bool", False)
    initial_fill = Ignored("int", 1024)
    lazy_init = Ignored("bool", False)
    prefetch_queue_depth = Ignored("int", 1)
    read_ahead = Ignored("bool", False)
    skip_cached_images = Ignored("bool", False)
    tensor_init_bytes = Ignored("int", 1048576)

    # Only the data shows its outputs' types or axes, so `infer` is called once it has its `listing`.
    typed_by_data: ClassVar[bool] = False
    # A sample is several whole files, which others share. So the Checks are those of the listing's `files`.
    reads_several_files: ClassVar[bool] = False
    # It names or finds a sample by its number in the whole data set, which `listing.whole_rows` then gives.
    needs_rows: ClassVar[bool] = False
    # The listing's columns that are not of its samples, and so stay as they are when some are chosen.
    whole_columns: ClassVar[tuple[str, ...]] = ()
    # What `split_keys` hashes, for messages.
    split_by: ClassVar[str] = "their names"

    listing: Listing
    # While a service lists: the listings of the name's earlier version, whose findings may be used again.
    earlier: Sequence[Listing] | None = None
    # While it lists: no other reader is in step with it, so it may leave out samples that will not be chosen.
    is_alone = False
    cache_partition: CachePartition | None = None
    leader: "Reader | None" = None  # another reader, whose weighted or grouped order this one follows
    _weighted: WeightedOrder | None = None
    _grouped: GroupedOrder | None = None

    def check(self) -> None:
        if self.shard_id >= self.num_shards:
            raise ArgumentError(f"'shard_id' is {self.shard_id}, and must be below 'num_shards' ({self.num_shards}).")
        if (bounds := self.split_bounds) is not None and (len(bounds) != 2 or bounds[0] >= bounds[1]):
            raise ArgumentError(f"'split' must be a start and a larger end, such as (0.0, 0.9), not {brief(bounds)}.")
        if self.chosen_indices == []:
            raise ArgumentError("'indices' is empty, so nothing would be read. Give at least one, or leave it out.")
        if self.group_by is not None and self.group_size is None:
            raise ArgumentError("'group_by' needs 'group_size'. Give it the batch size times the number of ranks.")
        if self.group_size is not None and self.group_by is None:
            raise ArgumentError("'group_size' needs 'group_by': \"size\", \"aspect_ratio\" or a column.")

    @property
    def sharding(self) -> Sharding:
        return Sharding(self.shard_id, self.num_shards, self.stick_to_shard)

    @property
    def choice(self) -> dict[str, object]:
        """The arguments that choose its samples, in a form that compares equal if they choose alike."""
        places = self.split_bounds and split.places_of(self.split_bounds)
        return {"split": places, "indices": self.chosen_indices, "limit": self.limit}

    @property
    def is_weighted(self) -> bool:
        return self.balance_classes or self.weights is not None or self.class_weights is not None

    @property
    def is_shuffled(self) -> bool:
        return self.random_shuffle or self.shuffle_after_epoch or self.is_weighted or self.group_by is not None

    @property
    def epoch_length(self) -> int:
        """How many positions an epoch has, in all shards together."""
        return len(self.listing)

    @property
    def shuffling(self) -> dict[str, object]:
        """The arguments that decide its order, with the values that count."""
        names = ["random_shuffle", "shuffle_after_epoch"]
        names += ["seed"] * (self.random_shuffle or (self.shuffle_after_epoch and self._agreed_seed is None))
        settings: dict[str, object] = {name: getattr(self, name) for name in names}
        return settings | ({"shuffle_after_epoch_seed": self._agreed_seed} if self.shuffle_after_epoch else {})

    def list_samples(self, roots: Roots, progress: Progress) -> Listing:
        """Look at the storage. This happens once for each version, on one worker."""
        raise NotImplementedError

    def split_keys(self, listing: Listing) -> np.ndarray:
        """A uint64 from data/order/split.py for each sample. Those with the same key are on one side of any split."""
        return split.name_keys(listing.names, listing.name_ends)

    def take_samples(self, listing: Listing, rows: np.ndarray) -> Listing:
        """A listing of only these samples of one that `list_samples` gave."""
        return take_rows(listing, rows, self.whole_columns)

    def learn(self, listing: Listing) -> None:
        """Take what `list_samples` found. The control plane does this too, so it must not touch the storage."""
        self.listing = listing
        if self.epoch_length < self.num_shards:
            raise DataError(f"the data set has {self.epoch_length} samples, too few for {self.num_shards} shards.")
        # While the data set is being listed, the keys may be yet to come.
        if self.group_size and (keys := listing.columns.get("group_keys")) is not None:
            require_fit(keys.shape == (len(listing),))
            self._grouped = GroupedOrder(keys, self.epoch_length, self.num_shards, self.group_size)

    def runs(self) -> list[Listing]:
        """After `learn`: where the bytes lie that are read from storage, as one or more runs for each sample."""
        return [self.listing]

    def plain_runs(self, output: int) -> Listing | None:
        """After `learn`: where an output's bytes lie, if storage has them as they are given."""
        return None

    def sample_sizes(self) -> np.ndarray:
        """After `learn`: the bytes of each."""
        return self.listing.sizes

    def stated_image_sizes(self) -> np.ndarray | None:
        """After `learn`: the height and width of each image, where annotations state them, and otherwise zeros."""
        return None

    def attach(self, roots: Roots) -> None:
        """After `learn`, get ready to read."""
        self._source = self.source(roots)
        if self.is_weighted:
            self._weighted = WeightedOrder(
                sample_weights(self.listing, self.weights, self.class_weights, self.balance_classes)
            )

    def source(self, roots: Roots) -> Source:
        """What `fetch` reads from."""
        return CheckedSource(roots, self.folder(roots), self.listing)

    def folder(self, roots: Roots) -> str:
        """The resolved folder at which the listing's relative paths start."""
        return roots.resolve("")

    def listed_labels(self, output: int) -> np.ndarray | None:
        """All the values of one output, if they are labels that the listing holds."""
        return None

    def classes_of(self, output: int) -> list[str]:
        """What the numbers of one output stand for, if the listing says so."""
        name = self.schema.outputs_for(self.node.args)[output].name
        return self.listing.classes if name in ("label", "labels", "mask") else []

    def sample_name(self, index: int) -> str:
        """A path or a key."""
        return self.listing.name(index)

    def sample_place(self, index: int) -> str:
        container = self.listing.container(index)
        return f"{self.sample_name(index)} in {container}" if container else self.sample_name(index)

    def describe_sample(self, index: int) -> dict[str, Any]:
        listing = self.listing
        label = int(listing.labels[index]) if len(listing.labels) else None
        return {"index": index, "name": self.sample_name(index), "file": listing.container(index), "label": label}

    def source_infos(self, output: int, indices: np.ndarray) -> list[str]:
        """Where one output's samples come from, in DALI's form, since programs take this text apart."""
        return list(map(self.sample_place, indices.tolist()))

    def fetch(self, batch: Batch) -> Ragged:
        """Each row's run of bytes, from the worker's cache or from storage."""
        indices = self.indices(batch.task)
        contents = batch.room_for(Extents.of(BYTES, self.listing.sizes[indices, None]))

        def read(copies: np.ndarray) -> None:
            batch.read(functools.partial(self._source.read, indices, copies, contents))

        if self.cache_partition:
            self.cache_partition.read_through(indices, contents, read)
        else:
            read(np.zeros(len(indices), np.int64))
        return contents

    def indices(self, task: Task) -> np.ndarray:
        """The entry of the listing for each row."""
        if task.in_listing_order:
            return task.positions
        if self.leader:
            return self.leader.indices(task)
        if self not in task.entries:
            task.entries[self] = self._in_groups(task) if self.group_size else self._shuffled(task)
        return task.entries[self]

    def similar_positions(self, row: Task) -> np.ndarray:
        """In a grouped epoch, the stand-ins to try first, which keep a bad sample's batch alike."""
        if self.leader:
            return self.leader.similar_positions(row)
        if not self._grouped:
            return row.positions[:0]
        epoch, position = int(row.epochs[0]), int(row.positions[0])
        return self._grouped.near(self._ungrouped, row.seed, epoch, position, self._stand_in_entries(row))

    def stand_in_bounds(self, row: Task) -> tuple[int, int]:
        """The positions that may stand in for a bad one, the end excluded."""
        return self.sharding.bounds(self.epoch_length, int(row.epochs[0]))

    def rows_before(self, task: Task, batch_size: int) -> np.ndarray:
        """For each row, how many an in-process run has given before it, over all epochs."""
        samples, shards = self.epoch_length, self.num_shards
        first = self.sharding.bounds(samples, 0)
        turn = self.shard_id + task.epochs * (not self.stick_to_shard)
        if self.pad_last_batch:
            earlier = task.epochs * (Schedule(samples, self.sharding, batch_size).steps() or 0) * batch_size
        else:
            earlier = (
                task.epochs * (first[1] - first[0]) if self.stick_to_shard else samples * turn // shards - first[0]
            )
        return earlier + np.maximum(task.positions - samples * (turn % shards) // shards, 0)

    @property
    def _agreed_seed(self) -> int | None:
        """For permuting the whole data set, which all shards must do alike. None if the usual seed will do."""
        if self.shuffle_after_epoch_seed is None and self.num_shards == 1:
            return None
        return (self.shuffle_after_epoch_seed or 0) % 2**64

    def _seeds(self, task: Task) -> tuple[int, int]:
        """For the order within a shard, and for that of the whole data set."""
        seed = task.seed if self.seed < 0 else self.seed
        return seed, seed if self._agreed_seed is None else self._agreed_seed

    def _stand_in_entries(self, row: Task) -> range:
        return range(len(self.listing))

    def _in_groups(self, task: Task) -> np.ndarray:
        require_fit(self._grouped)
        assert self._grouped
        return self._grouped.entries(self._ungrouped, task.seed, task.epochs, task.positions)

    def _ungrouped(self, seed: int, epoch: int, positions: np.ndarray) -> np.ndarray:
        return self._shuffled(Task(seed, np.full(len(positions), epoch), positions, np.ones(len(positions), bool)))

    def _shuffled(self, task: Task) -> np.ndarray:
        seed, whole_seed = self._seeds(task)
        if self._weighted:
            return self._weighted.indices(whole_seed, task.epochs, task.positions)
        samples, shards, indices = len(self.listing), self.num_shards, task.positions
        if self.random_shuffle or (self.group_size and not self.shuffle_after_epoch):
            part = ((indices + 1) * shards - 1) // samples
            begin, end = samples * part // shards, samples * (part + 1) // shards
            part_keys = rng.derive(rng.epoch_keys(seed, rng.SHARD_SHUFFLE_STREAM, task.epochs), part)
            indices = begin + rng.permute(part_keys, indices - begin, end - begin)
        if self.shuffle_after_epoch:
            indices = rng.permute(rng.epoch_keys(whole_seed, rng.SHUFFLE_STREAM, task.epochs), indices, samples)
        return indices
