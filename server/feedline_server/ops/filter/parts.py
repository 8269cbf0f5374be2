"""A filter, planned for a batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from feedline_server.graph.kernel import table_of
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

    @staticmethod
    def of(border: int, frames: np.ndarray, steps: dict[str, np.ndarray], **columns: np.ndarray) -> "Parts":
        """`frames` counts each sample's parts, and `steps` gives the elements from one of them to the next.

        Parts without a result are left out.
        """
        samples = np.repeat(np.arange(len(frames)), frames)
        frame = np.arange(len(samples)) - np.repeat(np.cumsum(frames) - frames, frames)
        table = table_of(**{name: step[samples] * frame for name, step in steps.items()}, **columns)
        has_result = (table["planes"] > 0) & (table["channels"] > 0) & table["extents"].all(axis=1)
        return Parts(samples[has_result], table[has_result], border)

    def addressed(self, inputs: Sequence[Stored], target: Stored) -> np.ndarray:
        """The table with addresses, where a `fill` of 0 means zeros."""
        return self.placed(inputs[0], target, **dict(zip(("weights", "fill"), inputs[1:], strict=False)))
