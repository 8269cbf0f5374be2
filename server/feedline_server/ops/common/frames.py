"""Arguments that may differ between the frames of a sequence, as `per_frame` marks them.

Their values have a row for each frame of the batch if any of them is marked, and otherwise one for each sample.
A single frame stands for all. Before any batch there is one row, with NaN for what the graph does not show.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, SampleError, refuse_rows


def is_per_frame(argument: PerSample) -> bool:
    return argument.spec is not None and argument.spec.layout.startswith("F")


def shape_of_one(argument: PerSample) -> tuple[int | None, ...]:
    """What the graph shows of the value for one sample, or for one frame."""
    return np.shape(argument.constant) if argument.spec is None else argument.spec.shape[is_per_frame(argument) :]


def require_sequences(arguments: Sequence[PerSample], layout: str) -> None:
    for argument in arguments:
        if is_per_frame(argument) and not layout.startswith("F"):
            raise ArgumentError(
                f"'{argument.name}' is given for each frame, but the input's layout, {layout!r}, does not start with F."
            )


@contextmanager
def naming_samples(samples: np.ndarray) -> Iterator[None]:
    """Inside, the row of a SampleError counts frames or pieces, each of which belongs to one of `samples`."""
    try:
        yield
    except SampleError as error:
        error.row = int(samples[error.row])
        raise


def _broadcast(counts: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.where(counts == 1, others, counts)


class Frames:
    """`lengths` are the frames of each sample, if an input other than `arguments` settles them."""

    def __init__(self, batch: Batch | None, arguments: Sequence[PerSample], lengths: np.ndarray | None = None) -> None:
        marked = [argument for argument in arguments if is_per_frame(argument)]
        self.batch = batch
        self.differ = bool(marked)
        self.counts = np.ones(1 if batch is None else len(batch), np.int64)  # each sample's rows
        if marked and batch is not None:
            own = {argument.name: batch.values[str(argument.ref)].shapes[:, 0] for argument in marked}
            self.counts = functools.reduce(_broadcast, own.values()) if lengths is None else lengths
            for name, counts in own.items():
                self._refuse_other_counts(name, counts)
            # Frames without values take no memory, so nothing has limited their number yet.
            batch.claim(256 * int(self.counts.sum()))
        # Each row's sample, and its frame in that.
        self.samples = np.repeat(np.arange(len(self.counts)), self.counts)
        self.numbers = np.arange(len(self)) - (np.cumsum(self.counts) - self.counts)[self.samples]

    def __len__(self) -> int:
        return len(self.samples)

    def values(self, argument: PerSample) -> np.ndarray:
        """float64, flattened into columns. Not to be written to."""
        if argument.spec is None:
            constant = argument.values(None).reshape(1, -1)
            return np.broadcast_to(constant, (len(self), constant.size))
        if self.batch is None:
            known = None if is_per_frame(argument) else argument.spec.value
            count = math.prod(1 if extent is None else extent for extent in shape_of_one(argument))
            return np.full((1, count), np.nan) if known is None else known.astype(np.float64).reshape(1, count)
        given = argument.ragged(self.batch)
        counts = given.shapes[:, is_per_frame(argument) :].prod(axis=1)
        refuse_rows(
            counts != counts[0],
            lambda row: (
                f"'{argument.name}' has {counts[row]} values, and {counts[0]} for another sample. Give as many."
            ),
        )
        own = given.shapes[:, 0] if is_per_frame(argument) else np.ones_like(counts)
        rows = (np.cumsum(own) - own)[self.samples] + self.numbers * (own > 1)[self.samples]
        self.batch.claim(8 * len(self) * int(counts[0]))
        return given.data.reshape(own.sum(), counts[0])[rows].astype(np.float64)

    def vectors(self, argument: PerSample, *allowed: int) -> np.ndarray:
        """`values`, with one of these numbers of columns."""
        if self.batch is None and None in shape_of_one(argument):
            return np.full((1, allowed[-1]), np.nan)
        values = self.values(argument)
        if values.shape[1] not in allowed:
            wanted = " or ".join(map(str, dict.fromkeys(allowed)))
            raise ArgumentError(f"'{argument.name}' has {values.shape[1]} values, but needs {wanted}.")
        return values

    def matrices(self, argument: PerSample, rows: int, columns: int) -> np.ndarray:
        """From a matrix of this shape, or from its rows end to end."""
        shape = shape_of_one(argument)
        if self.batch is not None and argument.ref:
            shapes = self.batch.values[argument.ref].shapes[:, is_per_frame(argument) :]
        else:
            shapes = np.array([shape], np.float64)
        if len(shape) == 2:
            refuse_rows(
                np.abs(shapes - [rows, columns]) > 0,
                lambda row: f"'{argument.name}' is {shapes[row, 0]:.0f}x{shapes[row, 1]:.0f}, not {rows}x{columns}.",
            )
        return self.vectors(argument, rows * columns).reshape(len(self), rows, columns)

    def refuse(self, bad: np.ndarray, explain: Callable[[int], str]) -> None:
        """As `refuse_rows`, for these rows."""
        with naming_samples(self.samples):
            refuse_rows(bad, explain)

    def _refuse_other_counts(self, name: str, counts: np.ndarray) -> None:
        refuse_rows(
            (counts != self.counts) & (counts != 1),
            lambda row: f"'{name}' is given for {counts[row]} frames, and the sample has {self.counts[row]}.",
        )
