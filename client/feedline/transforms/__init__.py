"""torchvision's transforms as functions on nodes, with their argument names, defaults and meaning.

Each takes images with the layout HWC or CHW. The random ones draw anew for each sample, and two calls with the same
`draw_group` draw alike. docs/guides/torchvision.md says where results differ from torchvision's.
"""

from feedline.transforms._appearance import (
    color_jitter,
    gaussian_blur,
    rand_augment,
    random_erasing,
    random_grayscale,
    trivial_augment_wide,
)
from feedline.transforms._conversion import decode, normalize, pil_to_tensor, to_dtype, to_tensor
from feedline.transforms._geometry import (
    center_crop,
    random_crop,
    random_horizontal_flip,
    random_resized_crop,
    random_vertical_flip,
    resize,
)

__all__ = [
    "center_crop",
    "color_jitter",
    "decode",
    "gaussian_blur",
    "normalize",
    "pil_to_tensor",
    "rand_augment",
    "random_crop",
    "random_erasing",
    "random_grayscale",
    "random_horizontal_flip",
    "random_resized_crop",
    "random_vertical_flip",
    "resize",
    "to_dtype",
    "to_tensor",
    "trivial_augment_wide",
]
