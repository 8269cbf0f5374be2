"""The driver calls that Feedline makes. Shared GPU memory is a memfd; types and constants are the real ones."""

import functools
import os
from types import SimpleNamespace

from cuda.bindings import driver as real

from feedline._transport.memfd import memfd
from tests.emulation import captures, memory, streams

GRANULARITY = 1 << 21
DESCRIPTOR = real.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
ON_DEVICE = real.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
MODES = real.CUstreamCaptureMode

# Memory from cuMemAlloc: for each address, an object that no later allocation there will have.
allocated = {}
side_streams = set()


def __getattr__(name):
    if name.startswith("CU"):
        return getattr(real, name)
    raise AttributeError(name)


def call(function, needs_context=True, is_unsafe=False):
    assert hasattr(real, function.__name__)

    @functools.wraps(function)
    def answer(*args):
        if needs_context and not getattr(streams.local, "contexts", 0):
            return (real.CUresult.CUDA_ERROR_INVALID_CONTEXT,)
        try:
            if is_unsafe:
                captures.unsafe_call()
            result = function(*args)
        except captures.CaptureError:
            result = real.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
        return (result,) if isinstance(result, real.CUresult) else (real.CUresult.CUDA_SUCCESS, result)

    return answer


call_without_context = functools.partial(call, needs_context=False)
unsafe_call = functools.partial(call, is_unsafe=True)


@call_without_context
def cuInit(flags):
    pass


@call_without_context
def cuDriverGetVersion():
    return 13000


@call_without_context
def cuDeviceGetCount():
    return 1


@call_without_context
def cuDeviceGet(ordinal):
    return real.CUresult.CUDA_ERROR_INVALID_DEVICE if ordinal else 0


@call_without_context
def cuDeviceGetUuid(device):
    return SimpleNamespace(bytes=os.environ.get("EMULATED_GPU", "first").encode().ljust(16))


@call_without_context
def cuDevicePrimaryCtxRetain(device):
    return "primary"


@call_without_context
def cuCtxPushCurrent(context):
    streams.local.contexts = getattr(streams.local, "contexts", 0) + 1


@call
def cuCtxPopCurrent():
    streams.local.contexts -= 1


@call
def cuCtxSynchronize():
    captures.conflicting_call()
    streams.default.synchronize()


@call
def cuMemGetAllocationGranularity(properties, option):
    return GRANULARITY


@unsafe_call
def cuMemCreate(size, properties, flags):
    assert size % GRANULARITY == 0
    assert (properties.requestedHandleTypes, properties.location.type) == (DESCRIPTOR, ON_DEVICE)
    if memory.is_full(size):
        return real.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    handle = memfd("emulated-gpu")
    os.ftruncate(handle, size)
    return handle


@call
def cuMemExportToShareableHandle(handle, kind, flags):
    return os.dup(handle)


@unsafe_call
def cuMemImportFromShareableHandle(descriptor, kind):
    return os.dup(descriptor)


@unsafe_call
def cuMemRelease(handle):
    os.close(handle)


@call
def cuMemAddressReserve(size, alignment, address, flags):
    return memory.reserve(size)


@unsafe_call
def cuMemMap(pointer, size, offset, handle, flags):
    assert (offset, size) == (0, os.fstat(handle).st_size)
    memory.map_file(pointer, size, handle)


@call
def cuMemSetAccess(pointer, size, descriptions, count):
    assert descriptions[0].location.type == ON_DEVICE and count == 1
    memory.add(pointer, size)


@unsafe_call
def cuMemUnmap(pointer, size):
    assert memory.remove(pointer) == size


@call
def cuMemAddressFree(pointer, size):
    memory.unreserve(pointer, size)


@call
def cuMemcpyDtoDAsync(target, source, nbytes, stream):
    streams.copy_later(target, source, nbytes, stream)


@call
def cuMemcpyDtoHAsync(target, source, nbytes, stream):
    streams.copy_later(target, source, nbytes, stream)


@call
def cuMemcpyHtoDAsync(target, source, nbytes, stream):
    assert memory.is_pinned(source, nbytes), "a copy from pageable memory is not asynchronous"
    assert memory.is_on_device(target, nbytes) and stream in side_streams
    streams.copy_later(target, source, nbytes, stream)


@unsafe_call
def cuMemAlloc(size):
    allocated[address := memory.allocate(size)] = object()
    return address


@unsafe_call
def cuMemFree(address):
    del allocated[address]
    memory.free(address)


@unsafe_call
def cuMemHostAlloc(size, flags):
    return memory.allocate_pinned(size)


@unsafe_call
def cuMemFreeHost(address):
    memory.free_pinned(address)


@unsafe_call
def cuMemHostRegister(address, size, flags):
    assert address not in memory.pinned, "it was unmapped while it was pinned"
    memory.pinned[address] = size


@unsafe_call
def cuMemHostUnregister(address):
    del memory.pinned[address]


@call
def cuStreamCreate(flags):
    assert flags == real.CUstream_flags.CU_STREAM_NON_BLOCKING
    side_streams.add(handle := streams.Stream().ptr)
    return handle


@call
def cuStreamSynchronize(stream):
    streams.by_handle[stream].synchronize()


@call
def cuStreamDestroy(stream):
    side_streams.remove(stream)


@call
def cuThreadExchangeStreamCaptureMode(mode):
    assert isinstance(mode, MODES)
    was_relaxed, captures.thread.is_relaxed = captures.thread.is_relaxed, mode == MODES.CU_STREAM_CAPTURE_MODE_RELAXED
    return MODES.CU_STREAM_CAPTURE_MODE_RELAXED if was_relaxed else MODES.CU_STREAM_CAPTURE_MODE_GLOBAL


@call
def cuStreamIsCapturing(stream):
    return real.CUstreamCaptureStatus(int(streams.by_handle[stream] in captures.valid))


@call
def cuEventCreate(flags):
    return streams.Event()


@call
def cuEventRecord(event, stream):
    event.record(streams.by_handle[stream])


@call
def cuEventQuery(event):
    return None if event.query() else real.CUresult.CUDA_ERROR_NOT_READY


@call
def cuEventSynchronize(event):
    event.synchronize()


@call
def cuEventDestroy(event):
    pass
