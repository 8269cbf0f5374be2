"""A separable filter, planned for a batch."""

from dataclasses import dataclass

import numpy as np

from feedline_server.ops.common.pieces import Pieces


@dataclass(frozen=True)
class Separable(Pieces):
    """A piece is `planes` volumes of `lengths`, with interleaved `channels`. An image is a volume of depth 1.

    Each of three terms has one of `scales` and, for each axis, a window of `2 * radii + 1` weights that begins at
    `starts`. Only the first `terms` and the last `axes` are in use. The other axes have the window [1].
    """

    weights: np.ndarray  # float32
    terms: int
    axes: int
