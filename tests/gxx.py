"""Builds the tests' own C++ with g++, and keeps the results."""

import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

CACHE = Path(__file__).parents[1] / "build" / "native"


def shared_library(source, flags=(), link=()):
    """The path of the library. Linking is a step of its own, so a sanitizer in `flags` does not bring its runtime."""
    library = CACHE / f"{hashlib.sha256(repr((source, flags, link)).encode()).hexdigest()[:24]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            compiled, linked = Path(scratch, "code.o"), Path(scratch, "code.so")
            _run("-std=c++17", "-O1", "-fPIC", *flags, "-c", "-o", compiled, "-x", "c++", "-", input=source)
            _run("-shared", "-o", linked, compiled, *link)
            os.replace(linked, library)
    return str(library)


def _run(*arguments, input=None):
    result = subprocess.run(["g++", *arguments], input=input, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"g++: {result.stderr}")
