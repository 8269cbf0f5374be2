"""Makes a framework's arrays from host or GPU memory. A framework is imported only when it is asked for."""

import contextlib
import importlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from feedline._schema import brief, check_value
from feedline.errors import ArgumentError, DeviceError


class Framework:
    """NumPy, and the base of the others. `device` is None, "cpu", "cuda" or "cuda:N"."""

    name = "numpy"

    def __init__(self, device: Any) -> None:
        text = f"cuda:{device}" if type(device) is int else str(device).replace("gpu", "cuda")
        if device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", text):
            raise ArgumentError(f"'device' must be 'cpu', 'cuda' or 'cuda:N', not {brief(device)}.")
        self.device = None if device is None else text
        self._check_device()

    @property
    def holds_gpu_arrays(self) -> bool:
        """Whether a batch that arrives on a GPU stays there."""
        return self.name != "numpy" and self.device != "cpu"

    def gpu_ordinal(self) -> int | None:
        """The GPU that the arrays belong on, or None if any will do."""
        if not self.holds_gpu_arrays:
            return None
        _, _, number = (self.device or "").partition(":")
        return int(number) if number else self._current_gpu()

    def from_host(self, array: np.ndarray) -> Any:
        return array

    def move(self, array: Any) -> Any:
        """One of this framework's arrays, on `device`."""
        return array

    def empty_on_gpu(self, ordinal: int, count: int, dtype: np.dtype) -> tuple[Any, int]:
        """A flat array and its address."""
        raise NotImplementedError

    def view_on_gpu(self, ordinal: int, exporter: object) -> Any:
        """An array over an object's `__cuda_array_interface__`, which keeps the object alive."""
        raise NotImplementedError

    def current_stream(self, ordinal: int) -> int:
        raise NotImplementedError

    def _current_gpu(self) -> int:
        raise NotImplementedError

    def _check_device(self) -> None:
        if self.device not in (None, "cpu"):
            raise ArgumentError(f"NumPy arrays cannot be on {self.device}. Pass framework='torch' or 'cupy'.")

    def _import(self) -> Any:
        try:
            return importlib.import_module(self.name)
        except ImportError as error:
            raise ArgumentError(f"framework='{self.name}' cannot be used: {error}. Install it first.") from None


class _Torch(Framework):
    name = "torch"

    def _check_device(self) -> None:
        self._import()
        if self.device not in (None, "cpu"):
            self._current_gpu()

    def from_host(self, array: np.ndarray) -> Any:
        return self.move(self._import().from_numpy(array))

    def move(self, array: Any) -> Any:
        return array if self.device is None else array.to(self.device)

    def empty_on_gpu(self, ordinal: int, count: int, dtype: np.dtype) -> tuple[Any, int]:
        torch = self._import()
        tensor = torch.empty(count, dtype=getattr(torch, dtype.name), device=f"cuda:{ordinal}")
        return tensor, tensor.data_ptr()

    def view_on_gpu(self, ordinal: int, exporter: object) -> Any:
        return self._import().as_tensor(exporter, device=f"cuda:{ordinal}")

    def current_stream(self, ordinal: int) -> int:
        return self._import().cuda.current_stream(ordinal).cuda_stream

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

    def from_host(self, array: np.ndarray) -> Any:
        return self.move(array)

    def move(self, array: Any) -> Any:
        if self.device == "cpu":
            return self._import().asnumpy(array)
        with self._on(self.gpu_ordinal()) as cupy:
            return cupy.asarray(array)

    def empty_on_gpu(self, ordinal: int, count: int, dtype: np.dtype) -> tuple[Any, int]:
        with self._on(ordinal) as cupy:
            array = cupy.empty(count, dtype)
        return array, array.data.ptr

    def view_on_gpu(self, ordinal: int, exporter: object) -> Any:
        with self._on(ordinal) as cupy:
            return cupy.asarray(exporter)

    def current_stream(self, ordinal: int) -> int:
        with self._on(ordinal) as cupy:
            return cupy.cuda.get_current_stream().ptr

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


_FRAMEWORKS = {cls.name: cls for cls in (Framework, _CuPy, _Torch)}


def framework_for(name: str, device: Any) -> Framework:
    return _FRAMEWORKS[check_value("framework", name, "str", choices=list(_FRAMEWORKS))](device)
