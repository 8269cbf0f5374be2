"""The emulated device's memory. The host faults on it, except while the device works. Fresh memory holds garbage."""

import contextlib
import ctypes
import mmap
import os
import sys

from tests.emulation import runtime

TOTAL_BYTES = 16 << 30
_MAP_FIXED = 0x10

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_size_t
_libc.mmap.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_size_t, ctypes.c_size_t]

# Sizes by address.
on_device, pinned = {}, {}


@contextlib.contextmanager
def accessible():
    runtime.library().device_use(1)
    try:
        yield
    finally:
        runtime.library().device_use(-1)


def reserve(nbytes, rights=0):
    """Addresses, with a page behind them that nothing else can take."""
    return _libc.mmap(0, nbytes + mmap.PAGESIZE, rights, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)


def unreserve(address, nbytes):
    _libc.munmap(address, nbytes + mmap.PAGESIZE)


def map_file(address, nbytes, descriptor):
    assert _libc.mmap(address, nbytes, 0, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) == address


def add(address, nbytes):
    on_device[address] = nbytes
    runtime.library().device_add(address, nbytes)


def remove(address):
    runtime.library().device_remove(address)
    return on_device.pop(address)


def allocate(nbytes):
    add(address := _garbage(nbytes), nbytes)
    return address


def free(address):
    unreserve(address, remove(address))


def allocate_pinned(nbytes):
    pinned[address := _garbage(nbytes)] = nbytes
    return address


def free_pinned(address):
    unreserve(address, pinned.pop(address))


def is_on_device(address, nbytes):
    room = runtime.library().device_bytes_from(address)
    assert not 0 < room < nbytes, "this runs past the end of an allocation"
    return room > 0


def is_pinned(address, nbytes):
    return any(start <= address and address + nbytes <= start + size for start, size in pinned.copy().items())


def taken():
    return sum(on_device.copy().values())


def is_full(nbytes):
    """Whether that much more would pass the bytes in EMULATED_GPU_FREE. It says so, since a caller may go on."""
    if full := taken() + nbytes > int(os.environ.get("EMULATED_GPU_FREE", TOTAL_BYTES)):
        print("the emulated GPU is out of memory", file=sys.stderr)
    return full


def _garbage(nbytes):
    assert nbytes > 0, "CUDA would give a null pointer"
    return ctypes.memset(reserve(nbytes, mmap.PROT_READ | mmap.PROT_WRITE), 0xCD, nbytes)
