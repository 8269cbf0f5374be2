"""Calls a function that takes and returns DLPack capsules."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline_server.user_code.calls import FunctionCall

_HOST = (1, 0)  # DLPack's kDLCPU, and a device number


@dataclass
class DlpackCall(FunctionCall):
    def _call_with(self, values: list[Any], rng: Callable[[], Any]) -> Any:
        return _as_arrays(super()._call_with(list(map(_as_capsules, values)), rng))


@dataclass
class _Exporter:
    """NumPy takes a capsule only from an object that exports it."""

    capsule: Any

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _HOST


def _as_capsules(value: Any) -> Any:
    return [sample.__dlpack__() for sample in value] if isinstance(value, list) else value.__dlpack__()


def _as_arrays(value: Any) -> Any:
    """Within batches and tuples of outputs too. What is no capsule is left to the checks of any function's result."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_as_arrays, value))
    if type(value).__name__ != "PyCapsule":
        return value
    try:
        return np.from_dlpack(_Exporter(value))
    except (BufferError, RuntimeError, ValueError) as error:
        raise ValueError(
            f"a capsule that it returned cannot be read: {error} It must be unused and in host memory. For a tensor "
            "on a GPU, return the tensor itself."
        ) from None
