"""A filter, planned for a batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from feedline_server.graph.ragged import Stored
from feedline_server.ops.common.pieces import Pieces

TYPES = ("uint8", "int8", "uint16", "int16", "float16", "float32")


@dataclass(frozen=True)
class Parts(Pieces):
    """A part has one filter, anchor and fill value: it is a sample, or a frame where those differ by frame.

    It is `planes` volumes with interleaved `channels`. An image is a volume of depth 1. The columns
    `weights` and `fill` count elements as `source` does.
    """

    border: int

    def addressed(self, inputs: Sequence[Stored], target: Stored) -> np.ndarray:
        """The table with addresses, where a `fill` of 0 means zeros."""
        return self.placed(inputs[0], target, **dict(zip(("weights", "fill"), inputs[1:], strict=False)))
