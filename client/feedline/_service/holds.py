"""Tells the control plane which versions this process needs, so that none of them is pruned.

Workers report what they are serving. Only the client knows of an idle runner, of a loader that has lost its workers,
and of a version that it has registered and not yet opened.
"""

import contextlib
import logging
import os
import queue
import threading
import weakref
from collections.abc import Mapping
from typing import Any

from feedline._core import timing
from feedline._core.deadline import Deadline
from feedline._service.credentials import Credentials
from feedline._service.readiness import Wanted, describe
from feedline._service.rest import ControlPlane
from feedline.errors import FeedlineError

_THREAD = "feedline-hold-versions"

# httpx logs each request at INFO, which would fill a trainer's log.
logging.getLogger("httpx").addFilter(lambda record: record.threadName != _THREAD)


class Hold:
    """Keeps a version in use for as long as this object lives."""

    def __init__(self, control: ControlPlane, description: Mapping[str, Any]) -> None:
        self.service = control.url, control.credentials
        self.version = description["name"], description["version"], description["digest"]
        _renewer.add(self)


class _Renewer:
    """Its thread runs while there are holds."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._holds = weakref.WeakSet[Hold]()
        self._lock = threading.Lock()
        self._released = queue.SimpleQueue[None]()  # safe in a finalizer
        self._is_running = False

    def add(self, hold: Hold) -> None:
        weakref.finalize(hold, self._released.put, None).atexit = False
        with self._lock:
            self._holds.add(hold)
            if not self._is_running:
                threading.Thread(target=self._run, name=_THREAD, daemon=True).start()
                self._is_running = True

    def _run(self) -> None:
        renewal = Deadline(timing.HOLD_INTERVAL)
        while held := self._held():
            if not renewal.left:
                renewal = Deadline(timing.HOLD_INTERVAL)
                for service, version in held:
                    _renew(*service, *version)
            with contextlib.suppress(queue.Empty):
                self._released.get(timeout=renewal.left)

    def _held(self) -> set[tuple[Any, Any]]:
        with self._lock:
            held = {(hold.service, hold.version) for hold in self._holds}
            self._is_running = bool(held)
        return held


def _renew(url: str, credentials: Credentials, name: str, version: str, digest: str | None) -> None:
    with contextlib.suppress(FeedlineError):
        # Not the client's own, whose locks a forked child could find taken by this thread.
        describe(ControlPlane(url, timing.WORKER_LIST_TIMEOUT, credentials), name, Wanted(version, digest), graph=False)


_renewer = _Renewer()
os.register_at_fork(after_in_child=_renewer.reset)
