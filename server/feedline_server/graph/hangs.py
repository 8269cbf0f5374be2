"""Gives up on a sample that hangs a decoder's library.

No thread can be taken out of native code. So libraries are called on a spare thread, which the caller watches and can
leave behind. The limit is on that thread's CPU time, which neither storage nor a busy machine adds to.
"""

import collections
import contextlib
import ctypes
import hashlib
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import SampleError

_VARIABLE, _DEFAULT_SECONDS = "FEEDLINE_DECODE_SECONDS", 10.0
# Each adds a tenth to the limit. By default that is several times what lossless JPEG 2000, the slowest format, takes.
_FILE_BYTES, _DECODED_BYTES = 500_000, 10_000_000
_LOOK_SECONDS = 0.25
# A library that waits for ever uses no CPU time. Such a wait counts for less, since it may be for a page from a disk.
_WEIGHT_OF_WAITING = 1 / 3
_IDLE_SECONDS = 1.0

# The files that have hung, so that none takes a second thread: for each size, their digests.
_hung: dict[int, set[str]] = {}

_own = threading.local()
_idle = collections.deque["_Spare"]()
_busy: set["_Spare"] = set()
_left_behind: list[threading.Thread] = []
os.register_at_fork(after_in_child=_idle.clear)
os.register_at_fork(after_in_child=_busy.clear)


class HarmfulSampleError(SampleError):
    """It hangs a thread or kills a process, so a worker should meet it in a process that it can spare."""


class _LeftBehind(BaseException):
    """Libraries catch every Exception."""


class _Call(NamedTuple):
    row: int
    file: np.ndarray
    decoded_bytes: int

    @property
    def seconds(self) -> float:
        tenths = 10 + self.file.nbytes // _FILE_BYTES + self.decoded_bytes // _DECODED_BYTES
        return _least_seconds() * tenths / 10

    @property
    def digest(self) -> str:
        return f"{self.seconds} {hashlib.sha256(self.file.data).hexdigest()}"

    def error(self) -> HarmfulSampleError:
        return HarmfulSampleError(
            self.row,
            f"it hangs the decoder, which has not finished with it after {self.seconds:g} s. Replace or remove the "
            f"file. If it is sound, raise {_VARIABLE} where it is decoded.",
        )


def run_watched(work: Callable[[], None]) -> None:
    """Call `work`, and raise a SampleError if it stays for too long in one `limited` block."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return work()
    try:
        spare = _idle.pop()
    except IndexError:
        spare = _Spare()
    spare.run(work)


@contextlib.contextmanager
def limited(row: int, file: np.ndarray, decoded_bytes: int = 0) -> Iterator[None]:
    """Within `run_watched`, for a library's work on one file.

    The block may outlast its batch, so it must not write to the batch's destination. What follows it then never runs.
    """
    call, spare = _Call(row, file, decoded_bytes), getattr(_own, "spare", None)
    if file.nbytes in _hung and call.digest in _hung[file.nbytes]:
        raise call.error()
    if spare:
        spare.call = call
    try:
        yield
    finally:
        if spare:
            spare.end_call()


def renew_limit() -> None:
    """Within `limited`: one of a bounded number of steps is done, and the next has the whole time again."""
    if spare := getattr(_own, "spare", None):
        spare.steps += 1


@contextlib.contextmanager
def unlimited() -> Iterator[None]:
    """Within `limited`, for a wait that is not the file's fault, as for storage."""
    spare = getattr(_own, "spare", None)
    if call := spare and spare.call:
        spare.end_call()
    try:
        yield
    finally:
        if spare:
            spare.call = call


def is_any_limited() -> bool:
    """Whether some thread is at work that will end, one way or the other."""
    return any(spare.call for spare in _busy.copy())


def known() -> list[tuple[int, str]]:
    """The files that have hung, for another process to `learn`."""
    return [(size, digest) for size, digests in _hung.copy().items() for digest in digests.copy()]


