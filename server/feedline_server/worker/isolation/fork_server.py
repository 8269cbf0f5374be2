"""Starts processes that a worker can spare.

A process with threads, gRPC or CUDA cannot fork, and a new interpreter takes seconds to import the engine. So the
worker forks once, before it has any of those, and that copy does nothing but fork on request.
"""

import contextlib
import logging
import multiprocessing.connection
import os
import signal
import socket
import struct
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NoReturn

log = logging.getLogger("feedline.worker")

_NUMBER = struct.Struct("i")

Main = Callable[[Connection], None]


class Child:
    """Call `wait` once for each. It raises OSError if the fork server's own process is gone."""

    def __init__(self, connection: Connection, control: socket.socket) -> None:
        self.connection = connection
        self._control = control  # the fork server sends the pid and then the status, and kills if it is shut
        self.pid = self._receive()

    def kill(self) -> None:
        """From any thread. The fork server does it, since only it knows that the pid is still the child's."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    def wait(self) -> int:
        """Close the connection, and return the exit status or the negated number of the signal that killed it."""
        self.connection.close()
        with self._control:
            return self._receive()

    def _receive(self) -> int:
        if not (answer := self._control.recv(_NUMBER.size, socket.MSG_WAITALL)):
            raise ChildProcessError("the process that starts them has been killed")
        return _NUMBER.unpack(answer)[0]


class ForkServer:
    """Runs `main` in any number of children, for any thread. They are killed when the worker ends."""

    def __init__(self, main: Main) -> None:
        self._requests, theirs = socket.socketpair()
        with theirs:
            if not os.fork():
                self._requests.close()
                _exit_after(_Server(theirs, main).serve)

    def start(self) -> Child:
        """Raises OSError if the fork server's own process is gone, or cannot fork."""
        (ours, theirs), (control, their_control) = socket.socketpair(), socket.socketpair()
        with ours, control:
            with theirs, their_control:
                socket.send_fds(self._requests, [b"\0"], [theirs.fileno(), their_control.fileno()])
            return Child(Connection(ours.detach()), control.dup())


class _Server:
    def __init__(self, requests: socket.socket, main: Main) -> None:
        self._requests, self._main = requests, main
        self._controls: dict[int, socket.socket] = {}  # by pid, until it is waited for
        self._killed: set[int] = set()
        self._signals, self._signals_in = socket.socketpair()

    def serve(self) -> None:
        # Signals for the worker's process group must leave it able to drain. It ends when the worker's socket closes.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        self._signals_in.setblocking(False)
        signal.set_wakeup_fd(self._signals_in.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        try:
            while self._handle_events():
                pass
        finally:
            for pid in self._controls:
                os.kill(pid, signal.SIGKILL)

    def _handle_events(self) -> bool:
        """Whether the worker is still there."""
        running = {control: pid for pid, control in self._controls.items() if pid not in self._killed}
        ready = multiprocessing.connection.wait([self._requests, self._signals, *running])
        for control, pid in running.items():
            if control in ready:
                os.kill(pid, signal.SIGKILL)
                self._killed.add(pid)
        if self._signals in ready:
            self._signals.recv(4096)
            self._report_exits()
        if self._requests in ready:
            if not (descriptors := socket.recv_fds(self._requests, 1, 2)[1]):
                return False
            self._fork(Connection(descriptors[0]), socket.socket(fileno=descriptors[1]))
        return True

    def _fork(self, connection: Connection, control: socket.socket) -> None:
        with connection:
            try:
                pid = os.fork()
            except OSError:  # out of memory or of pids, which may pass
                log.exception("a child process could not be started")
                control.close()
                return
            if not pid:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for each in (self._requests, self._signals, self._signals_in, control, *self._controls.values()):
                    each.close()
                _exit_after(lambda: self._main(connection))
        self._controls[pid] = control
        _tell(control, pid)

    def _report_exits(self) -> None:
        for pid in list(self._controls):
            has_ended, status = os.waitpid(pid, os.WNOHANG)
            if has_ended:
                self._killed.discard(pid)
                with self._controls.pop(pid) as control:
                    _tell(control, os.waitstatus_to_exitcode(status))


def _tell(control: socket.socket, number: int) -> None:
    with contextlib.suppress(ConnectionError):
        control.sendall(_NUMBER.pack(number))


def _exit_after(work: Callable[[], None]) -> NoReturn:
    """A fork must not return into the worker's own code, nor run its exit handlers."""
    try:
        work()
    except Exception:
        log.exception("a child process failed")
    finally:
        os._exit(0)
