"""The random window of Inception-style augmentation, shared by the operators that cut one."""

import math

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.data.order import rng
from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg
from feedline_server.native.primitives import brief
from feedline_server.ops.random.base import RandomOperator


class RandomWindow(RandomOperator):
    random_area: list[float] = Arg(
        "float", "The least and greatest share of the image's area.", [0.08, 1.0], many=True, minimum=0, maximum=1
    )
    random_aspect_ratio: list[float] = Arg(
        "float", "The least and greatest width over height.", [0.75, 1.333333], many=True, minimum=0
    )
    num_attempts: int = Arg(
        "int", "Tries before the largest window of an allowed ratio is taken.", 10, minimum=1, maximum=10_000
    )

    def check(self) -> None:
        super().check()
        for name in ("random_area", "random_aspect_ratio"):
            ends = getattr(self, name)
            if len(ends) not in (1, 2) or not 1e-9 < ends[0] <= ends[-1]:
                raise ArgumentError(f"'{name}' needs a lower and an upper end, both above 0, not {ends}.")

    def windows(self, batch: Batch, extents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For images of these heights and widths, each window's top left corner and its size."""
        draws = rng.uniform(self.sample_keys(batch), 2 + 2 * self.num_attempts).reshape(len(batch), -1, 2)
        limits = tuple(float(ends[end]) for ends in (self.random_area, self.random_aspect_ratio) for end in (0, -1))
        return _choose(draws, np.ascontiguousarray(extents), limits)


@brief
def _choose(draws: np.ndarray, extents: np.ndarray, limits: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """A sample's first pair of draws is for the place, and each later one is an attempt."""
    smallest, largest, narrowest, widest = limits
    corners, sizes = np.empty(extents.shape, np.int64), np.empty(extents.shape, np.int64)
    for row in range(len(extents)):
        height, width = float(max(extents[row, 0], 1)), float(max(extents[row, 1], 1))
        for attempt in range(1, draws.shape[1]):
            area = height * width * (smallest + draws[row, attempt, 0] * (largest - smallest))
            ratio = narrowest * (widest / narrowest) ** draws[row, attempt, 1]
            size = max(1.0, np.rint(math.sqrt(area / ratio))), max(1.0, np.rint(math.sqrt(area * ratio)))
            if size[0] <= extents[row, 0] and size[1] <= extents[row, 1]:
                break
        else:
            ratio = min(max(width / height, narrowest), widest)
            size = min(height, width / ratio), min(width, height * ratio)
            shrink = math.sqrt(min(1.0, largest * height * width / (size[0] * size[1])))
            size = max(1.0, np.rint(size[0] * shrink)), max(1.0, np.rint(size[1] * shrink))
        for axis in range(2):
            sizes[row, axis] = min(int(size[axis]), extents[row, axis])
            corners[row, axis] = int(draws[row, 0, axis] * (extents[row, axis] - sizes[row, axis] + 1))
    return corners, sizes
