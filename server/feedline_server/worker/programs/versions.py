"""The pipeline versions that a worker has fetched from the control plane and compiled."""

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from feedline._core.error_codes import blaming_the_worker
from feedline._service.rest import ControlPlane
from feedline.errors import NotFoundError
from feedline_server.data.listing.snapshot import load_snapshot
from feedline_server.data.storage.roots import Roots
from feedline_server.data.storage.status import time_of
from feedline_server.engine.compile.checked_graph import CheckedGraph
from feedline_server.engine.compile.dataset import attach_dataset
from feedline_server.engine.compile.program import Program
from feedline_server.engine.user_code import code_in, pool_setup, restore_code
from feedline_server.graph.memo import MemoSpace
from feedline_server.ops.readers.fetch.cache import CachePartition, FileCache
from feedline_server.user_code.packages import Packages
from feedline_server.user_code.pool.pool import Pool
from feedline_server.worker.memory.budget import Account, Budget
from feedline_server.worker.memory.pool_memory import BudgetedPoolMemory
from feedline_server.worker.programs.suspect_exchange import SuspectExchange
from feedline_server.worker.programs.uploaded_code import fetch_bundles
from feedline_server.worker.programs.with_inputs import ProgramsWithInputs

# Their graphs and constants count against no budget.
_MOST_IDLE_VERSIONS = 16
_LONGEST_ID = 80
_JUST_LEFT_SECONDS = 3

# A pipeline's name, and a version's id and digest. With user code each registration has an id, and so an entry.
_Key = tuple[str, str, str]


def fetch_graph(control: ControlPlane, name: str, version: str, digest: str = "") -> tuple[CheckedGraph, Any]:
    """And the description of the version that it is from, which is another with the digest if this one is gone."""
    found = control.json("GET", f"/v1/pipelines/{name}", params={"version": version, "digest": digest or None})
    return CheckedGraph(found["graph"]), found


class CodeSettings(NamedTuple):
    packages: Packages
    allows_uploads: bool
    processes: int


class _Entry:
    def __init__(self) -> None:
        # Ranks start together: one of them loads the version, and the rest wait.
        self.loading = threading.Lock()
        self.program: Program | ProgramsWithInputs | None = None
        self.version = ""  # its own id
        self.pool: Pool | None = None
        self.account = Account()
        self.users = 0
        self.has_used_pool = False  # by loaders that have all gone

    def stop_used_pool(self) -> None:
        """Hold `loading`, and not the lock of all versions: a pool that is importing stops only after that."""
        if self.has_used_pool and (pool := self.pool):
            self.has_used_pool = False
            pool.stop()

    @property
    def ends_with_its_loaders(self) -> bool:
        """Nothing checks what uploaded code has read and kept, so the next job must get new processes."""
        return isinstance(self.program, Program) and any(op.code for op in self.program.graph.python_calls)


