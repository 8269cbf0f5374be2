"""Hands calls to a pool's processes, replaces those that die or hang, and keeps them within a memory budget.

Processes are forked as calls need them. Each call has a thread here, which waits for its process without the GIL.
"""

import collections
import concurrent.futures
import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from feedline._code.decoding import decode
from feedline._code.encoding import encode
from feedline._core.error_codes import WorkerDataError, blaming_the_worker, decode_error
from feedline.errors import DataError
from feedline_server.graph.context import MismatchError, SampleError
from feedline_server.user_code.calls import ALL_ROWS, COLLATING, Request
from feedline_server.user_code.faults import describe_exit
from feedline_server.user_code.pool.processes import Process, Template, memory_of
from feedline_server.user_code.pool.shared_file import REQUEST_START, SharedFile, write_at

# A process may be killed from outside, so a sample is bad only once this many have died of it.
_DEATHS_TO_BLAME = 3
_MEASURE_SECONDS = 1.0
# Measuring walks the processes' page tables, and may take this share of a core. A wait for the core does not count,
# or a busy machine would leave a growing process unchecked for minutes.
_MEASURING_SHARE = 0.01
# What a new fork is expected to take, until others show more.
_LEAST_PROCESS_BYTES = 16 << 20


class FatalSampleError(SampleError):
    """The sample kills its process, or hangs it."""


class Reply(NamedTuple):
    rows: list[Any]  # its arrays are views of shared memory, which is used again once all have died
    seconds: float  # in a process


class PoolMemory:
    """No limit. A worker's pools have a part of its budget."""

    def require(self, nbytes: int) -> None:
        """Reserve that much and no more, or raise LimitError."""

    def hold(self, minimum: int, extra: int) -> bool:
        """Reserve the two, if that is possible at once. The pool can work without the extra."""
        return True


