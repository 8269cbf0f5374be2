"""Colours, blur, erasing and the augmentation policies."""

from collections.abc import Sequence
from typing import Any

from feedline import fn
from feedline._core.schema import brief, check_value
from feedline._graph.nodes import DataNode, add_node
from feedline.errors import ArgumentError
from feedline.transforms._arguments import (
    Interpolation,
    Numbers,
    Size,
    chance,
    checking,
    counted,
    filter_name,
    interval,
    positive_interval,
    two_sides,
)


def color_jitter(
    images: DataNode,
    brightness: Numbers | None = 0,
    contrast: Numbers | None = 0,
    saturation: Numbers | None = 0,
    hue: Numbers | None = 0,
    *,
    backend: str = "pil",
    draw_group: str | None = None,
) -> DataNode:
    """Make up to four changes in a random order, each by a random amount. Values are clipped after each.

    Args:
        images: RGB, as uint8 or as float32 from 0 to 1.
        brightness: The least and greatest factor, or how far from 1 it may be.
        contrast: The same, on the distance from the image's mean gray.
        saturation: The same, on the distance from the pixel's gray.
        hue: The least and greatest turn, from -0.5 to 0.5, or how far from 0 it may be.
        backend: For uint8, whether to compute as torchvision does with "pil" images or with a "tensor".
        draw_group: A name. Calls that share it draw alike.
    """
    with checking("color_jitter"):
        factors = {"brightness": brightness, "contrast": contrast, "saturation": saturation}
        changes = {name: _around(name, value, 1, minimum=0) for name, value in factors.items()}
        changes["hue"] = _around("hue", hue, 0, minimum=-0.5, maximum=0.5)
    if not any(changes.values()):
        return images
    return add_node("torchvision.color_jitter", [images], {**changes, "backend": backend, "draw_group": draw_group})


def random_grayscale(
    images: DataNode, p: float = 0.1, *, backend: str = "pil", draw_group: str | None = None
) -> DataNode:
    """With the chance `p`, give an RGB image its gray in all three channels. `backend` is as for `color_jitter`."""
    return add_node("torchvision.random_grayscale", [images], {"p": p, "backend": backend, "draw_group": draw_group})


def gaussian_blur(
    images: DataNode, kernel_size: Size, sigma: Numbers = (0.1, 2.0), *, draw_group: str | None = None
) -> DataNode:
    """Blur each image. Beyond its edges it is mirrored.

    Args:
        images: The images, which need a layout.
        kernel_size: The odd number of taps, or one along x and one along y.
        sigma: The standard deviation in pixels, or the least and the greatest to draw it from.
        draw_group: A name. Calls that share it draw alike.
    """
    with checking("gaussian_blur"):
        taps = two_sides("kernel_size", kernel_size)
        if not all(count % 2 for count in taps):
            raise ArgumentError(f"'kernel_size' must be odd, not {brief(kernel_size)}.")
        low, high = positive_interval("sigma", (counted("sigma", sigma, "float", (1, 2)) * 2)[:2])
    drawn = low if low == high else fn.random.uniform(range=[low, high], draw_group=draw_group)
    return fn.gaussian_blur(images, sigma=drawn, window_size=taps[::-1])


def random_erasing(
    images: DataNode,
    p: float = 0.5,
    scale: Sequence[float] = (0.02, 0.33),
    ratio: Sequence[float] = (0.3, 3.3),
    value: Numbers | str = 0,
    inplace: bool = False,
    *,
    draw_group: str | None = None,
) -> DataNode:
    """Fill a random box. If ten tries give none that is smaller than the image, it stays as it is.

    Args:
        images: The images.
        p: The chance that an image is erased.
        scale: The least and greatest share of the area.
        ratio: The least and greatest height over width.
        value: One value, one for each channel or, for floats, "random": draws from the standard normal distribution.
        inplace: Has no effect.
        draw_group: A name. Calls that share it draw alike.
    """
    with checking("random_erasing"):
        box = {"scale": interval("scale", scale, minimum=0, maximum=1), "ratio": positive_interval("ratio", ratio)}
        filling = {"noise": True} if isinstance(value, str) and value == "random" else {"value": value}
        arguments = {"p": chance(p), **box, **filling, "draw_group": draw_group}
    return add_node("torchvision.random_erasing", [images], arguments)


def rand_augment(
    images: DataNode,
    num_ops: int = 2,
    magnitude: int = 9,
    num_magnitude_bins: int = 31,
    interpolation: Interpolation = "nearest",
    fill: Numbers | None = None,
    *,
    backend: str = "pil",
    draw_group: str | None = None,
) -> DataNode:
    """Apply several of RandAugment's 14 operations in a row, all of one magnitude.

    Args:
        images: RGB, as uint8.
        num_ops: How many operations each image gets.
        magnitude: The magnitude's bin, from 0.
        num_magnitude_bins: How many bins span each operation's range.
        interpolation: That of the shears and the rotation: "nearest", "bilinear" or, for "pil", "bicubic".
        fill: What lies outside the image: one value, or three. Otherwise 0.
        backend: Whether to compute as torchvision does with "pil" images or with a "tensor".
        draw_group: A name. Calls that share it draw alike.
    """
    with checking("rand_augment"):
        arguments = _policy(num_magnitude_bins, interpolation, fill, backend, draw_group)
        arguments["magnitude"] = check_value("magnitude", magnitude, "int", minimum=0, maximum=num_magnitude_bins - 1)
        arguments["num_ops"] = check_value("num_ops", num_ops, "int", minimum=0)
    return add_node("torchvision.rand_augment", [images], arguments) if num_ops else images


def trivial_augment_wide(
    images: DataNode,
    num_magnitude_bins: int = 31,
    interpolation: Interpolation = "nearest",
    fill: Numbers | None = None,
    *,
    backend: str = "pil",
    draw_group: str | None = None,
) -> DataNode:
    """Apply one operation of a random magnitude, with the wide ranges. The arguments are `rand_augment`'s."""
    with checking("trivial_augment_wide"):
        arguments = _policy(num_magnitude_bins, interpolation, fill, backend, draw_group)
    return add_node("torchvision.trivial_augment_wide", [images], arguments)


def _around(name: str, value: Any, middle: float, **rules: float) -> list[float] | None:
    """None if nothing would change."""
    if value is None:
        return None
    if not isinstance(value, list | tuple):
        reach = check_value(name, value, "float", **(rules | {"minimum": 0}))
        value = [max(middle - reach, rules["minimum"]), middle + reach]
    ends = interval(name, value, **rules)
    return None if ends == [middle, middle] else ends


def _policy(
    bins: int, interpolation: Interpolation, fill: Numbers | None, backend: str, draw_group: str | None
) -> dict[str, Any]:
    name = filter_name(interpolation)
    if backend == "tensor" and name == "bicubic":
        raise ArgumentError("torchvision has no bicubic warps of tensors. Use 'bilinear', or backend='pil'.")
    return {
        "num_magnitude_bins": check_value("num_magnitude_bins", bins, "int", minimum=2),
        "interpolation": name,
        "fill": None if fill is None else counted("fill", fill, "float", (1, 3)),
        "backend": backend,
        "draw_group": draw_group,
    }
