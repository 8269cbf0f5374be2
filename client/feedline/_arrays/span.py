"""Where one output lies in a batch's bytes, and host memory to put such bytes in."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

# What a worker aligns each output to. JAX copies a host array that is not aligned to 64 bytes.
_ALIGNMENT = 256


@dataclass(frozen=True, eq=False)
class Span:
    name: str
    dtype: np.dtype
    offset: int  # in bytes
    shapes: np.ndarray  # a row of extents for each sample
    ragged: bool = False
    on_host: bool = False  # even if the rest of the batch is bound for a GPU
    is_text: bool = False  # it is taken as one flat NumPy array, to be decoded

    @functools.cached_property
    def _edges(self) -> list[int]:
        return [0, *np.cumsum(self.shapes.prod(axis=1)).tolist()]

    @property
    def size(self) -> int:
        """In elements."""
        return self._edges[-1] if self.ragged else len(self.shapes) * math.prod(self.shapes[0].tolist())

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def cut(self, flat: Any) -> Any:
        """Views of any framework's flat array: one dense array, or a list of samples."""
        if not self.ragged:
            return flat.reshape((len(self.shapes), *self.shapes[0].tolist()))
        edges = self._edges
        return [flat[edges[i] : edges[i + 1]].reshape(shape) for i, shape in enumerate(self.shapes.tolist())]


def aligned_bytes(nbytes: int) -> np.ndarray:
    memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:nbytes]
