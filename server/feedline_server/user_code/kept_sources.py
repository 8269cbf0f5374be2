"""Keeps the source of a version's modules, so that an import within a function gets it whatever is on disk by then."""

import contextlib
import hashlib
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType, ModuleType
from typing import Any

from feedline._code.files import locate, module_in


class KeptSources:
    """A finder for `sys.meta_path`."""

    def __init__(self) -> None:
        self._sources: dict[str, tuple[str, bytes]] = {}  # a module's path and text

    def keep(self, files: Mapping[str, str]) -> None:
        """Those of the Python files that have these digests."""
        for name, digest in files.items():
            if name.endswith(".py") and (path := locate(name)):
                source = path.read_bytes()
                if hashlib.sha256(source).hexdigest() == digest:
                    self._sources[module_in(name)] = str(path), source
        if self._sources and self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._sources:
            return None
        origin, source = self._sources[name]
        return spec_from_file_location(name, origin, loader=SourceLoader(name, origin, source))


class SourceLoader(SourceFileLoader):
    """Runs a module from this text, within the context that `around` gives. The file need not exist."""

    def __init__(self, name: str, path: str, source: bytes, around: Callable[[], Any] = contextlib.nullcontext) -> None:
        super().__init__(name, path)
        self._source, self._around = source, around

    def exec_module(self, module: ModuleType) -> None:
        with self._around():
            super().exec_module(module)

    def get_data(self, path: str) -> bytes:
        return self._source if path == self.path else super().get_data(path)

    def get_code(self, fullname: str) -> CodeType:
        """Never from __pycache__, which misses an edit that keeps the file's size and time."""
        return self.source_to_code(self._source, self.path)
