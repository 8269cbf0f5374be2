"""Grouped epochs. This is part of the checkpoint format, and golden tests freeze it.

Each shard of a shuffled order is cut into windows of about a hundred groups. A window is sorted by its samples' keys
and cut into groups, which are then shuffled. So every window has short and long groups, and nothing is done for the
whole data set at once.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from feedline_server.data.order import rng

# Beside those of `rng`.
_GROUP_STREAM = 32 << 40
_BLUR, _RUNS, _ROWS, _SHORT_RUN = range(4)

# With K groups in a window, uniform lengths have the padding 1 / (K + 1). Large groups get fewer, to bound the work.
_MOST_GROUPS, _LEAST_GROUPS, _WINDOW_POSITIONS = 128, 16, 1 << 20
# A group may be as wide as 1 in so many groups of its window, which is still under a tenth of padding.
_GROUPS_A_WIDTH = 14
# Copies of a sample are dealt among at most so many groups.
_MOST_HANDS = 4
# Loaders at different places each need a window, and two where they pass from one to the next.
_MOST_KEPT = 32
_NEAR_POSITIONS = 16

# The entries at some positions, by the seed and the epoch. It is shuffled, and a sample may come several times.
BaseOrder = Callable[[int, int, np.ndarray], np.ndarray]


class _Window(NamedTuple):
    begin: int
    end: int
    is_whole_shard: bool


class GroupedOrder:
    """Rearranges the `length` positions of an epoch. `keys` has a finite number for each entry.

    It is given its base order with each call, since holding a reader's method would keep the listing in a cycle.
    """

    def __init__(self, keys: np.ndarray, length: int, shards: int, group_size: int) -> None:
        self._keys = keys
        self._length, self._shards, self._size = length, shards, min(group_size, length)
        self._groups = min(max(_WINDOW_POSITIONS // self._size, _LEAST_GROUPS), _MOST_GROUPS)
        self._room = min(max(max(length, _WINDOW_POSITIONS) // (self._groups * self._size), 2), _MOST_KEPT)
        self._kept = OrderedDict[tuple[int, int, int], np.ndarray]()
        self._lock = threading.Lock()

    def entries(self, base: BaseOrder, seed: int, epochs: np.ndarray, positions: np.ndarray) -> np.ndarray:
        found, waiting = np.empty(len(positions), np.int64), np.arange(len(positions))
        while len(waiting):
            epoch, places = int(epochs[waiting[0]]), positions[waiting]
            window = self._window_at(int(places[0]))
            inside = (epochs[waiting] == epoch) & (places >= window.begin) & (places < window.end)
            found[waiting[inside]] = self._of_window(base, seed, epoch, window)[places[inside] - window.begin]
            waiting = waiting[~inside]
        return found

    def near(self, base: BaseOrder, seed: int, epoch: int, position: int, among: range) -> np.ndarray:
        """Some positions of other groups, with entries `among` these that suit this one. Its rows get other firsts."""
        window = self._window_at(position)
        entries = self._of_window(base, seed, epoch, window)
        keys = self._keys[entries].astype(np.float64)
        group, row = divmod(position - window.begin, self._size)
        is_own = np.arange(len(keys)) // self._size == group
        others = np.flatnonzero(~is_own & (entries >= among.start) & (entries < among.stop))
        nearest = others[np.argsort(np.abs(keys[others] - np.median(keys[is_own])), kind="stable")]
        return window.begin + np.roll(nearest[: self._size], -row)[:_NEAR_POSITIONS]

    def _window_at(self, position: int) -> _Window:
        """A shard's groups are spread evenly over its windows, so that none is left with few."""
        shard = ((position + 1) * self._shards - 1) // self._length
        begin, end = self._length * shard // self._shards, self._length * (shard + 1) // self._shards
        groups = -(-(end - begin) // self._size)
        windows = max(groups // self._groups, 1)
        number = (((position - begin) // self._size + 1) * windows - 1) // groups
        first, last = (begin + groups * each // windows * self._size for each in (number, number + 1))
        return _Window(first, min(last, end), windows == 1)

    def _of_window(self, base: BaseOrder, seed: int, epoch: int, window: _Window) -> np.ndarray:
        name = seed, epoch, window.begin
        with self._lock:  # several batches of a new window come at once, and it is sorted for the first
            if name not in self._kept:
                entries = base(seed, epoch, np.arange(window.begin, window.end))
                # Drawn from the base order, and so decided by whichever seeds decide that.
                key = np.bitwise_xor.reduce(rng.derive(entries.astype(np.uint64), np.arange(len(entries))))
                key = rng.epoch_keys(int(key), _GROUP_STREAM, np.array([epoch]))
                entries = _grouped(entries, self._keys[entries], self._size, key, window.is_whole_shard)
                self._kept[name] = entries.astype(np.min_scalar_type(len(self._keys)))
                if len(self._kept) > self._room:
                    self._kept.popitem(last=False)
            self._kept.move_to_end(name)
            return self._kept[name]


def _grouped(entries: np.ndarray, keys: np.ndarray, size: int, key: np.ndarray, is_whole_shard: bool) -> np.ndarray:
    """One window's entries in their new order. `key` has the one random key that decides it."""
    groups, short = divmod(len(entries), size)
    if not groups:
        return entries
    draws = rng.derive(np.repeat(key, 4), np.arange(4))
    # Of the entry and not of the position, so that the copies of a sample stay side by side until they are dealt.
    noise = (rng.derive(np.repeat(draws[_BLUR], len(entries)), entries) >> np.uint64(11)) * 2.0**-53
    by_noise = np.argsort(noise, kind="stable")
    entries, keys, noise = entries[by_noise], keys[by_noise].astype(np.float64), noise[by_noise]
    hands = max(min(_most_in_a_row(entries), groups // _LEAST_GROUPS, _MOST_HANDS), 1)
    if is_whole_shard:  # it has the same samples in every epoch, and sorting alone would give the same groups too
        widths = max(min(groups / _GROUPS_A_WIDTH - hands, 1), 1 / 8, 3 / size)
        keys += noise * (widths * _usual_width(keys, size))
    entries = entries[np.argsort(keys, kind="stable")]

    # The short group comes from any place, which also moves the cuts between the others.
    cut = int(draws[_SHORT_RUN] % np.uint64(groups + 1)) * size
    runs = np.concatenate([entries[:cut], entries[cut + short :]]).reshape(groups, size)
    for first in range(0, groups if hands > 1 else 0, hands):
        dealt = runs[first : first + hands]
        dealt[:] = dealt.reshape(size, -1).T.copy()
    runs = runs[rng.permute(np.repeat(draws[_RUNS], groups), np.arange(groups), groups)]
    # Shuffled within each too, so that no rank always gets the shorter part of a group.
    rows = np.argsort(rng.uniform(draws[[_ROWS]], runs.size).reshape(runs.shape), axis=1, kind="stable")
    return np.concatenate([np.take_along_axis(runs, rows, axis=1).reshape(-1), entries[cut : cut + short]])


def _most_in_a_row(values: np.ndarray) -> int:
    return int(np.diff(np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1], [True]]))).max())


def _usual_width(keys: np.ndarray, size: int) -> float:
    """From a group's first key to its last. The median ignores the gaps between clusters, such as wide and tall."""
    runs = np.sort(keys)[: len(keys) // size * size].reshape(-1, size)
    return float(np.sort(runs[:, -1] - runs[:, 0])[(len(runs) - 1) // 2])
