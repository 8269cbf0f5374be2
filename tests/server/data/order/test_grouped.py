"""The grouped order alone, over a plain shuffle."""

import numpy as np
import pytest

from feedline_server.data.order import rng
from feedline_server.data.order.grouped import GroupedOrder


def shuffle_of(length, samples=None):
    """With fewer samples than positions, each comes several times."""

    def entries(seed, epoch, positions):
        keys = rng.epoch_keys(seed, rng.SHUFFLE_STREAM, np.full(len(positions), epoch))
        return rng.permute(keys, positions, length) % (samples or length)

    return entries


def epoch_of(keys, size, epoch=0, seed=1, shards=1, length=None):
    length = length or len(keys)
    order = GroupedOrder(keys, length, shards, size)
    return order.entries(shuffle_of(length, len(keys)), seed, np.full(length, epoch), np.arange(length))


def runs_of(values, size):
    return [values[start : start + size] for start in range(0, len(values), size)]


def padding(lengths, size):
    return 1 - lengths.sum() / sum(run.max() * len(run) for run in runs_of(lengths, size))


def uniform(count):
    return np.random.default_rng(count).permutation(np.linspace(0, 30, count))


def test_the_order_is_frozen():
    keys = np.arange(14) * 5 % 7
    assert epoch_of(keys, 4, epoch=3, seed=7).tolist() == [4, 8, 1, 11, 5, 2, 9, 12, 0, 7, 10, 3, 6, 13]
    assert epoch_of(np.arange(5000) * 7919 % 997, 8, epoch=2, seed=2**64 - 1, shards=2)[::700].tolist() == [
        3702,
        1312,
        3220,
        2748,
        4457,
        1886,
        1930,
        1989,
    ]
    assert epoch_of(np.arange(100) * 37 % 100, 4, length=403)[::50].tolist() == [21, 86, 62, 62, 88, 13, 64, 21, 8]
    near = GroupedOrder(keys, 14, 1, 4).near(shuffle_of(14), 7, 3, 5, range(14))
    assert near.tolist() == [2, 12, 13, 1]


@pytest.mark.parametrize("case", range(40))
def test_each_shard_keeps_its_samples_and_any_rows_agree(case):
    random = np.random.default_rng(case)
    count, size = int(np.exp(random.uniform(0, 9))), int(np.exp(random.uniform(0, 5)))
    shards, length = int(random.integers(1, min(count, 5) + 1)), count * int(random.choice([1, 1, 3]))
    keys = random.integers(0, random.choice([1, 3, 10**6]), count)
    epochs = np.array([epoch_of(keys, size, epoch, shards=shards, length=length) for epoch in range(2)])
    for shard in range(shards):
        positions = np.arange(length * shard // shards, length * (shard + 1) // shards)
        assert sorted(epochs[1, positions]) == sorted(shuffle_of(length, count)(1, 1, positions))
    order, asked = GroupedOrder(keys, length, shards, size), random.integers(0, [2, length], (3, 20, 2))
    for some_epochs, positions in asked.transpose(0, 2, 1):
        got = order.entries(shuffle_of(length, count), 1, some_epochs, positions)
        assert got.tolist() == epochs[some_epochs, positions].tolist()


@pytest.mark.parametrize("size", [8, 32, 100, 1024])
@pytest.mark.parametrize("groups", [11, 12.3, 16, 28.9, 40, 257.5])
def test_uniform_lengths_have_under_a_tenth_of_padding(size, groups):
    lengths = uniform(int(size * groups))
    assert padding(lengths[epoch_of(lengths, size)], size) < 0.1


def test_groups_start_with_each_shard_and_the_short_one_is_alike_too():
    lengths = uniform(3 * 1005)
    for shard in np.split(lengths[epoch_of(lengths, 16, shards=3)], 3):
        assert max(np.ptp(run) for run in runs_of(shard, 16)) < 3


@pytest.mark.parametrize("keys", [uniform(512), uniform(20_000), np.arange(512) % 2, np.zeros(512)], ids=len)
def test_each_epoch_and_seed_has_other_groups(keys):
    groups = [
        {frozenset(run) for run in runs_of(epoch_of(keys, 32, epoch, seed).tolist(), 32)}
        for epoch, seed in ((0, 1), (1, 1), (0, 2))
    ]
    assert len(set.union(*groups)) > 0.85 * sum(map(len, groups))


def test_neither_an_epoch_nor_a_group_goes_from_short_to_long():
    lengths = uniform(6400)
    runs = np.concatenate([lengths[epoch_of(lengths, 32, epoch)] for epoch in range(5)]).reshape(-1, 32)
    means = runs.mean(axis=1)
    assert abs(np.corrcoef(means, np.arange(1000) % 200)[0, 1]) < 0.1
    assert abs(np.corrcoef(means[1:], means[:-1])[0, 1]) < 0.1
    assert 0.45 < np.mean(runs[:, :16].sum(axis=1) < runs[:, 16:].sum(axis=1)) < 0.55


def test_clusters_meet_in_one_group_each():
    ratios = np.random.default_rng(0).choice([0.75, 1, 1.5], 1000) + uniform(1000) / 3000
    assert sum(np.ptp(run) > 0.1 for run in runs_of(ratios[epoch_of(ratios, 16)], 16)) <= 2


def test_the_copies_of_a_sample_are_in_different_groups():
    lengths = uniform(800)
    entries = epoch_of(lengths, 32, length=2400)
    assert all(len(set(run)) == 32 for run in runs_of(entries, 32))
    assert padding(lengths[entries], 32) < 0.1


def test_a_batch_costs_one_window_of_the_base_order_once():
    asked, length = [], 10**12

    def base(seed, epoch, positions):
        asked.append(len(positions))
        return shuffle_of(length, 1000)(seed, epoch, positions)

    order = GroupedOrder(uniform(1000), length, 1, 64)
    for start in range(0, 640, 64):
        order.entries(base, 0, np.zeros(64, np.int64), np.arange(start, start + 64))
    assert asked == [128 * 64]
