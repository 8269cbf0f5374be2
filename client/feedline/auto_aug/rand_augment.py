"""RandAugment (Cubuk, Zoph, Shlens and Le, 2019): `n` random augmentations in a row, all of magnitude `m`."""

from collections.abc import Sequence
from typing import Any

from feedline._core.schema import check_value
from feedline._graph.nodes import DataNode
from feedline.auto_aug import _shared, augmentations
from feedline.auto_aug.core import Augmentation, select, signed_bin
from feedline.errors import ArgumentError

__all__ = ["apply_rand_augment", "get_rand_augment_non_monotonic_suite", "get_rand_augment_suite", "rand_augment"]


def rand_augment(
    data: DataNode,
    n: int,
    m: int,
    num_magnitude_bins: int = 31,
    shape: DataNode | Sequence[int] | None = None,
    fill_value: int | None = 128,
    interp_type: Any = None,
    max_translate_abs: _shared.Reach = None,
    max_translate_rel: _shared.Reach = None,
    seed: int | None = None,
    monotonic_mag: bool = True,
    excluded: Sequence[str] | None = None,
) -> DataNode:
    """Apply the usual 14 augmentations.

    Args:
        data: uint8 images or videos, with the channels last.
        n: How many augmentations each sample gets.
        m: The magnitude's bin, from 0.
        num_magnitude_bins: How many bins span each augmentation's range.
        shape: The height and width. With it, translations are a share of those and not a number of pixels.
        fill_value: For pixels that a warp takes from outside the image. None repeats the edge.
        interp_type: The warps' interpolation; linear by default.
        max_translate_abs: The longest translation in pixels; 100 by default.
        max_translate_rel: With `shape`, the longest as a share; 100/224 by default.
        seed: Replaces the pipeline's seed.
        monotonic_mag: Every augmentation grows stronger with `m`. False gives the paper's original ranges.
        excluded: Names of augmentations to leave out.
    """
    get_suite = get_rand_augment_suite if monotonic_mag else get_rand_augment_non_monotonic_suite
    suite = _shared.without(get_suite(shape is not None, max_translate_abs, max_translate_rel), excluded)
    options = _shared.warp_options(shape, fill_value, interp_type)
    return apply_rand_augment(suite, data, n, m, num_magnitude_bins, seed, **options)


def apply_rand_augment(
    augmentations: Sequence[Augmentation],
    data: DataNode,
    n: int,
    m: int,
    num_magnitude_bins: int = 31,
    seed: int | None = None,
    **kwargs: Any,
) -> DataNode:
    """RandAugment over your own augmentations. Each gets those of `kwargs` that it names."""
    bins = check_value("num_magnitude_bins", num_magnitude_bins, "int", minimum=1)
    check_value("m", m, "int", minimum=0, maximum=bins - 1)
    _shared.refuse_unused(augmentations, kwargs)
    if check_value("n", n, "int", minimum=0) and not augmentations:
        raise ArgumentError("RandAugment has no augmentations to choose from. Give at least one.")
    seeds = _shared.seeds(seed)
    for _ in range(n):
        chosen, level = _shared.one_of(len(augmentations), next(seeds)), signed_bin(m, seed=next(seeds))
        data = select(augmentations, chosen, data, magnitude_bin=level, num_magnitude_bins=bins, **kwargs)
    return data


def get_rand_augment_suite(
    use_shape: bool = False, max_translate_abs: _shared.Reach = None, max_translate_rel: _shared.Reach = None
) -> list[Augmentation]:
    """The 14 augmentations, each growing stronger with the magnitude."""
    a = augmentations
    return [
        *_shared.translations(use_shape, max_translate_abs, max_translate_rel, (100, 100 / 224)),
        *(a.shear_x, a.shear_y, a.rotate, a.brightness, a.contrast, a.color, a.sharpness),
        *(a.posterize.augmentation((8, 4)), a.solarize, a.equalize, a.auto_contrast, a.identity),
    ]


def get_rand_augment_non_monotonic_suite(
    use_shape: bool = False, max_translate_abs: _shared.Reach = None, max_translate_rel: _shared.Reach = None
) -> list[Augmentation]:
    """The same with AutoAugment's ranges, on which some are strongest at the lowest magnitude."""
    others = [*_shared.as_factors(), augmentations.posterize, augmentations.solarize.augmentation((0, 256))]
    by_name = {one.name: one for one in others}
    return [
        by_name.get(one.name, one) for one in get_rand_augment_suite(use_shape, max_translate_abs, max_translate_rel)
    ]
