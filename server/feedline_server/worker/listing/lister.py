"""Runs the listings that the control plane gives this worker, and reports how they go and how they end."""

import contextlib
import itertools
import json
import logging
import signal
import socket
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from feedline._core.error_codes import decode_error, encode_error
from feedline._service.rest import ControlPlane
from feedline.errors import DataError, FeedlineError, NotFoundError, UnavailableError
from feedline_server.user_code.faults import describe_exit
from feedline_server.worker.isolation.crash_check import CrashCheck
from feedline_server.worker.listing.child import graph_in
from feedline_server.worker.listing.processes import ListingProcess, ListingProcesses
from feedline_server.worker.programs.uploaded_code import fetch_bundles

log = logging.getLogger("feedline.worker")

_REPORT_AGAIN_SECONDS = 2
# Keeps a failure's report within what the control plane accepts.
_REASON_CHARACTERS = 10_000
# Other signals come from outside, and say nothing of a file.
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP)
# Each file that crashes takes two. With more than this, it is likelier that the library is broken.
_MOST_TRIES = 64


class _LostError(DataError):
    """The listing's process is gone, and has not said why."""


class _DroppedError(FeedlineError):
    """There is nothing to report. The control plane hands the version out again, if it still wants it."""


class _Job:
    def __init__(self, pipeline: str, version: str) -> None:
        self.pipeline, self.version = pipeline, version
        self.path = f"/internal/v1/versions/{version}"
        self.process: ListingProcess | None = None
        self.is_wanted = True
        self.listed, self.summed = 0, (0, 0)
        self.outage: str | None = None
        self.trying: list[str] = []
        self.suspects: dict[str, str | None] = {}  # as data/listing/crashes.py has them
        self.began = time.monotonic()
        # When its process last got on. None while it waits for something that has a time limit of its own.
        self.advanced: float | None = None

    def learn_from(self, status: int) -> bool:
        """Whether another try may get further than the one that has ended so."""
        trying, self.trying = self.trying, []
        if -status not in _CRASHES or not trying:
            return False
        if len(trying) == 1 and trying[0] in self.suspects:
            self.suspects[trying[0]] = f"listing it {describe_exit(status)}. Replace or remove the file."
            log.warning("listing %s %s", trying[0], describe_exit(status))
        else:
            self.suspects = dict.fromkeys(trying) | self.suspects
        return True

    def progress(self) -> dict[str, Any]:
        now = time.monotonic()
        advanced = self.advanced or now
        times = {"worked": int(advanced - self.began), "stalled": max(0, int(now - advanced))}
        return {"listed": self.listed, "summed": self.summed, "outage": self.outage, **times}


