"""Starts, calls and ends a pool's processes. `main.py` is what runs in them."""

import contextlib
import fcntl
import json
import os
import re
import select
import signal
import socket
import struct
import time
import weakref
from collections.abc import Mapping
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

from feedline._core.error_codes import decode_error
from feedline.errors import DataError
from feedline_server.user_code.faults import describe_exit
from feedline_server.user_code.pool.launching import Launched, launch
from feedline_server.user_code.pool.shared_file import SharedFile

# A call is the end of its request in the shared file, and its answer is the end of its reply.
POSITION = struct.Struct("q")

_LOADING_SECONDS = 240
_ANSWER_SECONDS = 30
_WATCH_MILLISECONDS = 250
_F_SETSIG = 10  # from linux/fcntl.h


class Template:
    """The process that the others are forks of. For one thread at a time."""

    def __init__(self, setup: Mapping[str, Any]) -> None:
        """Returns once it has loaded the code, or raises why it could not."""
        ours, theirs = socket.socketpair()
        watched, held = os.pipe()
        bundles = [node["bundle"] for node in setup["nodes"].values() if node["bundle"] is not None]
        self._connection = Connection(ours.detach())
        with theirs, open(watched), contextlib.ExitStack() as undo:
            undo.callback(os.close, held)
            self._process = launch([theirs.fileno(), watched, *bundles])
            undo.pop_all()
            self.pid = self._process.pid
            self.stop = weakref.finalize(self, _end_group, self._process, held, os.getpid())
            # When `held` closes, as it does even if this process is killed, the system kills the whole group.
            fcntl.fcntl(watched, fcntl.F_SETOWN, -self.pid)
            fcntl.fcntl(watched, _F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)
        try:
            error = self._ask(setup, seconds=_LOADING_SECONDS)
        except ChildProcessError as fault:
            raise DataError(f"loading its code {fault}. The worker's log may have more.") from None
        if error:
            self.stop()
            raise decode_error(*error)

    @property
    def is_up(self) -> bool:
        return self.stop.alive and not self._connection.poll()  # it speaks only when asked

    def fork(self, number: int) -> "Process":
        """Raises ChildProcessError if the template is gone."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            return Process(self, self._ask(["fork", number], theirs.fileno()), number, ours.dup())

    def end(self, process: "Process") -> int:
        """Its exit status, or the negated number of the signal that killed it."""
        process.socket.close()
        with contextlib.suppress(ChildProcessError):
            return self._ask(["end", process.pid])
        return -signal.SIGKILL

    def _ask(self, message: object, descriptor: int | None = None, seconds: float = _ANSWER_SECONDS) -> Any:
        is_late = False
        if self.stop.alive:
            with contextlib.suppress(EOFError, ConnectionError):
                self._connection.send_bytes(json.dumps(message).encode())
                if descriptor is not None:
                    send_handle(self._connection, descriptor, self.pid)
                if self._connection.poll(seconds):
                    return json.loads(self._connection.recv_bytes())
                is_late = True
        self.stop()
        raise ChildProcessError(f"takes more than {seconds} s" if is_late else describe_exit(self._process.wait()))


class Process:
    def __init__(self, template: Template, pid: int, number: int, connection: socket.socket) -> None:
        self.template, self.pid, self.number, self.socket = template, pid, number, connection
        self.nbytes = 0
        weakref.finalize(self, connection.close)
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    @property
    def is_up(self) -> bool:
        """Of one that is idle."""
        return self.template.stop.alive and not self._poll.poll(0)

    def call(self, file: SharedFile, request_end: int, seconds: float) -> int | None:
        """Where the reply ends, or None if the process has died. Raises TimeoutError if one sample takes that long."""
        file.reset_progress()
        seen, since = file.progress(), time.monotonic()
        with contextlib.suppress(ConnectionError):
            socket.send_fds(self.socket, [POSITION.pack(request_end)], [file.descriptor])
            while not self._poll.poll(_WATCH_MILLISECONDS):
                if (progress := file.progress()) != seen:
                    seen, since = progress, time.monotonic()
                elif time.monotonic() - since > seconds:
                    raise TimeoutError
            if answer := self.socket.recv(POSITION.size, socket.MSG_WAITALL):
                return POSITION.unpack(answer)[0]
        return None


def memory_of(pid: int) -> int:
    """Its share of the pages that only memory holds. Mapped files are left out, since the system can drop them."""
    try:
        summary = Path(f"/proc/{pid}/smaps_rollup").read_text()
    except OSError:
        return 0
    return 1024 * sum(map(int, re.findall(r"^Pss_(?:Anon|Shmem): *(\d+)", summary, re.MULTILINE)))


def _end_group(process: Launched, held: int, owner: int) -> None:
    os.close(held)
    if os.getpid() == owner:  # and not a fork of it
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
