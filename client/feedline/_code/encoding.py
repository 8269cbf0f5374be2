"""Writes nested Python values as JSON and the bytes of their arrays. `decoding` reads them without running any code.

A message is the length of its JSON as 8 bytes, the JSON, and then the arrays. Numbers, strings and lists are written as
themselves. Anything else is an object with one key, which is its kind.
"""

import collections
import datetime
import decimal
import enum
import json
import pathlib
import sys
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._core.schema import brief
from feedline.errors import DataError

ALIGNMENT = 64
# Each is made from its text.
TEXT_TYPES: dict[type, Any] = {
    complex: complex,
    datetime.date: datetime.date.fromisoformat,
    datetime.datetime: datetime.datetime.fromisoformat,
    datetime.time: datetime.time.fromisoformat,
    decimal.Decimal: decimal.Decimal,
    type(pathlib.Path()): pathlib.Path,
    uuid.UUID: uuid.UUID,
}
_AS_THEY_ARE = {type(None), bool, int, float, str}

Buffer = bytes | bytearray | np.ndarray


@dataclass(frozen=True)
class Joined:
    """Stands for one array of all these bytes, without copying them together."""

    buffers: Sequence[Buffer]


@dataclass(frozen=True)
class Stacked:
    """Likewise for `torch.stack` of tensors that have one type and shape."""

    tensors: Sequence[Any]


def encode(value: Any) -> list[Buffer]:
    """The message's parts. They are views of the value's arrays, which must not change until they are written."""
    encoder = _Encoder()
    try:
        text = json.dumps(encoder.node(value), separators=(",", ":")).encode()
    except RecursionError:
        raise DataError("it holds itself, or is nested too deeply.") from None
    return [len(text).to_bytes(8, "little") + text + bytes(-(8 + len(text)) % ALIGNMENT), *encoder.buffers]


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _class_of(value: Any) -> list[str]:
    return [type(value).__module__, type(value).__qualname__]


class _Encoder:
    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self._size = 0
        self._torch: Any = sys.modules.get("torch")
        self._pillow: Any = sys.modules.get("PIL.Image")

    def node(self, value: Any) -> Any:
        kind = type(value)
        if kind in _AS_THEY_ARE:
            return value
        if kind is list:
            return self._nodes(value)
        if kind in (tuple, set, frozenset):
            return {kind.__name__: self._nodes(value)}
        if kind is dict:
            return {"dict": self._pairs(value)}
        if kind in (bytes, bytearray):
            return {kind.__name__: self._place([value])}
        if kind in TEXT_TYPES:
            return {"text": [kind.__name__, str(value)]}
        if kind is Joined:
            start, size = self._place(value.buffers)
            return {"array": ["u1", [size], start, size]}
        if isinstance(value, np.generic):
            return {"scalar": self.node(np.asarray(value))}
        if kind in (np.ndarray, np.memmap):
            return self._array(value)
        if kind is Stacked:
            return self._tensor(value.tensors, len(value.tensors))
        if self._torch and kind is self._torch.Size:
            return {"size": list(value)}
        if self._torch and isinstance(value, self._torch.Tensor):
            plain = self._tensor([value])
            return plain if kind is self._torch.Tensor else {"subclass": [_class_of(value), plain, self._state(value)]}
        if self._pillow and isinstance(value, self._pillow.Image):
            return {"image": [value.mode, list(value.size), value.getpalette(), self._place([value.tobytes()])]}
        if isinstance(value, enum.Enum):
            return {"enum": [_class_of(value), value.name]}
        return self._object(value)

    def _nodes(self, values: Any) -> list[Any]:
        return [self.node(value) for value in values]

    def _pairs(self, mapping: Any) -> list[Any]:
        return [[self.node(key), self.node(value)] for key, value in mapping.items()]

    def _array(self, array: np.ndarray) -> Any:
        if array.dtype == object:
            return {"objects": [list(array.shape), self._nodes(array.flat)]}
        if array.dtype.hasobject:
            raise DataError(f"it holds an array of {array.dtype}. Use a list in its place.")
        descr = np.lib.format.dtype_to_descr(array.dtype)
        return {"array": [descr, list(array.shape), *self._place([_bytes_of(array)] if array.nbytes else [])]}

    def _tensor(self, tensors: Sequence[Any], *outer_extents: int) -> Any:
        torch, first = self._torch, tensors[0]
        if first.layout != torch.strided or first.is_quantized or first.is_nested:
            raise DataError("it holds a sparse, nested or quantized tensor. Give its parts as plain tensors.")
        plain = (tensor.as_subclass(torch.Tensor).detach().cpu() for tensor in tensors if tensor.numel())
        flat = (tensor.resolve_conj().contiguous().view(-1) for tensor in plain)
        # A tensor of one element counts as contiguous whatever its stride.
        buffers = [tensor.as_strided(tensor.shape, [1]).view(torch.uint8).numpy() for tensor in flat]
        return {
            "tensor": [str(first.dtype).removeprefix("torch."), [*outer_extents, *first.shape], *self._place(buffers)]
        }

    def _object(self, value: Any) -> Any:
        is_container = isinstance(value, tuple | list | dict)
        if not (is_container or type(value).__module__ != "builtins") or callable(value):
            raise DataError(f"it holds {brief(value)}, which is not data.")
        if isinstance(value, dict):
            items = {"dict": self._pairs(value)}
        else:
            items = self.node(list(value) if is_container else None)
        return {"object": [_class_of(value), items, self._state(value)]}

    def _state(self, value: Any) -> list[Any]:
        """Its attributes, whether in slots or not."""
        try:
            state: Any = (
                object.__getstate__(value) if not isinstance(value, tuple) else getattr(value, "__dict__", None)
            )
        except TypeError:
            raise DataError(f"it holds a {type(value).__name__}, which is not data.") from None
        named: dict[str, Any] = {}
        for part in state if isinstance(state, tuple) else [state]:
            named |= part or {}
        if not (named or hasattr(value, "__dict__") or hasattr(value, "__slots__") or isinstance(value, tuple | dict)):
            raise DataError(f"it holds a {type(value).__name__}, which is not data.")
        if isinstance(value, collections.UserDict):
            # A tokenizer's result keeps native objects beside its data.
            named |= {name: None for name, item in named.items() if name[0] == "_" and type(item) not in _AS_THEY_ARE}
        return self._pairs(named)

    def _place(self, buffers: Sequence[Buffer]) -> list[int]:
        """Add the buffers without gaps, and return their start and size."""
        start, size = self._size, sum(map(len, buffers))
        padding = -size % ALIGNMENT
        self.buffers += [*buffers, bytes(padding)]
        self._size += size + padding
        return [start, size]
