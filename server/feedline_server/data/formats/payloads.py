"""Strips a batch of records down to their payloads, in their own memory."""

import numpy as np
from numba import int64, types

from feedline_server.graph.ragged import Extents, Ragged
from feedline_server.native.primitives import native

_memmove = types.ExternalFunction("memmove", int64(int64, int64, int64))


def keep_only(data: np.ndarray, starts: np.ndarray, payloads: Extents) -> Ragged:
    """Each payload must lie in its own record. Moving it a few bytes is much quicker than copying it elsewhere."""
    _move_down(data, np.ascontiguousarray(starts), payloads.offsets)
    return payloads.on_host(data)


@native
def _move_down(data: np.ndarray, starts: np.ndarray, offsets: np.ndarray) -> None:
    address = int64(data.ctypes.data)
    for row in range(len(starts)):
        _memmove(address + offsets[row], address + starts[row], offsets[row + 1] - offsets[row])
