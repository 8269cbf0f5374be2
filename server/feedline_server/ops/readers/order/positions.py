"""The map from an epoch's positions to the entries of a reader's listing."""

import numpy as np

from feedline.errors import DataError, StateError
from feedline_server.data.listing.listing import Listing
from feedline_server.data.order import rng
from feedline_server.data.order.grouped import GroupedOrder
from feedline_server.data.order.rounds import Rounds
from feedline_server.data.order.weighted import WeightedOrder, sample_weights
from feedline_server.graph.context import Task
from feedline_server.ops.readers.order.arguments import ReaderArguments

_INDEPENDENT_STREAM = 48 << 40
_FAR_APART = 2**31 - 1  # a prime, so that its multiples reach every entry


def require_fit(fits: object) -> None:
    """For `learn`, which may be given a snapshot that is damaged or another reader's."""
    if not fits:
        raise StateError("the data set snapshot does not fit this reader. Register the pipeline again.")


class OrderedReader(ReaderArguments):
    listing: Listing
    leader: "OrderedReader | None" = None  # another reader, whose weighted or grouped order this one follows
    # For an independent reader: the leading one's epochs and its own, and where its entries start among the graph's.
    going_round: tuple[Rounds, Rounds] | None = None
    first_entry = 0
    _weighted: WeightedOrder | None = None
    _grouped: GroupedOrder | None = None

    @property
    def epoch_length(self) -> int:
        """How many positions an epoch has, in all shards together."""
        return len(self.listing)

    def learn(self, listing: Listing) -> None:
        """Take what `list_samples` found. The control plane does this too, so it must not touch the storage."""
        self.listing = listing
        if self.epoch_length < self.num_shards:
            raise DataError(f"the data set has {self.epoch_length} samples, too few for {self.num_shards} shards.")
        # While the data set is being listed, the keys may be yet to come.
        if self.group_size and (keys := listing.columns.get("group_keys")) is not None:
            require_fit(keys.shape == (len(listing),))
            self._grouped = GroupedOrder(keys, self.epoch_length, self.num_shards, self.group_size)

    def indices(self, task: Task) -> np.ndarray:
        """The entry of the listing for each row."""
        if task.in_listing_order:
            return self._listed(task)
        if self.leader:
            return self.leader.indices(task)
        if self not in task.entries:
            own = self._own_rows(task)
            task.entries[self] = self._in_groups(own) if self.group_size else self._shuffled(own)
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
        return self.rounds(batch_size * self.pad_last_batch).rows_before(task.epochs, task.positions)

    def rounds(self, padded_to: int) -> Rounds:
        return Rounds(self.epoch_length, self.sharding, padded_to)

    def _own_rows(self, task: Task) -> Task:
        """The epochs and positions at which an independent reader is, when the leading one is at those of `task`."""
        if not self.going_round:
            return task
        lead, own = self.going_round
        epochs, positions = own.places(lead.rows_before(task.epochs, task.positions))
        # Readers of one length shuffle alike, so they stay together, and none shuffles as the leading one does.
        seed = int(rng.epoch_keys(task.seed, _INDEPENDENT_STREAM, np.array([own.samples]))[0])
        if task.redraws is not None:
            begins, ends = own.bounds(epochs)
            keys = rng.derive(rng.epoch_keys(seed, rng.STAND_IN_STREAM, epochs), positions)
            others = begins + rng.permute(keys, (task.redraws - 1) % (ends - begins), ends - begins)
            positions = np.where(task.redraws, others, positions)
        return Task(seed, epochs, positions, task.mask)

    def _listed(self, task: Task) -> np.ndarray:
        """In the rows that are for the entries of other readers, any sample will do."""
        own, count = task.positions - self.first_entry, len(self.listing)
        redraws = 0 if task.redraws is None else task.redraws
        return np.where((own >= 0) & (own < count), own, (own + redraws * _FAR_APART) % count)

    def _weigh(self) -> None:
        """Apart from `learn`, since the control plane draws no samples."""
        if self.is_weighted:
            self._weighted = WeightedOrder(
                sample_weights(self.listing, self.weights, self.class_weights, self.balance_classes)
            )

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
