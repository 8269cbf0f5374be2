"""TrivialAugment (Müller and Hutter, 2021): one random augmentation, of a random magnitude."""

from collections.abc import Sequence
from typing import Any

from feedline._core.schema import check_value
from feedline._graph.nodes import DataNode
from feedline.auto_aug import _shared, augmentations
from feedline.auto_aug.core import Augmentation, select, signed_bin
from feedline.errors import ArgumentError

__all__ = ["apply_trivial_augment", "get_trivial_augment_wide_suite", "trivial_augment_wide"]


def trivial_augment_wide(
    data: DataNode,
    num_magnitude_bins: int = 31,
    shape: DataNode | Sequence[int] | None = None,
    fill_value: int | None = 128,
    interp_type: Any = None,
    max_translate_abs: _shared.Reach = None,
    max_translate_rel: _shared.Reach = None,
    seed: int | None = None,
    excluded: Sequence[str] | None = None,
) -> DataNode:
    """With the wide ranges. The arguments are `rand_augment`'s; translations reach 32 pixels, or all of `shape`."""
    suite = get_trivial_augment_wide_suite(shape is not None, max_translate_abs, max_translate_rel)
    options = _shared.warp_options(shape, fill_value, interp_type)
    return apply_trivial_augment(_shared.without(suite, excluded), data, num_magnitude_bins, seed, **options)


def apply_trivial_augment(
    augmentations: Sequence[Augmentation],
    data: DataNode,
    num_magnitude_bins: int = 31,
    seed: int | None = None,
    **kwargs: Any,
) -> DataNode:
    """TrivialAugment over your own augmentations. Each gets those of `kwargs` that it names."""
    bins = check_value("num_magnitude_bins", num_magnitude_bins, "int", minimum=1)
    _shared.refuse_unused(augmentations, kwargs)
    if not augmentations:
        raise ArgumentError("TrivialAugment has no augmentations to choose from. Give at least one.")
    seeds = _shared.seeds(seed)
    chosen = _shared.one_of(len(augmentations), next(seeds))
    level = signed_bin(_shared.one_of(bins, next(seeds)), seed=next(seeds))
    return select(augmentations, chosen, data, magnitude_bin=level, num_magnitude_bins=bins, **kwargs)


def get_trivial_augment_wide_suite(
    use_shape: bool = False, max_translate_abs: _shared.Reach = None, max_translate_rel: _shared.Reach = None
) -> list[Augmentation]:
    """The 14 augmentations, with the wide ranges."""
    a = augmentations
    return [
        *_shared.translations(use_shape, max_translate_abs, max_translate_rel, (32, 1)),
        *(shear.augmentation((0, 0.99)) for shear in (a.shear_x, a.shear_y)),
        a.rotate.augmentation((0, 135)),
        *(one.augmentation((0.01, 0.99)) for one in (a.brightness, a.contrast, a.color, a.sharpness)),
        *(a.posterize.augmentation((8, 2)), a.solarize, a.equalize, a.auto_contrast, a.identity),
    ]
