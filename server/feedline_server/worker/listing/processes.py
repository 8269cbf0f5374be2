"""Starts the processes that list, and holds their memory to the worker's budget.

Resident memory is watched, since a limit on address space would also count threads' stacks and what allocators reserve.
"""

import contextlib
import json
import mmap
import threading
import time
from pathlib import Path
from typing import Any

from feedline.errors import LimitError
from feedline_server.worker.isolation.fork_server import Child, ForkServer
from feedline_server.worker.memory.budget import Account, Budget, mebibytes

# What all listings together may take outside the budget. It lets a full worker compile, import and list a small set.
_FREE_BYTES = 128 << 20
# In this time a process can fill some tens of megabytes.
_WATCH_SECONDS = 0.01
# A process that has listed keeps its imports, machine code and credentials for the next listing.
_IDLE_SECONDS = 60


class ListingProcess:
    def __init__(self, child: Child) -> None:
        self.child = child
        self._at_start = _anonymous_bytes(child.pid)

    @property
    def growth(self) -> int:
        return max(0, _anonymous_bytes(self.child.pid) - self._at_start)

    def end(self) -> int | None:
        """Its exit status, if that is known. One that hangs in the kernel keeps the caller for as long."""
        self.child.kill()
        with contextlib.suppress(OSError):
            return self.child.wait()
        return None


class ListingProcesses:
    """Any thread may call it."""

    def __init__(self, fork_server: ForkServer, budget: Budget) -> None:
        self._fork_server, self._budget = fork_server, budget
        self._account = Account()
        self._growths: dict[ListingProcess, int] = {}  # of those that are listing
        self._idle: ListingProcess | None = None
        self._idle_since = 0.0
        self._lock = threading.Lock()
        self._charging = threading.Lock()  # which may be held while the budget unloads a pipeline

    def take(self) -> ListingProcess:
        """Raises OSError if none can be started. Give it to `release` afterwards."""
        with self._lock:
            process, self._idle = self._idle, None
        if process and not process.child.connection.poll():
            return process
        if process:  # it has died
            process.end()
        return ListingProcess(self._fork_server.start())

    def receive(self, process: ListingProcess) -> tuple[list[Any], bytes] | None:
        """A message and its snapshot, if one comes soon. Raises LimitError once the process has grown too large."""
        connection = process.child.connection
        has_message = connection.poll(_WATCH_SECONDS)
        self._charge(process)
        return (json.loads(connection.recv_bytes()), connection.recv_bytes()) if has_message else None

    def release(self, process: ListingProcess, is_reusable: bool) -> bool:
        """Whether it is kept for another listing. If not, the caller must `end` it."""
        with self._lock:
            if is_kept := is_reusable and not self._idle and process.growth <= _FREE_BYTES:
                self._idle, self._idle_since = process, time.monotonic()
        if not is_kept:
            process.child.kill()
        with self._charging:
            self._growths.pop(process, None)
            self._hold(min(self._account.minimum, self._excess()))
        return is_kept

    def end_idle(self) -> None:
        with self._lock:
            if not (process := self._idle) or time.monotonic() < self._idle_since + _IDLE_SECONDS:
                return
            self._idle = None
        process.end()

    def _charge(self, process: ListingProcess) -> None:
        with self._charging:
            self._growths[process] = growth = process.growth
            if self._hold(self._excess()) or growth < max(self._growths.values()):  # then the largest is to go
                return
        raise LimitError(
            f"listing the data set takes more than {mebibytes(growth)}, which is all that the worker can spare with a "
            f"budget of {mebibytes(self._budget.limit)}. Check that the reader is given the right files, or raise "
            f"{self._budget.flag}."
        )

    def _excess(self) -> int:
        return max(0, sum(self._growths.values()) - _FREE_BYTES)

    def _hold(self, nbytes: int) -> bool:
        if nbytes > self._account.minimum:
            return self._budget.hold(self._account, nbytes, 0, newcomer=True)
        if nbytes < self._account.minimum:
            self._budget.assign(self._account, nbytes, 0)
        return True


def _anonymous_bytes(pid: int) -> int:
    """Mapped files are left out, since the system can drop them. Unlike `smaps`, this costs the same at any size."""
    try:
        _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_bytes().split())
    except OSError:
        return 0
    return (resident - shared) * mmap.PAGESIZE
