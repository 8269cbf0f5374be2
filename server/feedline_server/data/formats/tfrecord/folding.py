"""Shortens bytes to a block with the same CRC-32C, by carry-less products of 512 bits.

The library's loop takes 8 bytes a cycle at most, which is slower than the kernel copies a file's bytes.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

BLOCK_BYTES = 256
_POLYNOMIAL = 0x82F63B78  # with its bits reversed, as all are here
_LANES = ir.VectorType(ir.IntType(64), 8)
_FEATURES = {"+avx512f", "+vpclmulqdq"}


def _power_of_x(exponent: int) -> int:
    remainder = 1 << 31
    for _ in range(exponent):
        remainder = remainder >> 1 ^ _POLYNOMIAL * (remainder & 1)
    return remainder


@intrinsic
def fold(typing: Any, address: Any, blocks: Any, crc: Any) -> Any:
    """The address of a block whose CRC is that of the bytes summed in `crc` and then of one or more `blocks`.

    It lies on the caller's stack. The result is 0 on a processor without these instructions.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start, count, before = args
        if not _FEATURES.issubset(context.codegen().magic_tuple()[2].split(",")):
            return start.type(0)
        kind = ir.FunctionType(_LANES, [_LANES, _LANES, cgutils.int8_t])
        product = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.pclmulqdq.512")
        # They move the two halves of 128 bits on by one block.
        factors = _LANES([_power_of_x(8 * BLOCK_BYTES + 31), _power_of_x(8 * BLOCK_BYTES - 33)] * 4)
        source, parts = builder.inttoptr(start, _LANES.as_pointer()), BLOCK_BYTES // 64
        block = cgutils.alloca_once(builder, ir.ArrayType(_LANES, parts))
        places = [cgutils.gep(builder, block, 0, part) for part in range(parts)]

        def load(number: Any, part: int) -> Any:
            index = builder.add(builder.mul(number, number.type(parts)), number.type(part))
            return builder.load(builder.gep(source, [index]), align=1)

        def invert(bits: Any) -> None:
            lanes = builder.insert_element(_LANES(None), bits, cgutils.int32_t(0))
            builder.store(builder.xor(builder.load(places[0]), lanes), places[0])

        for part, place in enumerate(places):
            builder.store(load(count.type(0), part), place)
        invert(builder.xor(before, before.type(0xFFFFFFFF)))
        with cgutils.for_range(builder, count, start=count.type(1)) as loop:
            for part, place in enumerate(places):
                low, high = (builder.call(product, [builder.load(place), factors, cgutils.int8_t(i)]) for i in (0, 17))
                builder.store(builder.xor(builder.xor(low, high), load(loop.index, part)), place)
        invert(before.type(0xFFFFFFFF))  # as a CRC's start will once more
        return builder.ptrtoint(block, start.type)

    return types.int64(types.int64, types.int64, types.int64), generate
