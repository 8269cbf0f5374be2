"""What the demo's forks compile is what its worker needs."""

import os
import subprocess
import sys
import time

import pytest

from feedline_server.cli import compile_ahead
from tests.support import ROOT

PROGRAM = """
import os, sys
from numba.core.dispatcher import Dispatcher
from feedline_server import recipe
from feedline_server.cli import compile_ahead

def loops():
    modules = [module for name, module in sys.modules.copy().items() if ".decoders." in name or ".image." in name]
    found = [one for module in modules for one in vars(module).values() if isinstance(one, Dispatcher)]
    return {one.py_func.__qualname__: one.signatures for one in found if one.signatures}

for part in compile_ahead.PARTS:
    compile_ahead.run(part)
ahead = loops()
os.chdir(recipe.PHOTOS)
recipe.recipe(2, on_photos=True).run()
assert ahead and loops() == ahead, [name for name, signatures in loops().items() if ahead.get(name) != signatures]
"""


def test_the_recipe_needs_no_other_loop_to_decode_or_resize():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=ROOT, env=environment, check=True)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_long_wait_for_the_forks_is_reported(monkeypatch):
    monkeypatch.setattr(compile_ahead, "usable_cores", lambda: 2)
    monkeypatch.setattr(compile_ahead, "run", lambda _: time.sleep(600))
    monkeypatch.setattr(compile_ahead, "_SAY_SECONDS", 0.01)
    with compile_ahead.compiling_ahead("cpu") as waits:
        assert 0 < next(waits) < next(waits)
