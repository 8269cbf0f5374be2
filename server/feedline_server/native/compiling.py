"""Numba's decorators, with the compiler of lifetimes.py and a cache on disk that outlasts upgrades and can be shared.

Numba's own cache holds a function for current while its own file is, though the machine code includes what it calls in
other files. It also numbers entries without a lock, so two processes can each end up with the other's code.
"""

import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.ccallback import CFunc
from numba.extending import register_jitable

from feedline_server.native import lifetimes
from feedline_server.native.collector import rare_collections
from feedline_server.native.libraries import lean_libraries

_PACKAGE = Path(__file__).parents[1]
# Parsing would slow every start. The package imports itself in this form only.
_IMPORT = re.compile(rb"^ *from feedline_server([\w.]*) import (\([^)]*|.*)", re.MULTILINE)


class Compiler(lifetimes.Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        with rare_collections(), lean_libraries(self.state.targetctx.codegen()):
            return super().compile_extra(function)


def jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`njit`, for what only native code calls. It is cached within its callers."""
    # Without an entry from Python it compiles sooner.
    return njit(pipeline_class=Compiler, no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)


def jitable(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`register_jitable`, which does not compile a function again for each constant that it is called with."""
    return register_jitable(pipeline_class=Compiler, **options)


def cached_jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`njit`, for what Python calls."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = njit(pipeline_class=Compiler, no_cfunc_wrapper=True, **options)(function)
        dispatcher._cache = _Cache(function)
        return dispatcher

    return decorate


def cfunc(function: Callable[..., Any], signature: Any, **options: Any) -> Any:
    """Compiles at once, or loads from the cache."""
    types = signature.args, signature.return_type
    callback: Any = CFunc(function, types, locals={}, options=options, pipeline_class=Compiler)
    callback._cache = _Cache(function)
    callback.compile()
    return callback


class _Cache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = _stamp(Path(function.__code__.co_filename))
        self._cache_file = _LabelledEntries(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, signature: Any, context: Any) -> Any:
        with rare_collections():  # a process's first call imports the rest of Numba
            return super().load_overload(signature, context)


class _LabelledEntries(IndexDataCacheFile):
    """Each entry says what it is for. One that the index takes for another is compiled again."""

    def save(self, key: Any, data: Any) -> None:
        super().save(key, (self._label(key), data))

    def load(self, key: Any) -> Any:
        entry = super().load(key)
        return entry[1] if entry and entry[0] == self._label(key) else None

    def _label(self, key: Any) -> tuple[Any, ...]:
        return self._version, self._source_stamp, key


@functools.cache
def _stamp(module: Path) -> bytes:
    """A digest of the module and of all that it imports from this package, however indirectly."""
    found, waiting = {module}, [module]
    while waiting:
        new = _read(waiting.pop())[1] - found
        found |= new
        waiting += new
    return hashlib.sha256(b"".join(sorted(_read(path)[0] for path in found))).digest()


@functools.cache
def _read(module: Path) -> tuple[bytes, frozenset[Path]]:
    """Its digest, and the files that it imports."""
    source = module.read_bytes()
    files: list[Path | None] = []
    for origin, names in _IMPORT.findall(source):
        path = _PACKAGE.joinpath(*origin.decode().split("."))
        files.append(_file_of(path))
        if path.is_dir():
            files += (_file_of(path / name.decode()) for name in re.findall(rb"\w+", names))
    return hashlib.sha256(source).digest(), frozenset(filter(None, files))


@functools.cache
def _file_of(path: Path) -> Path | None:
    return next((file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()), None)
