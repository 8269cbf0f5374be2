"""What the kernel can do to an image."""

import enum

import numpy as np

# How many pixels along an axis a warp blends.
TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}
# A mean gray is summed in units of 1 / GRAY_UNITS, so that the order of the sum cannot change it.
GRAY_UNITS = 1 << 24


class Operation(enum.IntEnum):
    """In three groups, by the loop that serves them. Only the first takes floats."""

    IDENTITY = 0
    BRIGHTNESS = 1  # the amount of this and the next two is a factor
    CONTRAST = 2
    SATURATION = 3
    GRAY = 4
    HUE = 5  # turns

    POSTERIZE = 6  # the bits to keep
    SOLARIZE = 7  # the least level to invert
    AUTOCONTRAST = 8
    EQUALIZE = 9
    SHARPNESS = 10  # a factor

    SHEAR_X = 11  # a slope
    SHEAR_Y = 12
    TRANSLATE_X = 13  # pixels
    TRANSLATE_Y = 14
    ROTATE = 15  # degrees


def warp_matrices(operations: np.ndarray, amounts: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """Two rows of three, end to end, that lead from a point (x, y) of the result to one of the source."""
    kinds = Operation.SHEAR_X, Operation.SHEAR_Y, Operation.TRANSLATE_X, Operation.TRANSLATE_Y, Operation.ROTATE
    shear_x, shear_y, across, down, degrees = (amounts * (operations == kind) for kind in kinds)
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    y, x = sides.T / 2
    first = cos, shear_x - sin, x - cos * x + sin * y - across
    second = shear_y + sin, cos, y - sin * x - cos * y - down
    return np.column_stack([*first, *second])
