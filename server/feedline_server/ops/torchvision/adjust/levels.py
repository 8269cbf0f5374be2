"""The operations on bytes that keep a pixel in its place, on the CPU: sharpness, and those that are a table."""

from typing import Any

import numpy as np
from numba import float32, uint8

from feedline_server.native.primitives import inner, native, pointer
from feedline_server.ops.torchvision.adjust.colours import stretched
from feedline_server.ops.torchvision.adjust.operations import Operation


@inner
def _fill_table(table: np.ndarray, counts: np.ndarray, piece: Any) -> None:
    """For one channel, which has so many pixels of each level."""
    darkest, brightest = 255, 0
    for level in range(256):
        if counts[level]:
            darkest, brightest = min(darkest, level), level
    share, darker = (piece.height * piece.width - counts[brightest]) // 255, 0
    for level in range(256):
        value = level
        if piece.operation == Operation.POSTERIZE:
            value = level & -(256 >> int(piece.amount))
        elif piece.operation == Operation.SOLARIZE and level >= piece.amount:
            value = 255 - level
        elif piece.operation == Operation.AUTOCONTRAST and darkest < brightest:
            value = (level - darkest) * 255 // (brightest - darkest)
        elif piece.operation == Operation.EQUALIZE and share:
            value = (darker + share // 2) // share
        table[level] = min(max(value, 0), 255)
        darker += counts[level]


@inner
def _sharpen(target: Any, source: Any, height: int, width: int, factor: Any) -> None:
    """The outermost pixels stay as they are."""
    row = 3 * width
    for i in range(height * row):
        target[i] = source[i]
    for y in range(1, height - 1):
        for i in range(y * row + 3, (y + 1) * row - 3):
            total = 4 * source[i]
            for near in (i - row, i, i + row):
                total += source[near - 3] + source[near] + source[near + 3]
            smooth = np.floor(float32(np.int32(total)) * float32(1 / 13) + float32(0.5))
            target[i] = stretched(float32(source[i]), smooth, factor, float32(255))


@native
def change_levels(pieces: np.ndarray) -> None:
    counts, tables = np.empty((3, 256), np.int64), np.empty((3, 256), np.uint8)
    for piece in pieces:
        source, target, pixels = pointer(piece.source, uint8), pointer(piece.target, uint8), piece.height * piece.width
        if piece.operation == Operation.SHARPNESS:
            _sharpen(target, source, piece.height, piece.width, float32(piece.amount))
            continue
        counts.fill(0)
        for i in range(pixels if piece.operation >= Operation.AUTOCONTRAST else 0):
            for c in range(3):
                counts[c, source[3 * i + c]] += 1
        for c in range(3):
            _fill_table(tables[c], counts[c], piece)
        for i in range(pixels):
            for c in range(3):
                target[3 * i + c] = tables[c, source[3 * i + c]]
