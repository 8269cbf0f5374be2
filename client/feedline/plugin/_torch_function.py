"""`plugin.pytorch.fn.torch_python_function`: a Python function on PyTorch's tensors."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from feedline import fn
from feedline._porting.classes import Operator


def torch_python_function(*inputs: Any, function: Callable[..., Any], **options: Any) -> Any:
    """`fn.python_function`, but the function gets and returns tensors. Those that it gets are on the CPU."""
    return fn.python_function(*inputs, function=_on_arrays(function), **options)


class TorchPythonFunction(Operator):
    """The class for `torch_python_function`."""

    _op, _title = "python_function", "TorchPythonFunction"

    def __init__(self, function: Callable[..., Any], *by_position: Any, **arguments: Any) -> None:
        super().__init__(_on_arrays(function), *by_position, **arguments)


def _on_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(_call, function)


def _call(function: Callable[..., Any], /, *arrays: Any, **keywords: Any) -> Any:
    return _converted(function(*_converted(arrays), **keywords))


def _converted(value: Any) -> Any:
    """Tensors for arrays and arrays for tensors, also within batches and tuples of outputs."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_converted, value))
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    return value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value
