"""The files that a user's code consists of, each under its path from the folder that Python imports it from."""

import ast
import contextlib
import hashlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

_INSTALLED = {"site-packages", "dist-packages"}
# The second is the script's name in a process that multiprocessing has spawned.
SCRIPT_NAMES = ("__main__", "__mp_main__")
_NOT_THE_USERS = {"feedline", "feedline_server", *SCRIPT_NAMES, *sys.stdlib_module_names}


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def module_in(file: str) -> str:
    """The module's name, for a Python file's path from the folder that it is imported from."""
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def digest_of(name: str) -> str | None:
    """None if this process would not find the file."""
    path = locate(name)
    return file_digest(path) if path else None


def module_files(modules: Iterable[str], packages: Collection[str]) -> dict[str, Path]:
    """Those of these modules that are the user's, and of those they import."""
    waiting, seen, paths = list(modules), set[str](), dict[str, Path]()
    while waiting:
        if (module := waiting.pop()) in seen or module.partition(".")[0] in _NOT_THE_USERS:
            continue
        seen.add(module)
        waiting.append(module.rpartition(".")[0] or module)
        name, path = _file_of(module)
        if path and is_users(module, path, packages):
            paths[name] = path
            waiting += _imports_in(path, module if path.stem == "__init__" else module.rpartition(".")[0])
    return paths


def code_files(modules: Iterable[str], packages: Collection[str], opened: Iterable[str] = ()) -> dict[str, str]:
    """The digests of `module_files`, of the kernels beside them and of their `opened` files."""
    paths = module_files(modules, packages)
    folders = {pair for name, at in paths.items() for pair in zip(Path(name).parents[:-1], at.parents, strict=False)}
    for package, folder in folders:
        # A kernel's source may be read only where there is a GPU.
        beside = [*folder.glob("*.cu"), *folder.glob("*.cuh"), *map(Path, opened)]
        inside = (file for file in beside if file.is_relative_to(folder) and file.is_file())
        paths |= {(package / file.relative_to(folder)).as_posix(): file for file in inside}
    return {name: file_digest(path) for name, path in sorted(paths.items()) if "__pycache__" not in path.parts}


def is_users(module: str, path: Path, packages: Collection[str]) -> bool:
    """Of what is installed only `packages` count, since the rest are libraries."""
    top = module.partition(".")[0]
    is_allowed = any(top == package.partition(".")[0] for package in packages)
    return top not in _NOT_THE_USERS and (is_allowed or _INSTALLED.isdisjoint(path.parts))


def _file_of(module: str) -> tuple[str, Path | None]:
    stem = module.replace(".", "/")
    if "/" not in stem and (spec := _spec_of(module)) and spec.submodule_search_locations is None:
        name = os.path.basename(spec.origin or "")
        return name, locate(name)
    suffixes = [*importlib.machinery.EXTENSION_SUFFIXES, ".py", ".pyc"]
    names = [f"{stem}/__init__.py", *(stem + suffix for suffix in suffixes)]
    return next(((name, path) for name in names if (path := locate(name))), ("", None))


def locate(name: str) -> Path | None:
    if os.path.isabs(name):
        return Path(name) if os.path.isfile(name) else None
    top, _, rest = name.partition("/")
    if not (spec := _spec_of(top.partition(".")[0])):
        return None
    if rest:
        places = [Path(folder, rest) for folder in spec.submodule_search_locations or ()]
    else:
        places = [Path(spec.origin)] if spec.origin and os.path.basename(spec.origin) == name else []
    return next((Path(os.path.abspath(place)) for place in places if place.is_file()), None)


def _spec_of(top: str) -> importlib.machinery.ModuleSpec | None:
    """For a name without dots this imports nothing."""
    with contextlib.suppress(ImportError, ValueError):
        return importlib.util.find_spec(top)
    return None


def _imports_in(path: Path, package: str) -> Iterator[str]:
    """Also those inside functions, which no trial need have reached."""
    with contextlib.suppress(SyntaxError, ImportError, ValueError):
        for node in ast.walk(ast.parse(path.read_bytes() if path.suffix == ".py" else "")):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{origin}.{alias.name}" for alias in node.names)
