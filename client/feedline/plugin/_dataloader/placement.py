"""Pins a batch's tensors, or moves them to a device, and keeps its structure."""

import collections
import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from feedline._arrays.frameworks import framework_for


def placed(batch: Any, device: str | None, pins: bool) -> Any:
    """A class of the program's own takes part by having `to` or `pin_memory`."""
    if device not in (None, "cpu"):
        return _mapped(batch, framework_for("torch", device).move, "to", device)
    return _mapped(batch, torch.Tensor.pin_memory, "pin_memory") if pins else batch


def _mapped(value: Any, change: Callable[[Any], Any], method: str, *arguments: Any) -> Any:
    def inner(item: Any) -> Any:
        return _mapped(item, change, method, *arguments)

    if isinstance(value, torch.Tensor):
        return change(value)
    if callable(own := getattr(value, method, None)):
        return own(*arguments)
    if isinstance(value, tuple):
        return value if type(value) is torch.Size else tuple.__new__(type(value), map(inner, value))
    if isinstance(value, dict | collections.UserDict | list | collections.UserList):
        changed: Any = copy.copy(value)
        for key in list(value) if isinstance(value, dict | collections.UserDict) else range(len(value)):
            changed[key] = inner(value[key])
        return changed
    if dataclasses.is_dataclass(value):
        changed = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(changed, field.name, inner(getattr(value, field.name)))
        return changed
    return value
