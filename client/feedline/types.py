"""Element types, constants, interpolations, colour spaces and layouts, under DALI's names and numbers."""

import builtins
import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


class DALIDataType(enum.IntEnum):
    """The type of a tensor's elements. A member equals its NumPy dtype, and hashes alike, since tensors are arrays."""

    NO_TYPE = -1
    UINT8 = 0
    UINT16 = 1
    UINT32 = 2
    UINT64 = 3
    INT8 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    FLOAT16 = 8
    FLOAT = 9
    FLOAT64 = 10
    BOOL = 11

    @property
    def dtype(self) -> np.dtype:
        """NumPy reads this to convert a member, as it does for `array.dtype == member`."""
        if self.name == "NO_TYPE":
            raise AttributeError("NO_TYPE has no NumPy dtype.")
        return np.dtype("float32" if self.name == "FLOAT" else self.name.lower())

    def __eq__(self, other: object) -> bool:
        if isinstance(other, np.dtype) or (isinstance(other, type) and issubclass(other, np.generic)):
            return self.name != "NO_TYPE" and self.dtype == other
        return int.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else not equal

    def __hash__(self) -> int:
        return hash(getattr(self, "dtype", self.value))


class DALIInterpType(enum.IntEnum):
    """A resampling filter."""

    INTERP_NN = 0
    INTERP_LINEAR = 1
    INTERP_CUBIC = 2
    INTERP_LANCZOS3 = 3
    INTERP_TRIANGULAR = 4
    INTERP_GAUSSIAN = 5


class DALIImageType(enum.IntEnum):
    """The colour space of a decoded image."""

    RGB = 0
    BGR = 1
    GRAY = 2
    YCbCr = 3
    ANY_DATA = 4
    RAW = 5  # not in DALI: the numbers that the file stores


NO_TYPE, UINT8, UINT16, UINT32, UINT64, INT8, INT16, INT32, INT64, FLOAT16, FLOAT, FLOAT64, BOOL = DALIDataType
INTERP_NN, INTERP_LINEAR, INTERP_CUBIC, INTERP_LANCZOS3, INTERP_TRIANGULAR, INTERP_GAUSSIAN = DALIInterpType
RGB, BGR, GRAY, YCbCr, ANY_DATA, RAW = DALIImageType

NHWC = "HWC"
NCHW = "CHW"
NFHWC = "FHWC"
NFCHW = "FCHW"
SAME = ""

CPU_ONLY_DEVICE_ID = -99999


def to_numpy_type(dtype: DALIDataType) -> type[np.generic]:
    """Return the NumPy scalar type of `dtype`."""
    return np.float32 if dtype == FLOAT else np.dtype(dtype.name.lower()).type


def to_dali_type(framework_type: Any) -> DALIDataType:
    """Return the DALIDataType of a NumPy type or a PyTorch one."""
    from feedline._core.schema import ENUMS, check_value

    if type(framework_type).__module__ == "torch":
        framework_type = str(framework_type).removeprefix("torch.")
    return DALIDataType(ENUMS["dtype"][check_value("framework_type", framework_type, "dtype")])


def _converter(dtype: DALIDataType) -> Any:
    def convert(self: "ScalarConstant") -> "ScalarConstant":
        return ScalarConstant(self.value, dtype)

    convert.__doc__ = f"This number as {dtype.name}."
    return convert


class ScalarConstant:
    """A number with a type, for use as an operand, an input, an argument or an output.

    The default type is bool, int32 or float32, or a NumPy scalar's own. An integer type drops a fraction.
    """

    def __init__(self, value: Any, dtype: Any = None) -> None:
        from feedline._graph.constants import typed_scalar

        self.value, self.dtype = typed_scalar(value, dtype)

    @property
    def shape(self) -> list[int]:
        return []

    bool = _converter(BOOL)
    int8, int16, int32, int64 = map(_converter, (INT8, INT16, INT32, INT64))
    uint8, uint16, uint32, uint64 = map(_converter, (UINT8, UINT16, UINT32, UINT64))
    float16, float32, float64 = map(_converter, (FLOAT16, FLOAT, FLOAT64))

    def __bool__(self) -> builtins.bool:
        return builtins.bool(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __eq__(self, other: object) -> builtins.bool:
        if not isinstance(other, ScalarConstant):
            return NotImplemented
        return (self.value, self.dtype) == (other.value, other.dtype)

    def __hash__(self) -> int:
        return hash((self.value, self.dtype))

    def __repr__(self) -> str:
        return f"ScalarConstant({self.value!r}, {self.dtype.name})"


def Constant(
    value: Any,
    dtype: Any = None,
    shape: int | Sequence[int] | None = None,
    layout: str | None = None,
    device: str | None = None,
    **options: Any,
) -> Any:
    """A value that is the same for every sample. It is stored once, and uploaded to a GPU once.

    A bare number gives a ScalarConstant, and anything else a graph node.

    Args:
        value: A number, a flat list or an array. Without `dtype`, 64-bit arrays narrow to 32 bits.
        dtype: The type to convert to, by the rules of `fn.cast`. There are no float64 constants.
        shape: One number fills it. A list or an array must have as many values as it holds.
        layout: The names of the axes, such as "HWC".
        device: A hint: "cpu" or "gpu".
        options: `name`, and DALI's tuning arguments.
    """
    from feedline._graph.constants import constant_arguments, is_scalar
    from feedline._graph.nodes import add_node, at_the_callers_line

    with at_the_callers_line("types.Constant"):
        if is_scalar(value) and not (layout or device or options) and _is_trivial(shape):
            return ScalarConstant(value, dtype)
        arguments = constant_arguments(value, dtype, shape)
    return add_node("constant", [], {**arguments, "layout": layout, "device": device, **options})


def _is_trivial(shape: Any) -> bool:
    return shape is None or (isinstance(shape, list | tuple) and list(shape) in ([], [1]))


@dataclass(frozen=True)
class SampleInfo:
    """What an `external_source` with `batch=False` is told about the sample it is to return."""

    idx_in_epoch: int
    idx_in_batch: int
    iteration: int
    epoch_idx: int


@dataclass(frozen=True)
class BatchInfo:
    """What an `external_source` with `batch_info=True` is told about the batch it is to return."""

    iteration: int
    epoch_idx: int
