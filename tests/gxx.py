"""Builds the tests' own C++ with g++, and keeps the results."""

import concurrent.futures
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

CACHE = Path(__file__).parents[1] / "build" / "native"
_FLAGS = ("-std=c++17", "-O1", "-fPIC")


def shared_library(source, flags=(), link=(), check=lambda: None):
    """The path of the library. A new one is kept only if `check`, which runs meanwhile, does not raise.

    Linking is a step of its own, so a sanitizer in `flags` does not bring its runtime.
    """

    def build(library):
        compiled, arguments = library.with_suffix(".o"), (*_FLAGS, *flags, "-c", "-x", "c++", "-")
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            compiling = pool.submit(_run, *arguments, "-o", compiled, input=source)
            check()
            compiling.result()
        _run("-shared", "-o", library, compiled, *link)

    return str(_cached((source, flags, link), ".so", build))


@functools.cache
def precompiled(header, flags):
    """The flags that include this text, parsed once for all that is compiled with `flags`."""
    key = header, flags, _run("--version")
    text = _cached(key, ".hpp", lambda path: path.write_text(header))
    _cached(key, ".hpp.gch", lambda path: _run(*_FLAGS, *flags, "-x", "c++-header", text, "-o", path))
    return "-include", str(text)


def _cached(key, suffix, build):
    path = CACHE / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}{suffix}"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            build(new := Path(scratch, path.name))
            os.replace(new, path)
    return path


def _run(*arguments, input=None):
    result = subprocess.run(["g++", *arguments], input=input, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"g++: {result.stderr}")
    return result.stdout
