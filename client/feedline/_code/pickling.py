"""cloudpickle, made to give the same bytes for the same program in every process, since they identify a version.

The persistent ids below are part of the stored format. `unpickling.py` reads them.
"""

import dis
import functools
import mmap
import operator
import random
import re
import sys
import threading
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import IO, Any

import cloudpickle
import numpy as np

from feedline._code.files import SCRIPT_NAMES

_PROTOCOL = 5
_PLAIN = {type(None), bool, int, float, bytes, tuple, list, dict}
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_CACHED_FUNCTION = type(functools.cache(len))
# cloudpickle gives each class that it copies a random id, to know it in a later pickle.
_CLASS_ID = re.compile("[0-9a-f]{32}")


def global_generators() -> dict[str, Any]:
    """What the functions of `random`, `numpy.random` and `torch` draw from."""
    torch = sys.modules.get("torch")
    found = {"random": random.random.__self__, "numpy": np.random.rand.__self__}  # type: ignore[attr-defined]
    return found | ({"torch": torch.default_generator} if torch else {})


class Pickler(cloudpickle.Pickler):
    """Attributes:
    modules: The modules that loading the pickle, or calling what it holds, may import.
    classes: Those that were copied and not named, by their module and name.
    """

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, _PROTOCOL)
        if getattr(script := sys.modules.get("__main__"), "__name__", None) in SCRIPT_NAMES[1:]:
            cloudpickle.register_pickle_by_value(script)
        self.modules: set[str] = set()
        self.classes: dict[tuple[str, str], type] = {}
        self._strings: dict[str, str] = {}
        self._ids: dict[int, tuple[object, list[Any] | None]] = {}  # with the object, so that its id stays its own
        torch = sys.modules.get("torch")
        self._tensor: Any = torch.Tensor if torch else ()
        self._generators = {random.Random, np.random.RandomState, np.random.Generator, torch and torch.Generator}

    @property
    def generators(self) -> list[Any]:
        """The random generators that it has met, but for the global ones."""
        return [obj for obj, described in self._ids.values() if described and described[0] == "generator"]

    def persistent_id(self, obj: Any) -> Any:
        kind = type(obj)
        if kind in _PLAIN:
            return None
        if kind is str:  # or the bytes would depend on which equal strings are one object
            return self._strings.setdefault(obj, obj)
        if kind is set or kind is frozenset:
            describe: Callable[[Any], list[Any] | None] = _described_set
        elif kind in self._generators:
            describe = _described_generator
        elif issubclass(kind, self._tensor):
            describe = _described_tensor
        else:
            return None
        if id(obj) not in self._ids:
            self._ids[id(obj)] = obj, describe(obj)
        return self._ids[id(obj)][1]

    def reducer_override(self, obj: Any) -> Any:
        self._note_imports(obj)
        if type(obj) in _LOCKS:
            return _LOCKS[type(obj)], ()
        if type(obj) is _CACHED_FUNCTION and (obj.__module__ in SCRIPT_NAMES or "<locals>" in obj.__qualname__):
            return operator.call, (_Call(functools.lru_cache, *obj.cache_parameters().values()), obj.__wrapped__)
        if state_of := getattr(type(obj), "_state_for_code", None):  # it refuses any other pickling
            return object.__new__, (type(obj),), state_of(obj)
        if isinstance(obj, CodeType) and obj.co_filename:  # cloudpickle would drop the name, which errors give
            return operator.methodcaller("replace", co_filename=obj.co_filename), (obj.replace(co_filename=""),)
        if isinstance(obj, np.ndarray) and (mapped := _reopened(obj)):
            return mapped
        reduced = super().reducer_override(obj)
        if not isinstance(obj, type) or reduced is NotImplemented or len(reduced) < 3:
            return reduced
        self.classes[obj.__module__, obj.__name__] = obj
        make, arguments, state, *rest = reduced
        state[0].pop("__slotnames__", None)  # pickling an instance adds it
        arguments = tuple(None if isinstance(one, str) and _CLASS_ID.fullmatch(one) else one for one in arguments)
        return make, arguments, state, *rest

    def _note_imports(self, obj: Any) -> None:
        if isinstance(obj, ModuleType):
            self.modules.add(obj.__name__)
        elif isinstance(obj, CodeType):
            origin = ""
            for instruction in dis.get_instructions(obj):
                if instruction.opname == "IMPORT_NAME":
                    self.modules.add(origin := instruction.argval)
                elif instruction.opname == "IMPORT_FROM":
                    self.modules.add(f"{origin}.{instruction.argval}")
        elif callable(obj) and isinstance(module := getattr(obj, "__module__", None), str):
            self.modules.add(module)


class _Call:
    """Loads as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced


def _described_set(items: set[Any] | frozenset[Any]) -> list[Any] | None:
    """Each process holds strings in another order."""
    return ["set", type(items), sorted(items)] if all(type(item) is str for item in items) else None


def _described_generator(generator: Any) -> list[Any]:
    """Without its state, since the pool seeds it for each sample."""
    for name, shared in global_generators().items():
        if generator is shared:
            return ["global generator", name]
    bits = [type(generator.bit_generator)] if isinstance(generator, np.random.Generator) else []
    return ["generator", type(generator), *bits]


def _described_tensor(tensor: Any) -> list[Any] | None:
    """PyTorch's own form holds a memory address, and the whole storage once for every view of it."""
    torch, kind = sys.modules["torch"], type(tensor)
    if not tensor.is_cpu:
        raise TypeError(f"it holds a tensor on {tensor.device}, and not on the CPU")
    is_known = kind is torch.Tensor or kind.__module__.startswith("torchvision.")
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    if not (is_known and is_dense and tensor.numel()) or tensor.requires_grad:
        return None
    plain = tensor.as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    span = 1 + sum((extent - 1) * step for extent, step in zip(plain.shape, plain.stride(), strict=True))
    if span > plain.numel():  # otherwise its elements may overlap, as sliding windows do
        plain, span = plain.contiguous(), plain.numel()
    data = plain.as_strided([span], [1]).view(torch.uint8).numpy()
    return ["tensor", kind, plain.dtype, list(plain.shape), list(plain.stride()), data, vars(tensor)]


def _reopened(array: np.ndarray) -> Any:
    """A view of a mapped file is mapped again, and not copied."""
    root: Any = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.filename) or root.mode == "c":
        return None
    whole = _Call(np.memmap, str(root.filename), np.uint8, "c", root.offset, (root.nbytes,))
    return np.ndarray, (array.shape, array.dtype, whole, array.ctypes.data - root.ctypes.data, array.strides)
