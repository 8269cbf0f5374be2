"""Loads what `pickling.py` wrote: in a pool, or to copy an object within its own process."""

import importlib
import pickle
import sys
import tempfile
from typing import IO, Any

from feedline._code.pickling import Pickler, global_generators


def copy_of(obj: Any) -> tuple[Any, list[Any]]:
    """The object as a pool would get it, and the random generators that the copy holds."""
    generators: list[Any] = []
    with tempfile.TemporaryFile() as file:
        Pickler(file).dump(obj)
        file.seek(0)
        return Unpickler(file, generators).load(), generators


class Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], generators: list[Any]) -> None:
        super().__init__(file)
        self._generators = generators
        self._made: dict[int, tuple[object, Any]] = {}

    def persistent_load(self, described: Any) -> Any:
        if type(described) is str:
            return described
        if id(described) not in self._made:
            self._made[id(described)] = described, self._make(*described)
        return self._made[id(described)][1]

    def _make(self, what: str, kind: Any, *parts: Any) -> Any:
        if what == "set":
            return kind(*parts)
        if what == "global generator":
            importlib.import_module(kind)
            return global_generators()[kind]
        if what == "generator":
            self._generators.append(kind(*(bits() for bits in parts)))
            return self._generators[-1]
        dtype, shape, strides, data, attributes = parts
        flat = sys.modules["torch"].from_numpy(data).view(dtype)
        tensor = flat.as_strided(shape, strides).as_subclass(kind)
        vars(tensor).update(attributes)
        return tensor
