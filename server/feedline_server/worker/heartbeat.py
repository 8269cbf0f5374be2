"""Tells the control plane that this worker is up, and lists the data sets that it answers with.

The control plane holds each heartbeat until it has work or a second has passed, so a registration
starts at once and the control plane never has to call a worker.
"""

import contextlib
import itertools
import logging
import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from feedline._core.error_codes import encode_error
from feedline._service.rest import ControlPlane
from feedline.errors import FeedlineError, NotFoundError, StateError, UnavailableError
from feedline_server.data.listing.listing import Listing
from feedline_server.data.listing.snapshot import dump_snapshot, load_snapshot
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from feedline_server.engine.user_code import with_code
from feedline_server.worker.isolation.crash_check import CrashCheck
from feedline_server.worker.programs.uploaded_code import fetch_bundles
from feedline_server.worker.programs.versions import fetch_graph

log = logging.getLogger("feedline.worker")

_RETRY_SECONDS = 0.5
_ANSWER_SECONDS = 5
_REPORT_AGAIN_SECONDS = 2
# Keeps a failure's report within what the control plane accepts.
_REASON_CHARACTERS = 10_000


@dataclass
class _Progress:
    listed: int = 0  # samples
    summed: tuple[int, int] = (0, 0)  # bytes so far, and in all


class Heartbeat:
    """`has_joined` stays set through an outage of the control plane, in which the worker goes on serving."""

    def __init__(
        self,
        control: ControlPlane,
        roots: Roots,
        worker_id: str,
        status: Callable[[], dict[str, Any]],
        crash_check: CrashCheck,
        allows_code: bool,
    ) -> None:
        self._allows_code = allows_code
        self.has_joined = False
        self._crash_check = crash_check
        self._control = control
        self._roots = roots
        self._path = f"/internal/v1/workers/{worker_id}"
        self._status = status
        self._listing: dict[str, _Progress] = {}  # by version
        self._unwanted: list[str] = []
        self._stopped = threading.Event()
        threading.Thread(target=self._beat, name="feedline-heartbeat", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        with contextlib.suppress(FeedlineError):
            self._control.request("DELETE", self._path, 0.3)

    def _beat(self) -> None:
        connected, warned_of = False, None
        while not self._stopped.is_set():
            try:
                listing = {version: asdict(progress) for version, progress in self._listing.copy().items()}
                body = self._status() | {"listing": listing}
                answer = self._control.json("PUT", self._path, _ANSWER_SECONDS, json=body)
            except FeedlineError as error:
                # A refusal that follows an outage is news: waiting will not end it.
                if type(error) is not warned_of and not self._stopped.is_set():
                    log.warning("will keep trying the control plane: %s", error)
                connected, warned_of = False, type(error)
                self._stopped.wait(_RETRY_SECONDS)
                continue
            if not connected:
                log.info("joined the control plane at %s", self._control.url)
                self.has_joined, connected, warned_of = True, True, None
            self._unwanted = answer["stop"]
            for job in answer["list"]:
                if job["version"] not in self._listing:
                    self._listing[job["version"]] = _Progress()
                    threading.Thread(target=self._list, kwargs=job, name="feedline-listing", daemon=True).start()

    def _list(self, pipeline: str, version: str) -> None:
        log.info("this worker is listing the data set of '%(pipeline)s'", {"pipeline": pipeline})
        path = f"/internal/v1/versions/{version}"
        try:
            try:
                snapshot = self._snapshot(fetch_graph(self._control, pipeline, version)[0], version, path)
                self._report(pipeline, f"{path}/snapshot", content=snapshot)
            except UnavailableError:
                raise
            except Exception as error:
                if self._stopped.is_set():  # its threads are being ended, and another worker will list the version
                    return
                if not isinstance(error, FeedlineError):
                    log.exception("listing '%s' failed", pipeline)
                kind, message = encode_error(error)
                self._report(pipeline, f"{path}/failure", json={"error": kind, "reason": message[:_REASON_CHARACTERS]})
        except FeedlineError as error:
            # The control plane hands the job out again once this worker stops reporting it.
            log.warning("could not report the listing of '%s': %s", pipeline, error)
        finally:
            del self._listing[version]

    def _snapshot(self, graph: CheckedGraph, version: str, path: str) -> bytes:
        progress = self._listing[version]

        def on_listed(count: int) -> None:
            progress.listed += count

        def on_summed(done: int, total: int) -> None:
            if version in self._unwanted:
                raise UnavailableError("it is no longer wanted.")
            progress.summed = done, total

        self._crash_check.require_allowed(graph)  # before a listing, which may take minutes
        fetch_bundles(self._control, graph, self._allows_code)
        earlier: list[Listing] = []
        with contextlib.suppress(NotFoundError, StateError):  # there is none, or it is damaged
            earlier = load_snapshot(self._control.request("GET", f"{path}/earlier-snapshot").content)
        listings = list_dataset(graph, self._roots, on_listed, earlier, on_summed)
        if not graph.user_code:
            return dump_snapshot(listings)
        findings = self._crash_check.learn_code(graph, dump_snapshot(listings, compress=False))
        for listing, probe in zip(listings, findings.probes, strict=True):
            listing.facts.update({"probe": probe} if probe else {})
        return with_code(dump_snapshot(listings), findings.types.encode(), findings.files)

    def _report(self, pipeline: str, path: str, **body: Any) -> None:
        """A listing may have taken many minutes, so it is kept through an outage or a full disk."""
        for attempt in itertools.count():
            try:
                self._control.request("PUT", path, **body)
                return
            except UnavailableError as error:
                if not attempt:
                    log.warning("will keep trying to report the listing of '%s': %s", pipeline, error)
                if self._stopped.wait(_REPORT_AGAIN_SECONDS):
                    raise
