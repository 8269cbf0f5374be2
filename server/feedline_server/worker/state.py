"""What all of a worker's streams share."""

import os
import tempfile
import threading
import time
import weakref
from collections.abc import Callable

from feedline._service.rest import ControlPlane
from feedline.errors import ArgumentError
from feedline.v1 import worker_pb2 as wire
from feedline_server.data.storage.roots import Roots
from feedline_server.engine.compile.program import Program
from feedline_server.engine.core import Engine
from feedline_server.engine.device import Gpu
from feedline_server.engine.fair_share import FairQueue, LaunchLimit
from feedline_server.graph.context import Task
from feedline_server.graph.memo import MemoSpace
from feedline_server.native.collector import trim_heap
from feedline_server.native.compile_activity import is_compiling
from feedline_server.ops.readers.fetch.cache import FileCache
from feedline_server.user_code.packages import Packages
from feedline_server.worker.memory.budget import Budget, default_budget, mebibytes
from feedline_server.worker.memory.call_buffers import CallBufferPool
from feedline_server.worker.memory.cost import CostModel
from feedline_server.worker.programs.versions import CodeSettings, Versions
from feedline_server.worker.settings import WorkerSettings
from feedline_server.worker.sharing.batch_cache import BatchCache
from feedline_server.worker.sharing.shared_batches import Sharing
from feedline_server.worker.stats.totals import Totals
from feedline_server.worker.transport.registry import Transports

# Called on a host thread before a batch is made. It may wait, and raises if the batch must not be made.
CheckBatch = Callable[[Program, Task, wire.Suspicion], None]

# 27 batches of the ResNet-50 recipe at 256 images. On a GPU, more would be taken from the trainers.
_MOST_DEFAULT_BATCH_CACHE = 2 << 30
# Memos take about 1% of the size of a data set's JPEG files.
_MEMO_SHARE = 1 / 8
# One batch's kernels run while the next one's files are uploaded.
_LAUNCHES_AMONG_OTHERS = 2
# Or the last trainer of a sweep would keep a full cache for nobody.
_CACHED_SECONDS = 600
_IDLE_BUFFER_SECONDS = 30
_EXPIRY_SECONDS = 0.5


class WorkerState:
    def __init__(
        self, control: ControlPlane, roots: Roots, gpu: Gpu | None, settings: WorkerSettings, check_batch: CheckBatch
    ) -> None:
        self.engine = Engine(gpu, settings.threads)
        self.burst = settings.burst
        self.check_batch = check_batch
        self.launch_limit = LaunchLimit(max(_LAUNCHES_AMONG_OTHERS, settings.burst)) if gpu else None
        self._file_bytes = settings.file_cache or 0
        memory = _budget("--memory", settings.memory, self.engine.host_memory, "that this process may use")
        if self._file_bytes >= memory:
            raise ArgumentError(
                f"--file-cache is {mebibytes(self._file_bytes)}, and this worker may use only "
                f"{mebibytes(memory)} of memory in all. Lower it, or raise --memory."
            )
        self.memory = Budget(memory - self._file_bytes, "--memory")
        on_gpu = gpu and _budget("--gpu-memory", settings.gpu_memory, gpu.memory, "of the GPU", settings.workers_on_gpu)
        self.gpu_memory = Budget(on_gpu or 0, "--gpu-memory")
        self.budgets = self.memory, self.gpu_memory
        self._batch_cache = _batch_cache(settings.batch_cache, self.engine, self.gpu_memory if gpu else self.memory)
        self.sharing = Sharing(self._batch_cache)
        self.totals = Totals()
        self.file_cache = FileCache(self._file_bytes) if self._file_bytes else None
        code = CodeSettings(
            Packages(settings.allow_package), settings.allow_code, settings.processes or self.engine.threads
        )
        memos = MemoSpace(int(self.memory.limit * _MEMO_SHARE), self.memory.lend)
        self.versions = Versions(control, roots, gpu is not None, self.file_cache, memos, self.memory, code)
        self.memory.reclaimers.append(self.versions.unload_oldest)
        self.ready = weakref.WeakSet[Program]()  # those that have made a batch, and so are compiled
        self._queues = weakref.WeakValueDictionary[str, FairQueue]()
        self._finding_queue = threading.Lock()
        self.transports = Transports(gpu, os.fspath(settings.socket_dir or tempfile.gettempdir()))
        self.call_buffers = CallBufferPool(self.engine, self.budgets, CostModel(gpu is not None, self.transports.grpc))
        self.memory.reclaimers.append(memos.give_back)  # the last, since a byte of these saves the most work
        self._closed = threading.Event()
        threading.Thread(target=self._expire, args=[settings.idle_seconds], name="feedline-expiry", daemon=True).start()
        exchange = self.versions.suspects.run
        threading.Thread(target=exchange, args=[self._closed], name="feedline-suspects", daemon=True).start()

    def usage(self) -> dict[str, int]:
        """Counts for the heartbeat, which /v1/workers shows."""
        return {
            "loaders": self.sharing.loaders,
            "pipelines": len(self.versions),
            "compiling": int(is_compiling()),
            "computed_batches": self.sharing.computed,
            "cache_hits": self.sharing.hits,
            "batch_cache_used": self._batch_cache.nbytes,
            "batch_cache_budget": self._batch_cache.capacity,
            "memory_used": self.memory.used + self._file_bytes,
            "memory_budget": self.memory.limit + self._file_bytes,
            "gpu_memory_used": self.gpu_memory.used,
            "gpu_memory_budget": self.gpu_memory.limit,
            "gpu_memory_allocated": self.engine.gpu.driver.allocated if self.engine.gpu else 0,
        }

    def queue_of(self, caller: str) -> FairQueue:
        """One for all of a caller's Run calls, so that more threads do not get it more than a loader's share."""
        with self._finding_queue:
            queue = self._queues.get(caller) or self.engine.workspace().queue
            assert queue is not None
            return self._queues.setdefault(caller, queue)

    def close(self) -> None:
        self._closed.set()
        self.transports.close()

    def _expire(self, idle_seconds: float) -> None:
        most_used = 0
        lifetimes = [
            (self._batch_cache.drop_oldest, _CACHED_SECONDS),
            (self.call_buffers.drop_oldest, min(idle_seconds, _IDLE_BUFFER_SECONDS)),
            (self.versions.unload_oldest, idle_seconds),
        ]
        while not self._closed.wait(_EXPIRY_SECONDS):
            for drop_oldest, seconds in lifetimes:
                while drop_oldest(time.monotonic() - seconds):
                    pass
            if (used := self.memory.used) < most_used / 2:
                trim_heap()
                most_used = 0
            most_used = max(most_used, used)


def _budget(flag: str, given: int | None, memory: int, whose: str, workers: int = 1) -> int:
    if given is None:
        return default_budget(memory // workers)
    if not 0 < given <= memory:
        raise ArgumentError(
            f"{flag} is {mebibytes(given)}. It must be above 0, and within the {mebibytes(memory)} {whose}."
        )
    return given


def _batch_cache(given: int | None, engine: Engine, budget: Budget) -> BatchCache:
    if given is not None and given > budget.limit:
        raise ArgumentError(
            f"--batch-cache is {mebibytes(given)}. It is part of {budget.flag}, which leaves {mebibytes(budget.limit)}."
        )
    cache = BatchCache(min(budget.limit // 4, _MOST_DEFAULT_BATCH_CACHE) if given is None else given, engine, budget)
    budget.reclaimers.append(cache.drop_oldest)
    return cache
