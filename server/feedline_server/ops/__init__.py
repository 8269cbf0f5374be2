"""The operators. Modules here are discovered, so a new one needs no entry in any list."""

import functools
import importlib
import pkgutil

from feedline_server.graph.declaration import REGISTRY, Operator


@functools.cache
def operators() -> dict[str, type[Operator]]:
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    return dict(sorted(REGISTRY.items()))
