"""A filter, planned for a batch."""

from dataclasses import dataclass

import numpy as np

from feedline_server.graph.kernel import copied, table_of
from feedline_server.graph.ragged import Stored

TYPES = ("uint8", "int8", "uint16", "int16", "float16", "float32")


@dataclass(frozen=True)
class Parts:
    """A part has one filter, anchor and fill value: it is a sample, or a frame where those differ by frame.

    It is `planes` volumes with interleaved `channels`. An image is a volume of depth 1.
    """

    border: int
    samples: np.ndarray  # the sample of each part, in order
    table: np.ndarray  # `source`, `target`, `weights` and `fill` count elements from the start of the sample

    def __getitem__(self, rows: slice) -> "Parts":
        own = slice(*np.searchsorted(self.samples, [rows.start, rows.stop]))
        return Parts(self.border, self.samples[own] - rows.start, self.table[own])

    @staticmethod
    def of(border: int, frames: np.ndarray, steps: dict[str, np.ndarray], **columns: np.ndarray) -> "Parts":
        """`frames` counts each sample's parts, and `steps` gives the elements from one of them to the next.

        Parts without a result are left out.
        """
        samples = np.repeat(np.arange(len(frames)), frames)
        frame = np.arange(len(samples)) - np.repeat(np.cumsum(frames) - frames, frames)
        table = table_of(**{name: step[samples] * frame for name, step in steps.items()}, **columns)
        has_result = (table["planes"] > 0) & (table["channels"] > 0) & table["extents"].all(axis=1)
        return Parts(border, samples[has_result], table[has_result])

    def placed(self, source: Stored, weights: Stored, fill: Stored | None, target: Stored) -> np.ndarray:
        """The table with addresses, where a `fill` of 0 means zeros."""
        table = copied(self.table)
        for name, batch in (("source", source), ("target", target), ("weights", weights), ("fill", fill)):
            if batch is not None:
                table[name] = batch.addresses[self.samples] + table[name] * batch.dtype.itemsize
        return table
