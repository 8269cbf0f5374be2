"""RandAugment, TrivialAugment and AutoAugment under DALI's names, and MixUp and CutMix."""

from feedline.auto_aug import augmentations, auto_augment, core, mixing, rand_augment, trivial_augment

__all__ = ["augmentations", "auto_augment", "core", "mixing", "rand_augment", "trivial_augment"]
