"""Offers GPU memory through DLPack with nothing but NumPy.

NumPy writes the description, from an array whose elements are never read. Its device is then corrected.
"""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

DEVICE_TYPE = 2  # kDLCUDA

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _TensorHead(ctypes.Structure):
    """How a DLManagedTensor begins."""

    _fields_ = (("data", ctypes.c_void_p), ("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32))


class GpuTensor:
    """`elements` comes from `flat_at`. The caller keeps the memory alive, and nothing may still be writing to it."""

    def __init__(self, elements: np.ndarray, ordinal: int) -> None:
        self._elements = elements
        self._ordinal = ordinal

    def __dlpack_device__(self) -> tuple[int, int]:
        return DEVICE_TYPE, self._ordinal

    def __dlpack__(self, **_: Any) -> Any:
        capsule = self._elements.__dlpack__()
        head = _TensorHead.from_address(_capsule_pointer(capsule, b"dltensor"))
        head.device_type, head.device_id = self.__dlpack_device__()
        return capsule


def flat_at(address: int, size: int, dtype: np.dtype) -> np.ndarray:
    """An array over GPU memory. It can be reshaped; reading it would crash."""
    interface = {"shape": (size,), "typestr": dtype.str, "data": (address, False), "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
