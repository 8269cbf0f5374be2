"""Batches of samples that differ in shape: one flat buffer, and a table of shapes and offsets.

Samples lie back to back in row-major order, so a batch of equal shapes is also a dense array, and any
run of samples is a batch. The exception is a `repeated` batch, such as a constant, whose one sample is
stored once. So whatever reads a batch finds its samples by `starts` or `addresses`. Offsets count elements.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from feedline.errors import LimitError

MAX_BATCH_BYTES = 1 << 35
MAX_AXES = 16
_MOST_ROWS_KEPT = 4096


@dataclass(frozen=True)
class Spec:
    """What the graph shows about each sample of a value. An extent is None if only the data can tell."""

    dtype: np.dtype
    shape: tuple[int | None, ...]
    layout: str = ""
    # A small constant's numbers, so that shapes which follow from them are known before any batch.
    value: np.ndarray | None = field(default=None, compare=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def extents(self) -> np.ndarray:
        """The shape as a batch of one, with NaN for None, so that a batch's arithmetic can run on it."""
        return np.array([[np.nan if extent is None else extent for extent in self.shape]], np.float64)

    @classmethod
    def from_extents(cls, dtype: np.dtype, extents: np.ndarray, layout: str = "") -> Self:
        return cls(dtype, tuple(None if np.isnan(extent) else int(extent) for extent in extents[0]), layout)


def refuse_oversize(shapes: np.ndarray, dtype: np.dtype, what: str = "one batch") -> None:
    """`shapes` may hold NaN for an unknown extent."""
    side = float(np.maximum.reduce(shapes, axis=None, initial=1))
    if side < 1e9 and len(shapes) * side ** shapes.shape[1] * dtype.itemsize <= MAX_BATCH_BYTES:
        return
    # In floats, which cannot wrap round.
    with np.errstate(over="ignore"):
        nbytes = np.fmax(shapes, 1).prod(axis=1, dtype=np.float64).sum() * dtype.itemsize
    if nbytes > MAX_BATCH_BYTES:
        raise LimitError(
            f"{what} would take {nbytes / 2**30:,.0f} GiB, and the limit is {MAX_BATCH_BYTES >> 30} GiB. "
            "Use smaller samples or a smaller batch."
        )


@dataclass(frozen=True)
class Extents:
    """A batch without its data, which is all that the host stage knows of a value that kernels compute."""

    dtype: np.dtype
    layout: str
    shapes: np.ndarray  # int64, a row for each sample
    offsets: np.ndarray  # int64, one more than there are samples, as if none were repeated
    repeated: bool

    @staticmethod
    def of(spec: Spec, shapes: np.ndarray, repeated: bool = False) -> "Extents":
        refuse_oversize(shapes[:1] if repeated else shapes, spec.dtype)
        shapes = np.ascontiguousarray(shapes, np.int64)
        offsets = np.zeros(len(shapes) + 1, np.int64)
        np.add.accumulate(np.multiply.reduce(shapes, axis=1), out=offsets[1:])
        return Extents(spec.dtype, spec.layout, shapes, offsets, repeated)

    @staticmethod
    def dense(dtype: np.dtype, shape: tuple[int, ...], layout: str = "") -> "Extents":
        """Those of an array with a sample in each row."""
        return (_dense if shape[0] <= _MOST_ROWS_KEPT else _dense.__wrapped__)(dtype, shape, layout)

    def __len__(self) -> int:
        return len(self.shapes)

    @property
    def counts(self) -> np.ndarray:
        """The elements in each sample."""
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def starts(self) -> np.ndarray:
        """Where each sample is stored."""
        return np.zeros(len(self), np.int64) if self.repeated else self.offsets[:-1]

    @property
    def size(self) -> int:
        """The elements that are stored."""
        return int(self.offsets[1 if self.repeated else -1])

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def part(self, rows: slice) -> "Extents":
        offsets = self.offsets[rows.start : rows.stop + 1]
        return Extents(self.dtype, self.layout, self.shapes[rows], offsets - offsets[0], self.repeated)

    def on_host(self, memory: np.ndarray | None = None) -> "Ragged":
        """This batch at the start of the given flat array, whatever its type, or in new memory."""
        if memory is None:
            data = np.empty(self.size, self.dtype)
        else:
            data = memory.view(np.uint8)[: self.nbytes].view(self.dtype)
        return Ragged(self.dtype, self.layout, self.shapes, self.offsets, self.repeated, data)

    def on_device(self, pointer: int, owner: Any = None) -> "DeviceRagged":
        return DeviceRagged(self.dtype, self.layout, self.shapes, self.offsets, self.repeated, pointer, owner)


# Labels, random numbers and most fed arrays have the same extents in every batch.
@functools.lru_cache(maxsize=64)
def _dense(dtype: np.dtype, shape: tuple[int, ...], layout: str) -> Extents:
    return Extents.of(Spec(dtype, (), layout), np.full((shape[0], len(shape) - 1), shape[1:], np.int64))


@dataclass(frozen=True)
class Ragged(Extents):
    """A batch in host memory."""

    data: np.ndarray

    @staticmethod
    def from_dense(array: np.ndarray) -> "Ragged":
        return Extents.dense(array.dtype, array.shape).on_host(np.ascontiguousarray(array).reshape(-1))

    @staticmethod
    def from_samples(samples: Sequence[np.ndarray], layout: str) -> "Ragged":
        shapes = np.array([sample.shape for sample in samples], np.int64)
        return Ragged.from_flat(np.concatenate([sample.reshape(-1) for sample in samples]), shapes, layout)

    @staticmethod
    def from_flat(data: np.ndarray, shapes: np.ndarray, layout: str = "") -> "Ragged":
        return Extents.of(Spec(data.dtype, (), layout), shapes).on_host(np.ascontiguousarray(data))

    @property
    def addresses(self) -> np.ndarray:
        return self.data.ctypes.data + self.starts * self.dtype.itemsize

    def __getitem__(self, row: int) -> np.ndarray:
        data = self.data if self.repeated else self.data[self.offsets[row] : self.offsets[row + 1]]
        return data.reshape(self.shapes[row])

    def part(self, rows: slice) -> "Ragged":
        offsets = self.offsets[rows.start : rows.stop + 1]
        data = self.data if self.repeated else self.data[offsets[0] : offsets[-1]]
        return Ragged(self.dtype, self.layout, self.shapes[rows], offsets - offsets[0], self.repeated, data)

    def spread(self) -> "Ragged":
        """This batch with every sample stored."""
        return Ragged.from_flat(np.tile(self.data, len(self)), self.shapes, self.layout) if self.repeated else self


@dataclass(frozen=True)
class DeviceRagged(Extents):
    """A batch in GPU memory, which the engine keeps alive until the batch's kernels have finished."""

    pointer: int
    owner: Any  # the CuPy array, if the engine did not allocate the memory

    @property
    def addresses(self) -> np.ndarray:
        return self.pointer + self.starts * self.dtype.itemsize


Stored = Ragged | DeviceRagged
