"""Tells torchvision's own objects from subclasses and from patched ones, without importing anything of it."""

import sys
from types import FunctionType
from typing import Any

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# transformers gives this to every torch.nn.Module, and no transform calls it.
_ADDED = ("smart_apply",)


class NotNativeError(Exception):
    """Its message is one sentence: what keeps a data set on the Python path."""


def loaded(module: str, name: str) -> Any:
    """None if the program has not imported the module, and so has none of its objects."""
    return getattr(sys.modules.get(module), name, None)


def require_unpatched(thing: object) -> None:
    cls = type(thing)
    replaced = [name for name in vars(thing) if hasattr(cls, name)]
    for owner in cls.__mro__:
        if _is_torchs(owner.__module__):
            replaced += [name for name, member in vars(owner).items() if is_replacement(member, name)]
    if replaced:
        raise NotNativeError(f"'{replaced[0]}' of {cls.__name__} has been replaced.")
    if any(vars(thing).get(name) for name in _HOOKS):
        raise NotNativeError(f"{cls.__name__} has a hook.")


def is_replacement(member: object, name: str) -> bool:
    """Whether it is a function that torch did not write. Python adds special methods of its own to some classes."""
    function = getattr(member, "__func__", member)
    if not isinstance(function, FunctionType) or name in _ADDED:
        return False
    is_used = not name.startswith("__") or name in ("__call__", "__getitem__", "__getitems__", "__len__")
    return is_used and not _is_torchs(function.__globals__.get("__name__", ""))


def _is_torchs(module: str) -> bool:
    return module.partition(".")[0] in ("torch", "torchvision")
