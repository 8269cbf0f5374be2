"""What the other tests rely on in a daemon, whether it is a fork or a new interpreter."""

import signal
import subprocess
import sys

import pytest

from tests.harness.forking import ForkedProcess
from tests.harness.service import Daemon

PYTHON = [sys.executable, "-c"]

both_ways = pytest.mark.parametrize("fresh", [False, True])


@both_ways
def test_it_has_its_own_arguments_variables_and_status(fresh, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('site')")
    program = "import os, sys; print(sys.argv[1:], os.environ['WORD'], os.getpid()); sys.exit(3)"
    with Daemon(program, "a", 1, program=PYTHON, env={"WORD": "b", "PYTHONPATH": str(tmp_path)}, fresh=fresh) as daemon:
        assert isinstance(daemon.process, ForkedProcess) != fresh
        assert daemon.process.wait() == 3
        assert daemon.log == f"site\n['a', '1'] b {daemon.process.pid}\n"


@both_ways
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_it_runs_until_a_signal_ends_it(fresh, number):
    with Daemon("import signal; print('up', flush=True); signal.pause()", program=PYTHON, fresh=fresh) as daemon:
        daemon.wait_for("up")
        with pytest.raises(subprocess.TimeoutExpired):
            daemon.process.wait(0.01)
        daemon.process.send_signal(number)
        assert daemon.process.wait() == -number


def test_a_variable_that_is_read_at_the_start_is_heeded():
    with Daemon("import sys; sys.exit(sys.flags.optimize)", program=PYTHON, env={"PYTHONOPTIMIZE": "2"}) as daemon:
        assert daemon.process.wait() == 2


@pytest.mark.parametrize(
    "program",
    [
        "import threading; threading.Thread(target=lambda: 1 / 0).start()",
        "import weakref; weakref.finalize(set(), lambda: 1 / 0)",
    ],
)
def test_an_exception_in_the_background_fails_the_test(program):
    with pytest.raises(AssertionError, match="ZeroDivisionError"), Daemon(program, program=PYTHON) as daemon:
        daemon.process.wait()
