"""Puts every array that a native loop allocates in this process on pages of its own, which are never used again."""

import ctypes
from pathlib import Path

from llvmlite import binding
from numba.core.registry import cpu_target
from numba.core.runtime import _nrt_python, rtsys

from tests.gxx import shared_library


def guard_native_arrays():
    """Call it before the first loop is compiled or loaded."""
    library = ctypes.CDLL(shared_library(Path(__file__).with_name("guarded_arrays.cpp").read_text()))
    # NRT_api_functions, of Numba's nrt_external.h, begins with allocate, allocate_external and manage_memory.
    functions = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p))(_nrt_python.c_helpers["get_api"])()
    ctypes.c_void_p.in_dll(library, "manage_memory").value = functions[2]
    rtsys.initialize(cpu_target.target_context)  # later, it would put its own allocator back
    binding.add_symbol("NRT_MemInfo_alloc_aligned", ctypes.cast(library.allocate, ctypes.c_void_p).value)
