"""Counter-based randomness: every draw and every epoch's order is a hash of a few integers.

These functions are part of the checkpoint format. Changing any result changes what a resumed job sees,
so golden tests freeze them.
"""

import numpy as np

from feedline_server.native.compiling import cached_jit, jit

# SplitMix64's increment and finaliser (Steele, Lea and Flood, 2014).
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)

# Streams other than the random nodes' own, which are numbered from 0.
OWN_SEED_STREAM = 1 << 40
SHUFFLE_STREAM = 2 << 40
SHARD_SHUFFLE_STREAM = 3 << 40
WEIGHT_STREAM = 4 << 40
STAND_IN_STREAM = 5 << 40

# A round moves each position with probability 1/2, so two neighbours stay together with about 2**-64.
_SHUFFLE_ROUNDS = 64

# These loops keep the GIL: for a batch they take less time than getting it back would.
_compiled = cached_jit()


@jit()
def hashed(key: np.uint64, counter: int | np.integer) -> np.uint64:
    z = key + (np.uint64(counter) + np.uint64(1)) * _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * _MULTIPLIERS[0]
    z = (z ^ (z >> np.uint64(27))) * _MULTIPLIERS[1]
    return z ^ (z >> np.uint64(31))


@_compiled
def derive(keys: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """A new, independent key for each pair of a key and a counter."""
    result = np.empty(len(keys), np.uint64)
    for i in range(len(keys)):
        result[i] = hashed(keys[i], counters[i])
    return result


def epoch_keys(seed: int, stream: int, epochs: np.ndarray) -> np.ndarray:
    return _epoch_keys(np.uint64(seed), stream, epochs)


@_compiled
def _epoch_keys(seed: np.uint64, stream: int, epochs: np.ndarray) -> np.ndarray:
    key, result = hashed(hashed(np.uint64(0), seed), stream), np.empty(len(epochs), np.uint64)
    for i in range(len(epochs)):
        result[i] = hashed(key, epochs[i])
    return result


def uniform(keys: np.ndarray, counts: np.ndarray | int) -> np.ndarray:
    """`counts` numbers in [0, 1) for each key, one key's after another's."""
    repeats = np.full(len(keys), counts, np.int64)
    result = np.empty(repeats.sum())
    _fill_uniform(keys, repeats, result)
    return result


@_compiled
def _fill_uniform(keys: np.ndarray, counts: np.ndarray, result: np.ndarray) -> None:
    start = 0
    for i in range(len(keys)):
        for counter in range(counts[i]):
            result[start + counter] = (hashed(keys[i], counter) >> np.uint64(11)) * 2.0**-53
        start += counts[i]


def permute(keys: np.ndarray, positions: np.ndarray, sizes: np.ndarray | int) -> np.ndarray:
    """Where each position falls in the permutation of range(size) that its key selects."""
    result = positions.astype(np.int64)
    _swap_or_not(keys, result, np.full(len(keys), sizes, np.int64))
    return result


@_compiled
def _swap_or_not(keys: np.ndarray, places: np.ndarray, sizes: np.ndarray) -> None:
    # The shuffle of Hoang, Morris and Rogaway (2012). It needs no table and works for any size.
    start = 0
    while start < len(keys):
        # Rows of one permutation share each round's key and its division, and do not wait for each other.
        stop, size = start + 1, sizes[start]
        while stop < len(keys) and keys[stop] == keys[start] and sizes[stop] == size:
            stop += 1
        run = places[start:stop]
        for turn in range(_SHUFFLE_ROUNDS):
            key = hashed(keys[start], turn)
            pivot = np.int64(key % np.uint64(size))
            for i in range(len(run)):
                x = run[i]
                partner = pivot - x + (size if pivot < x else 0)
                run[i] = partner if hashed(key, max(x, partner)) >> np.uint64(63) else x
        start = stop