class Lister:
    def __init__(
        self,
        control: ControlPlane,
        worker_id: str,
        processes: ListingProcesses,
        crash_check: CrashCheck,
        allows_code: bool,
    ) -> None:
        self._control, self._worker_id = control, worker_id
        self._processes, self._crash_check = processes, crash_check
        self._allows_code = allows_code
        self._jobs: dict[str, _Job] = {}  # by version
        self._stopped = threading.Event()

    def progress(self) -> dict[str, dict[str, Any]]:
        return {version: job.progress() for version, job in self._jobs.copy().items()}

    def follow(self, start: Sequence[Mapping[str, str]], stop: Collection[str]) -> None:
        """Do as the answer to a heartbeat says."""
        for job in filter(None, map(self._jobs.get, stop)):
            job.is_wanted = False
        for given in start:
            if given["version"] not in self._jobs:
                job = self._jobs[given["version"]] = _Job(**given)
                threading.Thread(target=self._run, args=[job], name="feedline-listing", daemon=True).start()
        self._processes.end_idle()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self, job: _Job) -> None:
        log.info("this worker is listing the data set of '%(pipeline)s'", {"pipeline": job.pipeline})
        try:
            try:
                self._report(job, "snapshot", content=self._snapshot(job))
            except _DroppedError:
                raise
            except Exception as error:
                if not isinstance(error, FeedlineError) and not self._stopped.is_set():
                    log.exception("listing '%s' failed", job.pipeline)
                kind, message = encode_error(error)
                failure = {"worker": self._worker_id, "host": socket.gethostname(), "error": kind}
                failure["reason"] = message[:_REASON_CHARACTERS]
                self._report(job, "failure", json=failure | {"is_lost": isinstance(error, _LostError)})
        except FeedlineError as error:
            log.warning("gave up the listing of '%s': %s", job.pipeline, error)
        finally:
            del self._jobs[job.version]
            if job.process:
                job.process.end()

    def _snapshot(self, job: _Job) -> bytes:
        description, earlier = self._fetch(job)
        for _ in range(_MOST_TRIES):
            if isinstance(outcome := self._try(job, description, earlier), bytes):
                return outcome
            if not job.learn_from(status := outcome):
                break
        culprits = [name for name, reason in job.suspects.items() if reason]
        where = f", as do {len(culprits)} of its files alone, such as {culprits[0]}" if culprits else ""
        raise _LostError(f"it {describe_exit(status)}{where}." if status else "its process was lost.")

    def _try(self, job: _Job, description: bytes, earlier: bytes) -> bytes | int:
        """The snapshot, or the exit status of a process that has died. That is 0 if it is not known."""
        try:
            process = job.process = self._processes.take()
        except OSError as error:
            raise _LostError(
                f"no process could be started for it ({error}). If that lasts, restart the worker."
            ) from None
        outcome = None
        try:
            with contextlib.suppress(EOFError, OSError):
                outcome = self._converse(job, process, description, earlier)
        finally:
            job.advanced = None
            if self._processes.release(process, is_reusable=outcome is not None):
                job.process = None
        if outcome is None:
            job.process = None
            return process.end() or 0
        if isinstance(outcome, FeedlineError):
            raise outcome
        return outcome

    def _fetch(self, job: _Job) -> tuple[bytes, bytes]:
        """Both stay bytes here, since parsing a large graph would hold the GIL."""
        try:
            found = self._control.request("GET", f"/v1/pipelines/{job.pipeline}", params={"version": job.version})
            with contextlib.suppress(NotFoundError):
                return found.content, self._control.request("GET", f"{job.path}/earlier-snapshot").content
        except UnavailableError as error:
            raise _DroppedError(str(error)) from None
        return found.content, b""

    def _converse(
        self, job: _Job, process: ListingProcess, description: bytes, earlier: bytes
    ) -> bytes | FeedlineError:
        connection = process.child.connection
        job.advanced = time.monotonic()
        connection.send_bytes(description)
        connection.send_bytes(earlier)
        connection.send_bytes(json.dumps(job.suspects).encode())
        while job.is_wanted and not self._stopped.is_set():
            if not (received := self._processes.receive(process)):
                continue
            if received[0][0] == "outage":  # which is no progress
                job.outage = received[0][1]
                continue
            job.advanced = None
            match received:
                case ["progress", listed, summed], _:
                    job.listed, job.summed = listed, summed
                case ["trying", names], _:
                    job.trying = names
                case ["allow"], _:
                    self._crash_check.require_allowed(graph := graph_in(description))
                    try:
                        fetch_bundles(self._control, graph, self._allows_code)
                    except UnavailableError as error:
                        raise _DroppedError(str(error)) from None
                    connection.send_bytes(b"null")
                case ["learn"], snapshot:
                    connection.send_bytes(json.dumps(self._crash_check.learn_code(graph, snapshot)._asdict()).encode())
                case ["error", kind, message], _:
                    return decode_error(kind, message)
                case ["done"], snapshot:
                    return snapshot
            job.advanced = time.monotonic()
        raise _DroppedError("it is no longer wanted.")

    def _report(self, job: _Job, what: str, **body: Any) -> None:
        """A listing may have taken many minutes, so it is kept through an outage or a full disk."""
        if what == "failure" and self._stopped.is_set():  # it may be of the stopping, and another worker will list
            raise _DroppedError("the worker is stopping.")
        for attempt in itertools.count():
            try:
                self._control.request("PUT", f"{job.path}/{what}", **body)
                return
            except UnavailableError as error:
                if not attempt:
                    log.warning("will keep trying to report the listing of '%s': %s", job.pipeline, error)
                if self._stopped.wait(_REPORT_AGAIN_SECONDS):
                    raise _DroppedError(str(error)) from None
