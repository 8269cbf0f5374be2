"""Conversion between element types. convert.cuh holds the same rules for the GPU."""

import numpy as np


def round_half_away(values: np.ndarray) -> np.ndarray:
    # Adding 0.5 first would round the float just below a half upwards.
    whole = np.trunc(values)
    with np.errstate(invalid="ignore"):
        whole += np.trunc((values - whole) * 2, where=np.isfinite(values), out=np.zeros_like(whole))
    return whole


def truncate(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """DALI's rule for fill values: an integer drops the fraction and wraps round, so -1 is the largest unsigned."""
    if dtype.kind in "iu":
        values = convert(np.trunc(values), np.dtype(np.int64))
    with np.errstate(over="ignore"):
        return values.astype(dtype)


def convert(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Integers round to nearest, halves away from zero, and saturate. NaN becomes 0."""
    if values.dtype == dtype:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype.kind == "f" or values.dtype.kind == "b":
            return values.astype(dtype)
        if dtype.kind == "b":
            return np.abs(values) >= 0.5 if values.dtype.kind == "f" else values != 0
        limits = np.iinfo(dtype)
        if values.dtype.kind != "f":
            own = np.iinfo(values.dtype)
            return np.clip(values, max(limits.min, own.min), min(limits.max, own.max)).astype(dtype)
        whole = round_half_away(values.astype(np.promote_types(values.dtype, np.float32), copy=False))
        # The largest integer may not be exact as a float, so compare with the power of two above it.
        too_high = whole >= float(limits.max + 1)
        result = np.where(too_high | np.isnan(whole), 0, np.maximum(whole, float(limits.min))).astype(dtype)
        result[too_high] = limits.max
        return result
