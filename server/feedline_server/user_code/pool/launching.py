"""Starts a pool's template: as a new interpreter, or as a fork of one that has imported the large libraries already.

Importing torch takes seconds, once to register a data set and once more to read it. A private service knows which
libraries its trainer uses, so it has `preloaded.py` import them just once. That has none of a worker's secrets either.
"""

import contextlib
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import weakref
from collections.abc import Sequence

# A process id, or an exit status.
NUMBER = struct.Struct("i")

# Each process has one core. Threads would not survive the fork either, and sets must have one order on all workers.
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONHASHSEED": "0",
}

_preloaded: list[tuple[subprocess.Popen[bytes], socket.socket]] = []


class Forked:
    """What a Template needs of a Popen."""

    def __init__(self, requests: socket.socket, descriptors: Sequence[int]) -> None:
        """Raises OSError if the interpreter is gone."""
        self._line, theirs = socket.socketpair()
        weakref.finalize(self, self._line.close)
        with theirs:
            socket.send_fds(requests, [json.dumps(descriptors).encode()], [theirs.fileno(), *descriptors])
        self.pid = self._number()
        self._status: int | None = None

    def wait(self) -> int:
        """Until this is called, the process keeps its id even if it has ended."""
        if self._status is None:
            self._status = -signal.SIGKILL
            with contextlib.suppress(OSError), self._line:
                self._line.shutdown(socket.SHUT_WR)
                self._status = self._number()
        return self._status

    def _number(self) -> int:
        if not (answer := self._line.recv(NUMBER.size, socket.MSG_WAITALL)):
            raise ChildProcessError
        return NUMBER.unpack(answer)[0]


Launched = subprocess.Popen[bytes] | Forked


def launch(descriptors: Sequence[int]) -> Launched:
    """It leads a process group, and has these descriptors. The first is its connection."""
    for _, requests in _preloaded:
        with contextlib.suppress(OSError):
            return Forked(requests, descriptors)
    return _interpreter("main", descriptors, is_leader=True)


def preload(libraries: Sequence[str], at_once: bool) -> None:
    """For this process and its later forks. Without `at_once`, the imports wait for the first template."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        _preloaded.append((_interpreter("preloaded", [theirs.fileno()], False, json.dumps([libraries, at_once])), ours))


def _interpreter(module: str, descriptors: Sequence[int], is_leader: bool, *arguments: str) -> subprocess.Popen[bytes]:
    environment = {key: value for key, value in os.environ.items() if not key.startswith("FEEDLINE_")}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", f"feedline_server.user_code.pool.{module}", str(descriptors[0]), *arguments],
        stdin=subprocess.DEVNULL,
        env=environment | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        pass_fds=descriptors,
        start_new_session=is_leader,
    )
