"""Starts daemons as forks of a process that has already imported the server, which is most of what a start costs.

A fork is a process of its own, with its own arguments, variables, signals and exit status.
"""

import atexit
import functools
import os
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path

from tests.support import ROOT

# The linker, the interpreter and libraries read these as they load, so a fork would not heed them.
_READ_AT_START = ("GRPC_", "HOME", "LD_", "MALLOC_", "NUMBA_", "OMP_", "OPENBLAS_", "PYTHON", "XDG_")
_SERVERS_ENVIRONMENT = dict(os.environ)
_starting = threading.Lock()


def can_fork(command, environment):
    changed = {name for name, _ in environment.items() ^ _SERVERS_ENVIRONMENT.items()}
    changed -= {"PYTHONDONTWRITEBYTECODE", "PYTHONPATH"}
    is_python = command[:2] in ([sys.executable, "-m"], [sys.executable, "-c"])
    return is_python and not any(name.startswith(_READ_AT_START) for name in changed)


class ForkedProcess:
    """The part of `subprocess.Popen` that tests use. The command runs in the checkout's root, and writes to `log`."""

    def __init__(self, command, environment, log):
        self.args, self.returncode = command, None
        self._polling = threading.Lock()
        ours, theirs = socket.socketpair()
        with theirs, _starting:
            socket.send_fds(_server(), [b"\0"], [theirs.fileno(), log.fileno()])
        self._parent = Connection(ours.detach())
        self._parent.send((command[1:], environment))
        self.pid = self._parent.recv()

    def poll(self):
        with self._polling:
            if self.returncode is None and self._parent.poll():
                self.returncode = self._parent.recv()
        return self.returncode

    def wait(self, timeout=None):
        self._parent.poll(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            try:
                os.kill(self.pid, number)
            except ProcessLookupError:  # its status is on the way
                self.wait()

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@functools.cache
def _server():
    """The socket on which it takes requests. It ends when that closes."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-P", Path(__file__).with_name("server.py"), str(theirs.fileno())]
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
        process = subprocess.Popen(command, cwd=ROOT, env=_SERVERS_ENVIRONMENT, pass_fds=[theirs.fileno()], **quiet)
    atexit.register(process.wait)
    atexit.register(process.kill)
    return ours
