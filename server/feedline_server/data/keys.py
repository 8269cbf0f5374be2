"""Counter-based randomness: every draw and every epoch's order is a hash of a few integers.

These functions are part of the checkpoint format. Changing any result changes what a resumed job sees,
so golden tests freeze them.
"""

import numpy as np
from numba import njit

# SplitMix64's increment and finaliser (Steele, Lea and Flood, 2014).
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)

# Streams other than the random nodes' own, which are numbered from 0.
OWN_SEED_STREAM = 1 << 40
SHUFFLE_STREAM = 2 << 40
SHARD_SHUFFLE_STREAM = 3 << 40

# A round moves each position with probability 1/2, so two neighbours stay together with about 2**-64.
_SHUFFLE_ROUNDS = 64


@njit(cache=True, nogil=True)
def _hash(key: np.uint64, counter: int | np.integer) -> np.uint64:
    z = key + (np.uint64(counter) + np.uint64(1)) * _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * _MULTIPLIERS[0]
    z = (z ^ (z >> np.uint64(27))) * _MULTIPLIERS[1]
    return z ^ (z >> np.uint64(31))


@njit(cache=True, nogil=True)
def _derive(keys: np.ndarray, counters: np.ndarray) -> np.ndarray:
    result = np.empty(len(keys), np.uint64)
    for i in range(len(keys)):
        result[i] = _hash(keys[i], counters[i])
    return result


def derive(keys: np.ndarray, counters: np.ndarray | int) -> np.ndarray:
    """A new, independent key for each pair of a key and a counter."""
    return _derive(keys, np.full(len(keys), counters, np.uint64))


def epoch_keys(seed: int, stream: int, epochs: np.ndarray) -> np.ndarray:
    return derive(derive(derive(np.zeros(len(epochs), np.uint64), seed), stream), epochs)


def uniform(keys: np.ndarray, counts: np.ndarray | int) -> np.ndarray:
    """`counts` numbers in [0, 1) for each key, one key's after another's."""
    repeats = np.full(len(keys), counts, np.int64)
    counters = np.arange(repeats.sum()) - np.repeat(np.cumsum(repeats) - repeats, repeats)
    return (derive(np.repeat(keys, repeats), counters) >> np.uint64(11)) * 2.0**-53


def permute(keys: np.ndarray, positions: np.ndarray, sizes: np.ndarray | int) -> np.ndarray:
    """Where each position falls in the permutation of range(size) that its key selects."""
    return _swap_or_not(keys, positions, np.full(len(keys), sizes, np.int64))


@njit(cache=True, nogil=True)
def _swap_or_not(keys: np.ndarray, positions: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    # The shuffle of Hoang, Morris and Rogaway (2012). It needs no table and works for any size.
    result = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        x, size = positions[i], sizes[i]
        for turn in range(_SHUFFLE_ROUNDS):
            key = _hash(keys[i], turn)
            partner = np.int64(key % np.uint64(size)) - x
            if partner < 0:
                partner += size
            if _hash(key, max(x, partner)) >> np.uint64(63):
                x = partner
        result[i] = x
    return result
