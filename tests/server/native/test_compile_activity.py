"""Each test has a process of its own, since other tests compile."""

import subprocess
import sys

_START = """
import os, time
from numba.core.compiler_lock import global_compiler_lock
from feedline_server.native import compile_activity as activity
assert not activity.is_compiling()
"""


def run(program):
    subprocess.run([sys.executable, "-c", _START + program], check=True, timeout=120)


def test_a_compiler_that_hangs_does_not_count_for_ever():
    run("""
activity._GAP_SECONDS = 0
with global_compiler_lock:
    assert activity.is_compiling()
    activity._MOST_SECONDS = 0
    assert not activity.is_compiling()
""")


def test_only_a_fork_that_reports_counts_as_its_parent():
    run("""
activity.listen_to_forks()
activity._MOST_SECONDS_IN_A_FORK = 600
for reports in (False, True):
    if not os.fork():
        if reports:
            activity.report_to_parent()
        with global_compiler_lock:
            os._exit(0)
    os.wait()
    assert activity.is_compiling() == reports
""")
