"""The variables of a program's own modules, which it may have changed since it imported them, as a `config` is."""

import contextlib
import enum
import io
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from feedline._code.files import SCRIPT_NAMES
from feedline._code.pickling import Pickler


def pickled(value: Any) -> tuple[bytes, Pickler]:
    pickler = Pickler(file := io.BytesIO())
    pickler.dump(value)
    return file.getvalue(), pickler


def state_of(module: ModuleType) -> Iterator[tuple[str, bytes, Pickler]]:
    """Each variable, or "Class.attribute", that can be pickled. The rest stay what an import makes them."""
    for name, value in _variables(module):
        with contextlib.suppress(Exception):
            yield name, *pickled(value)


def _variables(module: ModuleType) -> Iterator[tuple[str, Any]]:
    for name, value in sorted(vars(module).items()):
        if name.startswith("__") or not name.isidentifier() or isinstance(value, ModuleType):
            continue
        if isinstance(value, type) and value.__module__ == module.__name__ and not issubclass(value, enum.Enum):
            attributes = sorted(item for item in vars(value).items() if not item[0].startswith("_"))
            yield from ((f"{name}.{key}", item) for key, item in attributes if not hasattr(type(item), "__get__"))
        if not _is_definition(name, value):
            yield name, value


def _is_definition(name: str, value: Any) -> bool:
    """A function or a class under its own name, which an import makes or finds again."""
    with contextlib.suppress(Exception):
        return callable(value) and value.__name__ == name and value.__module__ not in SCRIPT_NAMES
    return False
