"""What formulas call on the CPU. expression.cu defines the same names for the GPU."""

import math
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import int64, types, uint64
from numba.core import cgutils
from numba.extending import intrinsic

from feedline_server.native.compiling import jitable
from feedline_server.native.primitives import double_to_half, from_half, pointer, round_half_away, to_half

_inlined = jitable(error_model="numpy")


@intrinsic
def select(typing: Any, condition: Any, chosen: Any, other: Any) -> Any:
    result = typing.unify_types(chosen, other)
    return result(types.boolean, result, result), lambda context, builder, signature, args: builder.select(*args)


def _from_libm(name: str) -> Any:
    """For a function that Numba lacks, or has only in a less exact form."""

    def call(typing: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            kind, symbol = ir.FunctionType(args[0].type, [args[0].type]), name + "f" * (value.bitwidth == 32)
            return builder.call(cgutils.get_or_insert_function(builder.module, kind, symbol), args)

        return value(value), generate

    return intrinsic(call)


@_inlined
def quotient(a: Any, b: Any) -> Any:
    return a // b if b else uint64(0)


@_inlined
def rest(a: Any, b: Any) -> Any:
    return a % b if b else uint64(0)


@_inlined
def _with_sign(magnitude: Any, negative: bool) -> Any:
    return uint64(0) - uint64(magnitude) if negative else uint64(magnitude)


@_inlined
def signed_quotient(a: Any, b: Any) -> Any:
    return _with_sign(quotient(_with_sign(a, a < 0), _with_sign(b, b < 0)), (a < 0) != (b < 0))


@_inlined
def signed_rest(a: Any, b: Any) -> Any:
    return _with_sign(rest(_with_sign(a, a < 0), _with_sign(b, b < 0)), a < 0)


@_inlined
def power(base: Any, exponent: Any) -> Any:
    result = uint64(1)
    while exponent:
        if exponent & uint64(1):
            result *= base
        base *= base
        exponent >>= uint64(1)
    return result


@_inlined
def signed_power(base: Any, exponent: Any) -> Any:
    # Taken as unsigned, a negative exponent keeps its parity, which is all that matters for 1 and -1.
    return uint64(0) if exponent < 0 and base != 1 and base != int64(-1) else power(uint64(base), uint64(exponent))


@_inlined
def real_power(base: Any, exponent: Any) -> Any:
    return base * base if exponent == 2 else math.pow(base, exponent)


_TYPES = "boolean uint8 int8 uint16 int16 uint32 int32 uint64 int64 float32 float64"
_FROM_MATH = "fabs sqrt exp log log10 sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"
_OWN = (select, quotient, rest, signed_quotient, signed_rest, power, signed_power, real_power)
_SHARED = (pointer, round_half_away, from_half, to_half, double_to_half)
NAMES: dict[str, Any] = {
    **{name: getattr(numba, name) for name in _TYPES.split()},
    "float16": numba.uint16,
    **{name: getattr(math, name) for name in _FROM_MATH.split()},
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "fmod")},
    **{name: _from_libm(name) for name in ("cbrt", "log2")},
    **{function.__name__: function for function in (*_OWN, *_SHARED)},
}
