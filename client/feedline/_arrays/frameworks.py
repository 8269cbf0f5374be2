"""PyTorch and CuPy arrays, and the choice among all frameworks."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline._arrays.framework import Framework, Stream
from feedline._arrays.jax import Jax
from feedline._arrays.span import Span
from feedline._core.schema import check_value
from feedline.errors import DeviceError


class _Torch(Framework):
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
        tensor = torch.empty(count, dtype=getattr(torch, dtype.name), device=f"cuda:{ordinal}")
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


class _CuPy(Framework):
    name = "cupy"

    def _check_device(self) -> None:
        self._import()
        if self.device != "cpu":
            self._current_gpu()

    def output_from_host(self, flat: np.ndarray, span: Span) -> Any:
        return span.cut(self.move(flat))

    def move(self, array: Any) -> Any:
        if self.device == "cpu":
            return self._import().asnumpy(array)
        with self._on(self.gpu_ordinal()) as cupy:
            return cupy.asarray(array)

    def _empty_on_gpu(self, ordinal: int, count: int, dtype: np.dtype) -> tuple[Any, int]:
        with self._on(ordinal) as cupy:
            array = cupy.empty(count, dtype)
        return array, array.data.ptr

    def view_on_gpu(self, ordinal: int, exporter: object) -> Any:
        with self._on(ordinal) as cupy:
            return cupy.asarray(exporter)

    def _current_stream(self, ordinal: int) -> Stream:
        with self._on(ordinal) as cupy:
            stream = cupy.cuda.get_current_stream()
        return Stream(stream.ptr, stream)

    def _current_gpu(self) -> int:
        try:
            return self._import().cuda.runtime.getDevice()
        except RuntimeError as error:
            raise DeviceError(f"CuPy sees no GPU in this process: {error}") from None

    @contextlib.contextmanager
    def _on(self, ordinal: int | None) -> Iterator[Any]:
        cupy = self._import()
        with cupy.cuda.Device(ordinal):
            yield cupy


_FRAMEWORKS = {cls.name: cls for cls in (Framework, _CuPy, _Torch, Jax)}


def framework_for(name: str, device: Any) -> Framework:
    return _FRAMEWORKS[check_value("framework", name, "str", choices=list(_FRAMEWORKS))](device)
