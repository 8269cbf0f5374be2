"""What the DataLoader's tests compare batches by."""

import dataclasses

import numpy as np
import torch


def spelled(value):
    """Its structure, types and values, in a form that `==` compares."""
    if isinstance(value, torch.Tensor | np.ndarray):
        parts = value.dtype, value.shape, value.tolist()
    elif dataclasses.is_dataclass(value):
        parts = spelled(vars(value))
    elif isinstance(value, dict):
        parts = [(key, spelled(item)) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        parts = list(map(spelled, value))
    else:
        parts = value
    return type(value), parts


def rows(batches):
    """Of `Draws`: each sample's index and its random numbers."""
    return [(int(index), *numbers.tolist()) for batch in batches for index, _, numbers in zip(*batch, strict=True)]
