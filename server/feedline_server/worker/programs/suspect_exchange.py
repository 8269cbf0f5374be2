"""Keeps the suspects of a worker's programs in step with the control plane's, and so with all other workers'."""

import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Mapping

from feedline._service.rest import ControlPlane
from feedline.errors import FeedlineError
from feedline_server.engine.compile.program import Program

log = logging.getLogger("feedline.worker")

_LOOK_SECONDS = 0.25
_ASK_SECONDS = 2.0


class SuspectExchange:
    """During an outage of the control plane, what is new waits here."""

    def __init__(self, control: ControlPlane) -> None:
        self._control = control
        self._versions = weakref.WeakKeyDictionary[Program, str]()
        self._lock = threading.Lock()
        self._stored: Mapping[str, list[int]] = {}  # as last heard

    def add(self, program: Program, version: str) -> None:
        """Before its first batch."""
        with self._lock:
            self._versions[program] = version
        program.suspect(self._ask({version: []}).get(version, ()))

    def run(self, stopped: threading.Event) -> None:
        asked_at, sent = 0.0, dict[str, list[int]]()
        while not stopped.wait(_LOOK_SECONDS):
            if (known := self._known()) and (known != sent or time.monotonic() > asked_at + _ASK_SECONDS):
                self._take(self._ask(known))
                asked_at, sent = time.monotonic(), known

    def _known(self) -> dict[str, list[int]]:
        known: dict[str, list[int]] = {}
        with self._lock:
            for program, version in self._versions.items():
                known[version] = sorted(program.suspects.union(known.get(version, ())))
        return known

    def _take(self, stored: Mapping[str, list[int]]) -> None:
        with self._lock:
            for program, version in self._versions.items():
                program.suspect(stored.get(version, ()))
        for version, samples in stored.items():
            if len(samples) > len(self._stored.get(version, ())):
                words = "the registry has %d samples of version %s that have done harm, which are tried apart first"
                log.info(words, len(samples), version)
        self._stored = stored or self._stored

    def _ask(self, known: Mapping[str, list[int]]) -> Mapping[str, list[int]]:
        with contextlib.suppress(FeedlineError):
            return self._control.json("PUT", "/internal/v1/suspects", _ASK_SECONDS, json={"versions": known})
        return {}
