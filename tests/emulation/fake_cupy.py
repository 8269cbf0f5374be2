"""The part of CuPy that Feedline uses."""

import contextlib
import ctypes
import os
import weakref
from types import SimpleNamespace

import numpy as np

from feedline._arrays.dlpack import GpuTensor
from tests.emulation import captures, memory, streams
from tests.emulation.compilers import CHECKED, UNCHECKED, compile_for_host

_POOL_UNIT = 512


def _malloc(nbytes):
    captures.unsafe_call()
    if memory.is_full(nbytes):
        raise RuntimeError("cudaErrorMemoryAllocation: out of memory")
    return memory.allocate(nbytes)


def _free(address):
    captures.unsafe_call()
    # A GPU waits for every stream. Feedline must not count on that for its own.
    if not streams.is_running():
        streams.default.run_all()
    memory.free(address)


def _set_later(target, value, nbytes, stream):
    assert not nbytes or memory.is_on_device(target, nbytes)
    streams.by_handle[stream].pending.append(lambda: ctypes.memset(target, value, nbytes))


def _unsafe(function):
    return lambda *arguments: captures.unsafe_call() or function(*arguments)


class Device(contextlib.nullcontext):
    def __init__(self, ordinal=0):
        if ordinal != 0:
            raise RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        super().__init__()

    def synchronize(self):
        captures.conflicting_call()
        streams.default.synchronize()


cuda = SimpleNamespace(
    Device=Device,
    Stream=streams.Stream,
    Event=streams.Event,
    get_current_stream=streams.get_current_stream,
    get_elapsed_time=streams.get_elapsed_time,
    runtime=SimpleNamespace(
        getDevice=lambda: 0,
        getDeviceProperties=lambda ordinal: {"name": b"emulated on the host", "totalGlobalMem": memory.TOTAL_BYTES},
        memGetInfo=lambda: (memory.TOTAL_BYTES - memory.taken(), memory.TOTAL_BYTES),
        malloc=_malloc,
        free=_free,
        hostAlloc=_unsafe(lambda nbytes, flags: memory.allocate_pinned(nbytes)),
        hostAllocPortable=1,
        freeHost=_unsafe(memory.free_pinned),
        hostRegister=_unsafe(lambda address, nbytes, flags: None),
        hostUnregister=_unsafe(lambda address: None),
        memsetAsync=_set_later,
        memcpyDefault=4,
        memcpyAsync=lambda target, source, nbytes, kind, stream: streams.copy_later(target, source, nbytes, stream),
        streamCaptureModeGlobal=0,
    ),
)


class RawKernel:
    def __init__(self, code, name, options=()):
        flags = UNCHECKED if os.environ.get("EMULATED_GPU_UNCHECKED") else CHECKED
        self.key = code, name, options, os.environ.get("EMULATED_GPU_ARCHITECTURE", "sm_90"), flags

    def compile(self):
        return compile_for_host(*self.key)

    def __call__(self, grid, block, args):
        x, y = (*grid, 1)[:2]
        assert 0 < x < 2**31 and 0 < y < 2**16 and 0 < block[0] <= 1024, "CUDA would refuse this launch"
        assert all(isinstance(arg, np.generic) for arg in args), "CuPy would choose this argument's type"
        kernel = self.compile()
        streams.get_current_stream().pending.append(lambda: kernel.run(grid, block[0], args))


class ndarray:
    """Like CuPy's, its values can be had on the host only through `get`."""

    def __init__(self, values):
        self._values = values
        self.dtype, self.shape, self.nbytes = values.dtype, values.shape, values.nbytes
        self.flags, self.device = values.flags, SimpleNamespace(id=0)
        self.data = SimpleNamespace(ptr=values.ctypes.data)
        self.__cuda_array_interface__ = values.__array_interface__

    def __len__(self):
        return len(self._values)

    def __getitem__(self, key):
        return ndarray(self._values[*np.index_exp[key], ...])  # with `...`, NumPy reads no element

    def reshape(self, *shape):
        return ndarray(self._values.reshape(*shape))

    def view(self, dtype):
        return ndarray(self._values.view(dtype))

    def __dlpack__(self, **options):
        return GpuTensor(self._values, 0).__dlpack__(**options)

    def __dlpack_device__(self):
        return GpuTensor(self._values, 0).__dlpack_device__()

    def get(self):
        streams.get_current_stream().synchronize()
        with memory.accessible():
            return self._values.copy()


class _Exporter:
    def __init__(self, interface, owner=None):
        self.__array_interface__, self.owner = interface, owner


def empty(count, dtype):
    dtype = np.dtype(dtype)
    address = memory.allocate(max(1, -(-count * dtype.itemsize // _POOL_UNIT)) * _POOL_UNIT)
    exporter = _Exporter({"shape": (count,), "typestr": dtype.str, "data": (address, False), "version": 3})
    # CuPy's pool is ordered by stream, so freed memory stays valid for work that is already queued there.
    weakref.finalize(exporter, streams.get_current_stream().pending.append, lambda: memory.free(address))
    return ndarray(np.asarray(exporter))


def asarray(source):
    if not isinstance(source, np.ndarray):
        return ndarray(np.asarray(_Exporter(source.__cuda_array_interface__, source)))
    array = empty(source.size, source.dtype).reshape(source.shape)
    with memory.accessible():
        array._values[...] = source
    return array


def asnumpy(array):
    return array.get() if isinstance(array, ndarray) else array
