"""torchvision.center_crop and torchvision.random_crop"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from feedline_server.data.order import rng
from feedline_server.graph.context import Batch, refuse_rows
from feedline_server.graph.declaration import Arg, Plan
from feedline_server.graph.lowering import Lowering
from feedline_server.graph.ragged import Extents, Spec
from feedline_server.ops.common.axes import require_one_for_each_channel, with_rank
from feedline_server.ops.common.borders import CLAMP, REFLECT_101, REFLECT_1001
from feedline_server.ops.common.convert import truncate
from feedline_server.ops.gather.base import Gather
from feedline_server.ops.gather.window import Window
from feedline_server.ops.image.base import ImageOperator, Stage, refuse_huge
from feedline_server.ops.image.mapping import CHANNEL, HEIGHT, Mapping
from feedline_server.ops.random.base import RandomOperator
from feedline_server.ops.torchvision.base import (
    Size,
    Step,
    require_count,
    require_for_channels,
    side_axes,
    sides_of,
    step,
    with_sides,
)
from feedline_server.ops.torchvision.boxes import placed

# For images of these heights and widths, each window's top left corner and its size.
Windows = Callable[[Batch, np.ndarray], tuple[np.ndarray, np.ndarray]]

_BORDERS = {"edge": CLAMP, "reflect": REFLECT_101, "symmetric": REFLECT_1001}


class MappedCrop(ImageOperator):
    windows: Windows
    size: list[int] | float = np.nan  # of every window, if that is fixed
    fill: list[float] | None = None  # None if no window leaves its image

    @property
    def stage(self) -> Stage:
        return Stage.ANYWHERE if self.fill is None else Stage.PAD

    def infer(self, source: Spec) -> Spec:
        return with_sides(source, self.size)

    def edit(self, batch: Batch, mapping: Mapping) -> None:
        corners, sizes = self.windows(batch, mapping.extents[:, HEIGHT:CHANNEL])
        mapping.crop(with_rank(corners, 3) * [0, 1, 1], with_rank(sizes, 3))
        if self.fill is not None:
            require_one_for_each_channel("fill", len(self.fill), mapping.extents[:, CHANNEL])
            mapping.tone.fill = truncate(np.array(self.fill), mapping.tone.sampled).astype(np.float32)


class _BorderedCrop(Gather):
    """What lies outside the image repeats its pixels, which a Mapping cannot express."""

    follows_shapes = False

    windows: Windows
    size: list[int]
    border: int

    def infer(self, source: Spec) -> Spec:
        return with_sides(source, self.size)

    def plan(self, batch: Batch, source: Extents) -> Plan:
        refuse_rows(source.counts == 0, lambda row: "the image has no pixels to pad with.")
        starts, shapes, axes = np.zeros_like(source.shapes), source.shapes.copy(), side_axes(source.layout)
        starts[:, axes], shapes[:, axes] = self.windows(batch, sides_of(source))
        return Plan(shapes, replace(Window.cut(source.shapes, starts, shapes), border=self.border))


class _Crop(Step):
    size: list[int] = Size()

    def check(self) -> None:
        require_count(self, "size", 2)
        refuse_huge(np.array([self.size], np.float64))

    def infer(self, source: Spec) -> Spec:
        return with_sides(source, self.size)


@step("center_crop")
class CenterCrop(_Crop):
    """Cut out the middle, starting at the even pixel if two are as near. A smaller image is padded with 0."""

    def lower(self, parts: Lowering, source: str) -> None:
        parts.add(MappedCrop, source, windows=self._windows, size=self.size, fill=[0.0])

    def _windows(self, batch: Batch, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        margins = (sides - self.size) / 2
        corners = np.where(margins < 0, np.trunc(margins), np.rint(margins))
        return corners.astype(np.int64), np.full_like(sides, self.size)


@step("random_crop")
class RandomCrop(RandomOperator, _Crop):
    """Pad each image, and cut out a window at a random place."""

    padding: list[int] = Arg(
        "int", "Pixels to add at the left, top, right and bottom.", [0, 0, 0, 0], many=True, minimum=0, maximum=1 << 24
    )
    pad_if_needed: bool = Arg("bool", "Add what an axis still lacks at both of its ends.", False)
    fill: list[float] = Arg("float", "The constant padding: one value, or one for each channel.", [0.0], many=True)
    padding_mode: str = Arg("str", "What the padding shows.", "constant", choices=["constant", *_BORDERS])

    def check(self) -> None:
        super().check()
        require_count(self, "padding", 4)

    def infer(self, source: Spec) -> Spec:
        require_for_channels("fill", self.fill, source)
        return super().infer(source)

    def lower(self, parts: Lowering, source: str) -> None:
        if not any(self.padding) and not self.pad_if_needed:
            parts.add(MappedCrop, source, windows=self._windows, size=self.size)
        elif self.padding_mode == "constant":
            parts.add(MappedCrop, source, windows=self._windows, size=self.size, fill=self.fill)
        else:
            parts.add(_BorderedCrop, source, windows=self._windows, size=self.size, border=_BORDERS[self.padding_mode])

    def _windows(self, batch: Batch, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        left, top, right, bottom = self.padding
        padded = sides + np.array([top + bottom, left + right])
        room = padded - self.size
        refuse_rows(
            (room < 0) & (not self.pad_if_needed),
            lambda row: (
                f"a {self.size[0]}x{self.size[1]} window does not fit a {padded[row, 0]}x{padded[row, 1]} image, "
                "padding included. Resize first, pass a smaller size, or set pad_if_needed=True."
            ),
        )
        draws = rng.uniform(self.sample_keys(batch), 2).reshape(-1, 2)
        corners = placed(draws, np.abs(room)) + np.minimum(room, 0) - [top, left]
        return corners, np.full_like(sides, self.size)
