"""What `Pipeline.run` returns for each output."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline._core.enums import DALIDataType
from feedline._core.schema import ENUMS
from feedline.errors import DataError


class TensorList:
    """A batch of tensors that may differ in shape. It stays valid after later runs."""

    def __init__(self, flat: Any, shapes: np.ndarray, layout: str) -> None:
        self._flat = flat  # one-dimensional, NumPy or CuPy
        self._shapes = shapes
        self._layout = layout
        self._offsets = np.concatenate([[0], np.cumsum(shapes.prod(axis=1))])
        self._on_host: TensorList | None = None

    def __len__(self) -> int:
        return len(self._shapes)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.at(index) for index in range(len(self)))

    def at(self, index: int) -> np.ndarray:
        """One sample, as a NumPy array."""
        row = range(len(self))[index]
        return self.as_cpu()._flat[self._offsets[row] : self._offsets[row + 1]].reshape(self._shapes[row])

    __getitem__ = at

    @property
    def dtype(self) -> DALIDataType:
        return DALIDataType(ENUMS["dtype"][self._flat.dtype.name])

    def layout(self) -> str:
        return self._layout

    def shape(self) -> list[tuple[int, ...]]:
        return [tuple(shape) for shape in self._shapes.tolist()]

    def is_dense_tensor(self) -> bool:
        return bool((self._shapes == self._shapes[0]).all())

    def as_cpu(self) -> "TensorList":
        """This batch in host memory."""
        if isinstance(self._flat, np.ndarray):
            return self
        if self._on_host is None:
            self._on_host = TensorList(self._flat.get(), self._shapes, self._layout)
        return self._on_host

    def as_tensor(self) -> Any:
        """The whole batch as one array where it lies: CuPy on a GPU, otherwise NumPy."""
        if not self.is_dense_tensor():
            first, other = list(dict.fromkeys(self.shape()))[:2]
            raise DataError(f"the samples differ in shape ({first}, {other}, ...). Read them one by one with at(i).")
        return self._flat.reshape(len(self), *self._shapes[0].tolist())

    def as_array(self) -> np.ndarray:
        """The whole batch as one NumPy array."""
        return self.as_cpu().as_tensor()

    def __repr__(self) -> str:
        return f"TensorList({len(self)} samples, dtype={self._flat.dtype}, layout={self._layout!r})"
