"""Mixed epochs. Like `rng`, this is part of the checkpoint format, and golden tests freeze it.

Three steps lead from a position to a sample, and none needs a table or an earlier epoch:

1. How many turns each source has in the epoch, and how many it has had before: `_turns_in`.
2. Whose turn the position is, with each source's turns at even distances: `_deal`.
3. A source's turns, counted over all epochs, go through its samples in passes, each in an order of its own.
"""

import functools
import itertools
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from feedline_server.data.order import rng
from feedline_server.native.compiling import cached_jit

# The product of two positions must fit an int64.
LONGEST_EPOCH = 2**31
# Beside those of `rng`.
_DEAL_STREAM, _PASS_STREAM = 16 << 40, 17 << 40
# There are fewer epochs than 2 to this power.
_EPOCH_BITS = 63


class MixedOrder:
    """Its indices count through all sources' samples, laid end to end."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], length: int) -> None:
        self._sizes = np.array(sizes, np.int64)
        self._starts = np.cumsum(self._sizes) - self._sizes
        # As they are written, so that 0.7 of 10 is exactly 7.
        sums = [Fraction(), *itertools.accumulate(Fraction(str(weight)) for weight in weights)]
        ends = [part * (length << _EPOCH_BITS) // sums[-1] for part in sums]
        totals = [end - start for start, end in itertools.pairwise(ends)]
        self._epoch = functools.lru_cache(8)(functools.partial(_epoch_of, list(sizes), totals))

    def indices(self, seed: int, epochs: np.ndarray, positions: np.ndarray) -> np.ndarray:
        result = np.empty(len(positions), np.int64)
        changes = np.flatnonzero(epochs[1:] != epochs[:-1]) + 1
        for start, stop in itertools.pairwise([0, *changes.tolist(), len(positions)]):
            result[start:stop] = self._in_epoch(seed, int(epochs[start]), positions[start:stop])
        return result

    def _in_epoch(self, seed: int, epoch: int, positions: np.ndarray) -> np.ndarray:
        bounds, first_passes, first_places = self._epoch(epoch)
        sources, turns = np.empty(len(positions), np.int16), positions.astype(np.int64)
        _deal(rng.epoch_keys(seed, _DEAL_STREAM, np.array([epoch]))[0], bounds, turns, sources)
        # Neighbours that share a permutation share most of its work.
        rows = np.argsort(sources, kind="stable")
        sources = sources[rows].astype(np.int64)
        sizes = self._sizes[sources]
        passes, places = np.divmod(first_places[sources] + turns[rows], sizes)
        keys = rng.derive(rng.epoch_keys(seed, _PASS_STREAM, sources), first_passes[sources] + passes)
        turns[rows] = self._starts[sources] + rng.permute(keys, places, sizes)
        return turns


def _epoch_of(sizes: list[int], totals: list[int], epoch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The running sums of the sources' turns, from 0; and the pass that each is in, and how far, as it begins."""
    before, turns = _turns_in(epoch, totals)
    passes = [earlier // size % 2**62 for earlier, size in zip(before, sizes, strict=True)]
    places = [earlier % size for earlier, size in zip(before, sizes, strict=True)]
    return np.cumsum([0, *turns]), np.array(passes), np.array(places)


def _turns_in(epoch: int, totals: list[int]) -> tuple[list[int], list[int]]:
    """Each source's turns before `epoch` and in it, from its turns in all epochs that there can be.

    The span of epochs is halved until one is left. A half gets half of each source's turns, rounded one way or the
    other, so an epoch gets its share rounded one way or the other. Those who are furthest behind are rounded up first.
    """
    first, before, turns = 0, [0] * len(totals), totals
    for bit in reversed(range(_EPOCH_BITS)):
        middle, early = first + (1 << bit), [count // 2 for count in turns]
        odd = [source for source, count in enumerate(turns) if count % 2]
        leads = sorted((((before[one] + early[one]) << _EPOCH_BITS) - totals[one] * middle, one) for one in odd)
        for _, source in leads[: len(odd) // 2]:
            early[source] += 1
        if epoch < middle:
            turns = early
        else:
            first, before = middle, [sum(pair) for pair in zip(before, early, strict=True)]
            turns = [count - part for count, part in zip(turns, early, strict=True)]
    return before, turns


@cached_jit()
def _deal(key: np.uint64, bounds: np.ndarray, places: np.ndarray, sources: np.ndarray) -> None:
    """Turn each position into its source, and its place among that source's turns in the epoch.

    The positions are dealt to two halves of the sources as a line is drawn in pixels, and so on within each half.
    """
    for i in range(len(places)):
        low, high, place = 0, len(bounds) - 1, places[i]
        while high - low > 1:
            middle = (low + high) // 2
            whole, part = bounds[high] - bounds[low], bounds[middle] - bounds[low]
            reach = place * part + np.int64(rng.hashed(key, middle) % np.uint64(whole))
            if reach % whole + part >= whole:
                high, place = middle, reach // whole
            else:
                low, place = middle, place - reach // whole
        sources[i], places[i] = low, place
