"""Reading untrusted bytes in native code."""

import numpy as np

from feedline_server.native.compiling import cached_jit, jit

# The parsers check their own lengths. Should one miss a case, it raises and does not read foreign memory.
checked_entry = cached_jit(nogil=True, boundscheck=True)
checked = jit(boundscheck=True)


def text(value: bytes) -> np.ndarray:
    return np.frombuffer(value, np.uint8)


@checked
def two_bytes(data: np.ndarray) -> int:
    return np.int64(data[0]) << 8 | data[1]


@checked
def starts_with(data: np.ndarray, wanted: np.ndarray) -> bool:
    same = 0
    while same < min(len(data), len(wanted)) and data[same] == wanted[same]:
        same += 1
    return same == len(wanted)
