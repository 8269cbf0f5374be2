"""The CUDA driver calls that move batches to a trainer's GPU. Needs cuda-bindings, which loads on first use.

Memory crosses processes as a virtual-memory allocation's file descriptor. It lives as long as any process
maps it, so a trainer's batch survives the worker.
"""

import _thread
import contextlib
import ctypes
import functools
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feedline.errors import DeviceError

# Tells whether some queued work is done, after waiting for it if given True. Once it has said so, it is spent.
Fence = Callable[[bool], bool]

_CAPTURE_POLL_SECONDS = 0.01


class CudaDevice:
    """One GPU, through the primary context that CuPy and PyTorch also use."""

    def __init__(self, ordinal: int) -> None:
        try:
            from cuda.bindings import driver
        except ImportError:
            raise DeviceError("cuda-bindings is not installed. Install Feedline's extra cuda12 or cuda13.") from None
        self.ordinal = ordinal
        self._driver = driver
        self._call("cuInit", 0)
        self._device = self._call("cuDeviceGet", ordinal)
        # In CUDA 12 the call without a suffix gives every MIG instance the UUID of the whole card.
        get_uuid = "cuDeviceGetUuid_v2" if hasattr(driver, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
        self.uuid = f"GPU-{uuid.UUID(bytes=bytes(self._call(get_uuid, self._device).bytes))}"
        self._descriptor_type = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        self._sizes: dict[object, int] = {}  # of what `own` has been given and has not freed

    @property
    def allocated(self) -> int:
        """The bytes that this process holds on the GPU through `own`."""
        return sum(self._sizes.copy().values())

    def device_count(self) -> int:
        return int(self._call("cuDeviceGetCount"))

    def version(self) -> str:
        """The newest CUDA that the driver supports, such as "13.0"."""
        major, rest = divmod(int(self._call("cuDriverGetVersion")), 1000)
        return f"{major}.{rest // 10}"

    def create_shared(self, least: int) -> tuple["DeviceMemory", int]:
        """New memory of at least this size, and a descriptor for it that the caller must close."""
        driver = self._driver
        properties = driver.CUmemAllocationProp()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = self._descriptor_type
        self._locate(properties.location)
        with self.current():
            minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
            unit = int(self._call("cuMemGetAllocationGranularity", properties, minimum))
            size = -(-max(least, 1) // unit) * unit
            with self._releasing(self._call("cuMemCreate", size, properties, 0)) as handle:
                memory = self._map(handle, size)
                return memory, int(self._call("cuMemExportToShareableHandle", handle, self._descriptor_type, 0))

    def import_shared(self, descriptor: int, size: int) -> "DeviceMemory":
        with self.current():
            imported = self._call("cuMemImportFromShareableHandle", descriptor, self._descriptor_type)
            with self._releasing(imported) as handle:
                return self._map(handle, size)

    def allocate(self, size: int) -> "DeviceMemory":
        with self.current():
            pointer = int(self._call("cuMemAlloc", size))
            return self.own(pointer, size, functools.partial(self._call, "cuMemFree", pointer))

    def own(self, pointer: int, size: int, free: Callable[[], object]) -> "DeviceMemory":
        """Memory that `free` gives back."""
        memory, key = DeviceMemory(self, pointer, size), object()
        self._sizes[key] = size
        memory.unmap = weakref.finalize(memory, self._free_when_read, key, free, memory.readers)
        memory.unmap.atexit = False
        return memory

    def allocate_pinned(self, size: int) -> np.ndarray:
        """Host bytes that the GPU reads without help from the CPU. They last until `free_pinned`."""
        with self.current():
            address = int(self._call("cuMemHostAlloc", size, 0))
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))

    def free_pinned(self, memory: np.ndarray) -> None:
        with self.current():
            self._call("cuMemFreeHost", memory.ctypes.data)

    def pin(self, memory: np.ndarray) -> bool:
        """Pin existing host memory until `unpin`, if the system allows it."""
        with self.current():
            status = self._driver.cuMemHostRegister(memory.ctypes.data, memory.nbytes, 0)[0]
        return status == self._driver.CUresult.CUDA_SUCCESS

    def unpin(self, memory: np.ndarray) -> None:
        with self.current():
            self._call("cuMemHostUnregister", memory.ctypes.data)

    def create_stream(self) -> int:
        """One that does not take turns with the default stream, on which a trainer usually runs."""
        with self.current():
            return int(self._call("cuStreamCreate", int(self._driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))

    def destroy_stream(self, stream: int) -> None:
        with self.current():
            self._call("cuStreamDestroy", stream)

    def upload(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """Copy from pinned memory, and wait for it."""
        if nbytes:
            with self.current():
                self._call("cuMemcpyHtoDAsync", target, source, nbytes, stream)
                self.passed(self.record(stream, sleep=True), wait=True)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """Queue a copy within the device."""
        if nbytes:
            with self.current():
                self._call("cuMemcpyDtoDAsync", target, source, nbytes, stream)

    def download(self, target: int, source: int, nbytes: int) -> None:
        """Copy finished data to host memory, and wait for it but not for the trainer's kernels."""
        if nbytes:
            with self.current():
                self._call("cuMemcpyDtoHAsync", target, source, nbytes, self._download_stream)
                self._call("cuStreamSynchronize", self._download_stream)

    def record(self, stream: int, sleep: bool = False) -> Any:
        """An event behind all that is queued on `stream`. Pass it to `passed` until that says True.

        With `sleep`, a wait for it leaves the core to others.
        """
        flags = self._driver.CUevent_flags
        blocking = int(flags.CU_EVENT_BLOCKING_SYNC) if sleep else 0
        with self.current():
            event = self._call("cuEventCreate", int(flags.CU_EVENT_DISABLE_TIMING) | blocking)
            self._call("cuEventRecord", event, stream)
            return event

    def fence_from_aside(self, stream: int) -> Fence:
        """Behind all that is queued on another thread's stream. It waits while a graph is being captured there."""
        with self.current():
            while True:
                if not self._is_capturing(stream):
                    event = self.record(stream, sleep=True)
                    # A capture that began just before would be broken by a wait for this event.
                    if not self._is_capturing(stream):
                        return functools.partial(self.passed, event)
                    self._call("cuEventDestroy", event)
                time.sleep(_CAPTURE_POLL_SECONDS)

    def passed(self, event: Any, wait: bool) -> bool:
        with self.current():
            if not wait and self._driver.cuEventQuery(event)[0] == self._driver.CUresult.CUDA_ERROR_NOT_READY:
                return False
            self._call("cuEventSynchronize", event)
            self._call("cuEventDestroy", event)
            return True

    def is_broken(self) -> bool:
        """Whether the context has met an error that every later call returns too, such as a bad address."""
        try:
            self.passed(self.record(0), wait=True)
        except DeviceError:
            return True
        return False

    @functools.cached_property
    def _download_stream(self) -> int:
        return self.create_stream()

    @functools.cached_property
    def _context(self) -> Any:
        # Only when needed, since a context costs hundreds of megabytes.
        return self._call("cuDevicePrimaryCtxRetain", self._device)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make this the thread's device for the block, without touching any other.

        Outside such a block, allocating, freeing or waiting would break a CUDA graph that any thread is capturing.
        """
        self._call("cuCtxPushCurrent", self._context)
        try:
            relaxed = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            mode = self._call("cuThreadExchangeStreamCaptureMode", relaxed)
            try:
                yield
            finally:
                self._call("cuThreadExchangeStreamCaptureMode", mode)
        finally:
            self._call("cuCtxPopCurrent")

    @contextlib.contextmanager
    def _releasing(self, handle: Any) -> Iterator[Any]:
        """A mapping holds the memory by itself, so the handle need not outlive the block."""
        try:
            yield handle
        finally:
            self._call("cuMemRelease", handle)

    def _map(self, handle: Any, size: int) -> "DeviceMemory":
        access = self._driver.CUmemAccessDesc()
        access.flags = self._driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self._locate(access.location)
        with contextlib.ExitStack() as undo:
            pointer = int(self._call("cuMemAddressReserve", size, 0, 0, 0))
            undo.callback(self._call, "cuMemAddressFree", pointer, size)
            self._call("cuMemMap", pointer, size, 0, handle, 0)
            undo.callback(self._call, "cuMemUnmap", pointer, size)
            self._call("cuMemSetAccess", pointer, size, [access], 1)
            return self.own(pointer, size, undo.pop_all().close)

    def _free_when_read(self, key: object, free: Callable[[], object], readers: list[Callable[[], object]]) -> None:
        def wait_and_free() -> None:
            # These fail only in a forked child or a broken context, where nothing runs and nothing is left to free.
            for wait in readers:
                with contextlib.suppress(Exception):
                    wait()
            with contextlib.suppress(Exception), self.current():
                free()
                del self._sizes[key]

        if readers:
            # A finalizer must not wait, since its thread may be capturing. Nor may it take the locks of `threading`.
            _thread.start_new_thread(wait_and_free, ())
        else:
            wait_and_free()

    def _is_capturing(self, stream: int) -> bool:
        status, *capture = self._driver.cuStreamIsCapturing(stream)
        if status == self._driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:  # one that takes turns with it is
            return True
        return bool(capture) and bool(capture[0])

    def _locate(self, location: Any) -> None:
        location.type = self._driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        location.id = self.ordinal

    def _call(self, name: str, *args: Any) -> Any:
        try:
            status, *results = getattr(self._driver, name)(*args)
        except RuntimeError as error:
            raise DeviceError(f"the NVIDIA driver is missing or too old ({name} cannot be called).") from error
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise DeviceError(f"{name} failed on GPU {self.ordinal} with {status.name}.")
        return results[0] if results else None


@dataclass(eq=False)
class DeviceMemory:
    """GPU memory, or a mapping of another process's. It ends with `unmap()` or with this object.

    Freeing does not wait for the GPU. Whoever queues work on the memory and may let go of it sooner puts a call in
    `readers` that waits for that work.
    """

    gpu: CudaDevice
    pointer: int
    size: int
    readers: list[Callable[[], object]] = field(default_factory=list)
    unmap: weakref.finalize = field(init=False, repr=False)


@functools.cache
def cuda_device(ordinal: int) -> CudaDevice:
    return CudaDevice(ordinal)
