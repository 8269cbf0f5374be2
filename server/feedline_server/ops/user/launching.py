"""What the methods of a user's operator are given: the objects behind the protocols of feedline/custom.py."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._core.schema import brief
from feedline_server.graph.kernel import _C_TYPES, Kernel, Stream, table_of
from feedline_server.graph.ragged import DeviceRagged

_SHAPE_LENGTH = 16  # of feedline::Sample
_MOST_BLOCKS, _MOST_THREADS = (2**31 - 1, 65535), 1024


@dataclass(frozen=True)
class Sample:
    key: int
    args: Mapping[str, Any]


@dataclass(frozen=True)
class Rows:
    keys: np.ndarray
    args: Mapping[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: slice) -> "Rows":
        return Rows(self.keys[rows], {name: values[rows] for name, values in self.args.items()})

    def sample(self, row: int) -> Sample:
        return Sample(int(self.keys[row]), {name: values[row] for name, values in self.args.items()})


class Tensors:
    def __init__(self, batch: DeviceRagged) -> None:
        self._batch = batch
        self.dtype, self.layout = batch.dtype, batch.layout
        self.shapes, self.sizes = read_only(batch.shapes), batch.counts

    @property
    def c_type(self) -> str:
        return "__half" if self.dtype == np.float16 else _C_TYPES[self.dtype.name]

    def _table(self) -> np.ndarray:
        batch = self._batch
        shapes = np.zeros((len(batch), _SHAPE_LENGTH), np.int64)
        shapes[:, : batch.shapes.shape[1]] = batch.shapes
        return table_of(data=batch.addresses, size=batch.counts, shape=shapes)


@dataclass(frozen=True)
class GpuRows(Rows):
    _stream: Stream

    def launch(self, source: str, name: str, grid: int | Sequence[int], threads: int, *args: Any) -> None:
        blocks = np.atleast_1d(grid)
        if blocks.dtype.kind not in "iu" or blocks.shape not in ((1,), (2,)):
            raise TypeError(f"'grid' must be one or two integers, not {brief(grid)}.")
        if not all(0 <= count <= most for count, most in zip(blocks.tolist(), _MOST_BLOCKS, strict=False)):
            raise ValueError(f"'grid' is {blocks.tolist()}, and CUDA allows up to {list(_MOST_BLOCKS)}.")
        if not (isinstance(threads, numbers.Integral) and 1 <= int(threads) <= _MOST_THREADS):
            raise ValueError(f"'threads' must be an integer from 1 to {_MOST_THREADS}, not {brief(threads)}.")
        kernel = Kernel.of("user/prelude.cuh", name, f"{source}\n")
        self._stream.launch(kernel, tuple(blocks.tolist()), int(threads), list(map(self._argument, args)))

    def _argument(self, value: Any) -> int | np.generic:
        if isinstance(value, Tensors):
            return self._stream.upload(value._table())
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return self._stream.upload(value) if value.size else 0
        if isinstance(value, np.number | np.bool_):
            return value
        if isinstance(value, int | float):
            return int(value) if isinstance(value, int) else np.float64(value)
        raise TypeError(f"a kernel takes Tensors, NumPy arrays and numbers, not {brief(value)}.")


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view