def learn(files: Iterable[tuple[int, str]]) -> None:
    for size, digest in files:
        _hung.setdefault(size, set()).add(digest)


def thread_time() -> float:
    """This thread's CPU time, with that of the work that it has watched."""
    return time.thread_time() + getattr(_own, "watched_seconds", 0.0)


def stuck_threads() -> int:
    """How many were left behind, and are still in their library."""
    return sum(thread.is_alive() for thread in _left_behind)


def _least_seconds() -> float:
    given = os.environ.get(_VARIABLE) or _DEFAULT_SECONDS
    with contextlib.suppress(ValueError):
        if 0 < float(given) < math.inf:
            return float(given)
    raise ArgumentError(f"{_VARIABLE} must be a number of seconds above 0, not {given!r}.")


class _Spare:
    """A thread that does one caller's work at a time."""

    def __init__(self) -> None:
        _least_seconds()  # refused now, since an error in `run` could not stop the work
        self.call: _Call | None = None
        self.steps = 0
        self._is_left_behind = False
        self._lock = threading.Lock()  # a call either ends or is given up
        self._work = queue.SimpleQueue[Callable[[], None]]()
        self._outcomes = queue.SimpleQueue[tuple[float, list[BaseException]]]()
        self._thread = threading.Thread(target=self._serve, name="feedline-decode", daemon=True)
        self._thread.start()

    def run(self, work: Callable[[], None]) -> None:
        self._work.put(work)
        _busy.add(self)
        try:
            seconds, errors = self._outcome()
        finally:
            _busy.discard(self)
        if not self._is_left_behind:
            _idle.append(self)
        _own.watched_seconds = getattr(_own, "watched_seconds", 0.0) + seconds
        if errors:
            raise errors.pop()  # or its traceback would hold it, and the batch, in a cycle

    def end_call(self) -> None:
        with self._lock:
            if self._is_left_behind:
                raise _LeftBehind
            self.call = None

    def _outcome(self) -> tuple[float, list[BaseException]]:
        seen, steps, clock, spent = None, 0, 0.0, 0.0
        while True:
            with contextlib.suppress(queue.Empty):
                return self._outcomes.get(timeout=_LOOK_SECONDS)
            with self._lock:
                if not (call := self.call):
                    continue
                assert self._thread.ident
                before, clock = clock, time.clock_gettime(time.pthread_getcpuclockid(self._thread.ident))
                # Looks are counted, and not the time between them, in which the whole process may have been stopped.
                is_same = call is seen and steps == self.steps
                spent = spent + (clock - before or _LOOK_SECONDS * _WEIGHT_OF_WAITING) if is_same else 0.0
                seen, steps = call, self.steps
                if spent > call.seconds:
                    self._leave_behind(call)
                    return spent, [call.error()]

    def _leave_behind(self, call: _Call) -> None:
        """A loop in Python ends. A native one goes on, but only on a core that nothing else wants."""
        self._is_left_behind = True
        learn([(call.file.nbytes, call.digest)])
        _left_behind.append(self._thread)
        assert self._thread.ident and self._thread.native_id
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread.ident), ctypes.py_object(_LeftBehind))
        with contextlib.suppress(AttributeError, OSError):
            os.sched_setscheduler(self._thread.native_id, os.SCHED_IDLE, os.sched_param(0))

    def _serve(self) -> None:
        _own.spare = self
        with contextlib.suppress(_LeftBehind):
            while work := self._next_work():
                began, errors = time.thread_time(), []
                try:
                    work()
                except BaseException as error:
                    errors.append(error)
                del work  # or an idle thread would keep the batch's memory
                if self._is_left_behind:
                    errors.clear()
                    break
                self._outcomes.put((time.thread_time() - began, errors))
        self.call = None

    def _next_work(self) -> Callable[[], None] | None:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._work.get(timeout=_IDLE_SECONDS)
            with contextlib.suppress(ValueError, IndexError):  # a caller has it, or is changing the deque
                _idle.remove(self)
                return None
