"""From rows of samples to rows of pixels, with libjpeg's smooth upsampling and its fixed-point colour conversion."""

import numpy as np

from feedline_server.native.primitives import inner
from feedline_server.native.vectors import Memory, Value, interleaved, steps, vectorised

_LANES = 16
# Room behind each row, for loops that read and write whole vectors.
SLACK = 4 * _LANES


@vectorised
def _blend_rows(sums: Memory, planes: Memory, near: Value, far: Value, count: Value) -> None:
    for x in steps(count, _LANES):
        sums.store(x + 1, planes.load(near + x, _LANES).to(np.int16) * 3 + planes.load(far + x, _LANES))


@vectorised
def _round(planes: Memory, to: Value, sums: Memory, count: Value, bias: Value) -> None:
    for x in steps(count, _LANES):
        planes.store(to + x, (sums.load(x + 1, _LANES) + bias) >> 2)


@vectorised
def _blend_columns(planes: Memory, to: Value, sums: Memory, count: Value, even_bias: Value, odd_bias: Value) -> None:
    for x in steps(count, _LANES):
        before, own, after = (sums.load(x + i, _LANES) for i in range(3))
        pair = [(own * 3 + before + even_bias) >> 4, (own * 3 + after + odd_bias) >> 4]
        planes.store(to + x * 2, interleaved([half.to(np.uint8) for half in pair]))


@inner
def upsample(
    planes: np.ndarray, to: int, near: int, far: int, count: int, wide: int, tall: int, lower: int, sums: np.ndarray
) -> None:
    """Write a row at full width, from the `count` samples of the nearest row and, if `tall` is 2, the second nearest.

    `wide` and `tall` are 1 or 2, and `lower` is 1 for the lower row of a pair. The row's ends count as the picture's.
    """
    _blend_rows(sums, planes, near, far, count)
    if wide == 1:
        _round(planes, to, sums, count, 1 + lower)
    else:
        sums[0], sums[count + 1] = sums[1], sums[count]
        _blend_columns(planes, to, sums, count, 4 * tall, 9 - tall)


@vectorised
def to_rgb(pixels: Memory, planes: Memory, luma: Value, blue: Value, red: Value, count: Value) -> None:
    """JFIF's conversion, with 16 bits of fraction."""
    for x in steps(count, _LANES):
        y, cb, cr = (planes.load(row + x, _LANES).to(np.int32) for row in (luma, blue, red))
        y, cb, cr = (y << 16) + (1 << 15), cb - 128, cr - 128
        channels = [y + cr * 91881, y - cb * 22554 - cr * 46802, y + cb * 116130]
        pixels.store(x * 3, interleaved([(channel >> 16).clip(0, 255).to(np.uint8) for channel in channels]))
