"""Numbers and text in a file's bytes, for native code that reads bytes from anyone."""

from typing import Any

import numpy as np
from numba import int64

from feedline_server.native.compiling import cached_jit, jitable

# The parsers check their own lengths. Should one miss a case, it raises and does not read foreign memory.
checked_entry = cached_jit(nogil=True, boundscheck=True, error_model="numpy")
checked = jitable(boundscheck=True, error_model="numpy", no_cfunc_wrapper=True)


def text(value: bytes) -> np.ndarray:
    return np.frombuffer(value, np.uint8)


@checked
def little(file: Any, place: int, count: int) -> int:
    """Bytes beyond the file count as 0."""
    value = 0
    for i in range(min(count, len(file) - place)):
        value |= int64(file[place + i]) << 8 * i
    return value


@checked
def big(file: Any, place: int, count: int) -> int:
    value = 0
    for i in range(place, place + count):
        value = value << 8 | (int64(file[i]) if i < len(file) else 0)
    return value


@checked
def starts_with(data: np.ndarray, wanted: np.ndarray) -> bool:
    same = 0
    while same < min(len(data), len(wanted)) and data[same] == wanted[same]:
        same += 1
    return same == len(wanted)
