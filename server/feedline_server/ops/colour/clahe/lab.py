"""Between 8-bit sRGB and 8-bit CIE L*a*b*, in fixed point with OpenCV's precisions. lab.cuh does the same on a GPU.

A byte holds L* times 2.55, or a* or b* plus 128.
"""

from typing import Any

import numpy as np
from numba import int32, uint8, uint32

from feedline_server.native.primitives import inner, pointer

_WHITE = np.array([0.950456, 1, 1.088754])
_TO_XYZ = np.array([[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]])
_ONE = 1 << 14  # on the way back


def _tables() -> np.ndarray:
    levels, light, fine = np.arange(256) / 255, np.arange(2048) / 2040, np.arange(4096) / 4096
    roots, sides = (100 * levels + 16) / 116, np.arange(256) - 128
    columns = {
        "linear": ("i4", 2040 * np.where(levels > 0.04045, ((levels + 0.055) / 1.055) ** 2.4, levels / 12.92)),
        "to_xyz": ("i4", 4096 * _TO_XYZ / _WHITE[:, None]),
        "root": ("u2", 32768 * np.where(light > 216 / 24389, np.cbrt(light), light * 841 / 108 + 4 / 29)),
        "root_of_l": ("i4", _ONE * roots),
        "y_of_l": ("i4", _ONE * np.where(roots > 6 / 29, roots**3, (roots - 4 / 29) * 108 / 841)),
        "of_a": ("i4", _ONE * sides / 500),
        "of_b": ("i4", _ONE * sides / 200),
        "to_rgb": ("i4", 4096 * np.linalg.inv(_TO_XYZ) * _WHITE),
        "encoded": ("u1", 255 * np.where(fine > 0.0031308, 1.055 * fine ** (1 / 2.4) - 0.055, 12.92 * fine)),
    }
    fields = [(name, kind, values.shape) for name, (kind, values) in columns.items()]
    return np.array([tuple(np.rint(values) for _, values in columns.values())], fields)


LAB = _tables()
# Lookups and arithmetic take turns on so many pixels, so that the arithmetic is vectorised.
_STRIP = 256


@inner
def _weigh(results: np.ndarray, planes: np.ndarray, weights: np.ndarray, shift: int, most: int) -> None:
    for row in range(3):
        first, second, third, half = weights[row, 0], weights[row, 1], weights[row, 2], int32(1 << shift - 1)
        for i in range(_STRIP):
            total = int32(first * planes[0, i] + second * planes[1, i] + third * planes[2, i] + half)
            results[row, i] = min(max(int32(total >> shift), int32(0)), int32(most))


@inner
def to_lab(target: int, source: int, pixels: int, lab: Any) -> None:
    planes, mixed = np.zeros((3, _STRIP), np.int32), np.empty((3, _STRIP), np.int32)
    linear, root = lab.linear, lab.root
    for first in range(0, pixels, _STRIP):
        count = min(_STRIP, pixels - first)
        result, rgb = pointer(target + 3 * first, uint8), pointer(source + 3 * first, uint8)
        for i in range(count):
            for c in range(3):
                planes[c, i] = linear[rgb[3 * i + c]]
        _weigh(mixed, planes, lab.to_xyz, 12, len(root) - 1)
        for i in range(count):
            for c in range(3):
                mixed[c, i] = root[uint32(mixed[c, i])]
        for i in range(count):
            x, y, z = mixed[0, i], mixed[1, i], mixed[2, i]
            # No colour of sRGB leaves the range of a byte.
            result[3 * i] = (296 * y - 1320550) >> 15
            result[3 * i + 1] = (500 * (x - y) + (257 << 14)) >> 15
            result[3 * i + 2] = (200 * (y - z) + (257 << 14)) >> 15


@inner
def _cubed(root: Any) -> Any:
    """Near black, a straight line takes the place of the cube."""
    return int32(int32(int32(root * root) >> 14) * root) >> 14 if root > 3390 else int32((root - 2260) * 8416) >> 16


@inner
def to_rgb(address: int, pixels: int, lab: Any) -> None:
    """In place."""
    planes, mixed = np.zeros((3, _STRIP), np.int32), np.empty((3, _STRIP), np.int32)
    root_of_l, y_of_l, of_a, of_b, encoded = lab.root_of_l, lab.y_of_l, lab.of_a, lab.of_b, lab.encoded
    for first in range(0, pixels, _STRIP):
        count, values = min(_STRIP, pixels - first), pointer(address + 3 * first, uint8)
        for i in range(count):
            light, a, b = values[3 * i], values[3 * i + 1], values[3 * i + 2]
            root = root_of_l[light]
            planes[0, i], planes[1, i], planes[2, i] = root + of_a[a], y_of_l[light], root - of_b[b]
        for i in range(count):
            planes[0, i], planes[2, i] = _cubed(planes[0, i]), _cubed(planes[2, i])
        _weigh(mixed, planes, lab.to_rgb, 14, len(encoded) - 1)
        for i in range(count):
            for c in range(3):
                values[3 * i + c] = encoded[uint32(mixed[c, i])]
