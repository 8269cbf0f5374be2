"""One batch on its way through the stages."""

import abc
import copy
import enum
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np

from feedline.errors import DeviceError, FeedlineError, LimitError
from feedline_server.engine.compile.program import BadSampleError, Computed, Prepared
from feedline_server.engine.core import Work
from feedline_server.engine.gpu import GpuWork

# As CUDA's runtime and its driver name it. Unlike most of their errors, it leaves the context usable.
_OUT_OF_GPU_MEMORY = ("cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY")


class Destination(Protocol):
    def target(self) -> np.ndarray | int:
        """Host bytes or a device address. The launch thread calls this, so it may allocate."""


D = TypeVar("D", bound=Destination)


class Stage(enum.IntEnum):
    QUEUED = enum.auto()  # it holds no memory
    PAUSED = enum.auto()  # on a host thread, which waits for memory
    HOST = enum.auto()
    SHARED = enum.auto()  # its kernels write into a cache
    PREPARED = enum.auto()
    LAUNCH = enum.auto()
    STARTED = enum.auto()
    TAKEN = enum.auto()


@dataclass(eq=False)
class Job(abc.ABC, Generic[D]):
    """Once taken, it is cancelled, or has an error, or its batch lies finished in its destination."""

    ticket: int = 0
    skips_bad_samples: bool = False
    stage: Stage = Stage.QUEUED
    cancelled: bool = False
    delivered: bool = False  # its consumer keeps the destination
    error: BaseException | None = None
    batch: Prepared | Computed | None = None
    # `prepare` sets this for a batch that others want too. It returns the batch as it was if it cannot compute it.
    compute_shared: Callable[[Prepared], Prepared | Computed] | None = None
    destination: D | None = None
    work: Work | None = None
    started_at: float = 0.0
    host_seconds: float = 0.0
    launch_seconds: float = 0.0
    kernel_seconds: float = 0.0

    @abc.abstractmethod
    def prepare(self) -> Prepared | Computed:
        """The host stage. If it runs again because of a bad sample, `error` says which."""

    @property
    def needs_stand_in(self) -> bool:
        return self.skips_bad_samples and isinstance(self.error, BadSampleError) and not self.cancelled

    def wait_for_kernels(self) -> None:
        if self.work and self.batch:
            try:
                with self.batch.program.naming_samples(self.batch.task):
                    self.work.wait()
            except Exception as error:
                self.error = explained(error)
            on_cpu = time.perf_counter() - self.started_at
            self.kernel_seconds = self.work.seconds if isinstance(self.work, GpuWork) else on_cpu
            self.work = None


def explained(error: BaseException) -> BaseException:
    """Feedline's own errors lose their tracebacks, whose cycles would hold batches until a garbage collection."""
    if isinstance(error, MemoryError):
        bare: FeedlineError = LimitError(f"there is not enough memory ({error}). Use a smaller batch or queue depth.")
    elif isinstance(error, DeviceError) and any(name in str(error) for name in _OUT_OF_GPU_MEMORY):
        bare = LimitError(f"the GPU is full ({error}). Use a smaller batch or queue depth, or leave it more memory.")
    elif isinstance(error, FeedlineError):
        bare = copy.copy(error)
    else:
        return error
    link: BaseException | None = error
    while link:
        traceback.clear_frames(link.__traceback__)
        link = link.__context__
    return bare
