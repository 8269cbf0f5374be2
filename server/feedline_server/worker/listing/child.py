"""What a listing's process runs. `processes` is the other end.

It is sent a version's description, an earlier snapshot, which may be empty, and what earlier tries have crashed on. Its
messages are JSON lists that start with their kind, and each is followed by a snapshot or by no bytes:

progress   Samples listed, and bytes summed and to sum. It is sent only if there has been some progress.
outage     Why it waits for a store, or null once it no longer does.
trying     The files that a library is now at work on.
allow      The graph has user code. Answered with null, unless the worker refuses that and ends the process.
learn      With the listing so far. Answered with what the trial process has found out about the code.
done       With the snapshot. The process then waits for the next version, as it does after an error.
error      Its type and its message.
"""

import contextlib
import json
import logging
import math
import resource
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from feedline._core.error_codes import encode_error
from feedline.errors import FeedlineError, LimitError, StateError
from feedline_server.data.listing import crashes
from feedline_server.data.listing.listing import Listing
from feedline_server.data.listing.snapshot import dump_snapshot, load_snapshot
from feedline_server.data.storage import progress
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import list_dataset
from feedline_server.engine.core import Engine
from feedline_server.engine.user_code import dump_types, learn_types, with_code
from feedline_server.graph.hangs import is_any_limited
from feedline_server.native.compile_activity import is_compiling

log = logging.getLogger("feedline.worker")

_REPORT_SECONDS = 0.2


def run_listings(roots: Roots, worker: Connection) -> None:
    """Until the worker closes the connection."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # when memory runs out, this goes and the worker stays
    roots.stores.outages.seconds = math.inf  # the control plane says when to give up
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            _Job(roots, worker).run(worker.recv_bytes(), worker.recv_bytes(), worker.recv_bytes())


def graph_in(description: bytes) -> CheckedGraph:
    return CheckedGraph(json.loads(description)["graph"])


class _Job:
    def __init__(self, roots: Roots, worker: Connection) -> None:
        self._roots, self._worker = roots, worker
        self._listed, self._summed = 0, (0, 0)
        self._sending = threading.Lock()

    def run(self, description: bytes, earlier: bytes, suspects: bytes) -> None:
        crashes.begin(json.loads(suspects), lambda names: self._send("trying", names))
        try:
            with self._reporting():
                snapshot = self._snapshot(graph_in(description), _listings_in(earlier))
        except MemoryError:
            self._send("error", *encode_error(LimitError("listing the data set needs more memory than there is.")))
        except Exception as error:
            if not isinstance(error, FeedlineError):
                log.exception("a listing failed")
            self._send("error", *encode_error(error))
        else:
            self._send("done", snapshot=snapshot)

    def _snapshot(self, graph: CheckedGraph, earlier: list[Listing]) -> bytes:
        if graph.user_code:
            self._ask("allow")  # before a listing, which may take minutes
        listings = list_dataset(graph, self._roots, self._on_listed, earlier, self._on_summed)
        if not graph.typed_by_trial:
            return dump_snapshot(listings)
        if not graph.user_code:
            learn_types(graph, Engine(None, 1))
            return with_code(dump_snapshot(listings), dump_types(graph), {})
        findings = self._ask("learn", dump_snapshot(listings, compress=False))
        for listing, probe in zip(listings[: len(graph.readers)], findings["probes"], strict=True):
            listing.facts.update({"probe": probe} if probe else {})
        return with_code(dump_snapshot(listings), findings["types"].encode(), findings["files"])

    def _on_listed(self, count: int) -> None:
        self._listed += count

    def _on_summed(self, done: int, total: int) -> None:
        self._summed = done, total

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        ended, outages = threading.Event(), self._roots.stores.outages

        def report() -> None:
            before, cause = None, None
            with contextlib.suppress(ConnectionError):
                while not ended.wait(_REPORT_SECONDS):
                    now = self._listed, self._summed, progress.steps()
                    if now != before or is_compiling() or is_any_limited():
                        self._send("progress", *now[:2])
                        before = now
                    if outages.cause != cause:
                        self._send("outage", cause := outages.cause)

        thread = threading.Thread(target=report, name="feedline-progress")
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _ask(self, kind: str, snapshot: bytes = b"") -> Any:
        self._send(kind, snapshot=snapshot)
        return json.loads(self._worker.recv_bytes())

    def _send(self, *message: object, snapshot: bytes = b"") -> None:
        with self._sending:
            self._worker.send_bytes(json.dumps(message).encode())
            self._worker.send_bytes(snapshot)


def _listings_in(snapshot: bytes) -> list[Listing]:
    try:
        return load_snapshot(snapshot)
    except StateError:  # it is empty or damaged, and would only have spared some reading
        return []
