"""What a worker has delivered since it started, for each pipeline."""

import collections
import copy
import threading
import time
from dataclasses import dataclass, field

from feedline.v1 import worker_pb2 as wire

# Names come and go with experiments. Prometheus takes a counter that starts again in its stride.
_FORGET_SECONDS = 3600


@dataclass
class PipelineTotals:
    batches: int = 0
    samples: int = 0
    nbytes: int = 0
    bad_samples: int = 0
    failures: int = 0
    stage_seconds: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))
    touched_at: float = 0.0


class Totals:
    """`gpu_seconds` is the time in which kernels filled the GPU, if a loader's `gpu_size` batches together would."""

    def __init__(self) -> None:
        self.gpu_seconds = 0.0
        self._lock = threading.Lock()
        self._by_name: dict[str, PipelineTotals] = {}

    def expect(self, pipeline: str) -> None:
        """Start its counters at 0, or Prometheus would not see their first rise."""
        with self._lock:
            self._of(pipeline)

    def add_batch(self, pipeline: str, batch: wire.Batch) -> None:
        with self._lock:
            totals, times = self._of(pipeline), batch.times
            totals.batches += 1
            totals.samples += batch.mask.count(1)
            totals.nbytes += batch.size
            totals.bad_samples += len(batch.bad_samples)
            if batch.HasField("times"):
                totals.stage_seconds["storage"] += times.storage_seconds
                totals.stage_seconds["host"] += times.host_seconds + times.launch_seconds
                totals.stage_seconds["gpu" if times.on_gpu else "cpu"] += times.kernel_seconds
                if times.python:
                    totals.stage_seconds["python"] += sum(each.seconds for each in times.python)
                self.gpu_seconds += times.on_gpu * times.kernel_seconds / times.kernel_lanes

    def add_failure(self, pipeline: str) -> None:
        with self._lock:
            self._of(pipeline).failures += 1

    def by_pipeline(self) -> dict[str, PipelineTotals]:
        with self._lock:
            self._forget_old()
            return copy.deepcopy(self._by_name)

    def _of(self, pipeline: str) -> PipelineTotals:
        if pipeline not in self._by_name:
            self._forget_old()
            self._by_name[pipeline] = PipelineTotals()
        self._by_name[pipeline].touched_at = time.monotonic()
        return self._by_name[pipeline]

    def _forget_old(self) -> None:
        oldest = time.monotonic() - _FORGET_SECONDS
        self._by_name = {name: totals for name, totals in self._by_name.items() if totals.touched_at > oldest}
