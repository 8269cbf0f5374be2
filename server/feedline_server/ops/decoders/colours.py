"""From decoded RGB to the colour space and type that a decoder was asked for. colours.cuh does the same on a GPU.

A picture whose numbers that type would clip, wrap or lose is refused, and any window of it alike.
"""

import numpy as np

from feedline.errors import DataError
from feedline_server.ops.common.convert import convert

# ITU-R BT.601. The gray weights are in 16-bit fixed point, as Pillow has them.
_GRAY = np.array([19595, 38470, 7471], np.int64)
_YCBCR = np.array([[65.481, 128.553, 24.966], [-37.797, -74.203, 112], [112, -93.786, -18.214]]) / 255
_YCBCR_ZERO = np.array([16, 128, 128]) / 255
# Bounds NumPy's temporaries, which have up to 8 bytes a value.
PIXELS_AT_ONCE = 1 << 14
_TYPES_FOR_RAW = tuple(map(np.dtype, ("uint8", "uint16", "int16", "int32", "uint32", "float32", "float64")))


def recolour(pixels: np.ndarray, output_type: str, dtype: np.dtype, white: int = 255) -> np.ndarray:
    """For a colour space, `pixels` are RGB or gray. Gray keeps its one channel under RGB and BGR."""
    if output_type == "raw":
        return pixels
    if output_type == "bgr":
        pixels = pixels[..., ::-1]
    elif output_type == "gray" and pixels.shape[-1] == 3:
        pixels = _gray(pixels)[..., None]
    elif output_type == "ycbcr":
        pixels = np.broadcast_to(pixels, (*pixels.shape[:-1], 3))
        # Term by term, so that the order of the sum is the kernel's.
        pixels = sum(pixels[..., c, None] * _YCBCR[:, c] for c in range(3)) + _YCBCR_ZERO * white
    top = 1 if dtype.kind == "f" else np.iinfo(dtype).max
    return convert(pixels if top == white else np.multiply(pixels, top / white, dtype=np.float64), dtype)


def _gray(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype.kind == "f" or pixels.itemsize == 8:
        return pixels @ (_GRAY / (1 << 16))
    return ((pixels @ _GRAY + 0x8000) >> 16).astype(pixels.dtype)


def require_held(numbers: np.ndarray, dtype: np.dtype) -> None:
    """For RAW: every number must be the same as `dtype`."""
    if not _holds(dtype, numbers):
        fitting = next((each for each in _TYPES_FOR_RAW if _holds(each, numbers)), None)
        advice = f"Pass dtype={_name(fitting)}." if fitting else "No dtype does. Save it with smaller numbers."
        raise DataError(f"{_described(numbers)}, and {dtype} does not hold them all exactly. {advice}")


def require_scalable(numbers: np.ndarray, white: int, dtype: np.dtype) -> None:
    """For the other output types, which take `white` to the top of an integer type, or to 1.0."""
    is_float = numbers.dtype.kind == "f"
    if dtype.kind == "f":
        if is_float and numbers.itemsize > dtype.itemsize:
            finite = numbers[np.isfinite(numbers)]
            if np.abs(finite).max(initial=0) > np.finfo(dtype).max:
                raise DataError(f"{_described(numbers)}, which is beyond {dtype}. Pass dtype=types.FLOAT64.")
        return
    if numbers.dtype == np.uint8 and white == 255:
        return
    top, low, high = np.iinfo(dtype).max, numbers.min().item(), numbers.max().item()
    bottom = 0 if dtype.kind == "u" else -white - (not is_float)
    if not bottom <= low <= high <= white:  # so NaN too
        problem = f"only {bottom} to {white} can be scaled to {dtype}"
    elif white > max(top, 1 << 16) and numbers.itemsize > dtype.itemsize:
        # Such files hold counts or ids, in a small part of their range.
        problem = f"scaling from {white} for white to {dtype} would lose them"
    elif 0 < max(high, -low) * top / white < 0.5:
        problem = f"scaling from {white} for white to {dtype} would make them all 0"
    else:
        return
    if is_float:
        advice = "Pass dtype=types.FLOAT to keep them."
    else:
        fitting = next((each for each in _TYPES_FOR_RAW if _holds(each, numbers)), _TYPES_FOR_RAW[-1])
        advice = f"Pass output_type=types.RAW and dtype={_name(fitting)} to keep them, or dtype=types.FLOAT to scale."
    raise DataError(f"{_described(numbers)}, and {problem}. {advice}")


def _holds(dtype: np.dtype, numbers: np.ndarray) -> bool:
    if numbers.itemsize < 8 and np.can_cast(numbers.dtype, dtype):
        return True
    with np.errstate(all="ignore"):
        cast = numbers.astype(dtype)
        # One way misses a sign that wraps round, and the other 64-bit integers that are compared as floats.
        return all(np.array_equal(each, numbers, equal_nan=True) for each in (cast, cast.astype(numbers.dtype)))


def _described(numbers: np.ndarray) -> str:
    low, high = np.fmin.reduce(numbers, axis=None), np.fmax.reduce(numbers, axis=None)
    gaps = " and NaN" if np.isnan(numbers).any() else ""
    return f"the image has {numbers.dtype.name} values from {low!s} to {high!s}{gaps}"


def _name(dtype: np.dtype) -> str:
    return "types.FLOAT" if dtype == np.float32 else f"types.{dtype.name.upper()}"
