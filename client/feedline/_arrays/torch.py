"""PyTorch tensors."""

import functools
from typing import Any

import numpy as np

from feedline._arrays.base import Framework, Stream
from feedline._arrays.span import Span
from feedline.errors import DeviceError


class Torch(Framework):
    name = "torch"

    def _check_device(self) -> None:
        self._import()
        if self.device not in (None, "cpu"):
            self._current_gpu()

    @property
    def uploads(self) -> bool:
        return self.device not in (None, "cpu")

    def output_from_host(self, flat: np.ndarray, span: Span) -> Any:
        return span.cut(self.move(self._import().from_numpy(flat)))

    def move(self, array: Any) -> Any:
        if self.uploads and array.is_cpu:
            # A plain copy would wait for all that is queued. PyTorch keeps pinned memory until it has been read.
            torch = self._import()
            with torch.cuda.device(self.gpu_ordinal()):
                pinned = torch.empty_like(array, pin_memory=True).copy_(array)
                return pinned.to(self.device, non_blocking=True)
        return array if self.device is None else array.to(self.device)

    def _empty_on_gpu(self, ordinal: int, count: int, dtype: np.dtype) -> tuple[Any, int]:
        torch = self._import()
        tensor = torch.empty(count, dtype=getattr(torch, _name_of(dtype)), device=f"cuda:{ordinal}")
        return tensor, tensor.data_ptr()

    def view_on_gpu(self, ordinal: int, exporter: object) -> Any:
        return self._import().as_tensor(exporter, device=f"cuda:{ordinal}")

    def _current_stream(self, ordinal: int) -> Stream:
        stream = self._import().cuda.current_stream(ordinal)
        return Stream(stream.cuda_stream, stream)

    def _current_gpu(self) -> int:
        cuda = self._import().cuda
        if not cuda.is_available():
            raise DeviceError("PyTorch sees no GPU in this process.")
        return cuda.current_device()


@functools.cache
def _name_of(dtype: np.dtype) -> str:
    """NumPy works it out in Python each time."""
    return dtype.name
