"""color_twist, hsv, hue, saturation, brightness, contrast and brightness_contrast"""

from typing import Any

import numpy as np

from feedline_server.graph.context import PerSample
from feedline_server.graph.declaration import Arg, Input, Output, operator
from feedline_server.ops.colour.matrix import ColourMatrix
from feedline_server.ops.common.pieces import PieceCutter

_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.321], [0.211, -0.523, 0.311]])
# In RGB: what keeps a pixel's luma, what keeps its chroma, and what turns its chroma by a right angle.
_LUMA, _CHROMA, _TURNED = (
    np.linalg.inv(_TO_YIQ) @ in_yiq @ _TO_YIQ
    for in_yiq in (np.diag([1, 0, 0]), np.diag([0, 1, 1]), np.array([[0, 0, 0], [0, 0, 1], [0, -1, 0]]))
)


def _amount(doc: str, default: float | None) -> Any:
    return Arg("float", f"{doc} `per_frame` can give each frame its own.", default, per_sample=True, tensor=True)


_HUE = _amount("The angle to turn the hue by, in degrees.", 0.0)
_SATURATION = _amount("Multiplies the saturation: 0 gives gray.", 1.0)
_BRIGHTNESS = _amount("Multiplies every value: 0 gives black.", 1.0)
_CONTRAST = _amount("Multiplies each value's distance from the centre: 0 gives an even gray.", 1.0)
_SHIFT = _amount("Added last, as a fraction of the result type's largest value, or of 1 for floats.", 0.0)
_CENTRE = _amount(
    "The value that `contrast` keeps. By default 128 for uint8, 2^14 for int16, 2^30 for int32, or 0.5.", None
)
_IMAGE_TYPE = Arg(
    "image_type", "Changes nothing, as in DALI: the channels are always taken as red, green and blue.", "rgb"
)


class _Adjustment(ColourMatrix):
    result = Output("The adjusted images. Integers are rounded, halves away from zero, and saturate.")

    dtype: np.dtype | None = Arg("dtype", "The type of the result, by default the input's. Values are not rescaled.")

    def amount(self, cutter: PieceCutter, name: str, otherwise: float) -> np.ndarray:
        """For each piece. Each operator has only some of its family's arguments."""
        argument: PerSample | None = getattr(self, name, None)
        if argument is None or name not in self.node.args:
            return np.full(len(cutter.samples), otherwise, np.float32)
        return cutter.columns(argument, 1)[:, 0].astype(np.float32)


class _Twist(_Adjustment):
    images = Input("RGB images, sequences or volumes with channels last: uint8, int16, int32, float16 or float32.")

    def matrices(self, cutter: PieceCutter, source: np.dtype, target: np.dtype) -> np.ndarray:
        hue, saturation, value, brightness, contrast = (
            self.amount(cutter, name, name != "hue").astype(np.float64)[:, None, None]
            for name in ("hue", "saturation", "value", "brightness", "contrast")
        )
        angle, centre = np.radians(hue), 0.5 if source.kind == "f" else 128
        result = np.empty((len(hue), 3, 4))
        chroma = saturation * (np.cos(angle) * _CHROMA + np.sin(angle) * _TURNED)
        result[..., :3] = value * brightness * contrast * (_LUMA + chroma)
        result[..., 3:] = brightness * centre * (1 - contrast)
        return result


@operator("color_twist")
class ColorTwist(_Twist):
    """Change hue and saturation as `hsv` does, then contrast, then brightness.

    The centre for `contrast` is 128 for integers and 0.5 for floats.
    """

    hue = _HUE
    saturation = _SATURATION
    contrast = _CONTRAST
    brightness = _BRIGHTNESS
    image_type = _IMAGE_TYPE


@operator("hsv")
class Hsv(_Twist):
    """Change hue, saturation and value, by turning and scaling each pixel in the YIQ colour space.

    That is linear, and so only close to a change in true HSV.
    """

    hue = _HUE
    saturation = _SATURATION
    value = _BRIGHTNESS
    dtype: np.dtype | None = Arg("dtype", "The type of the result. Values are not rescaled.", "uint8")


@operator("hue")
class Hue(_Twist):
    """Turn the hue, as `hsv` does."""

    hue = _HUE
    image_type = _IMAGE_TYPE


@operator("saturation")
class Saturation(_Twist):
    """Change the saturation, as `hsv` does."""

    saturation = _SATURATION
    image_type = _IMAGE_TYPE


class _Levels(_Adjustment):
    images = Input("uint8, int16, int32, float16 or float32, in any layout and with any number of channels.")

    channels = None

    def matrices(self, cutter: PieceCutter, source: np.dtype, target: np.dtype) -> np.ndarray:
        # In float32, as DALI has it, so that halves fall on the same side.
        brightness, contrast = self.amount(cutter, "brightness", 1), self.amount(cutter, "contrast", 1)
        centre = self.amount(cutter, "contrast_center", 0.5 if source.kind == "f" else (np.iinfo(source).max + 1) / 2)
        shift = self.amount(cutter, "brightness_shift", 0) * (1 if target.kind == "f" else np.iinfo(target).max)
        return np.stack([brightness * contrast, shift + brightness * (centre - contrast * centre)], axis=1)


@operator("brightness_contrast")
class BrightnessContrast(_Levels):
    """Compute `shift + brightness * (contrast_center + contrast * (x - contrast_center))`."""

    brightness = _BRIGHTNESS
    brightness_shift = _SHIFT
    contrast = _CONTRAST
    contrast_center = _CENTRE


@operator("brightness")
class Brightness(_Levels):
    """Compute `shift + brightness * x`."""

    brightness = _BRIGHTNESS
    brightness_shift = _SHIFT


@operator("contrast")
class Contrast(_Levels):
    """Compute `contrast_center + contrast * (x - contrast_center)`."""

    contrast = _CONTRAST
    contrast_center = _CENTRE
