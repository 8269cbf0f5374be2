"""What native CPU loops are made of. They work on addresses, so that one compiled loop serves every batch.

No fast-math: the order of every sum is fixed, so all CPU workers give the same bytes.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, types, uint16, uint32
from numba.core import cgutils
from numba.extending import intrinsic

from feedline_server.native.compiling import cached_jit, jit

native = cached_jit(nogil=True, error_model="numpy")
# For planning. It keeps the GIL: getting that back would take longer than the loop does.
brief = cached_jit(error_model="numpy")
# For what only native code calls.
inner = jit(error_model="numpy")
# An inner loop that is compiled for one case, and called through its address by a driver that serves all cases.
LOOP = types.void(types.CPointer(types.int64), types.int64)


def compiled_once(write: Callable[..., Any]) -> Callable[..., int]:
    """Turn a function that compiles a LOOP for a case into one that gives the loop's address.

    Every thread of a batch asks at the same moment, so the others wait for the first. Nothing is ever dropped,
    so the cases must be few. generated.py is for the others.
    """
    loops: dict[Any, Any] = {}
    compiling = threading.Lock()

    @functools.wraps(write)
    def address(*case: Any) -> int:
        if case not in loops:
            with compiling:
                if case not in loops:
                    loops[case] = write(*case)
        return loops[case].address

    return address


@intrinsic
def call_loop(typing: Any, address: Any, table: Any, count: Any) -> Any:
    """Call a LOOP with an array of int64 and a count."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(table)(context, builder, args[1]).data
        function = ir.FunctionType(ir.VoidType(), [data.type, args[2].type])
        builder.call(builder.inttoptr(args[0], function.as_pointer()), [data, args[2]])

    return types.void(types.int64, table, types.int64), generate


@intrinsic
def pointer(typing: Any, address: Any, element: Any) -> Any:
    """The memory at `address`, to be indexed without checks. `element` is a type such as float32, or an array of it."""
    result = types.CPointer(element.dtype)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, element), generate


@intrinsic
def copy_bytes(typing: Any, target: Any, source: Any, count: Any) -> Any:
    """memcpy. A constant count becomes plain loads and stores."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, start = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def round_half_away(typing: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.call(builder.module.declare_intrinsic("llvm.round", [args[0].type]), args)

    return value(value), generate


@intrinsic
def multiply_add(typing: Any, factor: Any, other: Any, addend: Any) -> Any:
    """With one rounding, on every CPU."""
    return addend(addend, addend, addend), lambda context, builder, signature, args: builder.fma(*args)


# Numba has no float16, so these two work on its bits. They have no branches, and so vectorise.
@native
def from_half(bits: Any) -> Any:
    shifted = uint32((bits & 0x7FFF) << 13)
    normal = uint32(shifted + ((127 - 15) << 23))
    # A subnormal is what a float with the smallest normal's exponent has above that normal.
    small = np.float32(np.uint32(normal + (1 << 23)).view(np.float32) - float32(2.0**-14)).view(np.uint32)
    magnitude = small if shifted < 1 << 23 else uint32(shifted | 0x7F800000) if shifted >= 31 << 23 else normal
    return np.uint32(magnitude | uint32((bits & 0x8000) << 16)).view(np.float32)


@native
def to_half(value: Any) -> Any:
    """From float32, to the nearest and halves to even."""
    bits = np.float32(value).view(np.uint32)
    size = uint32(bits & 0x7FFFFFFF)
    normal = uint32(size - ((127 - 15) << 23) + 0xFFF + ((size >> 13) & 1)) >> 13
    # Floats from 0.5 up are spaced as the subnormals are, so this addition does the rounding.
    small = uint32(np.float32(np.uint32(size).view(np.float32) + float32(0.5)).view(np.uint32) - 0x3F000000)
    beyond = uint32(0x7E00) if size > 0x7F800000 else uint32(0x7C00)
    magnitude = small if size < (127 - 14) << 23 else beyond if size >= (127 + 16) << 23 else uint32(normal)
    return uint16(magnitude | ((bits >> 16) & 0x8000))


@native
def double_to_half(value: float) -> Any:
    # An inexact float32 on the way gets an odd last bit, so that it cannot pass for an exact half.
    single = np.float32(value)
    bits = np.float32(single).view(np.uint32)
    if single != value and not bits & 1 and value == value:
        bits = uint32(bits + 1) if abs(value) > abs(single) else uint32(bits - 1)
    return to_half(np.uint32(bits).view(np.float32))
