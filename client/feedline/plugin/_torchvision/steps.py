"""Each of torchvision's classes as a call of `feedline.transforms`.

An image is a PIL image or a tensor on its way through a Compose, and several steps mean something else for each. In the
graph it stays HWC for as long as it can, since the kernels are quickest that way.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from feedline import fn, transforms
from feedline._graph.nodes import DataNode
from feedline.errors import ArgumentError
from feedline.plugin._torchvision.originals import loaded
from feedline.transforms._arguments import counted, filter_name

Call = Callable[[DataNode], DataNode]

_FLOATS = ("float16", "float32", "float64")


@dataclass
class Translation:
    """The calls so far, and what torchvision would have in hand after them. An ArgumentError refuses a step."""

    calls: list[Call] = field(default_factory=list)
    backend: str = "pil"
    dtype: str = "uint8"
    is_tv_image: bool = False
    is_in_range: bool = True  # from black to white, as its type has them
    has_one_size: bool = False
    is_v2: bool = False  # the step in hand
    # How many calls come before the channels move to the front, if not all. A conversion does that at no cost.
    channels_first_after: int | None = None

    def add(self, function: Callable[..., DataNode], *arguments: Any, **keywords: Any) -> None:
        self.calls.append(lambda images: function(images, *arguments, **keywords))

    def all_calls(self) -> list[Call]:
        place = self.channels_first_after or len(self.calls)
        return [*self.calls[:place], transforms.pil_to_tensor, *self.calls[place:]]

    def require(self, backend: str | None = None, dtypes: tuple[str, ...] = ("uint8", *_FLOATS)) -> None:
        if backend not in (None, self.backend):
            raise ArgumentError(f"it gets {'a PIL image' if self.backend == 'pil' else 'a tensor'}.")
        if self.dtype not in dtypes:
            raise ArgumentError(f"it gets {self.dtype}, and takes only {' or '.join(dtypes)}.")


def _resample(so_far: Translation, step: Any, function: Callable[..., DataNode], **arguments: Any) -> None:
    so_far.require(dtypes=("uint8", "float32"))
    name, is_tensor = filter_name(step.interpolation), so_far.backend == "tensor"
    if is_tensor and name == "nearest":
        raise ArgumentError("'nearest' shifts a tensor by half a pixel. 'nearest-exact' does not.")
    # v1 resizes a tensor as floats, and so does not clip what overshoots between the two axes.
    through_floats = is_tensor and not so_far.is_v2 and name == "bicubic" and so_far.dtype == "uint8"
    if through_floats:
        so_far.add(transforms.to_dtype, "float32")
    # Pillow always widens its filters.
    so_far.add(function, step.size, interpolation=name, antialias=step.antialias or not is_tensor, **arguments)
    if through_floats:
        so_far.add(fn.cast, dtype="uint8")


def _fill(so_far: Translation, step: Any) -> list[float] | None:
    if so_far.is_v2 and list(step._fill) != ["others"]:
        raise ArgumentError("'fill' is a dictionary.")
    fill = step._fill["others"] if so_far.is_v2 else step.fill
    limits = {"minimum": 0, "maximum": 255} if so_far.dtype == "uint8" else {}
    return None if fill is None else counted("fill", fill, "float", (1, 3), **limits)


def _ratio(so_far: Translation, step: Any) -> Any:
    """v2 draws from the logarithms that it took when it was made."""
    if so_far.is_v2:
        pairs = zip(step._log_ratio.exp().tolist(), step.ratio, strict=False)
        if not all(math.isclose(used, given, rel_tol=1e-5) for used, given in pairs):
            raise ArgumentError("'ratio' was changed after the step was made.")
    return step.ratio


def _resize(so_far: Translation, step: Any) -> None:
    _resample(so_far, step, transforms.resize, max_size=step.max_size)
    so_far.has_one_size |= isinstance(step.size, list | tuple) and len(step.size) == 2


def _center_crop(so_far: Translation, step: Any) -> None:
    so_far.add(transforms.center_crop, step.size)
    so_far.has_one_size = True


def _random_crop(so_far: Translation, step: Any) -> None:
    padding = step.padding
    if so_far.is_v2 and padding:
        left, right, top, bottom = padding
        padding = left, top, right, bottom
    elif padding and step.pad_if_needed and step.padding_mode in ("reflect", "symmetric"):
        raise ArgumentError("with both 'padding' and 'pad_if_needed' it mirrors its own padding.")
    so_far.add(
        transforms.random_crop, step.size, padding, step.pad_if_needed, _fill(so_far, step) or 0, step.padding_mode
    )
    so_far.has_one_size = True


def _random_resized_crop(so_far: Translation, step: Any) -> None:
    _resample(so_far, step, transforms.random_resized_crop, scale=step.scale, ratio=_ratio(so_far, step))
    so_far.has_one_size = True


def _color_jitter(so_far: Translation, step: Any) -> None:
    so_far.require(dtypes=("uint8", "float32"))
    if not so_far.is_in_range:
        raise ArgumentError("it gets floats that are not from 0 to 1.")
    so_far.add(
        transforms.color_jitter, step.brightness, step.contrast, step.saturation, step.hue, backend=so_far.backend
    )


def _random_grayscale(so_far: Translation, step: Any) -> None:
    so_far.require(dtypes=("uint8", "float32"))
    so_far.add(transforms.random_grayscale, step.p, backend=so_far.backend)


def _random_erasing(so_far: Translation, step: Any) -> None:
    value = "random" if step.value is None else step.value
    if isinstance(value, str):
        so_far.require("tensor", ("float32", "float64"))
        so_far.is_in_range = False
    else:
        so_far.require("tensor")
        limits = {"minimum": 0, "maximum": 255} if so_far.dtype == "uint8" else {}
        value = counted("value", value, "float", (1, 3), **limits)
        so_far.is_in_range &= bool(limits) or all(0 <= item <= 1 for item in value)
    so_far.add(transforms.random_erasing, step.p, step.scale, _ratio(so_far, step), value)


def _policy(function: Callable[..., DataNode], names: tuple[str, ...], so_far: Translation, step: Any) -> None:
    so_far.require(dtypes=("uint8",))
    arguments = {name: getattr(step, name) for name in (*names, "num_magnitude_bins", "interpolation")}
    so_far.add(function, **arguments, fill=_fill(so_far, step), backend=so_far.backend)


def _convert(so_far: Translation, dtype: Any, scale: bool) -> None:
    name = str(dtype).removeprefix("torch.")
    if name == so_far.dtype:
        return
    if name not in _FLOATS:
        raise ArgumentError(f"it converts {so_far.dtype} to {dtype}, and not to one of {', '.join(_FLOATS)}.")
    so_far.add(transforms.to_dtype, name, scale)
    so_far.is_in_range &= scale or so_far.dtype != "uint8"
    so_far.dtype, so_far.channels_first_after = name, len(so_far.calls)


def _pil_to_tensor(so_far: Translation, step: Any) -> None:
    so_far.require("pil")
    so_far.backend = "tensor"


def _to_tensor(so_far: Translation, step: Any) -> None:
    _pil_to_tensor(so_far, step)
    _convert(so_far, loaded("torch", "get_default_dtype")(), True)


def _to_image(so_far: Translation, step: Any) -> None:
    so_far.backend, so_far.is_tv_image = "tensor", True


def _to_pure_tensor(so_far: Translation, step: Any) -> None:
    so_far.is_tv_image = False


def _to_dtype(so_far: Translation, step: Any) -> None:
    so_far.require("tensor")
    if isinstance(step.dtype, dict):
        raise ArgumentError("'dtype' is a dictionary.")
    _convert(so_far, step.dtype, bool(getattr(step, "scale", True)))


def _normalize(so_far: Translation, step: Any) -> None:
    so_far.require("tensor", _FLOATS)
    mean, std = (counted(name, _plain(getattr(step, name)), "float", (1, 3)) for name in ("mean", "std"))
    so_far.add(transforms.normalize, mean, std)
    so_far.is_in_range, so_far.channels_first_after = False, len(so_far.calls)


def _plain(values: Any) -> Any:
    """Statistics that a script has computed are often tensors, or a list of them."""
    if isinstance(values, list | tuple):
        return list(map(_plain, values))
    return values.tolist() if hasattr(values, "tolist") else values


# By the name that the class has in v1, in v2 or in both.
STEPS: dict[str, Callable[[Translation, Any], None]] = {
    "Resize": _resize,
    "CenterCrop": _center_crop,
    "RandomCrop": _random_crop,
    "RandomResizedCrop": _random_resized_crop,
    "RandomHorizontalFlip": lambda so_far, step: so_far.add(transforms.random_horizontal_flip, step.p),
    "RandomVerticalFlip": lambda so_far, step: so_far.add(transforms.random_vertical_flip, step.p),
    "ColorJitter": _color_jitter,
    "RandomGrayscale": _random_grayscale,
    "GaussianBlur": lambda so_far, step: so_far.add(transforms.gaussian_blur, step.kernel_size, step.sigma),
    "RandomErasing": _random_erasing,
    "RandAugment": partial(_policy, transforms.rand_augment, ("num_ops", "magnitude")),
    "TrivialAugmentWide": partial(_policy, transforms.trivial_augment_wide, ()),
    "ToTensor": _to_tensor,
    "PILToTensor": _pil_to_tensor,
    "ToImage": _to_image,
    "ToPureTensor": _to_pure_tensor,
    "ToDtype": _to_dtype,
    "ConvertImageDtype": _to_dtype,
    "Normalize": _normalize,
}
