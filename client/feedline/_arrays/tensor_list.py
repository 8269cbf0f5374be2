"""What `Pipeline.run` returns for each output."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from feedline._arrays.strings import as_strings
from feedline._arrays.tensor import Tensor, TensorCPU, TensorGPU, checked_layout, gpu_array, host_array
from feedline._core.enums import DALIDataType
from feedline._core.schema import ENUMS, check_value
from feedline.errors import ArgumentError, DataError

# Gives the name of a row's file or record.
Names = Callable[[int], str]


class TensorList:
    """A batch of tensors that may differ in shape. It stays valid after later runs.

    It is a TensorListCPU or a TensorListGPU, by where it lies.
    """

    _flat: Any  # one-dimensional, NumPy or CuPy

    def __init__(self, data: Any, layout: str | None = None, *_: Any, **_placement: Any) -> None:
        """From one array whose first axis counts the samples, a list of samples, or another batch."""
        names = None
        if isinstance(data, TensorList):
            flat, shapes, names, layout = data._flat, data._shapes, data._names, layout or data._layout
        elif isinstance(data, list | tuple):
            flat, shapes = _joined(data)
            layout = layout or (data[0].layout() if isinstance(data[0], Tensor) else None)
        else:
            whole = self._placed(data)
            if not whole.shape:
                raise ArgumentError("a batch needs an axis that counts its samples, and this is a single value.")
            flat, shapes = whole.reshape(-1), np.tile(np.array(whole.shape[1:], np.int64), (len(whole), 1))
        self._hold(self._placed(flat), shapes, checked_layout(layout, shapes.shape[1]), names)

    def _hold(self, flat: Any, shapes: np.ndarray, layout: str, names: Names | None) -> Self:
        self._flat, self._shapes, self._layout, self._names = flat, shapes, layout, names
        self._on_host: TensorListCPU | None = None
        return self

    @functools.cached_property
    def _offsets(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self._shapes.prod(axis=1))])

    @staticmethod
    def _placed(data: Any) -> Any:
        raise NotImplementedError

    def _tensor(self, array: Any) -> Any:
        raise NotImplementedError

    @classmethod
    def broadcast(cls, tensor: Any, count: int) -> Self:
        """A batch of `count` copies of one sample."""
        return cls([tensor] * check_value("count", count, "int", minimum=1))

    @classmethod
    def from_dlpack_list(cls, list_of_objects: Sequence[Any], layout: str | None = None, **_placement: Any) -> Self:
        """A batch of copies of these samples."""
        return cls([cls._placed(item.__dlpack__()) for item in list_of_objects], layout)

    def __len__(self) -> int:
        return len(self._shapes)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Any:
        """One sample where it lies, as a TensorCPU or a TensorGPU."""
        row = range(len(self))[operator.index(index)]
        source = self._names and functools.partial(self._names, row)
        return self._tensor(self._sample(row))._described(self._layout, source)

    def at(self, index: int) -> np.ndarray:
        """One sample, as a NumPy array."""
        return self._sample(range(len(self))[index])

    def _sample(self, row: int) -> Any:
        return self._flat[self._offsets[row] : self._offsets[row + 1]].reshape(tuple(self._shapes[row].tolist()))

    @property
    def dtype(self) -> DALIDataType:
        return DALIDataType(ENUMS["dtype"][self._flat.dtype.name])

    def layout(self) -> str:
        return self._layout

    def set_layout(self, layout: str | None) -> None:
        self._hold(self._flat, self._shapes, checked_layout(layout, self.ndim()), self._names)

    def reinterpret(self, new_type: Any) -> None:
        """Read the same bytes as another type of the same size."""
        dtype = np.dtype(check_value("new_type", new_type, "dtype"))
        if dtype.itemsize != self._flat.dtype.itemsize:
            raise ArgumentError(f"{self._flat.dtype} cannot be read as {dtype}, which has another size.")
        self._hold(self._flat.view(dtype), self._shapes, self._layout, self._names)

    def shape(self) -> list[tuple[int, ...]]:
        return [tuple(shape) for shape in self._shapes.tolist()]

    def ndim(self) -> int:
        """The number of each sample's axes."""
        return self._shapes.shape[1]

    def is_dense_tensor(self) -> bool:
        return bool((self._shapes == self._shapes[:1]).all())

    def as_cpu(self) -> "TensorListCPU":
        """This batch in host memory."""
        raise NotImplementedError

    def as_tensor(self) -> Any:
        """The whole batch as one TensorCPU or TensorGPU, without a copy."""
        return self._tensor(self._dense())._described(self._layout and f"N{self._layout}", None)

    def as_reshaped_tensor(self, shape: Sequence[int]) -> Any:
        """All its elements as one tensor of this shape, without a copy."""
        extents = check_value("shape", shape, "int", many=True, minimum=0)
        if math.prod(extents) != self._offsets[-1]:
            raise ArgumentError(f"the batch has {self._offsets[-1]} elements, which do not make the shape {extents}.")
        return self._tensor(self._flat.reshape(tuple(extents)))

    def as_array(self) -> np.ndarray:
        """The whole batch as one NumPy array."""
        return self.as_cpu()._dense()

    def as_strings(self) -> list[str]:
        """Each sample's text, for a batch of UTF-8 bytes."""
        return as_strings(self.as_cpu()._flat, self._shapes, "the output")

    def _dense(self) -> Any:
        if not self.is_dense_tensor():
            first, other = list(dict.fromkeys(self.shape()))[:2]
            raise DataError(f"the samples differ in shape ({first}, {other}, ...). Read them one by one with at(i).")
        return self._flat.reshape(len(self), *self._shapes.max(axis=0, initial=0).tolist())

    def data_ptr(self) -> int:
        """The address of the first sample. Each of the others follows the one before it."""
        return self._tensor(self._flat).data_ptr()

    def copy_to_external(
        self, ptr: Any, cuda_stream: Any = None, non_blocking: bool = False, use_copy_kernel: bool = False
    ) -> None:
        """Copy all samples' bytes to an address, as a tensor's method of this name does."""
        self._tensor(self._flat).copy_to_external(ptr, cuda_stream)

    def __reduce__(self) -> Any:
        return tensor_list, (self._flat, self._shapes, self._layout)  # the names would bring the whole listing

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} samples, dtype={self._flat.dtype}, layout={self._layout!r})"


