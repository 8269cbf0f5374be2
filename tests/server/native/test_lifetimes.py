"""An array outlives its address. Every test of the suite runs its loops under the guard that these tests use."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from numba import int64, njit

from feedline_server.native.compiling import jit, jitable
from feedline_server.native.lifetimes import Compiler
from feedline_server.native.primitives import pointer
from tests.support import ROOT

native = njit(pipeline_class=Compiler)  # without a cache

GUARDED = """
import resource, numpy as np
from tests.server.native.guard import guard_native_arrays
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
guard_native_arrays()
"""
WITHOUT_THE_COMPILER = """
from feedline_server.native.lifetimes import HoldAddressedArrays
HoldAddressedArrays.run_pass = lambda self, state: False
"""
FILTER = """
from feedline import fn
from tests.support import apply
(image,) = apply("cpu", lambda x: fn.filter(x, np.full((3, 3), 1 / 9, np.float32)), [np.full((9, 9, 3), 7, np.uint8)])
assert (image == 7).all()
"""
PAST_THE_END = """
import numba
numba.njit(lambda count: np.empty(count)[count])(8)
"""


def status_of(program, cache):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache)}
    return subprocess.run([sys.executable, "-c", GUARDED + program], cwd=ROOT, env=environment).returncode


def test_the_guard_catches_the_filter_under_numbas_own_lifetimes(tmp_path):
    assert status_of(WITHOUT_THE_COMPILER + FILTER, tmp_path) == -signal.SIGSEGV


def test_the_guard_catches_a_step_past_the_end(tmp_path):
    assert status_of(PAST_THE_END, tmp_path) == -signal.SIGSEGV


def test_the_suite_runs_under_the_guard():
    addresses = native(lambda: np.empty(4).ctypes.data)
    assert addresses() != addresses() and addresses() % 4096 == 4096 - 32


def _through_addresses(count):
    """Arrays that have no name, are named again, exist on one path only, or are made anew in a loop."""
    nameless = pointer(np.full(4, count).ctypes.data, int64)
    values = np.full(4, 10)
    first = pointer(values[1:].ctypes.data, int64)
    values = np.full(4, 20)
    total = values[0]
    if count > 1:
        maybe = pointer(np.full(4, 100).ctypes.data, int64)
        total += maybe[3]
    while True:
        latest = pointer(np.full(4, 1000).ctypes.data, int64)
        if not count:
            return total + nameless[3] + first[2]
        total, count = total + latest[3], count - 1


@pytest.mark.parametrize("decorate", [jit(), jit(inline="always"), jitable()], ids=["called", "inlined", "jitable"])
def test_an_address_holds_its_array(decorate):
    inner = decorate(_through_addresses)
    outer = native(lambda count: inner(count))
    assert [outer(count) for count in (0, 1, 2)] == [30, 1031, 2132]


def test_held_arrays_are_freed():
    loop = native(_through_addresses)
    loop(2)
    before = _mappings()
    for _ in range(300):
        loop(2)
    assert _mappings() < before + 100


def _mappings():
    """Under the guard, each live array is two."""
    with open("/proc/self/maps") as maps:
        return sum(1 for _ in maps)
