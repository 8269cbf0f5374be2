"""One array of a pipeline's result, with DALI's methods beside those of NumPy or CuPy."""

import contextlib
import ctypes
import importlib
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from feedline._arrays.cuda_driver import cuda_device
from feedline._core.schema import brief, check_value
from feedline.errors import ArgumentError, DeviceError


class _Shape(tuple[int, ...]):
    """NumPy's `shape` is a tuple and DALI's a method. This is both."""

    def __call__(self) -> list[int]:
        return list(self)

    def __reduce__(self) -> Any:
        return tuple, (tuple(self),)


class _Axes(int):
    """The same for `ndim`."""

    def __call__(self) -> int:
        return int(self)

    def __reduce__(self) -> Any:
        return int, (int(self),)


class _Capsule:
    """NumPy takes only an object that makes a DLPack capsule."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule


class Tensor:
    """What TensorCPU and TensorGPU share. `shape` and `ndim` may be read as in NumPy, or called as in DALI."""

    _layout = ""
    _source: Callable[[], str] | None = None

    def layout(self) -> str:
        """The names of the axes, or ""."""
        return self._layout

    def set_layout(self, layout: str | None) -> None:
        self._layout = checked_layout(layout, np.ndim(self))  # type: ignore[arg-type]

    def source_info(self) -> str:
        """The name of the file or record that this sample was made from, or ""."""
        return self._source() if self._source else ""

    def get_property(self, name: str) -> str | None:
        """The property "layout" or "source_info". There are no others."""
        return getattr(self, name)() if name in ("layout", "source_info") else None

    def _described(self, layout: str, source: Callable[[], str] | None) -> Self:
        self._layout, self._source = layout, source
        return self


class TensorCPU(Tensor, np.ndarray):
    """A NumPy array. It shares the memory of `data`, an array or a DLPack capsule, if that is contiguous."""

    def __new__(cls, data: Any, layout: str | None = None, is_pinned: bool = False) -> Self:
        tensor = host_array(data).view(cls)
        tensor.set_layout(layout)
        return tensor

    @property
    def shape(self) -> _Shape:
        return _Shape(super().shape)

    @shape.setter
    def shape(self, value: Any) -> None:
        vars(np.ndarray)["shape"].__set__(self, value)

    @property
    def ndim(self) -> _Axes:
        return _Axes(super().ndim)

    def as_cpu(self) -> Self:
        return self

    def data_ptr(self) -> int:
        return self.ctypes.data

    def copy_to_external(
        self, ptr: Any, cuda_stream: Any = None, non_blocking: bool = False, use_copy_kernel: bool = False
    ) -> None:
        """Copy the bytes to an address in host memory or, with a `cuda_stream`, on the first GPU. It always waits."""
        whole = np.ascontiguousarray(self)
        target, nbytes = _target(ptr, whole.nbytes), whole.nbytes
        if cuda_stream is None:
            ctypes.memmove(target, whole.ctypes.data, nbytes)
        elif nbytes:  # the program counts on a result that lies on a GPU
            _upload(target, whole, _stream_handle(cuda_stream))

    def _as_gpu(self) -> "TensorGPU":
        return TensorGPU(self)._described(self._layout, self._source)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from a tensor is a plain array or number."""
        return array[()] if array.ndim == 0 and array is not self else array

    def __reduce__(self) -> Any:
        return np.asarray(self).__reduce__()


