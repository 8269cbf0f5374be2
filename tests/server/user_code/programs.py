"""What the tests send to pools. It imports little, since each pool imports it again."""

import ctypes
import os
import random
import time
from pathlib import Path

import numpy as np

MODULE_GENERATOR = np.random.default_rng(0)


class Draws:
    def __init__(self, count=12):
        self.count, self.held = count, [np.random.default_rng(), np.random.RandomState(), random.Random()]

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        generators = [random, np.random, np.random.default_rng(), MODULE_GENERATOR, *self.held]
        return {"index": index, "draws": np.array([generator.random() for generator in generators])}


class Faulty:
    """Each sample is its index and the id of its process, but for those that `faults` names."""

    def __init__(self, faults=(), count=20, gate=None):
        self.faults, self.count, self.gate, self.kept = dict(faults), count, gate, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        match self.faults.get(index):
            case "crash":
                ctypes.string_at(0)
            case "exit":
                os._exit(3)
            case "hang":
                time.sleep(3600)
            case "raise":
                raise ValueError("no good")
            case "wait":
                Path(f"{self.gate}.{os.getpid()}").touch()
                while not os.path.exists(self.gate):
                    time.sleep(0.01)
            case "grow":
                self.kept.append(np.ones(20 << 20, np.uint8))
                time.sleep(0.1)
        return index, os.getpid(), random.random()


class LargeOnceLoaded(Draws):
    def __setstate__(self, state):
        vars(self).update(state, table=np.ones(320 << 20, np.uint8))

    def __getitem__(self, index):
        return index


def until(end):
    def source(info):
        if info.idx_in_epoch >= end:
            raise StopIteration
        return np.array([info.idx_in_epoch, info.idx_in_batch, info.iteration, info.epoch_idx]), np.random.random(1)

    return source


class Labels:
    """Sample i is line i of a file. With `keeps`, each process reads that only once."""

    def __init__(self, path, keeps):
        self.path, self.keeps, self.lines = str(path), keeps, None

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if not (self.keeps and self.lines):
            self.lines = np.fromfile(self.path, np.int64, sep="\n").tolist()
        return self.lines[index]

    def __call__(self, *_):
        return self[1]


def write_labels(path, second):
    """Registering does not look at the second sample."""
    path.write_text("\n".join(map(str, [0, second, *range(2, 40)])))
    return path
