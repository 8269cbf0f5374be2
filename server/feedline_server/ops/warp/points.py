"""Finds the source's points for a run of the result's pixels on the CPU. warp.cu has the same arithmetic."""

from typing import Any

import numpy as np
from numba import float32, uint64

from feedline_server.data.order.rng import hashed
from feedline_server.native.primitives import inner, pointer
from feedline_server.ops.warp.parts import JITTER, MAPPED, PERSPECTIVE, SPHERE, WATER

RUN = 256


@inner
def trace(points: np.ndarray, part: Any, has_depth: bool, left: int, y: int, z: int, count: int) -> None:
    """`points` has a row of RUN for each of x, y and z."""
    half, matrix, terms = float32(0.5), part.matrix, part.terms
    for axis in range(3 if has_depth or part.bend == PERSPECTIVE else 2):
        step = matrix[axis, 0]
        start = matrix[axis, 1] * (float32(y) + half) + matrix[axis, 2] * (float32(z) + half) + matrix[axis, 3]
        for i in range(uint64(count)):
            points[axis, i] = step * (float32(np.int32(left + np.int64(i))) + half) + start
    if part.bend == PERSPECTIVE:
        for i in range(uint64(count)):
            points[0, i] /= points[2, i]
            points[1, i] /= points[2, i]
    elif part.bend == SPHERE:
        for i in range(uint64(count)):
            u, v = points[0, i], points[1, i]
            scale = np.sqrt(u * u + v * v) / terms[2]
            points[0, i], points[1, i] = terms[0] + u * scale, terms[1] + v * scale
    elif part.bend == WATER:
        shift = terms[0] * np.sin(terms[1] * points[1, 0] + terms[2])  # its matrix leaves y the same along a row
        for i in range(uint64(count)):
            points[1, i] += terms[3] * np.cos(terms[4] * points[0, i] + terms[5])
            points[0, i] += shift
    elif part.bend == JITTER:
        key, first, span, least = part.key, y * part.extents[2] + left, uint64(terms[0]), terms[1]
        for i in range(uint64(count)):
            bits = hashed(key, first + np.int64(i))
            points[0, i] += float32(np.int32((bits >> uint64(32)) * span >> uint64(32))) + least
            points[1, i] += float32(np.int32((bits & uint64(0xFFFFFFFF)) * span >> uint64(32))) + least
    elif part.bend == MAPPED:
        for axis in range(2):
            values, shift = pointer(part.maps[axis] + 4 * (y * part.extents[2] + left), float32), terms[0]
            for i in range(uint64(count)):
                points[axis, i] = values[i] + shift
