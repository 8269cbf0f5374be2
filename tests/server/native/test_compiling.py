"""The cache of compiled loops, in processes that come and go as workers do."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

SERVER = ROOT / "server/feedline_server"
MODULES = {
    "factor": "FACTOR = 2",
    "scaling": """
from numba import njit
from feedline_server import (
    factor,
)
@njit
def scale(x):
    return x * factor.FACTOR
""",
    "loops": """
from feedline_server.native.compiling import cached_jit
from feedline_server.scaling import scale
@cached_jit()
def loop(x):
    return scale(x)
""",
    "unrelated": "",
}
PROGRAM = """
import sys
from feedline_server.loops import loop
print(*[loop(eval(value)) for value in sys.argv[1:]], "loaded", sum(loop.stats.cache_hits.values()))
"""


@pytest.fixture
def package(tmp_path):
    folder = tmp_path / "feedline_server"
    (folder / "native").mkdir(parents=True)
    for name in ("__init__.py", "collector.py", "compiling.py", "libraries.py", "lifetimes.py"):
        shutil.copy(SERVER / "native" / name, folder / "native")
    for name, source in (MODULES | {"__init__": ""}).items():
        (folder / f"{name}.py").write_text(source)
    return folder


def run(package, *values):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(package.parent / "cache")}
    command = [sys.executable, "-B", "-c", PROGRAM, *values]
    return subprocess.check_output(command, cwd=package.parent, env=environment, text=True).strip()


def test_a_change_to_what_a_loop_calls_is_noticed_and_another_is_not(package):
    assert run(package, "5") == "10 loaded 0"
    (package / "unrelated.py").write_text("CHANGED = True")
    assert run(package, "5") == "10 loaded 1"
    (package / "factor.py").write_text("FACTOR = 3")
    assert run(package, "5") == "15 loaded 0"


def test_an_entry_that_another_process_has_overwritten_is_compiled_again(package):
    assert run(package, "5", "0.25") == "10 0.5 loaded 0"
    of_integers, of_floats = sorted(package.parent.glob("cache/*/*.nbc"))
    shutil.copy(of_integers, of_floats)
    assert run(package, "0.25") == "0.5 loaded 0"
    assert run(package, "0.25") == "0.5 loaded 1"


def test_the_server_caches_and_imports_only_in_ways_that_are_watched():
    unwatched = re.compile(r"\bcache=True|^ *import feedline_server|^ *from \.", re.MULTILINE)
    assert [path for path in SERVER.rglob("*.py") if unwatched.search(path.read_text(encoding="utf-8"))] == []