class TensorGPU(Tensor, NDArrayOperatorsMixin):
    """An array on a GPU, from any other or from a DLPack capsule.

    For all that DALI's class lacks, a sample of a batch acts as its copy in NumPy, and any other as a CuPy array.
    """

    _host: Callable[[], np.ndarray] | None = None  # of a sample: its part of the batch's one download

    def __init__(self, data: Any, layout: str | None = None, device_id: int = -1, stream: Any = None) -> None:
        self._array = gpu_array(data)
        self.set_layout(layout)

    @property
    def shape(self) -> _Shape:
        return _Shape(self._array.shape)

    @property
    def ndim(self) -> _Axes:
        return _Axes(len(self._array.shape))

    @property
    def dtype(self) -> np.dtype:
        return self._array.dtype

    @property
    def stream(self) -> None:
        """None: nothing is still writing to it."""

    def device_id(self) -> int:
        return self._array.device.id

    def as_cpu(self) -> TensorCPU:
        return np.asarray(self).view(TensorCPU)._described(self._layout, self._source)

    def data_ptr(self) -> int:
        return int(self._array.data.ptr)

    def copy_to_external(
        self, ptr: Any, cuda_stream: Any = None, non_blocking: bool = False, use_copy_kernel: bool = False
    ) -> None:
        """Copy the bytes to an address on the GPU. It always waits, since the source may then be used again."""
        gpu, stream, nbytes = cuda_device(self.device_id()), _stream_handle(cuda_stream), self._array.nbytes
        gpu.copy(_target(ptr, nbytes), self.data_ptr(), nbytes, stream)
        gpu.passed(gpu.record(stream), wait=True)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return self._array.__cuda_array_interface__

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """Of a sample, for Pillow. Without strides that would ask for a buffer."""
        host = _acting(self)
        return host.__array_interface__ | {"strides": host.strides}

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array = self._host() if self._host else self._array.get()
        return np.array(array, dtype) if copy else np.asarray(array, dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if "out" in options:
            options["out"] = tuple(map(_acting, options["out"]))
        return getattr(ufunc, method)(*map(_acting, inputs), **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(_acting(self), name)

    def __getitem__(self, key: Any) -> Any:
        return _acting(self)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        _acting(self)[key] = _acting(value)

    def __iter__(self) -> Iterator[Any]:
        return iter(_acting(self))

    def __len__(self) -> int:
        return len(self._array)

    def __bool__(self) -> bool:
        return bool(_acting(self))

    def __int__(self) -> int:
        return int(_acting(self))

    def __index__(self) -> int:
        return _acting(self).__index__()

    def __float__(self) -> float:
        return float(_acting(self))

    def __reduce__(self) -> Any:
        return _acting(self).__reduce__()

    def __repr__(self) -> str:
        return f"TensorGPU(shape={self.shape}, dtype={self.dtype}, layout={self._layout!r})"


def _acting(value: Any) -> Any:
    if not isinstance(value, TensorGPU):
        return value
    return value._host() if value._host else value._array


def checked_layout(layout: str | None, ndim: int) -> str:
    if layout and len(check_value("layout", layout, "str")) != ndim:
        raise ArgumentError(f"the layout {brief(layout)} does not have one letter for each of {ndim} axes.")
    return layout or ""


def host_array(data: Any) -> np.ndarray:
    """Contiguous, and without a copy if `data` is."""
    if _is_capsule(data):
        data = np.from_dlpack(_Capsule(data))
    array = np.asarray(memoryview(data) if isinstance(data, bytes) else data, order="C")
    if array.dtype.kind not in "biuf" or not array.dtype.isnative:
        raise ArgumentError(f"a tensor holds numbers in this machine's byte order, not {brief(data)}.")
    return array


def gpu_array(data: Any) -> Any:
    """A contiguous CuPy array."""
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise DeviceError(f"a tensor on a GPU needs CuPy: {error}. Install it, or use the class for the CPU.") from None
    if isinstance(data, TensorGPU):
        return data._array
    if not isinstance(data, cupy.ndarray):
        data = cupy.from_dlpack(data) if _is_capsule(data) else cupy.asarray(data)
    return data if data.flags.c_contiguous else cupy.ascontiguousarray(data)


def _upload(target: int, source: np.ndarray, after: int) -> None:
    gpu = cuda_device(0)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(gpu.free_pinned, pinned := gpu.allocate_pinned(source.nbytes))
        cleanup.callback(gpu.destroy_stream, stream := gpu.create_stream())
        ctypes.memmove(pinned.ctypes.data, source.ctypes.data, source.nbytes)
        gpu.passed(gpu.record(after), wait=True)
        gpu.upload(target, pinned.ctypes.data, source.nbytes, stream)


def _is_capsule(value: Any) -> bool:
    return type(value).__name__ == "PyCapsule"


def _target(pointer: Any, nbytes: int) -> int:
    address = (pointer.value or 0) if isinstance(pointer, ctypes.c_void_p) else pointer
    if type(address) is not int or address < 0 or (nbytes and not address):
        raise ArgumentError(f"copy_to_external needs an address, as an int or a ctypes.c_void_p, not {brief(pointer)}.")
    return address


def _stream_handle(stream: Any) -> int:
    for name in ("cuda_stream", "ptr", "value"):  # of PyTorch, CuPy and ctypes
        stream = getattr(stream, name, stream)
    return check_value("cuda_stream", stream or 0, "int", minimum=0)
