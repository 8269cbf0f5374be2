"""JAX arrays, made through DLPack.

Reshaping or slicing a JAX array copies it and compiles a program for the shape, so outputs get their shapes first.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from feedline._arrays.base import Framework
from feedline._arrays.cuda_driver import CudaDevice, Fence
from feedline._arrays.dlpack import GpuTensor, flat_at
from feedline._arrays.span import Span
from feedline.errors import ArgumentError, DataError, DeviceError


class Jax(Framework):
    """`device` may also be a jax.Device or a Sharding. None is JAX's default device."""

    name = "jax"
    # JAX does not tell when the work that it has queued on a view is done.
    gives_gpu_views = False

    def __init__(self, device: Any) -> None:
        jax = self._jax = self._import()
        self._copies: list[Any] = []  # a marker for each one since the last fence
        if isinstance(device, jax.Device | jax.sharding.Sharding):
            self.device, self.target = None, device
        else:
            super().__init__(device)

    @property
    def holds_gpu_arrays(self) -> bool:
        return self.target in _cuda_devices(self._jax)

    def gpu_ordinal(self) -> int | None:
        return self.target.local_hardware_id if self.holds_gpu_arrays else None

    def output_from_host(self, flat: np.ndarray, span: Span) -> Any:
        output = span.cut(self._narrowed(flat, span.name))
        return list(map(self._place, output)) if span.ragged else self._place(output)

    def move(self, array: Any) -> Any:
        return self._jax.device_put(array, self.target)

    def takes_from_gpu(self, span: Span) -> bool:
        narrows = self._jax.dtypes.canonicalize_dtype(span.dtype) != span.dtype
        return self.holds_gpu_arrays and span.size > 0 and not span.ragged and not narrows

    def copy_on_gpu(self, gpu: CudaDevice, address: int, span: Span) -> Any:
        view = self._jax.dlpack.from_dlpack(GpuTensor(span.cut(flat_at(address, span.size, span.dtype)), gpu.ordinal))
        copy, marker = _copier(self._jax)(view)
        self._copies.append(marker)
        return copy

    def fence(self, gpu: CudaDevice) -> Fence:
        markers, self._copies = self._copies, []

        def passed(wait: bool) -> bool:
            if wait:
                self._jax.block_until_ready(markers)
            return wait or all(marker.is_ready() for marker in markers)

        return passed

    def _place(self, array: np.ndarray) -> Any:
        jax, target = self._jax, self.target
        if isinstance(target, jax.sharding.Sharding):
            try:
                return jax.make_array_from_process_local_data(target, array)
            except (ValueError, IndexError) as error:
                raise ArgumentError(
                    f"an output of shape {array.shape} does not fit the sharding. Choose a batch size that it "
                    f"divides, and last_batch='pad' or 'drop'. JAX says: {error}"
                ) from None
        if target.platform == "cpu" and target == jax.local_devices(backend="cpu")[0]:
            return jax.dlpack.from_dlpack(array)
        return jax.device_put(array, target)  # DLPack has a name for only one CPU

    def _narrowed(self, flat: np.ndarray, name: str) -> np.ndarray:
        """JAX would narrow 64-bit values too, but let those that do not fit wrap round."""
        dtype = self._jax.dtypes.canonicalize_dtype(flat.dtype)
        if dtype == flat.dtype:
            return flat
        with np.errstate(over="ignore"):
            narrow = flat.astype(dtype)
        lost = np.isinf(narrow) & np.isfinite(flat) if dtype.kind == "f" else narrow != flat
        if lost.any():
            raise DataError(
                f"output '{name}' holds {flat[lost.argmax()]}, which does not fit the {dtype} that JAX makes of "
                f"{flat.dtype}. Call jax.config.update('jax_enable_x64', True), or cast it in the pipeline."
            )
        return narrow

    def _check_device(self) -> None:
        jax, default = self._jax, self._jax.config.jax_default_device
        if not isinstance(default, jax.Device):
            default = jax.local_devices(backend=default)[0]
        if self.device is None:
            self.target = default
        elif self.device == "cpu":
            self.target = jax.local_devices(backend="cpu")[0]
        else:
            gpus, number = _cuda_devices(self._jax), self.device.partition(":")[2]
            if int(number or 0) >= len(gpus):
                raise DeviceError(f"JAX sees {len(gpus) or 'no'} GPU(s) in this process, so not '{self.device}'.")
            self.target = default if not number and default in gpus else gpus[int(number or 0)]


@functools.cache
def _cuda_devices(jax: Any) -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


@functools.cache
def _copier(jax: Any) -> Callable[[Any], tuple[Any, Any]]:
    """The second result shows when the copy is done, even if the trainer has donated or deleted the first."""
    return jax.jit(lambda view: (jax.numpy.copy(view), view.ravel()[0]))
