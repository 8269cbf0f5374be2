"""Explicit SIMD for the loops that Numba does not vectorise, in LLVM's portable vectors.

The body of a `@vectorised` function runs once, while its native caller is compiled, and each operation in it writes an
instruction. So Python's own loops unroll, and `steps` writes a loop that runs later. Arrays arrive as Memory
and numbers as Values. Integers wrap, and floats are never fused or reordered, so every CPU gives the same bytes.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

_INDEX = np.dtype(np.int64)


def _type(dtype: np.dtype, lanes: int) -> Any:
    element = ir.FloatType() if dtype == np.float32 else ir.IntType(8 * dtype.itemsize)
    return ir.VectorType(element, lanes) if lanes else element


def _arithmetic(for_integers: str, for_floats: str = "") -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        write = getattr(self.builder, for_floats if self.dtype.kind == "f" else for_integers)
        return Value(self.builder, write(self.code, self.like(other).code), self.dtype)

    return apply


@dataclass(frozen=True)
class Value:
    """A number or a vector of them. In arithmetic, the operand on the right takes the type and lanes of the other."""

    builder: Any
    code: Any
    dtype: np.dtype

    __add__ = _arithmetic("add", "fadd")
    __mul__ = _arithmetic("mul", "fmul")
    __sub__ = _arithmetic("sub", "fsub")
    __and__, __or__ = _arithmetic("and_"), _arithmetic("or_")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")  # the second is for signed types

    @property
    def lanes(self) -> int:
        return getattr(self.code.type, "count", 0)

    def like(self, other: "Value | float | list[int]") -> "Value":
        if not isinstance(other, Value):
            spread = [other] * self.lanes if self.lanes and not isinstance(other, list) else other
            return Value(self.builder, ir.Constant(self.code.type, spread), self.dtype)
        other = other.to(self.dtype)
        if other.lanes == self.lanes:
            return other
        first = self.builder.insert_element(ir.Constant(self.code.type, None), other.code, ir.IntType(32)(0))
        return Value(self.builder, first, self.dtype).pick([0] * self.lanes)

    def to(self, dtype: Any) -> "Value":
        """Floats lose their fraction, and must fit."""
        dtype, signed = np.dtype(dtype), self.dtype.kind == "i"
        if dtype == self.dtype:
            return self
        if dtype.kind == "f":
            write = self.builder.sitofp if signed else self.builder.uitofp
        elif self.dtype.kind == "f":
            write = self.builder.fptosi
        elif dtype.itemsize < self.dtype.itemsize:
            write = self.builder.trunc
        else:
            write = self.builder.sext if signed else self.builder.zext
        return Value(self.builder, write(self.code, _type(dtype, self.lanes)), dtype)

    def view(self, dtype: Any) -> "Value":
        """A vector's bits as another type."""
        kind = _type(np.dtype(dtype), self.lanes * self.dtype.itemsize // np.dtype(dtype).itemsize)
        return Value(self.builder, self.builder.bitcast(self.code, kind), np.dtype(dtype))

    def at_most(self, limit: "Value | float") -> "Value":
        return self._unless(">", self.like(limit))

    def at_least(self, limit: "Value | float") -> "Value":
        return self._unless("<", self.like(limit))

    def clip(self, low: float, high: float) -> "Value":
        return self.at_least(low).at_most(high)

    def _unless(self, beyond: str, limit: "Value") -> "Value":
        compare = self.builder.fcmp_ordered if self.dtype.kind == "f" else self.builder.icmp_signed
        chosen = self.builder.select(compare(beyond, self.code, limit.code), limit.code, self.code)
        return Value(self.builder, chosen, self.dtype)

    def pick(self, lanes: Iterable[int], more: "Value | None" = None) -> "Value":
        """A vector of these lanes. Those of `more` are numbered on from the last of its own."""
        order = list(lanes)
        mask = ir.Constant(ir.VectorType(ir.IntType(32), len(order)), order)
        return Value(self.builder, self.builder.shuffle_vector(self.code, (more or self).code, mask), self.dtype)

    def any(self) -> "Value":
        """1 if a lane of integers is not 0, and otherwise 0."""
        whole = self.builder.bitcast(self.code, ir.IntType(8 * self.dtype.itemsize * self.lanes))
        found = self.builder.icmp_unsigned("!=", whole, whole.type(0))
        return Value(self.builder, self.builder.zext(found, _type(_INDEX, 0)), _INDEX)

    def from_big_endian(self) -> "Value":
        """A vector of bytes as one unsigned number."""
        dtype = np.dtype(f"u{self.lanes}")
        return Value(self.builder, self.builder.bswap(self.builder.bitcast(self.code, _type(dtype, 0))), dtype)


def joined(parts: Sequence[Value]) -> Value:
    """Vectors of one length, end to end."""
    if len(parts) == 1:
        return parts[0]
    half = 1 << (len(parts) - 1).bit_length() - 1
    first, rest = joined(parts[:half]), joined(parts[half:])
    return first.pick(range(first.lanes + rest.lanes), rest.pick(lane % rest.lanes for lane in range(first.lanes)))


def interleaved(parts: Sequence[Value]) -> Value:
    """The first lane of each vector, then the second of each, and so on."""
    return joined(parts).pick(np.arange(len(parts) * parts[0].lanes).reshape(len(parts), -1).T.ravel().tolist())


@dataclass(frozen=True)
class Memory:
    """A contiguous array, indexed as if it were flat. Accesses are checked only under NUMBA_BOUNDSCHECK=1."""

    context: Any
    builder: Any
    array: Any
    dtype: np.dtype

    def load(self, index: Value | int, lanes: int = 0) -> Value:
        return Value(self.builder, self.builder.load(self._pointer(index, lanes), align=1), self.dtype)

    def store(self, index: Value | int, value: Value) -> None:
        self.builder.store(value.to(self.dtype).code, self._pointer(index, value.lanes), align=1)

    def prefetch(self, index: Value) -> None:
        """Start to bring an element into the caches. It is only a hint, so `index` may lie outside the array."""
        address = self.builder.bitcast(self.builder.gep(self.array.data, [index.code]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        hint = cgutils.get_or_insert_function(self.builder.module, kind, "llvm.prefetch.p0")
        self.builder.call(
            hint, [address, *map(cgutils.int32_t, (0, 2, 1))]
        )  # to be read, in the second level, and data

    def _pointer(self, index: Value | int, lanes: int) -> Any:
        size = Value(self.builder, self.array.nitems, _INDEX)
        first = size.like(index)
        for end in (first, first + max(lanes - 1, 0)) if config.BOUNDSCHECK else ():
            cgutils.do_boundscheck(self.context, self.builder, end.code, size.code)
        return self.builder.bitcast(
            self.builder.gep(self.array.data, [first.code]), _type(self.dtype, lanes).as_pointer()
        )


def steps(end: Value, step: int = 1) -> Iterator[Value]:
    """The body of a `for` over this runs for 0, `step` and so on, below `end`. It must not break."""
    builder = end.builder
    with cgutils.for_range_slice(builder, end.like(0).code, end.code, end.like(step).code) as (index, _):
        yield Value(builder, index, end.dtype)
        last = builder.block
    # These loops are as wide as they should be. Unrolled, those of a few rounds take twice as long.
    hint = builder.module.add_metadata(["llvm.loop.unroll.disable"])
    loop = ir.MDValue(builder.module, [], name=str(len(builder.module.metadata)))
    loop.operands = (loop, hint)  # LLVM wants a loop's node to name itself first
    last.terminator.set_metadata("llvm.loop", loop)


class Total:
    """A vector that starts as zeros, and can be added to within `steps`."""

    def __init__(self, beside: Value, lanes: int, dtype: Any = np.float32) -> None:
        self._builder, self._dtype = beside.builder, np.dtype(dtype)
        self._place = cgutils.alloca_once_value(self._builder, ir.Constant(_type(self._dtype, lanes), None))

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._place), self._dtype)

    def add(self, term: Value) -> None:
        self._builder.store((self.value + term).code, self._place)


def vectorised(write: Callable[..., Value | None]) -> Any:
    """For native callers. Integers arrive as int64, and a Value that is returned leaves as int64."""

    def typed(typing: Any, *kinds: Any) -> Any:
        kinds = tuple(types.int64 if isinstance(kind, types.Integer) else kind for kind in kinds)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            def given(kind: Any, code: Any) -> Memory | Value:
                if not isinstance(kind, types.Array):
                    return Value(builder, code, np.dtype(kind.name))
                assert kind.layout == "C"
                return Memory(
                    context, builder, context.make_array(kind)(context, builder, code), np.dtype(kind.dtype.name)
                )

            result = write(*map(given, kinds, args))
            return _type(_INDEX, 0)(0) if result is None else result.to(_INDEX).code

        return types.int64(*kinds), generate

    # Numba matches a call's arguments against this.
    names = ["typing", *inspect.signature(write).parameters]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    typed.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    typed.__name__ = write.__name__
    return intrinsic(typed)
