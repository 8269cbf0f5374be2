"""What a loader needs of a framework: to make its arrays from host or GPU memory. This base class is NumPy."""

import functools
import importlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from feedline._arrays.cuda_driver import CudaDevice, Fence
from feedline._arrays.span import Span
from feedline._core.schema import brief
from feedline.errors import ArgumentError


class Stream(NamedTuple):
    handle: int
    owner: object  # the framework's object, with which the stream may end


class Framework:
    """`device` is None, "cpu", "cuda" or "cuda:N". The framework is imported here, and no sooner."""

    name = "numpy"
    gives_gpu_views = True

    def __init__(self, device: Any) -> None:
        text = f"cuda:{device}" if type(device) is int else str(device).replace("gpu", "cuda").replace("cpu:0", "cpu")
        if device is not None and not re.fullmatch(r"cpu|cuda(:\d+)?", text):
            raise ArgumentError(f"'device' must be 'cpu', 'cuda' or 'cuda:N', not {brief(device)}.")
        self.device = None if device is None else text
        self._check_device()

    @property
    def holds_gpu_arrays(self) -> bool:
        """Whether a batch that arrives on a GPU stays there."""
        return self.name != "numpy" and self.device != "cpu"

    @property
    def uploads(self) -> bool:
        """Whether a batch that arrives in host memory is bound for a GPU."""
        return self.holds_gpu_arrays

    def gpu_ordinal(self) -> int | None:
        """The GPU that the arrays belong on, or None if any will do."""
        if not self.holds_gpu_arrays:
            return None
        _, _, number = (self.device or "").partition(":")
        return int(number) if number else self._current_gpu()

    def output_from_host(self, flat: np.ndarray, span: Span) -> Any:
        """It may be a view of `flat`, and then keeps that alive."""
        return span.cut(flat)

    def move(self, array: Any) -> Any:
        """One of this framework's arrays, on `device`."""
        return array

    def takes_from_gpu(self, span: Span) -> bool:
        """If not, the output must go through host memory."""
        return self.holds_gpu_arrays

    def copy_on_gpu(self, gpu: CudaDevice, address: int, span: Span) -> Any:
        """An output in the framework's own memory. The source must last until the next `fence` has passed."""
        flat, target = self._empty_on_gpu(gpu.ordinal, span.size, span.dtype)
        gpu.copy(target, address, span.nbytes, self._current_stream(gpu.ordinal).handle)
        return span.cut(flat)

    def view_on_gpu(self, ordinal: int, exporter: object) -> Any:
        """An array over an object's `__cuda_array_interface__`, which keeps the object alive."""
        raise NotImplementedError

    def fence(self, gpu: CudaDevice) -> Fence:
        """Behind all that the trainer has queued so far."""
        return functools.partial(gpu.passed, gpu.record(self._current_stream(gpu.ordinal).handle))

    def reader(self, gpu: CudaDevice) -> Callable[[], object]:
        """A call for another thread. It waits for what will have been queued by then, on this stream or the default."""
        stream = self._current_stream(gpu.ordinal)
        return lambda: [gpu.fence_from_aside(handle)(True) for handle in {stream.handle, 0}]

    def _empty_on_gpu(self, ordinal: int, count: int, dtype: np.dtype) -> tuple[Any, int]:
        """A flat array and its address."""
        raise NotImplementedError

    def _current_stream(self, ordinal: int) -> Stream:
        raise NotImplementedError

    def _current_gpu(self) -> int:
        raise NotImplementedError

    def _check_device(self) -> None:
        if self.device not in (None, "cpu"):
            raise ArgumentError(f"NumPy arrays cannot be on {self.device}. Pass framework='torch', 'cupy' or 'jax'.")

    def _import(self) -> Any:
        try:
            return importlib.import_module(self.name)
        except ImportError as error:
            raise ArgumentError(f"framework='{self.name}' cannot be used: {error}. Install it first.") from None
