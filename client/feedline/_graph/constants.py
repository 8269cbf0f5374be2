"""Typed numbers, and how numbers, lists and arrays become the arguments of the operator `constant`."""

import base64
import builtins
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline._core.enums import DALIDataType, to_numpy_type
from feedline._core.framework_tensors import is_tensor_type, without_tensors
from feedline._core.schema import ENUMS, ArgSchema, TypedNumber, brief, check_value
from feedline.errors import ArgumentError

# A longer array travels as bytes, which are a quarter of the size and need no check of each item.
_LONGEST_LIST = 1024
_NARROWED = {"float64": "float32", "int64": "int32", "uint64": "uint32"}
_DTYPE = ArgSchema("dtype", "dtype", "")


def _converter(name: str) -> Any:
    dtype = DALIDataType[name]

    def convert(self: "ScalarConstant") -> "ScalarConstant":
        return ScalarConstant(self.value, dtype)

    convert.__doc__ = f"This number as {name}."
    return convert


@dataclass(init=False, unsafe_hash=True)
class ScalarConstant(TypedNumber):
    """A number with a type, for use as an operand, an input, an argument or an output.

    The default type is bool, int32 or float32, or a NumPy scalar's own. An integer type drops a fraction.
    """

    value: Any
    dtype: DALIDataType

    def __init__(self, value: Any, dtype: Any = None) -> None:
        if not is_scalar(value):
            raise ArgumentError(f"a ScalarConstant holds one number, not {brief(value)}. Use types.Constant.")
        name = _DTYPE.check(dtype) or _scalar_type(value)
        number = value.value if isinstance(value, ScalarConstant) else value
        kind = np.dtype(name).kind
        try:
            number = bool(number) if kind == "b" else float(number) if kind == "f" else int(number)
        except (OverflowError, ValueError):
            raise ArgumentError(f"{brief(number)} has no value as {name}.") from None
        if name == "int32" and dtype is None:
            require_fit(number, number, name)
        self.value, self.dtype = number, DALIDataType(ENUMS["dtype"][name])

    @property
    def shape(self) -> list[int]:
        return []

    bool = _converter("BOOL")
    int8, int16, int32, int64 = map(_converter, ("INT8", "INT16", "INT32", "INT64"))
    uint8, uint16, uint32, uint64 = map(_converter, ("UINT8", "UINT16", "UINT32", "UINT64"))
    float16, float32, float64 = map(_converter, ("FLOAT16", "FLOAT", "FLOAT64"))

    def __bool__(self) -> builtins.bool:
        return builtins.bool(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __repr__(self) -> str:
        return f"ScalarConstant({self.value!r}, {self.dtype.name})"


def is_scalar(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating | np.bool_ | ScalarConstant)


def is_promotable(value: Any) -> bool:
    if isinstance(value, list | tuple | range):
        return all(is_scalar(item) or isinstance(item, list | tuple) for item in without_tensors(value))
    return is_scalar(value) or is_tensor_type(type(value))


def promoted(value: Any, dtype: Any = None, shape: Any = None) -> dict[str, Any]:
    """The arguments of the `constant` that holds this value."""
    wanted, value, shape = _DTYPE.check(dtype), without_tensors(value), without_tensors(shape)
    shape = None if shape is None else check_value("shape", shape, "int", many=True, minimum=0)
    if is_scalar(value):
        return _from_numbers([value], wanted, [] if shape is None else shape)
    if isinstance(value, list | tuple | range):
        return _from_numbers(list(value), wanted, shape)
    if not isinstance(value, np.ndarray):
        raise ArgumentError(f"a constant is a number, a list or an array, not {brief(value)}.")
    return _from_array(np.asarray(value), wanted, shape)


def _scalar_type(value: Any) -> str:
    if isinstance(value, ScalarConstant):
        return np.dtype(to_numpy_type(value.dtype)).name
    if isinstance(value, float | np.longdouble):
        return "float32"
    return value.dtype.name if isinstance(value, np.generic) else "bool" if isinstance(value, bool) else "int32"


def _from_numbers(items: list[Any], wanted: str | None, shape: list[int] | None) -> dict[str, Any]:
    if others := [item for item in items if not is_scalar(item)]:
        advice = " For more than one axis, pass an array or a 'shape'." if isinstance(others[0], list | tuple) else ""
        raise ArgumentError(f"a constant's list must hold only numbers, not {brief(others[0])}.{advice}")
    names = set(map(_scalar_type, items))
    real = not names or any(name.startswith("float") for name in names)
    numbers = [item.value if isinstance(item, ScalarConstant) else item for item in items]
    own = names.pop() if len(names) == 1 else "float32" if real else "int32"
    if real:
        return {"fdata": numbers, "dtype": wanted or own, "shape": shape}
    numbers = list(map(int, numbers))
    if wanted is None and own == "int32":
        require_fit(min(numbers), max(numbers), own)
    return {"idata": numbers, "dtype": wanted or own, "shape": shape}


def _from_array(array: np.ndarray, wanted: str | None, shape: list[int] | None) -> dict[str, Any]:
    if array.dtype.name not in ENUMS["dtype"]:
        raise ArgumentError(f"a constant cannot be of type {array.dtype}. Use one of {', '.join(ENUMS['dtype'])}.")
    if shape is not None and math.prod(shape) != array.size:
        raise ArgumentError(f"an array of shape {list(array.shape)} cannot be reshaped to {shape}.")
    own = array.dtype.name
    if own in _NARROWED and (own == "float64" or wanted not in ("int64", "uint64")):
        own = _NARROWED[own]
        if array.size and array.dtype.kind != "f":
            require_fit(int(array.min()), int(array.max()), own)
    with np.errstate(over="ignore"):
        flat = array.astype(np.dtype(own).newbyteorder("<")).ravel()
    common = {"dtype": wanted or own, "shape": list(array.shape) if shape is None else shape}
    if flat.size > _LONGEST_LIST:
        return {"data": f"{own}:{base64.b64encode(flat.tobytes()).decode()}", **common}
    return {"fdata" if flat.dtype.kind == "f" else "idata": flat.tolist(), **common}


def require_fit(least: float, greatest: float, name: str) -> None:
    limits = np.iinfo(name)
    if least < limits.min or greatest > limits.max:
        raise ArgumentError(
            f"{brief(least if least < limits.min else greatest)} does not fit {name}. "
            "Use types.Constant with a wider dtype, such as types.INT64."
        )