class Versions:
    """Listings and pools count against `budget`."""

    def __init__(
        self,
        control: ControlPlane,
        roots: Roots,
        on_gpu: bool,
        cache: FileCache | None,
        memos: MemoSpace,
        budget: Budget,
        code: CodeSettings,
    ) -> None:
        self.suspects = SuspectExchange(control)
        self._code = code
        self._control = control
        self._roots = roots
        self._on_gpu = on_gpu
        self._cache = cache
        self._memos = memos
        self._budget = budget
        self._entries: dict[_Key, _Entry] = {}
        self._idle_since: dict[_Key, float] = {}  # oldest first
        # By version and reader. These files were checked against the listing, so all of its entries share them.
        self._partitions = weakref.WeakValueDictionary[tuple[str, int], CachePartition]()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    @contextlib.contextmanager
    def using(self, name: str, version: str, digest: str = "") -> Iterator[Program | ProgramsWithInputs]:
        """The version stays loaded, and keeps its cached files, for the length of the block."""
        if not (version.isascii() and version.isalnum() and max(len(version), len(digest)) <= _LONGEST_ID):
            raise NotFoundError(f"pipeline '{name}' has no version {version[:_LONGEST_ID]!r}.")
        key = name, version, digest
        with contextlib.ExitStack() as stack:
            with self._lock:
                entry = self._entries.setdefault(key, _Entry())
                self._idle_since.pop(key, None)
                entry.users += 1
            stack.callback(self._leave, key)
            with entry.loading, blaming_the_worker():
                entry.program = entry.program or self._load(*key, entry)
                entry.stop_used_pool()
                if entry.pool:
                    entry.pool.start()
            for reader in entry.program.graph.readers:
                if reader.cache_partition:
                    stack.enter_context(reader.cache_partition.in_use())
            yield entry.program

    def own_id(self, name: str, version: str, digest: str) -> str:
        """Of a version that is in use under this id."""
        return self._entries[name, version, digest].version

    def in_use(self) -> list[str]:
        """Their own ids. A runner's call may come and go between two heartbeats, so those just left count too."""
        with self._lock:
            lately = time.monotonic() - _JUST_LEFT_SECONDS
            used = (entry for key, entry in self._entries.items() if self._idle_since.get(key, math.inf) > lately)
            return sorted({entry.version for entry in used if entry.version})

    def unload_oldest(self, idle_before: float = math.inf) -> bool:
        """Whether there was an idle version to unload."""
        with self._lock:
            key = next(iter(self._idle_since), None)
            if key is None or self._idle_since[key] >= idle_before:
                return False
            del self._idle_since[key]
            entry = self._entries.pop(key)
        if entry.pool:
            entry.pool.stop()
        if isinstance(entry.program, Program) and entry.program.memo is not None:
            entry.program.memo.clear()  # now, though a batch may still refer to the program
        entry.program = entry.pool = None
        self._budget.close(entry.account)
        return True

    def _leave(self, key: _Key) -> None:
        with self._lock:
            entry = self._entries[key]
            entry.users -= 1
            if ends_pool := not entry.users and entry.ends_with_its_loaders:
                entry.has_used_pool = True
            if not entry.users and entry.program:
                self._idle_since[key] = time.monotonic()
            elif not entry.users:
                self._budget.close(self._entries.pop(key).account)
        if ends_pool:
            with entry.loading:
                entry.stop_used_pool()
        if len(self._idle_since) > _MOST_IDLE_VERSIONS:
            self.unload_oldest()

    def _load(self, name: str, version: str, digest: str, entry: _Entry) -> Program | ProgramsWithInputs:
        graph, found = fetch_graph(self._control, name, version, digest)
        entry.version = found["version"]
        snapshot = self._control.request("GET", f"/internal/v1/versions/{entry.version}/snapshot").content
        registered = time_of(found["created"]) + 10**9  # which is cut to whole seconds
        listings = [replace(listing, registered=registered) for listing in load_snapshot(snapshot)]
        nbytes = sum(listing.nbytes for listing in listings)
        self._budget.require(entry.account, nbytes, f"the listing of '{name}'", newcomer=True)
        attach_dataset(graph, listings, self._roots)
        fetch_bundles(self._control, graph, self._code.allows_uploads)
        packages, calls = self._code.packages, graph.python_calls
        if calls:
            setup = pool_setup(calls, packages.allowed, code_in(snapshot), self._roots.resolve(""))
            entry.pool = Pool(setup, self._code.processes, BudgetedPoolMemory(self._budget, name))
        restore_code(graph, packages, snapshot, entry.pool)
        for number, reader in enumerate(graph.readers):
            if self._cache:
                new = CachePartition(self._cache, reader.listing.sizes)
                reader.cache_partition = self._partitions.setdefault((entry.version, number), new)
        if graph.external_sources:
            return ProgramsWithInputs(graph, self._roots, packages, entry.pool)
        self.suspects.add(program := Program(graph, self._on_gpu, memo=self._memos.memo()), entry.version)
        return program
