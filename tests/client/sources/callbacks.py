"""Sources of the kinds that programs have. It imports little, since each pool imports it again."""

import os
import random

import numpy as np

GENERATOR = np.random.default_rng(0)
calls = 0


class Shard:
    """Reads its part of a file, which it opens late, in an order that it keeps for the epoch."""

    def __init__(self, path, shuffling, shard=0):
        self.path, self.shuffling, self.shard = path, shuffling, shard
        self.file = self.epoch = None
        self.order, self.rng, self.buffer = np.arange(24), np.random.default_rng(333), np.zeros(1, np.uint8)

    def __call__(self, info):
        if info.iteration >= 3:
            raise StopIteration
        self.file = self.file or open(self.path, "rb", buffering=0)  # noqa: SIM115
        if info.epoch_idx != self.epoch:
            self.epoch = info.epoch_idx
            if self.shuffling == "afresh":
                self.order = np.random.default_rng(self.epoch).permutation(24)
            elif self.shuffling == "in place":
                np.random.default_rng(self.epoch).shuffle(self.order)
            else:
                self.order = self.rng.permutation(24)
        self.file.seek(self.order[12 * self.shard + info.idx_in_epoch])
        self.file.readinto(self.buffer)
        return self.buffer, np.array(info.epoch_idx)

    def __getstate__(self):
        return vars(self) | {"file": None}

    def __del__(self):
        if self.file:
            self.file.close()


def batches(info):
    if info.iteration >= 3:
        raise StopIteration
    places = np.arange(4 * info.iteration, min(4 * info.iteration + 4, 10))
    return places + 100 * info.epoch_idx, [np.full(2, place) for place in places]


def random_batches(info):
    if info.iteration >= 3:
        raise StopIteration
    return np.random.random(4)


def draws(_):
    return np.array([one.random() for one in (random, np.random, np.random.default_rng(), GENERATOR)])


def one_mask():
    yield np.random.random((4, 2))


def two_masks():
    yield from np.zeros((2, 4))


def counts_in_its_module(_):
    global calls
    calls += 1
    return np.array(calls)


class Counter:
    count = 0

    def __call__(self, _):
        self.count += 1
        return np.array(self.count)


class ShufflesAtItsEnd:
    def __init__(self, end):
        self.end, self.order = end, np.arange(40)

    def __call__(self, info):
        sample = self.order[info.idx_in_epoch % 40].copy()
        if info.idx_in_epoch == self.end:
            self.order = np.roll(self.order, 1)
        if info.idx_in_epoch >= 40:
            raise StopIteration
        return sample


class WarmsUp(Counter):
    """Changes after more calls than a registration makes."""

    def __call__(self, info):
        value = super().__call__(info) > 200
        return np.full(4, value) if isinstance(info, int) else value


class LoadsEachBatch:
    def __call__(self, info):
        if info.idx_in_batch == 0:
            self.batch = np.arange(4) + info.idx_in_epoch
        return self.batch[info.idx_in_batch]


class OpensAsItLoads(Counter):
    def __reduce__(self):
        return open, ("no such file",)


class CountsOnlyElsewhere(Counter):
    """As if only workers had its files."""

    def __init__(self, pid):
        self.pid = pid

    def __call__(self, info):
        if info.idx_in_epoch >= 8:
            raise StopIteration
        if os.getpid() == self.pid:
            raise FileNotFoundError
        return super().__call__(info)
