"""Resizing, crops and flips."""

from typing import Any

from feedline import fn
from feedline._core.schema import check_value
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


def resize(
    images: DataNode,
    size: Size | None,
    interpolation: Interpolation = "bilinear",
    max_size: int | None = None,
    antialias: bool | None = True,
) -> DataNode:
    """Resample uint8 or float32 images.

    Args:
        images: The images.
        size: The shorter side, or the height and width. A side that follows from the aspect ratio drops its fraction.
        interpolation: "nearest", "bilinear", "bicubic" or "lanczos", as Pillow has them.
        max_size: The most that the longer side may be. With `size=None`, what it is.
        antialias: False does not widen the bilinear filter when shrinking, as torchvision does with tensors.
    """
    with checking("resize"):
        sides = None if size is None else counted("size", size, "int", (1, 2), minimum=1)
        if sides is None or max_size is not None:
            check_value("max_size", max_size, "int", minimum=sides[0] + 1 if sides else 1)
            if sides and len(sides) == 2:
                raise ArgumentError("'max_size' has no meaning with both a height and a width. Give one 'size'.")
        arguments = {"size": sides, "max_size": max_size, **_filter(interpolation, antialias)}
    return add_node("torchvision.resize", [images], arguments)


def center_crop(images: DataNode, size: Size) -> DataNode:
    """Cut out the middle: a square, or a height and width. A smaller image is padded with 0."""
    with checking("center_crop"):
        sides = two_sides("size", size)
    return add_node("torchvision.center_crop", [images], {"size": sides})


def random_crop(
    images: DataNode,
    size: Size,
    padding: Size | None = None,
    pad_if_needed: bool = False,
    fill: Numbers = 0,
    padding_mode: str = "constant",
    *,
    draw_group: str | None = None,
) -> DataNode:
    """Pad each image, and cut out a window at a random place.

    Args:
        images: The images.
        size: The side of a square, or a height and width.
        padding: Pixels to add: one number for all edges, two for x and y, or four for left, top, right and bottom.
        pad_if_needed: Add what an axis still lacks at both of its ends. Otherwise a smaller image is a bad sample.
        fill: The constant padding: one value, or one for each channel.
        padding_mode: "constant", "edge", "reflect" or "symmetric".
        draw_group: A name. Calls that share it draw alike.
    """
    with checking("random_crop"):
        edges = counted("padding", 0 if padding is None else padding, "int", (1, 2, 4), minimum=0)
        arguments = {"size": two_sides("size", size), "padding": (edges * 4)[:4], "pad_if_needed": pad_if_needed}
    arguments |= {"fill": fill, "padding_mode": padding_mode, "draw_group": draw_group}
    return add_node("torchvision.random_crop", [images], arguments)


def random_resized_crop(
    images: DataNode,
    size: Size,
    scale: Numbers = (0.08, 1.0),
    ratio: Numbers = (3 / 4, 4 / 3),
    interpolation: Interpolation = "bilinear",
    antialias: bool | None = True,
    *,
    draw_group: str | None = None,
) -> DataNode:
    """Cut out a random window, and resize that. Straight after a decoder, only the window is decoded.

    Args:
        images: uint8 or float32 images.
        size: The side of a square, or a height and width.
        scale: The least and greatest share of the area.
        ratio: The least and greatest width over height. If ten tries give no window that fits, it is the largest one
            with such a ratio, in the middle.
        interpolation: As for `resize`.
        antialias: As for `resize`.
        draw_group: A name. Calls that share it draw alike.
    """
    with checking("random_resized_crop"):
        window = {"scale": interval("scale", scale, minimum=0), "ratio": positive_interval("ratio", ratio)}
        arguments = {"size": two_sides("size", size), **window, **_filter(interpolation, antialias)}
    return add_node("torchvision.random_resized_crop", [images], arguments | {"draw_group": draw_group})


def random_horizontal_flip(images: DataNode, p: float = 0.5, *, draw_group: str | None = None) -> DataNode:
    """Exchange left and right, with the chance `p`."""
    return fn.flip(images, horizontal=_coin("random_horizontal_flip", p, draw_group))


def random_vertical_flip(images: DataNode, p: float = 0.5, *, draw_group: str | None = None) -> DataNode:
    """Exchange top and bottom, with the chance `p`."""
    return fn.flip(images, horizontal=0, vertical=_coin("random_vertical_flip", p, draw_group))


def _coin(step: str, p: float, draw_group: str | None) -> DataNode:
    with checking(step):
        probability = chance(p)
    return fn.random.coin_flip(probability=probability, draw_group=draw_group)


def _filter(interpolation: Interpolation, antialias: bool | None) -> dict[str, Any]:
    name = filter_name(interpolation)
    if name in ("bicubic", "lanczos") and not antialias:
        raise ArgumentError(f"'{name}' needs antialias=True.")
    return {"interpolation": "nearest" if name == "nearest-exact" else name, "antialias": antialias or False}
