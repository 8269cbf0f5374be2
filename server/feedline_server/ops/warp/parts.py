"""A warp, planned for a batch."""

from dataclasses import dataclass

import numpy as np

from feedline_server.graph.kernel import copied
from feedline_server.graph.ragged import Extents
from feedline_server.ops.common.pieces import Pieces

# Points are kept within this. It is far outside any image, and leaves room in 32 bits for a reflection.
FARTHEST = 1 << 29

# What happens to a point (x, y, z) after the matrix, with the part's terms a to f:
(
    STRAIGHT,
    PERSPECTIVE,  # (x / z, y / z)
    SPHERE,  # (a, b) + (x, y) * |(x, y)| / c
    WATER,  # (x + a sin(b y + c), y + d cos(e x + f))
    JITTER,  # (x + i, y + j), where i and j are draws of the key and the pixel, from b up to but not including b + a
    MAPPED,  # (a + the pixel's value in the first map, a + that in the second)
) = range(6)
BENT = {"PERSPECTIVE": PERSPECTIVE, "SPHERE": SPHERE, "WATER": WATER, "JITTER": JITTER, "MAPPED": MAPPED}

# A part has one matrix: it is a sample, or a frame where the matrix differs by frame. It is `planes` volumes with
# interleaved `channels`, and an image is a volume of depth 1. Offsets count elements, and extents are D, H and W.
PART = np.dtype(
    [
        ("source", np.int64),
        ("target", np.int64),
        ("planes", np.int64),
        ("channels", np.int64),
        ("lengths", np.int64, 3),  # of the source
        ("extents", np.int64, 3),
        ("matrix", np.float32, (3, 4)),  # from a point of the result to one of the source
        ("bend", np.int64),
        ("terms", np.float32, 6),
        ("key", np.uint64),
        ("maps", np.int64, 2),  # of float32, with a value for each pixel of a plane
    ]
)


@dataclass(frozen=True)
class Warp(Pieces):
    """Its table is of PART."""

    is_linear: bool
    has_depth: bool
    border: int
    fill: np.ndarray  # float32: for each channel, or one for all

    def with_offsets(self, source: Extents, target: Extents) -> np.ndarray:
        """The table, with offsets from the starts of these two batches."""
        table = copied(self.table)
        table["source"] += source.starts[self.samples]
        table["target"] += target.starts[self.samples]
        return table
