"""Between 8-bit sRGB and 8-bit CIE L*a*b*, in fixed point with OpenCV's precisions. lab.cuh does the same on a GPU.

A byte holds L* times 2.55, or a* or b* plus 128.
"""

from typing import Any

import numpy as np
from numba import uint8, uint32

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


@inner
def _weighted(weights: np.ndarray, row: int, first: Any, second: Any, third: Any, shift: int) -> Any:
    return (weights[row, 0] * first + weights[row, 1] * second + weights[row, 2] * third + (1 << shift - 1)) >> shift


@inner
def to_lab(target: int, source: int, pixels: int, lab: Any) -> None:
    result, rgb, linear, root, weights = (
        pointer(target, uint8),
        pointer(source, uint8),
        lab.linear,
        lab.root,
        lab.to_xyz,
    )
    for i in range(0, 3 * pixels, 3):
        r, g, b = linear[rgb[i]], linear[rgb[i + 1]], linear[rgb[i + 2]]
        x = np.int64(root[uint32(_weighted(weights, 0, r, g, b, 12))])
        y = np.int64(root[uint32(_weighted(weights, 1, r, g, b, 12))])
        z = np.int64(root[uint32(_weighted(weights, 2, r, g, b, 12))])
        # No colour of sRGB leaves the range of a byte.
        result[i] = (296 * y - 1320550) >> 15
        result[i + 1] = (500 * (x - y) + (257 << 14)) >> 15
        result[i + 2] = (200 * (y - z) + (257 << 14)) >> 15


@inner
def _cubed(root: int) -> int:
    """Near black, a straight line takes the place of the cube."""
    return (root * root >> 14) * root >> 14 if root > 3390 else (root - 2260) * 8416 >> 16


@inner
def to_rgb(address: int, pixels: int, lab: Any) -> None:
    """In place."""
    values, weights, encoded = pointer(address, uint8), lab.to_rgb, lab.encoded
    for i in range(0, 3 * pixels, 3):
        root, y = lab.root_of_l[values[i]], lab.y_of_l[values[i]]
        x, z = _cubed(root + lab.of_a[values[i + 1]]), _cubed(root - lab.of_b[values[i + 2]])
        for c in range(3):
            values[i + c] = encoded[uint32(min(max(_weighted(weights, c, x, y, z, 14), 0), 4095))]
