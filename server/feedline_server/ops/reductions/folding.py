"""A reduction, planned for a batch."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from feedline_server.ops.common.pieces import RowParams

SUM, SQUARES, MIN, MAX = range(4)


@dataclass(frozen=True)
class Folding(RowParams):
    """Each sample is seen with the axes: kept, reduced, ..., kept, reduced, kept. The last are its columns."""

    kind: int  # SQUARES adds up the squared distances from a centre, which is 0 without a second input
    total: np.dtype
    extents: np.ndarray
    divisors: np.ndarray | None  # for each sample; only for a result of floats
    root: bool  # take the square root after dividing

    def identity(self, source: np.dtype) -> np.ndarray:
        """The total of nothing."""
        if self.kind in (SUM, SQUARES):
            return np.zeros(1, self.total)
        least, greatest = (-np.inf, np.inf) if source.kind == "f" else (np.iinfo(source).min, np.iinfo(source).max)
        return np.array([greatest if self.kind == MIN else least], self.total)


def alternating(shapes: np.ndarray, reduced: Collection[int]) -> np.ndarray:
    """Merge neighbouring axes that are both kept or both reduced, and add axes of extent 1 to complete the pattern."""
    merged = [np.ones(len(shapes), np.int64)]
    for axis in range(shapes.shape[1]):
        if (axis in reduced) == (len(merged) % 2 == 0):
            merged[-1] = merged[-1] * shapes[:, axis]
        else:
            merged.append(shapes[:, axis])
    while len(merged) < 3 or len(merged) % 2 == 0:
        merged.append(np.ones(len(shapes), np.int64))
    return np.stack(merged, axis=1)
