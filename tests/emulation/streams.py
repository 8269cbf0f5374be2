"""Streams whose work runs as late as it may: when something waits for it."""

import collections
import itertools
import threading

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

    def synchronize(self):
        with _running:
            while self.pending:
                self.pending.popleft()()

    def __enter__(self):
        vars(local).setdefault("stack", []).append(self)
        return self

    def __exit__(self, *_):
        local.stack.pop()


default = Stream()


def get_current_stream():
    return (getattr(local, "stack", None) or [default])[-1]


class Event:
    def __init__(self, block=False, disable_timing=False):
        self.done = True

    def record(self, stream):
        self.stream, self.done = stream, False
        stream.pending.append(lambda: setattr(self, "done", True))

    def synchronize(self):
        with _running:
            while not self.done:
                self.stream.pending.popleft()()
