"""Compiles a function again from its source, with its conditions rewritten, and likewise whatever it calls."""

import __future__

import ast
import functools
import inspect
import linecache
import sys
import sysconfig
import types
from collections.abc import Callable
from typing import Any, TypeVar

from feedline._graph.conditionals import branching
from feedline._graph.conditionals.rewriting import RUNTIME, rewrite
from feedline._graph.nodes import open_branches

_Function = TypeVar("_Function", bound=Callable[..., Any])
_MARK = "_feedline_do_not_convert"
_INSTALLED = tuple({sysconfig.get_path("purelib"), sysconfig.get_path("platlib")})
_NOT_PLAIN = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def do_not_convert(func: _Function) -> _Function:
    """Leave this function, and all that it calls, as it is under `enable_conditionals`."""
    setattr(func, _MARK, True)
    return func


def call_with_conditionals(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    outer = open_branches.get()
    try:
        result = callee(function, always=True)(*args, **keywords)
        if open_branches.get() != outer:
            raise branching.left_open()
        return result
    finally:
        open_branches.set(outer)


def callee(function: Any, always: bool = False) -> Any:
    """What to call in its place. Unless `always`, code that cannot be about pipelines is left alone."""
    if isinstance(function, types.MethodType):
        return types.MethodType(callee(function.__func__, always), function.__self__)
    if type(function) is functools.partial:
        return functools.partial(callee(function.func, always), *function.args, **function.keywords)
    if not isinstance(function, types.FunctionType):
        own = inspect.getattr_static(type(function), "__call__", None)
        is_plain = isinstance(own, types.FunctionType) and not inspect.getattr_static(function, _MARK, False)
        return types.MethodType(callee(own), function) if is_plain else function
    if getattr(function, _MARK, False) or not (always or _may_use_nodes(function)):
        return function
    # For a notebook, or a module in an archive, this finds the source.
    linecache.lazycache(function.__code__.co_filename, function.__globals__)
    if not (code := _converted(function.__code__, function.__code__.co_filename)):
        return function
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)) | {RUNTIME: _RUNTIME_CELL}
    closure = tuple(cells[name] for name in code.co_freevars)
    converted = types.FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    converted.__kwdefaults__ = function.__kwdefaults__
    return converted


_RUNTIME_CELL = types.CellType(
    types.SimpleNamespace(
        If=branching.If, choose=branching.choose, logical=branching.logical, negate=branching.negate, callee=callee
    )
)


def _may_use_nodes(function: types.FunctionType) -> bool:
    """The user's own files, and those of installed packages that import Feedline."""
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    if package == "feedline" or package in sys.stdlib_module_names:
        return False
    if not function.__code__.co_filename.startswith(_INSTALLED):
        return True
    kinds = types.ModuleType, types.FunctionType, type
    found = [value for value in list(function.__globals__.values()) if issubclass(type(value), kinds)]
    homes = (value.__name__ if isinstance(value, types.ModuleType) else value.__module__ for value in found)
    return any(str(home).partition(".")[0] == "feedline" for home in homes)


@functools.lru_cache(1024)
def _converted(code: types.CodeType, file: str) -> types.CodeType | None:
    """`file` is there for the cache, since code from two files can compare equal."""
    if RUNTIME in code.co_freevars or code.co_flags & _NOT_PLAIN or not (definition := _definition(code)):
        return None
    if isinstance(definition, ast.FunctionDef):
        definition.decorator_list = []
    # The outer function makes its free variables free again, and a class mangles private names as before.
    *outer, _ = code.co_qualname.split(".")
    classes = [name for name, following in zip(outer, [*outer[1:], ""], strict=False) if "<" not in name + following]
    free = [name for name in (RUNTIME, *code.co_freevars) if name != "__class__"]
    module = ast.parse(f"def outer({', '.join(free)}):\n class {classes[-1] if classes else '_'}: pass")
    holder = next(item for item in ast.walk(module) if isinstance(item, ast.ClassDef))
    rewritten = rewrite(definition)
    holder.body = [rewritten if isinstance(rewritten, ast.stmt) else ast.Expr(definition)]  # type: ignore[arg-type]
    # So that the class's name in its methods is still the global one.
    if holder.name not in free:
        module.body[0].body.insert(0, ast.Global([holder.name]))  # type: ignore[attr-defined]
    flags = code.co_flags & __future__.annotations.compiler_flag
    result = compile(ast.fix_missing_locations(module), file, "exec", flags, dont_inherit=True)
    for name in ("outer", holder.name, code.co_name):
        # The last, since a default may be a lambda too.
        result = [item for item in result.co_consts if isinstance(item, types.CodeType) and item.co_name == name][-1]
    is_whole = set(result.co_freevars) <= {RUNTIME, *code.co_freevars}
    return result.replace(co_qualname=code.co_qualname) if is_whole else None


def _definition(code: types.CodeType) -> ast.FunctionDef | ast.Lambda | None:
    """None if the source is not to be had, or does not tell which function this is."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError):
        return None
    found = [
        item
        for item in ast.walk(tree)
        if isinstance(item, ast.FunctionDef | ast.Lambda)
        and getattr(item, "name", "<lambda>") == code.co_name
        and min(part.lineno for part in (item, *getattr(item, "decorator_list", ()))) == code.co_firstlineno
    ]
    return found[0] if len(found) == 1 else None
