"""AutoAugment: each sample takes one of a policy's sub-policies, whose steps each happen with their probability."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline import fn
from feedline._core.schema import refuse_unknown
from feedline._graph.nodes import DataNode, as_node
from feedline.auto_aug import _policies, _shared, augmentations
from feedline.auto_aug.core import Policy, select, signed_bin

__all__ = [
    "apply_auto_augment",
    "auto_augment",
    "auto_augment_image_net",
    "get_image_net_policy",
    "get_reduced_cifar10_policy",
    "get_reduced_image_net_policy",
    "get_svhn_policy",
]


def auto_augment(
    data: DataNode,
    policy_name: str = "image_net",
    shape: DataNode | Sequence[int] | None = None,
    fill_value: int | None = 128,
    interp_type: Any = None,
    max_translate_abs: _shared.Reach = None,
    max_translate_rel: _shared.Reach = None,
    seed: int | None = None,
) -> DataNode:
    """Apply the policy "image_net", "reduced_image_net", "reduced_cifar10" or "svhn".

    The other arguments are `rand_augment`'s. Translations reach 250 pixels, or all of `shape`.
    """
    refuse_unknown("policy", [policy_name], ("image_net", "reduced_image_net", "reduced_cifar10", "svhn"))
    table = getattr(_policies, policy_name.upper())
    policy = _policy(policy_name, table, shape is not None, max_translate_abs, max_translate_rel)
    return apply_auto_augment(policy, data, seed, **_shared.warp_options(shape, fill_value, interp_type))


def auto_augment_image_net(data: DataNode, *args: Any, **kwargs: Any) -> DataNode:
    """`auto_augment` with the policy "image_net"."""
    return auto_augment(data, "image_net", *args, **kwargs)


def apply_auto_augment(policy: Policy, data: DataNode, seed: int | None = None, **kwargs: Any) -> DataNode:
    """Apply your own policy. Each augmentation gets those of `kwargs` that it names."""
    _shared.refuse_unused([step[0] for steps in policy.sub_policies for step in steps], kwargs)
    seeds = _shared.seeds(seed)
    sub_policy = _shared.one_of(len(policy.sub_policies), next(seeds))
    # Samples that take one augmentation at the same turn share its launch, whatever their sub-policies.
    for turn in range(max(map(len, policy.sub_policies))):
        steps = [own[turn] if turn < len(own) else (augmentations.identity, 0, 0) for own in policy.sub_policies]
        suite = list(dict.fromkeys([augmentations.identity, *(op for op, _, _ in steps)]))
        chances = as_node(np.array([chance for _, chance, _ in steps], np.float32), "a table")
        choices = as_node(np.array([[0, suite.index(op)] for op, _, _ in steps]), "a table")
        levels = as_node(np.array([level or 0 for _, _, level in steps]), "a table")
        chosen = choices[sub_policy, fn.random.coin_flip(probability=chances[sub_policy], seed=next(seeds))]
        level = signed_bin(levels[sub_policy], seed=next(seeds))
        data = select(suite, chosen, data, magnitude_bin=level, num_magnitude_bins=policy.num_magnitude_bins, **kwargs)
    return data


def get_image_net_policy(
    use_shape: bool = False, max_translate_abs: _shared.Reach = None, max_translate_rel: _shared.Reach = None
) -> Policy:
    """The ImageNet policy that is known as v0."""
    return _policy("ImageNetPolicy", _policies.IMAGE_NET, use_shape, max_translate_abs, max_translate_rel)


def get_reduced_cifar10_policy(
    use_shape: bool = False, max_translate_abs: _shared.Reach = None, max_translate_rel: _shared.Reach = None
) -> Policy:
    """The policy for CIFAR-10."""
    return _policy("ReducedCifar10Policy", _policies.REDUCED_CIFAR10, use_shape, max_translate_abs, max_translate_rel)


def get_svhn_policy(
    use_shape: bool = False, max_translate_abs: _shared.Reach = None, max_translate_rel: _shared.Reach = None
) -> Policy:
    """The policy for SVHN."""
    return _policy("SvhnPolicy", _policies.SVHN, use_shape, max_translate_abs, max_translate_rel)


def get_reduced_image_net_policy() -> Policy:
    """The policy that was found on a subset of ImageNet. It has no translations."""
    return _policy("ReducedImageNetPolicy", _policies.REDUCED_IMAGE_NET, False, None, None)


def _policy(name: str, table: str, use_shape: bool, pixels: _shared.Reach, share: _shared.Reach) -> Policy:
    rescaled = [
        *_shared.translations(use_shape, pixels, share, (250, 1)),
        *_shared.as_factors(),
        augmentations.solarize.augmentation((0, 256)),
    ]
    by_name = vars(augmentations) | {one.name: one for one in rescaled}

    def step(text: str) -> tuple[Any, float, int | None]:
        op, chance, *level = text.split()
        return by_name[op], float(chance), int(level[0]) if level else None

    return Policy(name, 11, [list(map(step, steps.split(","))) for steps in table.split(";")])
