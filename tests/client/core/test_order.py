import itertools

import numpy as np
import pytest

from feedline._core.order import LAST_BATCH_POLICIES, SPAN_EPOCHS, Place, RowIterator, Schedule, Sharding
from feedline_server.data.order import rng


def permutation(size, seed=0, epoch=0):
    return rng.permute(rng.epoch_keys(seed, rng.SHUFFLE_STREAM, np.full(size, epoch)), np.arange(size), size)


def positions(schedules, epoch=0, offset=0):
    steps = range(schedules[0].steps(offset))
    taken = [schedule.rows(0, epoch, offset + step * schedule.stride) for step in steps for schedule in schedules]
    for rows in taken:
        size, policy = schedules[0].batch_size, schedules[0].last_batch
        assert rows.count + rows.padding == (max(rows.count, 1) if policy == "partial" else size)
    return [position for rows in taken for position in range(rows.start, rows.start + rows.count)]


@pytest.mark.parametrize("policy", LAST_BATCH_POLICIES)
def test_ranks_take_every_position_once_in_order(policy):
    for samples, world, size, offset in itertools.product([1, 7, 24, 25], [1, 2, 3, 5], [1, 4, 30], [0, 1, 6]):
        ranks = [Schedule(samples, Sharding(), size, rank, world, policy) for rank in range(world)]
        left = list(range(offset, samples))
        assert positions(ranks, 0, offset) == left[: len(left) - len(left) % (world * size) * (policy == "drop")]


def test_a_short_step_is_shared_out_evenly():
    assert [Schedule(7, Sharding(), 4, rank, 5).rows(0, 0, 0).count for rank in range(5)] == [2, 2, 1, 1, 1]


def test_shards_cover_every_epoch():
    for samples, shards, size, epoch in itertools.product([5, 16, 17], [2, 3, 5], [1, 4, 8], [0, 1, 7]):
        parts = [Schedule(samples, Sharding(shard, shards), size) for shard in range(shards)]
        assert sorted(positions(parts, epoch)) == list(range(samples))


@pytest.mark.parametrize("policy", LAST_BATCH_POLICIES)
def test_an_iterator_gives_each_step_up_to_its_last_epoch(policy):
    schedule = Schedule(25, Sharding(1, 2), 3, 1, 2, policy)
    order = RowIterator(schedule, 7, Place(2, 5), end_epoch=4)
    starts = [(2, 5), (3, 0)]
    want = [schedule.rows(7, epoch, at + 6 * step) for epoch, at in starts for step in range(schedule.steps(at))]
    assert list(order.ahead()) == want and not order.has_ended()
    assert list(order) == want and order.has_ended()


def test_batches_that_span_epochs_are_cut_from_one_stream():
    for samples, shards, world, size in itertools.product([3, 7, 24], [1, 2, 3], [1, 2, 3], [1, 4, 30]):
        sharding = Sharding(shards - 1, shards)
        stream = [(epoch, at) for epoch in range(450) for at in range(*sharding.bounds(samples, epoch))]
        for rank in range(world):
            order = RowIterator(Schedule(samples, sharding, size, rank, world, SPAN_EPOCHS), 0)
            for first in range(rank * size, 5 * world * size, world * size):
                batch = []
                while len(batch) < size:
                    rows = next(order)
                    assert not batch or batch[-1][0] < rows.epoch  # one part for each epoch
                    batch += [(rows.epoch, rows.start + row) for row in range(rows.count)]
                assert batch == stream[first : first + size]


@pytest.mark.parametrize("size", [1, 2, 3, 64, 1000, 65_537])
def test_a_shuffle_is_a_permutation(size):
    assert sorted(permutation(size)) == list(range(size))


def test_every_order_of_four_is_about_as_likely():
    counts = np.unique([permutation(4, epoch=epoch) for epoch in range(4800)], axis=0, return_counts=True)[1]
    assert len(counts) == 24 and counts.min() > 150 and counts.max() < 250


def test_a_shuffle_keeps_no_trace_of_the_listing_or_of_the_last_epoch():
    first, second = permutation(50_000), permutation(50_000, epoch=1)
    for one, other in ((first, np.arange(50_000)), (first, second), (first[1:], first[:-1])):
        assert abs(np.corrcoef(one, other)[0, 1]) < 0.02


def test_the_hash_is_splitmix64():
    """Its published first outputs from the seed 1234567."""
    drawn = rng.derive(np.full(3, 1234567, np.uint64), np.arange(3))
    assert drawn.tolist() == [6457827717110365317, 3203168211198807973, 9817491932198370423]
