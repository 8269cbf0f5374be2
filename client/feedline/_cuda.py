"""The CUDA driver calls that move GPU memory between processes. Needs cuda-bindings, which loads on first use.

Memory is a virtual-memory allocation, shared as a file descriptor. It lives as long as any process
maps it, so a trainer's batch survives the worker.
"""

import contextlib
import functools
import uuid
import weakref
from collections.abc import Iterator
from typing import Any

from feedline.errors import DeviceError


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
        self.uuid = f"GPU-{uuid.UUID(bytes=bytes(self._call('cuDeviceGetUuid', self._device).bytes))}"
        self._descriptor_type = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

    def device_count(self) -> int:
        return int(self._call("cuDeviceGetCount"))

    def create_shared(self, least: int) -> tuple["SharedMemory", int]:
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

    def import_shared(self, descriptor: int, size: int) -> "SharedMemory":
        with self.current():
            imported = self._call("cuMemImportFromShareableHandle", descriptor, self._descriptor_type)
            with self._releasing(imported) as handle:
                return self._map(handle, size)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """Queue a copy within the device."""
        if nbytes:
            with self.current():
                self._call("cuMemcpyDtoDAsync", target, source, nbytes, stream)

    def download(self, target: int, source: int, nbytes: int) -> None:
        """Copy to host memory, and wait for it."""
        if nbytes:
            with self.current():
                self._call("cuMemcpyDtoH", target, source, nbytes)

    def record(self, stream: int) -> Any:
        """An event behind all that is queued on `stream`. Pass it to `passed` until that says True."""
        with self.current():
            event = self._call("cuEventCreate", self._driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            self._call("cuEventRecord", event, stream)
            return event

    def passed(self, event: Any, wait: bool) -> bool:
        with self.current():
            if not wait and self._driver.cuEventQuery(event)[0] == self._driver.CUresult.CUDA_ERROR_NOT_READY:
                return False
            self._call("cuEventSynchronize", event)
            self._call("cuEventDestroy", event)
            return True

    @functools.cached_property
    def _context(self) -> Any:
        # Only when needed, since a context costs hundreds of megabytes.
        return self._call("cuDevicePrimaryCtxRetain", self._device)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make this the thread's device for the block, without touching any other."""
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent")

    @contextlib.contextmanager
    def _releasing(self, handle: Any) -> Iterator[Any]:
        """A mapping holds the memory by itself, so the handle need not outlive the block."""
        try:
            yield handle
        finally:
            self._call("cuMemRelease", handle)

    def _map(self, handle: Any, size: int) -> "SharedMemory":
        access = self._driver.CUmemAccessDesc()
        access.flags = self._driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self._locate(access.location)
        with contextlib.ExitStack() as undo:
            pointer = int(self._call("cuMemAddressReserve", size, 0, 0, 0))
            undo.callback(self._call, "cuMemAddressFree", pointer, size)
            self._call("cuMemMap", pointer, size, 0, handle, 0)
            undo.callback(self._call, "cuMemUnmap", pointer, size)
            self._call("cuMemSetAccess", pointer, size, [access], 1)
            memory = SharedMemory(pointer, size)
            memory.unmap = weakref.finalize(memory, self._unmap, undo.pop_all())
            memory.unmap.atexit = False
            return memory

    def _unmap(self, undo: contextlib.ExitStack) -> None:
        # This fails only in a forked child or a broken context, where there is nothing left to free.
        with contextlib.suppress(DeviceError), self.current():
            self._call("cuCtxSynchronize")  # unlike cudaFree, unmapping does not wait for queued readers
            undo.close()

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


class SharedMemory:
    """A mapping of shared GPU memory. It ends with `unmap()` or with this object."""

    unmap: weakref.finalize

    def __init__(self, pointer: int, size: int) -> None:
        self.pointer = pointer
        self.size = size


@functools.cache
def cuda_device(ordinal: int) -> CudaDevice:
    return CudaDevice(ordinal)
