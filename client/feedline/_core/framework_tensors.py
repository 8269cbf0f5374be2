"""Takes the tensors of PyTorch, TensorFlow, JAX, CuPy and others as NumPy arrays, without importing any of them."""

from typing import Any

import numpy as np


def is_tensor_type(kind: type) -> bool:
    return (hasattr(kind, "__array__") or hasattr(kind, "__dlpack__")) and not issubclass(kind, np.generic)


def as_numpy(value: Any) -> Any:
    """An array for a tensor on any device, and anything else as it is. Types such as bfloat16 widen to float32."""
    if isinstance(value, np.ndarray) or not is_tensor_type(type(value)):
        return value
    if hasattr(value, "detach"):  # PyTorch
        value = value.detach().cpu()
        return (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):  # CuPy
        return value.get()
    array = np.asarray(value) if hasattr(value, "__array__") else np.from_dlpack(value)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def without_tensors(value: Any) -> Any:
    """`as_numpy`, and numbers for the scalar tensors in a list, such as iterating over a tensor gives."""
    if not isinstance(value, list | tuple) or not any(map(is_tensor_type, set(map(type, value)))):
        return as_numpy(value)
    return [item[()] if isinstance(item, np.ndarray) else item for item in map(as_numpy, value)]
