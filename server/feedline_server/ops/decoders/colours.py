"""From decoded RGB to the colour space and type that a decoder was asked for. colours.cuh does the same on a GPU."""

import numpy as np

from feedline_server.ops.common.convert import convert

# ITU-R BT.601. The gray weights are in 16-bit fixed point, as Pillow has them.
_GRAY = np.array([19595, 38470, 7471], np.int64)
_YCBCR = np.array([[65.481, 128.553, 24.966], [-37.797, -74.203, 112], [112, -93.786, -18.214]]) / 255
_YCBCR_ZERO = np.array([16, 128, 128]) / 255
# Bounds NumPy's temporaries, which have up to 8 bytes a value.
PIXELS_AT_ONCE = 1 << 14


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
