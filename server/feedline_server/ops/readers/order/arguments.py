"""The arguments that every reader takes, and what follows from them without the data."""

from feedline._core.order import Sharding
from feedline._core.schema import brief
from feedline.errors import ArgumentError
from feedline_server.data.order import split
from feedline_server.graph.declaration import Arg, HostOperator, Ignored


class ReaderArguments(HostOperator):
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
    split_parts: int | None = Arg(
        "int",
        "Beyond DALI: how many of a path's last parts `split` goes by, where folders hold files of the same names. "
        "2 is the file and its folder.",
        minimum=1,
        maximum=64,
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
    independent: bool = Arg(
        "bool",
        "Beyond DALI: its samples do not belong to those of the pipeline's other readers, so it goes round at its own "
        "length while another makes the epochs. See docs/guides/data.md.",
        False,
    )
    leads: bool = Arg(
        "bool", "Beyond DALI: of readers that are not in step, this one makes the epochs, and not the first.", False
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

    def check(self) -> None:
        if self.shard_id >= self.num_shards:
            raise ArgumentError(f"'shard_id' is {self.shard_id}, and must be below 'num_shards' ({self.num_shards}).")
        if (bounds := self.split_bounds) is not None and (len(bounds) != 2 or bounds[0] >= bounds[1]):
            raise ArgumentError(f"'split' must be a start and a larger end, such as (0.0, 0.9), not {brief(bounds)}.")
        if self.split_parts is not None and bounds is None:
            raise ArgumentError("'split_parts' needs 'split'. Give both to the same reader.")
        if self.leads and self.independent:
            raise ArgumentError("it cannot have both 'leads' and 'independent'. Leave out one.")
        if self.chosen_indices == []:
            raise ArgumentError("'indices' is empty, so nothing would be read. Give at least one, or leave it out.")
        if self.group_by is not None and self.group_size is None:
            raise ArgumentError("'group_by' needs 'group_size'. Give it the batch size times the number of ranks.")
        if self.group_size is not None and self.group_by is None:
            raise ArgumentError("'group_size' needs 'group_by': \"size\", \"aspect_ratio\" or a column.")

    @property
    def name_in_meta(self) -> str:
        """What `reader_meta` and an iterator's `reader_name` know it by."""
        return self.node.name or self.node.outputs[0]

    @property
    def sharding(self) -> Sharding:
        return Sharding(self.shard_id, self.num_shards, self.stick_to_shard)

    @property
    def choice(self) -> dict[str, object]:
        """The arguments that choose its samples, in a form that compares equal if they choose alike."""
        places = self.split_bounds and split.places_of(self.split_bounds)
        return {"split": places, "split_parts": self.split_parts, "indices": self.chosen_indices, "limit": self.limit}

    @property
    def is_weighted(self) -> bool:
        return self.balance_classes or self.weights is not None or self.class_weights is not None

    @property
    def is_shuffled(self) -> bool:
        return self.random_shuffle or self.shuffle_after_epoch or self.is_weighted or self.group_by is not None

    @property
    def shuffling(self) -> dict[str, object]:
        """The arguments that decide its order, with the values that count."""
        names = ["random_shuffle", "shuffle_after_epoch"]
        names += ["seed"] * (self.random_shuffle or (self.shuffle_after_epoch and self._agreed_seed is None))
        settings: dict[str, object] = {name: getattr(self, name) for name in names}
        return settings | ({"shuffle_after_epoch_seed": self._agreed_seed} if self.shuffle_after_epoch else {})

    @property
    def _agreed_seed(self) -> int | None:
        """For permuting the whole data set, which all shards must do alike. None if the usual seed will do."""
        if self.shuffle_after_epoch_seed is None and self.num_shards == 1:
            return None
        return (self.shuffle_after_epoch_seed or 0) % 2**64
