"""The order of a mix, over sizes, weights and epochs."""

import math
import random
from fractions import Fraction

import numpy as np
import pytest

from feedline_server.data.order.mixed import LONGEST_EPOCH, MixedOrder


def epoch_of(order, length, epoch, seed=5):
    return order.indices(seed, np.full(length, epoch), np.arange(length))


def sources_of(indices, sizes):
    return np.searchsorted(np.cumsum(sizes), indices, "right")


def drawn(case):
    pick = random.Random(case)
    count = pick.choice([1, 2, 2, 3, 3, 5, 8, 21])
    weights = [pick.choice([1, 0.1, 0.003, 0, pick.random(), pick.randint(1, 9)]) for _ in range(count - 1)] + [0.7]
    length = pick.choice([1, 2, 7, 64, pick.randint(1, 400)])
    exact = [Fraction(str(weight)) for weight in weights]
    sizes = [pick.choice([1, 2, 3, pick.randint(1, 200)]) for _ in weights]
    return sizes, weights, length, [length * weight / sum(exact) for weight in exact]


@pytest.mark.parametrize("case", range(40))
def test_shares_are_exact_do_not_drift_and_go_through_each_source_whole(case):
    sizes, weights, length, shares = drawn(case)
    order, totals = MixedOrder(sizes, weights, length), np.zeros(len(sizes), int)
    epochs = [epoch_of(order, length, epoch) for epoch in range(25)]
    for number, epoch in enumerate(epochs, 1):
        totals += (counts := np.bincount(sources_of(epoch, sizes), minlength=len(sizes)))
        assert all(math.floor(share) <= count <= math.ceil(share) for count, share in zip(counts, shares, strict=True))
        assert all(abs(total - number * share) < 1 for total, share in zip(totals.tolist(), shares, strict=True))
    stream = np.concatenate(epochs)
    for source, size in enumerate(sizes):
        own = (stream[sources_of(stream, sizes) == source] - sum(sizes[:source])).tolist()
        passes = [own[start : start + size] for start in range(0, len(own), size)]
        assert all(len(set(one)) == len(one) for one in passes)
        assert size < 20 or len({tuple(one) for one in passes}) == len(passes)


@pytest.mark.parametrize("case", range(40, 60))
def test_any_run_of_positions_has_nearly_its_shares(case):
    sizes, weights, length, _ = drawn(case)
    sources = sources_of(epoch_of(MixedOrder(sizes, weights, length), length, case), sizes)
    for source in range(len(sizes)):
        is_own = sources == source
        lead = np.concatenate([[0], np.cumsum(is_own - is_own.mean())])
        assert np.ptp(lead) < max(1, math.ceil(math.log2(len(sizes))))


@pytest.mark.parametrize("case", range(60, 70))
def test_a_row_does_not_depend_on_its_batch(case):
    sizes, weights, length, _ = drawn(case)
    whole = np.array([epoch_of(MixedOrder(sizes, weights, length), length, epoch) for epoch in range(4)])
    epochs, positions = (np.random.default_rng(case).integers(0, end, 30) for end in (4, length))
    assert (
        MixedOrder(sizes, weights, length).indices(5, epochs, positions).tolist() == whole[epochs, positions].tolist()
    )


def test_a_tiny_weight_has_its_turns():
    order = MixedOrder([50, 2], [999, 1], 10)
    stream = np.concatenate([epoch_of(order, 10, epoch) for epoch in range(400)])
    rare = stream[stream >= 50].tolist()
    assert sorted(rare[:2]) == sorted(rare[2:]) == [50, 51]


@pytest.mark.parametrize("first", [10**6, 10**12, 2**62 - 10])
def test_late_epochs_are_as_exact(first):
    order = MixedOrder([35, 15], [0.7, 0.3], 10)
    first -= first % 5  # where both sources begin a pass
    epochs = [epoch_of(order, 10, epoch) for epoch in range(first, first + 5)]
    assert [(epoch < 35).sum() for epoch in epochs] == [7] * 5 and sorted(np.concatenate(epochs)) == list(range(50))


def test_the_end_of_the_longest_epoch():
    order = MixedOrder([2**48, 2**40], [3, 1], LONGEST_EPOCH)
    last = order.indices(0, np.full(400, 2**62), LONGEST_EPOCH - 400 + np.arange(400))
    assert (last < 2**48).sum() == 300 and len(set(last)) == 400 and 0 <= last.min() <= last.max() < 2**48 + 2**40


def test_the_order_never_changes():
    """Checkpoints depend on it."""
    order = MixedOrder([5, 9, 3], [0.5, 0.35, 0.15], 11)
    assert [epoch_of(order, 11, epoch).tolist() for epoch in (0, 1, 2, 10**12)] == [
        [12, 4, 15, 0, 7, 1, 8, 14, 2, 10, 3],
        [16, 1, 5, 2, 4, 6, 0, 9, 3, 13, 2],
        [1, 11, 0, 10, 4, 15, 11, 3, 6, 0, 14],
        [4, 5, 3, 11, 0, 14, 8, 2, 13, 1, 15],
    ]
    assert epoch_of(order, 11, 0, seed=2**64 - 1).tolist() == [1, 7, 2, 14, 0, 9, 4, 12, 3, 15, 6]
    large = MixedOrder([10**7, 123_457, 999, 1], [1, 2, 3, 4], 10**6)
    assert large.indices(7, np.full(6, 31), np.arange(6) + 765_432).tolist() == [
        10123734,
        10124456,
        7337505,
        10123797,
        10124456,
        10081101,
    ]
