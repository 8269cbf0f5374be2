"""An operator's params for a batch, in forms that can be cut into runs of samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample
from feedline_server.graph.kernel import copied, table_of
from feedline_server.graph.ragged import Extents, Spec, Stored
from feedline_server.ops.common.frames import Frames, require_sequences, shape_of_one

# Its row of a table, and the arrays that lead to it.
_BYTES_A_PIECE = 1024


@dataclass(frozen=True)
class RowParams:
    """Params in which every array has a row for each sample."""

    def __getitem__(self, rows: slice) -> Self:
        return replace(self, **{name: part[rows] for name, part in vars(self).items() if isinstance(part, np.ndarray)})


@dataclass(frozen=True)
class Pieces:
    """What a kernel is to do. A piece is a sample, or a frame if an argument differs by frame."""

    samples: np.ndarray  # the sample of each piece, in order
    table: np.ndarray  # `source` and `target` count elements from the start of the sample

    @classmethod
    def of_samples(cls, *fields: Any, **columns: np.ndarray) -> Self:
        """A piece for each sample, even an empty one. `fields` are those of a subclass."""
        samples = np.arange(len(next(iter(columns.values()))))
        return cls(samples, table_of(source=np.zeros_like(samples), target=np.zeros_like(samples), **columns), *fields)

    def __getitem__(self, rows: slice) -> Self:
        own = slice(*np.searchsorted(self.samples, [rows.start, rows.stop]))
        return replace(self, samples=self.samples[own] - rows.start, table=self.table[own])

    def placed(self, source: Stored, target: Stored, **others: Stored) -> np.ndarray:
        """The table with addresses. `others` are the batches that further columns count in."""
        table = copied(self.table)
        for name, batch in {"source": source, "target": target, **others}.items():
            table[name] = batch.addresses[self.samples] + table[name] * batch.dtype.itemsize
        return table


def check_arguments(arguments: Sequence[PerSample], source: Spec, width: int = 1) -> None:
    """What the graph shows of arguments that give a piece one number or `width` of them."""
    require_sequences(arguments, source.layout)
    for argument in arguments:
        if None not in shape_of_one(argument):
            _columns(Frames(None, [argument]), argument, width)


class PieceCutter:
    """Cuts a batch into pieces, none of which is empty."""

    def __init__(self, batch: Batch, source: Extents, arguments: Sequence[PerSample] = ()) -> None:
        self._frames = Frames(batch, arguments, source.shapes[:, 0] if source.shapes.shape[1] else None)
        if self._frames.differ:
            batch.claim(len(self._frames) * _BYTES_A_PIECE)
        self._kept = (source.counts > 0)[self._frames.samples]
        self.samples = self._frames.samples[self._kept]
        self.counts = self.share(source.counts)

    def share(self, amounts: np.ndarray) -> np.ndarray:
        """Each piece's part of an amount that its sample has."""
        return amounts[self.samples] // self._frames.counts[self.samples]

    def columns(self, argument: PerSample, width: int) -> np.ndarray:
        """float64, with a row for each piece. A single number stands for all columns."""
        return _columns(self._frames, argument, width)[self._kept]

    def pieces(self, result_counts: np.ndarray | None = None, **columns: np.ndarray) -> Pieces:
        """`result_counts` gives the elements of each piece's result, if they are not as many as its own."""
        frames = self._frames.numbers[self._kept]
        target = frames * (self.counts if result_counts is None else result_counts)
        return Pieces(self.samples, table_of(source=frames * self.counts, target=target, **columns))


def _columns(frames: Frames, argument: PerSample, width: int) -> np.ndarray:
    if (values := frames.values(argument)).shape[1] not in (1, width):
        each = f", or one for each of the {width} spatial axes" if width > 1 else ""
        raise ArgumentError(
            f"'{argument.name}' has {values.shape[1]} values. Give one{each}. "
            "Mark values for each frame with fn.per_frame."
        )
    return np.broadcast_to(values, (len(values), width))
