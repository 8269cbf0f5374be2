"""CRC-32C, and TFRecord's form of it, for native loops, from the C library that google-crc32c brings along."""

import ctypes
import functools
import importlib
from typing import Any

import google_crc32c
import numpy as np
from llvmlite import binding
from numba import int64, types, uint32

from feedline_server.data.formats.tfrecord.folding import BLOCK_BYTES, fold
from feedline_server.native.compiling import jit

_SYMBOL = "feedline_crc32c"
_MASK_DELTA = 0xA282EAD8
_LEAST_FOLDED = 4 * BLOCK_BYTES
_by_library = types.ExternalFunction(_SYMBOL, uint32(int64, int64))


@functools.cache
def link_crc32c() -> Any:
    """Call this before any loop that uses `crc32c` or `checksum_holds`."""
    function: Any
    try:
        function = ctypes.CDLL(importlib.import_module("google_crc32c._crc32c").__file__).crc32c_value
    except (ImportError, AttributeError):  # a build in pure Python, or one that hides the symbol
        function = _through_python
    binding.add_symbol(_SYMBOL, ctypes.cast(function, ctypes.c_void_p).value)
    return function


@ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_int64, ctypes.c_int64)
def _through_python(address: int, size: int) -> int:
    return google_crc32c.value(ctypes.string_at(address, size))


@jit()
def crc32c(address: int, size: int) -> int:
    """Of the bytes at an address."""
    if size >= _LEAST_FOLDED:
        head = size % BLOCK_BYTES
        block = fold(address + head, size // BLOCK_BYTES, int64(_by_library(address, head)))
        if block:
            return _by_library(block, BLOCK_BYTES)
    return _by_library(address, size)


@jit()
def little_endian(data: np.ndarray, at: int, end: int) -> int:
    value = 0
    for i in range(end - at):
        value |= int64(data[at + i]) << 8 * i
    return value


@jit()
def checksum_holds(data: np.ndarray, at: int, end: int) -> bool:
    """Whether the four bytes from `end` on are the masked CRC-32C of data[at:end]."""
    crc = int64(crc32c(int64(data.ctypes.data) + at, end - at))
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & 0xFFFFFFFF == little_endian(data, end, end + 4)