class TensorListCPU(TensorList):
    """A batch in host memory."""

    @staticmethod
    def _placed(data: Any) -> np.ndarray:
        return host_array(data.get() if hasattr(data, "__cuda_array_interface__") and hasattr(data, "get") else data)

    def _tensor(self, array: np.ndarray) -> TensorCPU:
        return array.view(TensorCPU)

    def as_cpu(self) -> Self:
        return self

    def _as_gpu(self) -> "TensorListGPU":
        return TensorListGPU(self)


class TensorListGPU(TensorList):
    """A batch on a GPU."""

    _placed = staticmethod(gpu_array)

    def _tensor(self, array: Any) -> TensorGPU:
        return TensorGPU(array)

    def __getitem__(self, index: int) -> TensorGPU:
        sample = super().__getitem__(index)
        sample._host = functools.cache(lambda: self.as_cpu().at(index))
        return sample

    def at(self, index: int) -> np.ndarray:
        """One sample's copy in host memory."""
        return self.as_cpu()[index]

    @property
    def stream(self) -> None:
        """None: nothing is still writing to it."""

    def device_id(self) -> int:
        return self._flat.device.id

    def as_cpu(self) -> TensorListCPU:
        if self._on_host is None:
            self._on_host = TensorListCPU(self)
        return self._on_host


def tensor_list(flat: Any, shapes: np.ndarray, layout: str, names: Names | None = None) -> TensorList:
    """A batch over the engine's memory."""
    return object.__new__(TensorListCPU if isinstance(flat, np.ndarray) else TensorListGPU)._hold(
        flat, shapes, layout, names
    )


def _joined(samples: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    arrays = list(map(TensorListCPU._placed, samples))
    if len(kinds := {(array.dtype.name, array.ndim) for array in arrays}) != 1:
        raise ArgumentError(f"a batch needs samples of one type and number of axes, and these have {sorted(kinds)}.")
    return np.concatenate([array.reshape(-1) for array in arrays]), np.array([a.shape for a in arrays], np.int64)
