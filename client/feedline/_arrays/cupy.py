"""CuPy arrays."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline._arrays.base import Framework, Stream
from feedline._arrays.span import Span
from feedline.errors import DeviceError


class CuPy(Framework):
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
