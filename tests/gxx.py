"""Builds the tests' own C++ with g++, and keeps the results."""

import concurrent.futures
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

CACHE = Path(__file__).parents[1] / "build" / "native"


def shared_library(source, flags=(), link=(), check=lambda: None):
    """The path of the library. A new one is kept only if `check`, which runs meanwhile, does not raise.

    Linking is a step of its own, so a sanitizer in `flags` does not bring its runtime.
    """
    library = CACHE / f"{hashlib.sha256(repr((source, flags, link)).encode()).hexdigest()[:24]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch, concurrent.futures.ThreadPoolExecutor(1) as pool:
            compiled, linked = Path(scratch, "code.o"), Path(scratch, "code.so")
            arguments = "-std=c++17", "-O1", "-fPIC", *flags, "-c", "-o", compiled, "-x", "c++", "-"
            compiling = pool.submit(_run, *arguments, input=source)
            check()
            compiling.result()
            _run("-shared", "-o", linked, compiled, *link)
            os.replace(linked, library)
    return str(library)


def _run(*arguments, input=None):
    result = subprocess.run(["g++", *arguments], input=input, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"g++: {result.stderr}")
