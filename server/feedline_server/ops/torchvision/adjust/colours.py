"""Brightness, contrast, saturation, gray and hue on the CPU, in float32. Storing a byte drops the fraction."""

from typing import Any

import numpy as np
from numba import float32

from feedline_server.native.compiling import jit
from feedline_server.native.primitives import inner, native, pointer
from feedline_server.ops.torchvision.adjust.operations import GRAY_UNITS, Operation

# LLVM vectorises a loop only if these are part of it.
_inlined = jit(forceinline=True, error_model="numpy")


@_inlined
def stretched(value: Any, base: Any, factor: Any, white: Any) -> Any:
    """`factor` times as far from `base`."""
    return min(max(base + factor * (value - base), float32(0)), white)


@_inlined
def _pixel(source: Any, index: int) -> tuple[Any, Any, Any]:
    return float32(source[3 * index]), float32(source[3 * index + 1]), float32(source[3 * index + 2])


@_inlined
def _gray(red: Any, green: Any, blue: Any, white: Any, as_pillow: bool) -> Any:
    # Pillow's weights have 16 bits, so float32 holds this sum exactly.
    rounded = (red * float32(19595) + green * float32(38470) + blue * float32(7471) + float32(32768)) * float32(2**-16)
    gray = rounded if as_pillow else red * float32(0.2989) + green * float32(0.587) + blue * float32(0.114)
    return np.floor(gray) if white > 1 else gray


@inner
def _mean_gray(source: Any, pixels: int, white: Any, as_pillow: bool) -> Any:
    total = np.int64(0)
    for i in range(pixels):
        red, green, blue = _pixel(source, i)
        total += np.int64(_gray(red, green, blue, white, as_pillow) * float32(GRAY_UNITS))
    mean = total / pixels / GRAY_UNITS
    return float32(np.floor(mean + 0.5) if as_pillow else mean)


@_inlined
def _wrapped(value: Any, period: Any) -> Any:
    """For a value that is less than a period outside."""
    return value + period if value < 0 else value - period if value >= period else value


@_inlined
def _fall(sixths: Any) -> Any:
    """How far a channel has gone from the highest value to the lowest. It starts to fall at a hue of 0."""
    sixths = _wrapped(sixths, float32(6))
    return min(max(min(sixths, float32(4) - sixths), float32(0)), float32(1))


@inner
def _turn_hue(target: Any, source: Any, pixels: int, turns: float, white: Any, as_pillow: bool) -> None:
    six, most = float32(6), float32(255)
    shift = float32(np.trunc(turns * 255) if as_pillow else turns * 6)
    gain = float32(255.999 / 255 if white > 1 and not as_pillow else 1)
    half = float32(0.5 if as_pillow else 0)
    for i in range(pixels):
        red, green, blue = _pixel(source, i)
        high = max(red, max(green, blue))
        span = high - min(red, min(green, blue))
        unit = span if span > 0 else float32(1)
        ahead = green - blue if red == high else blue - red if green == high else red - green
        sector = float32(0) if red == high else float32(2) if green == high else float32(4)
        hue = _wrapped(sector * unit + ahead, six * unit)  # in sixths of a turn, times `unit`
        if as_pillow:  # which keeps the hue and the saturation in a byte each
            hue = _wrapped(np.floor(hue * most / (six * unit)) + shift, float32(256)) * float32(6 / 255)
            span = high * np.floor(span * most / max(high, float32(1))) * float32(1 / 255)
        else:
            hue = _wrapped(hue / unit + shift, six)
        target[3 * i] = (high - span * _fall(hue + float32(5))) * gain + half
        target[3 * i + 1] = (high - span * _fall(hue + float32(3))) * gain + half
        target[3 * i + 2] = (high - span * _fall(hue + float32(1))) * gain + half


@native
def recolour(pieces: np.ndarray, like: np.ndarray, white: Any, as_pillow: bool) -> None:
    """`like` has the type of the elements."""
    for piece in pieces:
        source, target = pointer(piece.source, like), pointer(piece.target, like)
        pixels, operation, factor = piece.height * piece.width, piece.operation, float32(piece.amount)
        if operation == Operation.IDENTITY:
            for i in range(3 * pixels):
                target[i] = source[i]
        elif operation == Operation.HUE:
            _turn_hue(target, source, pixels, piece.amount, white, as_pillow)
        elif operation == Operation.GRAY:
            for i in range(pixels):
                red, green, blue = _pixel(source, i)
                target[3 * i] = target[3 * i + 1] = target[3 * i + 2] = _gray(red, green, blue, white, as_pillow)
        elif operation == Operation.SATURATION:
            for i in range(pixels):
                red, green, blue = _pixel(source, i)
                gray = _gray(red, green, blue, white, as_pillow)
                target[3 * i] = stretched(red, gray, factor, white)
                target[3 * i + 1] = stretched(green, gray, factor, white)
                target[3 * i + 2] = stretched(blue, gray, factor, white)
        else:
            base = _mean_gray(source, pixels, white, as_pillow) if operation == Operation.CONTRAST else float32(0)
            for i in range(3 * pixels):
                target[i] = stretched(float32(source[i]), base, factor, white)
