"""What the three schemes have in common."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from feedline import fn, types
from feedline._core.schema import brief, check_value, refuse_unknown
from feedline._graph.nodes import DataNode
from feedline.auto_aug import augmentations
from feedline.auto_aug.core import Augmentation
from feedline.errors import ArgumentError

# Pixels or a share of the image; one for both axes, or one for y and one for x.
Reach = float | Sequence[float] | None


def seeds(seed: int | None) -> Iterator[int]:
    """One for each draw, since operators with the same seed draw alike."""
    if seed in (None, -1):
        return itertools.repeat(-1)
    digests = (hashlib.sha256(f"{check_value('seed', seed, 'int')} {n}".encode()).digest() for n in itertools.count())
    return (int.from_bytes(digest[:4], "little") for digest in digests)


def one_of(count: int, seed: int) -> DataNode:
    return fn.random.uniform(values=range(count), dtype=types.INT32, seed=seed)


def translations(use_shape: bool, pixels: Reach, share: Reach, defaults: tuple[float, float]) -> list[Augmentation]:
    """Along x and along y. `defaults` are in pixels, and as a share."""
    if use_shape and pixels is not None:
        raise ArgumentError("with 'shape', translations are a share of it. Give 'max_translate_rel', not pixels.")
    if not use_shape and share is not None:
        raise ArgumentError("'max_translate_rel' needs the images' 'shape'. Give that, or 'max_translate_abs'.")
    name, given = ("max_translate_rel", share) if use_shape else ("max_translate_abs", pixels)
    most = check_value(name, defaults[use_shape] if given is None else given, "float", many=True)
    if len(most) not in (1, 2):
        raise ArgumentError(f"'{name}' must be one number, or one for y and one for x, not {brief(given)}.")
    along_x = augmentations.translate_x if use_shape else augmentations.translate_x_no_shape
    along_y = augmentations.translate_y if use_shape else augmentations.translate_y_no_shape
    return [along_x.augmentation((0, most[-1])), along_y.augmentation((0, most[0]))]


def as_factors() -> list[Augmentation]:
    """Brightness, contrast, colour and sharpness on AutoAugment's scale, where the middle bin changes nothing."""
    plain = augmentations.brightness, augmentations.contrast, augmentations.color
    return [
        *(one.augmentation((0.1, 1.9), False, lambda factor: factor) for one in plain),
        augmentations.sharpness.augmentation((0.1, 1.9), False, augmentations.sharpness_kernel_shifted),
    ]


def warp_options(shape: Any, fill_value: int | None, interp_type: Any) -> dict[str, Any]:
    return {"fill_value": fill_value, "interp_type": interp_type} | ({} if shape is None else {"shape": shape})


def without(suite: Sequence[Augmentation], excluded: Iterable[str] | None) -> list[Augmentation]:
    names = check_value("excluded", list(excluded or ()), "str", many=True)
    refuse_unknown("augmentation", names, [one.name for one in suite])
    return [one for one in suite if one.name not in names]


def refuse_unused(suite: Iterable[Augmentation], keywords: Mapping[str, Any]) -> None:
    """A mistyped keyword would otherwise be dropped without a word."""
    for keyword in keywords.keys() - warp_options(0, 0, 0):
        if not any(one._takes(keyword) for one in suite):
            raise ArgumentError(f"none of the augmentations takes the argument '{keyword}'.")
