"""Stacks of affine matrices: n rows and n + 1 columns, for points in the order x, y, z.

Nothing here uses BLAS or LAPACK, whose last bits depend on the CPU.
"""

import numpy as np

from feedline_server.graph.context import PerSample, as_single
from feedline_server.ops.common.frames import Frames


def affine(linear: np.ndarray, offset: np.ndarray) -> np.ndarray:
    return np.concatenate([linear, offset[:, :, None]], axis=2)


def applied(linear: np.ndarray, points: np.ndarray) -> np.ndarray:
    return (linear * points[:, None, :]).sum(axis=2)


def pinned(linear: np.ndarray, point: np.ndarray, image: np.ndarray) -> np.ndarray:
    """With the offset that takes `point` to `image`."""
    return affine(linear, image - applied(linear, point))


def diagonal(factors: np.ndarray) -> np.ndarray:
    return factors[:, :, None] * np.eye(factors.shape[1])


def composed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """What applies one and then the other."""
    result = (second[:, :, :-1, None] * first[:, None]).sum(axis=2)
    result[:, :, -1] += second[:, :, -1]
    return result


def inverted(frames: Frames, square: np.ndarray) -> np.ndarray:
    """Of 2x2 or 3x3 matrices."""
    size = square.shape[1]
    full = np.tile(np.eye(3), (len(square), 1, 1))
    full[:, :size, :size] = square
    cofactors = np.cross(full[:, [1, 2, 0]], full[:, [2, 0, 1]])
    determinants = (full[:, 0] * cofactors[:, 0]).sum(axis=1)
    frames.refuse(
        determinants == 0,
        lambda row: f"inverse_map=False needs a matrix that has an inverse, and {square[row].tolist()} has none.",
    )
    return cofactors.swapaxes(1, 2)[:, :size, :size] / determinants[:, None, None]


def rotations(frames: Frames, angle: PerSample, axis: PerSample | None) -> np.ndarray:
    """Without an axis they are 2x2, and a positive angle turns x towards y."""
    degrees = frames.vectors(angle, 1)[:, :, None]
    # In single precision, as DALI has them, which decides on the size of an image that is turned by 45 degrees.
    radians = as_single(degrees * as_single(np.pi / 180)).astype(np.float64)
    # Right angles are exact, so that they move pixels without blending them.
    is_right, right = degrees % 90 == 0, np.radians(degrees % 360)
    cos, sin = (np.where(is_right, np.rint(function(right)), function(radians)) for function in (np.cos, np.sin))
    if axis is None:
        return cos * np.eye(2) + sin * np.array([[0, -1], [1, 0]])
    vectors = frames.vectors(axis, 3)
    lengths = np.sqrt((vectors * vectors).sum(axis=1, keepdims=True))
    frames.refuse(lengths == 0, lambda row: "'axis' is all zeros, which is no direction.")
    unit = (vectors / lengths)[:, None, :]
    return cos * np.eye(3) + sin * np.cross(np.eye(3), unit) + (1 - cos) * unit * unit.swapaxes(1, 2)
