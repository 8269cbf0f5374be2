"""Data sets for the tests. A pool imports this module, so it imports little."""

import collections
import dataclasses
import random

import numpy as np
import torch

Box = collections.namedtuple("Box", "corner name")


class Draws(torch.utils.data.Dataset):
    """Each sample is its index, its `scale`, and a number from each global generator."""

    def __init__(self, length=23, scale=1):
        self.length, self.scale = length, scale

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index, self.scale, torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])


class Mixed(torch.utils.data.Dataset):
    def __len__(self):
        return 14

    def __getitem__(self, index):
        facts = {"name": f"é{index}", "weight": index / 3, "odd": bool(index % 2), "raw": bytes([index])}
        nested = [np.full(3, index, np.uint8), np.float32(index), (index, Box(torch.tensor([index, 1]), "box"))]
        return torch.full((3, 48, 48), index / 7), index, facts, nested


class Words(torch.utils.data.Dataset):
    """Sample 7 is bad. The others need what `set_token` gives each process."""

    token = 1

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 7:
            raise KeyError("no such word")
        return [index] + [self.token] * (index % 4)


def set_token(_):
    torch.utils.data.get_worker_info().dataset.token = 99


@dataclasses.dataclass
class Padded:
    tokens: torch.Tensor
    lengths: tuple


def pad(samples):
    tokens = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, samples)), batch_first=True)
    return Padded(tokens, tuple(map(len, samples)))
