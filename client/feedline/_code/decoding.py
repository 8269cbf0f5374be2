"""Reads what `encoding` wrote. Unlike unpickling, it calls no function that the message names.

An object is made only of a class that is the program's own or that just holds data, and without its constructor.
"""

import collections
import dataclasses
import enum
import importlib
import json
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from feedline._code.bundle import imported_class
from feedline._code.encoding import ALIGNMENT, TEXT_TYPES
from feedline.errors import DataError

# Given a module and a name in it: the class, if it is the program's own.
OwnClass = Callable[[str, str], type | None]

_FROM_TEXT = {kind.__name__: parse for kind, parse in TEXT_TYPES.items()}
_CONTAINERS = (tuple, list, dict, collections.UserDict, collections.UserList, SimpleNamespace, enum.Enum)
_BASES = (collections.OrderedDict, dict, list, SimpleNamespace, object)


def decode(memory: np.ndarray, own_class: OwnClass | None = None, copy_up_to: int = 0) -> Any:
    """Arrays of more than `copy_up_to` bytes are views of `memory`. Without `own_class`, only plain values are read."""
    length = int.from_bytes(memory[:8].tobytes(), "little")
    start = 8 + length + -(8 + length) % ALIGNMENT
    return _Decoder(memory[start:], own_class, copy_up_to).value(json.loads(memory[8 : 8 + length].tobytes()))


class _Decoder:
    def __init__(self, data: np.ndarray, own_class: OwnClass | None, copy_up_to: int) -> None:
        self._data, self._own_class, self._copy_up_to = data, own_class, copy_up_to

    def value(self, node: Any) -> Any:
        if type(node) is list:
            return [self.value(item) for item in node]
        if type(node) is not dict:
            return node
        ((kind, parts),) = node.items()
        match kind:
            case "array":
                dtype, shape, start, size = parts
                return np.ndarray(shape, _plain_dtype(dtype), self._bytes(start, size))
            case "dict":
                return dict(self.value(parts))
            case "tuple":
                return tuple(self.value(parts))
            case "set":
                return set(self.value(parts))
            case "frozenset":
                return frozenset(self.value(parts))
            case "bytes":
                return self._bytes(*parts).tobytes()
            case "bytearray":
                return bytearray(self._bytes(*parts))
            case "text":
                return _FROM_TEXT[parts[0]](parts[1])
            case "scalar":
                return self.value(parts)[()]
            case "objects":
                return np.fromiter(self.value(parts[1]), object, len(parts[1])).reshape(parts[0])
        if self._own_class is None:
            raise DataError(f"a message holds a value of the kind {kind!r}, and may hold only plain ones.")
        return self._rich_value(kind, parts)

    def _rich_value(self, kind: str, parts: Any) -> Any:
        match kind:
            case "tensor":
                return self._tensor(*parts)
            case "size":
                return importlib.import_module("torch").Size(parts)
            case "subclass":
                return self._with_state(self.value(parts[1]).as_subclass(self._class(*parts[0])), parts[2])
            case "image":
                mode, size, palette, place = parts
                image = importlib.import_module("PIL.Image").frombytes(mode, size, self._bytes(*place).tobytes())
                if palette:
                    image.putpalette(palette)
                return image
            case "enum":
                return self._class(*parts[0]).__members__[parts[1]]
        return self._object(self._class(*parts[0]), self.value(parts[1]), parts[2])

    def _bytes(self, start: int, size: int) -> np.ndarray:
        part = self._data[start : start + size]
        return part.copy() if size <= self._copy_up_to else part

    def _tensor(self, name: str, shape: list[int], start: int, size: int) -> Any:
        torch = importlib.import_module("torch")
        dtype = vars(torch)[name]
        if not size:
            return torch.empty(shape, dtype=dtype)
        return torch.from_numpy(self._bytes(start, size)).view(dtype).reshape(shape)

    def _object(self, cls: Any, items: Any, state: list[Any]) -> Any:
        if issubclass(cls, tuple):
            return self._with_state(tuple.__new__(cls, items), state)
        base: Any = next(one for one in _BASES if issubclass(cls, one))
        made = self._with_state(base.__new__(cls), state)
        if isinstance(made, dict):
            for key, item in items.items():
                base.__setitem__(made, key, item)
        elif isinstance(made, list):
            list.extend(made, items)
        return made

    def _with_state(self, made: Any, state: list[Any]) -> Any:
        for name, item in self.value(state):
            if hasattr(made, "__dict__") and not hasattr(getattr(type(made), name, None), "__objclass__"):
                vars(made)[name] = item
            else:  # a slot
                object.__setattr__(made, name, item)
        return made

    def _class(self, module: str, name: str) -> Any:
        assert self._own_class
        cls = self._own_class(module, name)
        if cls is None and (found := imported_class(module, name)) and _only_holds_data(found):
            cls = found
        if cls is None:
            raise DataError(
                f"the batch holds a {module}.{name}, which cannot be rebuilt here without running a library's code. "
                "Have collate_fn return tensors, arrays, lists, dictionaries, dataclasses or classes that your program "
                "defines at its top level, and make that object in the loop."
            )
        return cls


def _plain_dtype(descr: Any) -> np.dtype:
    dtype = np.lib.format.descr_to_dtype(descr)
    if dtype.hasobject:
        raise DataError("a message holds addresses of objects.")
    return dtype


def _only_holds_data(cls: type) -> bool:
    torch = sys.modules.get("torch")
    holds_data = dataclasses.is_dataclass(cls) or issubclass(cls, (*_CONTAINERS, torch.Tensor if torch else tuple))
    return holds_data and not hasattr(cls, "__del__")
