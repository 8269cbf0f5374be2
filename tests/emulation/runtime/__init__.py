"""The library that holds the emulated device's memory, and runs and checks its kernels."""

import ctypes
import functools
from pathlib import Path

from tests.gxx import shared_library

# With control-flow protection, a jump between fibers would try to unwind a shadow stack.
_FLAGS = ("-O3", "-fcf-protection=none")


class Fault(ctypes.Structure):
    _fields_ = (("what", ctypes.c_char_p), ("code", ctypes.c_size_t))


@functools.cache
def path():
    parts = (Path(__file__).with_name(f"{name}.cpp").read_text() for name in ("memory", "launch", "accesses"))
    return shared_library("\n".join(parts), _FLAGS)


@functools.cache
def library():
    loaded, size = ctypes.CDLL(path()), ctypes.c_size_t
    loaded.device_add.argtypes = [size, size]
    loaded.device_remove.argtypes = loaded.device_bytes_from.argtypes = [size]
    loaded.device_bytes_from.restype = size
    loaded.emulated_launch.argtypes = [size, *[ctypes.c_uint] * 3, ctypes.c_char_p, ctypes.c_bool]
    loaded.emulated_launch.restype = Fault
    return loaded