class Pool:
    """`setup` is what `main.py` loads. It holds the descriptors of bundles, which must stay open."""

    def __init__(self, setup: Mapping[str, Any], size: int, memory: PoolMemory | None = None) -> None:
        self.size = size
        self._setup = {**setup, "processes": size}
        self._memory = memory or PoolMemory()
        self._threads = concurrent.futures.ThreadPoolExecutor(size, "feedline-python")
        self._template: Template | None = None
        self._processes: list[Process] = []
        self._idle: list[Process] = []
        self._files = weakref.WeakSet[SharedFile]()
        self._free_files = collections.deque[SharedFile]()
        self._one_by_one: set[str] = set()  # the nodes whose calls for several samples have crashed or hung
        self._template_bytes, self._measure_at = 0, 0.0
        self._changed = threading.Condition()

    def __contains__(self, value: str) -> bool:
        """Whether it runs the node with this first output."""
        return value in self._setup["nodes"]

    def start(self) -> None:
        """Load the code, unless it is loaded, and raise what stops that."""
        with self._changed:
            self._running_template()

    def stop(self) -> None:
        """End the processes. A later call starts new ones."""
        with self._changed:
            if self._template:
                self._template.stop()
            self._template, self._processes, self._idle = None, [], []
            self._free_files = collections.deque()
            self._memory.hold(0, 0)
            self._changed.notify_all()

    def submit(
        self, value: str, request: Request, seconds: float, is_probe: bool = False
    ) -> concurrent.futures.Future[Reply]:
        """`seconds` is how long one sample may take. A probe's one row is a digest of the first sample."""
        return self._threads.submit(self._call, value, request, seconds, is_probe)

    def _call(self, value: str, request: Request, seconds: float, is_probe: bool) -> Reply:
        file, free_files, deaths = self._free_file(), self._free_files, collections.Counter[int]()
        while True:
            request = replace(request, one_by_one=value in self._one_by_one)
            start = write_at(file.descriptor, REQUEST_START, encode([value, is_probe, vars(request)]))
            process = self._acquire()
            began, end, hangs = time.perf_counter(), None, False
            try:
                end = process.call(file, start, seconds)
            except TimeoutError:
                hangs = True
            finally:
                took, status = time.perf_counter() - began, self._release(process, is_sound=end is not None)
            if end is not None:
                break
            row = file.progress()[0]
            deaths[row] += 1
            if row == ALL_ROWS and not request.one_by_one and (hangs or deaths[row] == _DEATHS_TO_BLAME):
                self._one_by_one.add(value)
                deaths.clear()
            elif hangs or deaths[row] == _DEATHS_TO_BLAME:
                slow = f"takes more than {seconds:g} s. If that is right, raise its 'timeout'"
                raise self._fault(value, row, slow if hangs else describe_exit(status))
        memory = file.view(start, end)
        weakref.finalize(memory, free_files.append, file)
        reply = decode(memory)
        del memory  # or an error's traceback would keep the file
        if "error" in reply:
            raise decode_error(*reply["error"])
        if "reason" in reply:
            raise (MismatchError if reply["is_mismatch"] else SampleError)(reply["row"], reply["reason"])
        return Reply(reply["rows"], took)

    def _fault(self, value: str, row: int, outcome: str) -> Exception:
        path = self._setup["nodes"][value]["settings"]["path"]
        if row >= 0:
            return FatalSampleError(row, f"{path} {outcome}.")
        work = {ALL_ROWS: f"on a whole batch, {path}", COLLATING: "collating a batch"}.get(row)
        return DataError(f"{work} {outcome}.") if work else WorkerDataError(f"starting {path} {outcome}.")

    def _free_file(self) -> SharedFile:
        with self._changed:
            file = self._free_files.pop() if self._free_files else SharedFile()
            self._files.add(file)
            return file

    def _running_template(self) -> Template:
        if not (self._template and self._template.is_up):
            self.stop()
            template = Template(self._setup)
            self._template_bytes = memory_of(template.pid)
            with contextlib.ExitStack() as undo:
                undo.callback(template.stop)
                self._memory.require(self._template_bytes + _LEAST_PROCESS_BYTES)
                undo.pop_all()
            self._template = template
        assert self._template
        return self._template

    def _acquire(self) -> Process:
        with self._changed:
            while True:
                if self._idle:
                    process = self._idle.pop()
                    if process.is_up:
                        return process
                    self._end(process)
                elif not self._processes or self._pay(more=1):
                    taken = {process.number for process in self._processes}
                    number = next(number for number in itertools.count() if number not in taken)
                    # If the template has just been killed, it is started again.
                    with contextlib.suppress(ChildProcessError), blaming_the_worker():
                        process = self._running_template().fork(number)
                        self._processes.append(process)
                        return process
                else:
                    self._changed.wait()

    def _release(self, process: Process, is_sound: bool) -> int:
        """Returns the exit status of one that is ended."""
        with self._changed:
            self._changed.notify_all()
            if is_sound and process in self._processes and self._still_fits():
                self._idle.append(process)
                return 0
            return self._end(process)

    def _end(self, process: Process) -> int:
        status = process.template.end(process)
        if process in self._processes:
            self._processes.remove(process)
            self._pay()
        return status

    def _still_fits(self) -> bool:
        """If not, a process is ended. One that takes its place starts without what it had gathered."""
        began, used = time.monotonic(), time.thread_time()
        if began < self._measure_at or not self._template:
            return True
        self._template_bytes = memory_of(self._template.pid)
        for process in self._processes:
            process.nbytes = memory_of(process.pid)
        self._measure_at = began + max(_MEASURE_SECONDS, (time.thread_time() - used) / _MEASURING_SHARE)
        return self._pay()

    def _pay(self, more: int = 0) -> bool:
        """For what was last measured, and for `more` processes like the largest."""
        largest = max([_LEAST_PROCESS_BYTES, *(process.nbytes for process in self._processes)])
        others = max(0, sum(process.nbytes or largest for process in self._processes) + (more - 1) * largest)
        return self._memory.hold(self._template_bytes + largest, others + sum(file.nbytes for file in self._files))
