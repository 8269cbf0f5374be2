"""The inverse DCT (A.3.3), with the fixed-point weights and the two roundings of libjpeg's accurate method.

CPUs multiply pairs of 16-bit numbers and add each pair in one instruction, so frequencies are kept in pairs.
"""

from collections.abc import Sequence

import numpy as np

from feedline_server.native.vectors import Memory, Value, joined, vectorised

_PAIRED = [0, 4, 2, 6, 1, 3, 5, 7]
# The place in a block of each row and column of coefficients. A pair of rows is interleaved.
_RANK = np.argsort(_PAIRED)
PLACES = (16 * (_RANK // 2) + _RANK % 2)[:, None] + 2 * _RANK

# Weights are times 2^13 sqrt(2). They differ from the nearest integers as the products of libjpeg's factors do.
ODD = [  # of frequencies 1, 3, 5 and 7 in each of the first four samples
    (11363, 9633, 6437, 2260),
    (9633, -2259, -11362, -6436),
    (6437, -11362, 2261, 9633),
    (2260, -6436, 9633, -11363),
]


def _weighted(pairs: Value, weights: Sequence[int]) -> Value:
    products = pairs.to(np.int32) * (list(weights) * 8)
    return products.pick(range(0, 16, 2)) + products.pick(range(1, 16, 2))


def _pass(block: Value, shift: int) -> Value:
    """Eight transforms side by side, from four lines of pairs to eight lines of samples, which saturate at 16 bits.

    The weights of a sample add up to less than 2^16, so nothing overflows.
    """
    pairs = [block.pick(range(start, start + 16)) for start in range(0, 64, 16)]
    outer, middle = (_weighted(pairs[0], (8192, sign * 8192)) + (1 << shift - 1) for sign in (1, -1))
    wide, narrow = _weighted(pairs[1], (10703, 4433)), _weighted(pairs[1], (4433, -10704))
    even = [outer + wide, middle + narrow, middle - narrow, outer - wide]
    odd = [_weighted(pairs[2], weights[:2]) + _weighted(pairs[3], weights[2:]) for weights in ODD]
    lines = [even[i] + odd[i] for i in range(4)] + [even[i] - odd[i] for i in (3, 2, 1, 0)]
    return (joined(lines) >> shift).clip(-(1 << 15), (1 << 15) - 1).to(np.int16)


@vectorised
def transform(
    blocks: Memory, at: Value, scales: Memory, table: Value, plane: Memory, to: Value, stride: Value
) -> Value:
    """Write one block's samples, and leave zeros in its place.

    Returns 1 if a sample is beyond four times the range of a picture, as after any saturation. With such numbers
    libjpeg-turbo's code for one CPU wraps round where that for another saturates.
    """
    coefficients, steps = blocks.load(at, 64), scales.load(table, 64)
    blocks.store(at, coefficients.like(0))
    scaled, high_half = coefficients * steps, (coefficients.to(np.int32) * steps >> 16).to(np.int16)
    rows = _pass(scaled, 11)
    columns = _pass(rows.pick(np.arange(64).reshape(8, 4, 2).transpose(1, 0, 2).ravel().tolist()), 18)
    pixels = (columns.clip(-128, 127).to(np.int8) + -128).to(np.uint8)
    pixels = pixels.pick(np.arange(64).reshape(8, 8).T.ravel().tolist())
    for y in range(8):
        plane.store(to + stride * y, pixels.pick(range(8 * y, 8 * y + 8)))
    return (high_half - (scaled >> 15) | (columns + 512) >> 10).any()
