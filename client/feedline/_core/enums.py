"""The enumerations of `feedline.types`, under DALI's names and numbers."""

import enum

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


def to_numpy_type(dtype: DALIDataType) -> type[np.generic]:
    """Return the NumPy scalar type of `dtype`."""
    return np.float32 if dtype == DALIDataType.FLOAT else np.dtype(dtype.name.lower()).type
