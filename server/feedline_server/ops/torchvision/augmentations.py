"""torchvision.color_jitter, random_grayscale, rand_augment and trivial_augment_wide: which operations a sample gets."""

from functools import partial
from typing import Any, ClassVar

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.data.order import rng
from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg
from feedline_server.graph.lowering import Lowering
from feedline_server.graph.ragged import Spec
from feedline_server.ops.common.axes import require_type
from feedline_server.ops.gather.transpose import Transpose
from feedline_server.ops.random.base import RandomOperator
from feedline_server.ops.torchvision.adjust.base import Adjust, require_rgb
from feedline_server.ops.torchvision.adjust.operations import TAPS, Operation
from feedline_server.ops.torchvision.base import Step, checked, require_count, step

_MOST_ROUNDS = 256


class _Augmentation(RandomOperator, Step):
    """Takes each image through a number of rounds, with one operation in each."""

    backend: str = Arg(
        "str",
        "For uint8: round and convert colours as torchvision does with PIL images, or with tensors.",
        "pil",
        choices=["pil", "tensor"],
    )

    input_types: ClassVar[list[str]] = ["uint8", "float32"]
    interpolation = "nearest"
    fill: list[float] | None = None

    @property
    def rounds(self) -> int:
        return 1

    def choose(self, number: int, batch: Batch, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sample's operation in this round, and its amount."""
        raise NotImplementedError

    def infer(self, source: Spec) -> Spec:
        require_type(source.dtype, self.input_types)
        source = checked(source)
        require_rgb(source.extents()[:, source.layout.index("C")])
        return source

    def lower(self, parts: Lowering, source: str) -> None:
        spec = parts.specs[source]
        if spec.layout == "CHW":
            source = parts.add(Transpose, source, perm=[1, 2, 0])
        as_pillow = self.backend == "pil" and spec.dtype == np.uint8
        options = {"as_pillow": as_pillow, "taps": TAPS[self.interpolation], "fill": self.fill}
        for number in range(self.rounds):
            source = parts.add(Adjust, source, choose=partial(self.choose, number), **options)
        if spec.layout == "CHW":
            parts.add(Transpose, source, perm=[2, 0, 1])

    def _draws(self, batch: Batch, count: int) -> np.ndarray:
        return rng.uniform(self.sample_keys(batch), count).reshape(len(batch), count)


def _factors(what: str) -> Any:
    return Arg("float", f"The least and greatest factor on the distance from {what}.", many=True, minimum=0)


@step("color_jitter")
class ColorJitter(_Augmentation):
    """Make the given changes in a random order, each by a random amount. Values are clipped after each."""

    brightness: list[float] | None = _factors("black")
    contrast: list[float] | None = _factors("the image's mean gray")
    saturation: list[float] | None = _factors("the pixel's gray")
    hue: list[float] | None = Arg(
        "float", "The least and greatest turn of the hue in HSV.", many=True, minimum=-0.5, maximum=0.5
    )

    def check(self) -> None:
        names = "brightness", "contrast", "saturation", "hue"
        for name in names:
            require_count(self, name, 2)
        self._changes = np.array([(Operation[name.upper()], *ends) for name in names if (ends := getattr(self, name))])
        if not self.rounds:
            raise ArgumentError(f"it would change nothing. Give one of {', '.join(names)}.")

    @property
    def rounds(self) -> int:
        return len(self._changes)

    def choose(self, number: int, batch: Batch, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ranks, shares = np.split(self._draws(batch, 2 * self.rounds), 2, axis=1)
        operations, low, high = self._changes[ranks.argsort(axis=1, kind="stable")[:, number]].T
        return operations.astype(np.int64), low + shares[:, number] * (high - low)


@step("random_grayscale")
class RandomGrayscale(_Augmentation):
    """Give some images their gray in all three channels."""

    p: float = Arg("float", "The chance of that.", 0.1, minimum=0, maximum=1)

    def choose(self, number: int, batch: Batch, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.where(self._draws(batch, 1)[:, 0] < self.p, Operation.GRAY, Operation.IDENTITY), np.zeros(len(batch))


class _Policy(_Augmentation):
    """Chooses among the same 14 operations. A subclass says how strong they get."""

    num_magnitude_bins: int = Arg("int", "How many magnitudes span each operation's range.", 31, minimum=2)
    interpolation: str = Arg("str", "That of the shears and the rotation.", "nearest", choices=list(TAPS))
    fill: list[float] | None = Arg(
        "float", "What lies outside the image: one value, or three. Otherwise 0.", many=True, minimum=0, maximum=255
    )

    input_types: ClassVar[list[str]] = ["uint8"]
    most_shear: ClassVar[float]
    most_degrees: ClassVar[float]
    most_change: ClassVar[float]  # of a factor
    most_bits_lost: ClassVar[int]

    def most_shift(self, sides: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def bins(self, draws: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def check(self) -> None:
        require_count(self, "fill", 1, 3)
        if self.backend == "tensor" and self.interpolation == "bicubic":
            raise ArgumentError("torchvision has no bicubic warps of tensors. Use 'bilinear', or backend='pil'.")

    def choose(self, number: int, batch: Batch, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        which, sign, level = self._draws(batch, 3 * (number + 1))[:, -3:].T
        bins, last = self.bins(level), self.num_magnitude_bins - 1
        signed = np.where(sign < 0.5, -bins, bins) / last
        # A shift of whole pixels must not lose one to rounding.
        down, across = np.trunc(signed * self.most_shift(sides).T * (1 + 1e-12))
        factors = Operation.BRIGHTNESS, Operation.SATURATION, Operation.CONTRAST, Operation.SHARPNESS
        amounts = {
            **dict.fromkeys((Operation.IDENTITY, Operation.AUTOCONTRAST, Operation.EQUALIZE), np.zeros(len(batch))),
            **dict.fromkeys((Operation.SHEAR_X, Operation.SHEAR_Y), signed * self.most_shear),
            **dict.fromkeys(factors, 1 + signed * self.most_change),
            Operation.TRANSLATE_X: across,
            Operation.TRANSLATE_Y: down,
            Operation.ROTATE: signed * self.most_degrees,
            Operation.POSTERIZE: 8 - np.rint(bins * self.most_bits_lost / last),
            Operation.SOLARIZE: 255 * (last - bins) / last,
        }
        chosen = (which * len(amounts)).astype(np.int64)
        return np.array(list(amounts))[chosen], np.choose(chosen, list(amounts.values()))


@step("rand_augment")
class RandAugment(_Policy):
    """Apply several of RandAugment's 14 operations in a row, all of one magnitude, with torchvision's ranges."""

    num_ops: int = Arg("int", "How many operations each image gets.", 2, minimum=1, maximum=_MOST_ROUNDS)
    magnitude: int = Arg("int", "The magnitude's bin.", 9, minimum=0)

    most_shear, most_degrees, most_change, most_bits_lost = 0.3, 30, 0.9, 4

    def check(self) -> None:
        super().check()
        if self.magnitude >= self.num_magnitude_bins:
            raise ArgumentError(f"'magnitude' is {self.magnitude}, and must be below {self.num_magnitude_bins}.")

    @property
    def rounds(self) -> int:
        return self.num_ops

    def most_shift(self, sides: np.ndarray) -> np.ndarray:
        return sides * (150 / 331)

    def bins(self, draws: np.ndarray) -> np.ndarray:
        return np.full_like(draws, self.magnitude)


@step("trivial_augment_wide")
class TrivialAugmentWide(_Policy):
    """Apply one of those operations, of a random magnitude, with torchvision's wide ranges."""

    most_shear, most_degrees, most_change, most_bits_lost = 0.99, 135, 0.99, 6

    def most_shift(self, sides: np.ndarray) -> np.ndarray:
        return np.full_like(sides, 32)

    def bins(self, draws: np.ndarray) -> np.ndarray:
        return np.floor(draws * self.num_magnitude_bins)
