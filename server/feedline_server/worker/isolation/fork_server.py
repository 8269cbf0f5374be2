"""Starts processes that a worker can spare.

A process with threads, gRPC or CUDA cannot fork, and a new interpreter takes seconds to import the engine. So the
worker forks once, before it has any of those, and that copy does nothing but fork on request.
"""

import contextlib
import logging
import os
import signal
import socket
import struct
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NoReturn

log = logging.getLogger("feedline.worker")

_STATUS = struct.Struct("i")


class ForkServer:
    """Runs `main` in one child at a time. Its methods raise OSError if the fork server's own process is gone."""

    def __init__(self, main: Callable[[Connection], None]) -> None:
        self._requests, theirs = socket.socketpair()
        with theirs:
            if not os.fork():
                self._requests.close()
                _exit_after(lambda: _serve(theirs, main))

    def start(self) -> Connection:
        """Returns the other end of the child's connection. Close that, and call `wait`, before the next start."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(self._requests, [b"\0"], [theirs.fileno()])
            return Connection(ours.detach())

    def wait(self) -> int:
        """The child's exit status, or the negated number of the signal that killed it."""
        if not (answer := self._requests.recv(_STATUS.size, socket.MSG_WAITALL)):
            raise ChildProcessError("the process that starts them has been killed")
        return _STATUS.unpack(answer)[0]


def _serve(requests: socket.socket, main: Callable[[Connection], None]) -> None:
    # Signals for the worker's process group must leave it able to drain. It ends when the worker's socket closes.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(ConnectionError):
        while descriptors := socket.recv_fds(requests, 1, 1)[1]:
            if not (child := os.fork()):
                requests.close()
                _exit_after(lambda: main(Connection(descriptors[0])))
            os.close(descriptors[0])
            requests.sendall(_STATUS.pack(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))


def _exit_after(work: Callable[[], None]) -> NoReturn:
    """A fork must not return into the worker's own code, nor run its exit handlers."""
    try:
        work()
    except Exception:
        log.exception("a child process failed")
    finally:
        os._exit(0)
