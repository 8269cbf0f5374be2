"""Streams whose work runs as late as it may: when something waits for it."""

import collections
import ctypes
import itertools
import threading
import time

from tests.emulation import captures, memory

local = threading.local()
by_handle = {}
# Kernels keep their thread and block numbers in globals, so only one may run at a time.
_running = threading.RLock()
_handles = itertools.count()


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr = next(_handles)
        self.pending = collections.deque()
        by_handle[self.ptr] = self

    def run_until(self, is_done):
        if not is_done():
            with _running, memory.accessible():
                was_running, local.is_running = is_running(), True
                try:
                    while not is_done():
                        self.pending.popleft()()
                finally:
                    local.is_running = was_running

    def run_all(self):
        self.run_until(lambda: not self.pending)

    def synchronize(self):
        captures.unsafe_call()
        with _running:  # another thread may be in the middle of the last item
            self.run_all()

    def begin_capture(self, mode):
        captures.begin(self)

    def end_capture(self):
        captures.end(self)

    def __enter__(self):
        vars(local).setdefault("stack", []).append(self)
        return self

    def __exit__(self, *_):
        local.stack.pop()


default = Stream()


def is_running():
    """Whether this thread is in the middle of some stream's work, as a finalizer's may be."""
    return getattr(local, "is_running", False)


def get_current_stream():
    return (getattr(local, "stack", None) or [default])[-1]


def copy_later(target, source, nbytes, stream):
    assert memory.is_on_device(target, nbytes) | memory.is_on_device(source, nbytes), "neither is the device's"
    by_handle[stream].pending.append(lambda: ctypes.memmove(target, source, nbytes))


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.done, self.timed, self.stream, self.captured = True, not disable_timing, default, False

    def record(self, stream):
        # On an idle stream it happens at once, though nothing can tell before a wait.
        at_once = None if stream.pending else time.perf_counter()

        def happen():
            self.done, self.time = True, at_once or time.perf_counter()

        self.stream, self.done, self.captured = stream, False, stream in captures.valid
        stream.pending.append(happen)

    def query(self):
        captures.conflicting_call() if self.captured else captures.unsafe_call()
        return self.done

    def synchronize(self):
        self.query()
        self.stream.run_until(lambda: self.done)


def get_elapsed_time(start, end):
    assert start.timed and end.timed and start.done and end.done, "CUDA would refuse these events"
    return (end.time - start.time) * 1000
