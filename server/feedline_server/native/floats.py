"""Loops that bring a run of elements of any type to floats, and back by the rules of convert.py.

A kernel that works on floats calls them through their addresses, on runs short enough to stay in the first cache. So it
is compiled once for all types, and only the types in use cost any compiling.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float32, uint16

from feedline_server.native.compiling import cfunc
from feedline_server.native.primitives import (
    LOOP,
    call_loop,
    compiled_once,
    from_half,
    inner,
    pointer,
    round_half_away,
    to_half,
)

SINGLE, DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


@inner
def move(loop: int, ends: np.ndarray, target: int, source: int, count: int) -> None:
    """Call a loop of `converter` on two addresses. `ends` is room for two int64."""
    ends[0], ends[1] = target, source
    call_loop(loop, ends, count)


@compiled_once
def converter(source: np.dtype, target: np.dtype) -> Any:
    """One of the two types is float32 or float64. Beside float16 it must be float32."""
    loop: Callable[[Any, int], None]
    if source == np.float16:
        loop = _from_halves
    elif target == np.float16:
        loop = _to_halves
    else:
        loop = (_plain if target.kind == "f" else _rounding)(source.type, target.type)
        # Numba names the machine code and its file in the cache after this.
        loop.__qualname__ = f"{source}_to_{target}"
    return cfunc(loop, LOOP, error_model="numpy")


def _plain(source_type: Any, target_type: Any) -> Callable[[Any, int], None]:
    def loop(ends: Any, count: int) -> None:
        target, source = pointer(ends[0], target_type), pointer(ends[1], source_type)
        for i in range(count):
            target[i] = source[i]

    return loop


def _rounding(source_type: Any, target_type: Any) -> Callable[[Any, int], None]:
    limits = np.iinfo(target_type)
    low, beyond, greatest = source_type(limits.min), source_type(limits.max + 1), target_type(limits.max)
    # The largest integer may not be exact as a float.
    high = np.floor(np.nextafter(beyond, low))
    # Vectors of floats convert only to integers of 32 bits or more.
    through = np.int32 if limits.bits < 32 else target_type
    is_exact = int(high) == limits.max

    def loop(ends: Any, count: int) -> None:
        target, source = pointer(ends[0], target_type), pointer(ends[1], source_type)
        for i in range(count):
            value = source[i] if source[i] == source[i] else source_type(0)
            inside = low if value < low else value
            whole = target_type(through(round_half_away(high if inside > high else inside)))
            target[i] = whole if is_exact or value < beyond else greatest

    return loop


def _from_halves(ends: Any, count: int) -> None:
    target, source = pointer(ends[0], float32), pointer(ends[1], uint16)
    for i in range(count):
        target[i] = from_half(source[i])


def _to_halves(ends: Any, count: int) -> None:
    target, source = pointer(ends[0], uint16), pointer(ends[1], float32)
    for i in range(count):
        target[i] = to_half(source[i])
