"""The augmentations of the published policies, for uint8 images or videos with the channels last.

Each gives the result of DALI's of the same name. `one.augmentation(mag_range=...)` gives it another scale.
"""

from typing import Any

import numpy as np

from feedline import fn, types
from feedline._graph.nodes import DataNode
from feedline.auto_aug.core import augmentation

__all__ = [
    "auto_contrast",
    "brightness",
    "color",
    "contrast",
    "equalize",
    "identity",
    "invert",
    "posterize",
    "rotate",
    "sharpness",
    "sharpness_kernel",
    "sharpness_kernel_shifted",
    "shear_x",
    "shear_y",
    "shift_enhance_range",
    "solarize",
    "solarize_add",
    "translate_x",
    "translate_x_no_shape",
    "translate_y",
    "translate_y_no_shape",
]

_WHITE = np.uint8(255)
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def shift_enhance_range(magnitude: float) -> float:
    """A factor, for which a magnitude of 0 changes nothing."""
    return magnitude + 1


def sharpness_kernel(magnitude: float) -> np.ndarray:
    """The 3x3 filter that is Pillow's smoothing at -1, changes nothing at 0, and sharpens above."""
    weights = np.full((3, 3), -magnitude / 13, np.float32)
    weights[1, 1] = 1 + magnitude * 8 / 13
    return weights


def sharpness_kernel_shifted(magnitude: float) -> np.ndarray:
    """The same for a factor, where 1 changes nothing."""
    return sharpness_kernel(magnitude - 1)


def _warp(name: str, most: float, axis: int, shears: bool) -> Any:
    """An augmentation that moves pixels along x (axis 0) or y."""

    def move(data: DataNode, amounts: DataNode, fill_value: int | None = 128, interp_type: Any = None) -> DataNode:
        matrix = fn.transforms.shear(shear=amounts) if shears else fn.transforms.translation(offset=amounts)
        return fn.warp_affine(data, matrix=matrix, inverse_map=False, fill_value=fill_value, interp_type=interp_type)

    along = np.eye(2, dtype=np.float32)[axis]
    return augmentation(move, mag_range=(0, most), randomly_negate=True, mag_to_param=along.__mul__, name=name)


def _relative(absolute: Any, extent: int) -> Any:
    """A translation by a share of `shape[extent]`."""

    def move(data: DataNode, share: DataNode, shape: Any, fill_value: int | None = 128, interp_type: Any = None) -> Any:
        return absolute.op(data, share * shape[extent], fill_value, interp_type)

    settings = {"randomly_negate": True, "mag_to_param": absolute.mag_to_param, "name": absolute.name}
    return augmentation(move, mag_range=(0, 1), **settings)


shear_x, shear_y = _warp("shear_x", 0.3, 0, shears=True), _warp("shear_y", 0.3, 1, shears=True)
translate_x_no_shape = _warp("translate_x", 250, 0, shears=False)
translate_y_no_shape = _warp("translate_y", 250, 1, shears=False)
translate_x, translate_y = _relative(translate_x_no_shape, 1), _relative(translate_y_no_shape, 0)

_enhancement = augmentation(mag_range=(0, 0.9), randomly_negate=True, mag_to_param=shift_enhance_range)


@augmentation(mag_range=(0, 30), randomly_negate=True)
def rotate(
    data: DataNode, degrees: DataNode, fill_value: int = 128, interp_type: Any = None, rotate_keep_size: bool = True
) -> DataNode:
    return fn.rotate(data, angle=degrees, keep_size=rotate_keep_size, fill_value=fill_value, interp_type=interp_type)


@_enhancement
def brightness(data: DataNode, factor: DataNode) -> DataNode:
    return fn.brightness(data, brightness=factor)


@_enhancement
def color(data: DataNode, factor: DataNode) -> DataNode:
    return fn.saturation(data, saturation=factor)


@_enhancement
def contrast(data: DataNode, factor: DataNode) -> DataNode:
    # As an argument of fn.contrast, the grey would have to come back from the GPU.
    channels = fn.reductions.mean(data, axis_names="HW", keep_dims=True)
    grey = fn.reductions.sum(channels * _LUMA, axis_names="C", keep_dims=True)
    return fn.cast((data - grey) * factor + grey, dtype=types.UINT8)


@augmentation(mag_range=(0, 0.9), randomly_negate=True, mag_to_param=sharpness_kernel)
def sharpness(data: DataNode, weights: DataNode) -> DataNode:
    return fn.filter(data, weights)


def _high_bits(count: float) -> np.uint8:
    """At least one, or the image would be black."""
    return np.uint8(256 - (256 >> min(max(round(float(count)), 1), 8)))


@augmentation(mag_range=(0, 4), mag_to_param=_high_bits)
def posterize(data: DataNode, kept_bits: DataNode) -> DataNode:
    return kept_bits & data


@augmentation(mag_range=(256, 0))
def solarize(data: DataNode, threshold: DataNode) -> DataNode:
    return data ^ ((data >= threshold) * _WHITE)


@augmentation(mag_range=(0, 110), mag_to_param=lambda levels: np.uint8(min(levels, 128)))
def solarize_add(data: DataNode, levels: DataNode) -> DataNode:
    return data + (data < np.uint8(128)) * levels


@augmentation
def invert(data: DataNode, _: None) -> DataNode:
    return ~data


@augmentation
def equalize(data: DataNode, _: None) -> DataNode:
    return fn.equalize(data)


@augmentation
def auto_contrast(data: DataNode, _: None) -> DataNode:
    least, most = (reduce(data, axis_names="HW", keep_dims=True) for reduce in (fn.reductions.min, fn.reductions.max))
    # A channel of one value is taken to span all levels, and so stays as it is.
    black, white = least * (least != most), most | ((least == most) * _WHITE)
    return fn.cast((data - black) * (255 / (white - black)), dtype=types.UINT8)


@augmentation
def identity(data: DataNode, _: None) -> DataNode:
    return data
