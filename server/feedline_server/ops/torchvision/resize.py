"""torchvision.resize and torchvision.random_resized_crop"""

from collections.abc import Callable

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, refuse_rows
from feedline_server.graph.declaration import Arg, Plan
from feedline_server.graph.lowering import Lowering
from feedline_server.graph.ragged import Extents, Spec
from feedline_server.ops.common.axes import require_type, with_rank
from feedline_server.ops.image.base import ImageOperator, Stage, refuse_huge
from feedline_server.ops.image.mapping import CHANNEL, CUBIC, HEIGHT, LANCZOS, NEAREST, TRIANGLE, Mapping
from feedline_server.ops.torchvision.base import Size, Step, checked, require_count, sides_of, step, with_sides
from feedline_server.ops.torchvision.boxes import RandomBox
from feedline_server.ops.torchvision.crops import MappedCrop

_FILTERS = {"nearest": NEAREST, "bilinear": TRIANGLE, "bicubic": CUBIC, "lanczos": LANCZOS}
_OVERSHOOTING = (CUBIC, LANCZOS)


class _Resample(ImageOperator):
    """A second input, if there is one, is the image whose sides decide the new ones."""

    stage = Stage.RESAMPLE

    new_sides: Callable[[np.ndarray], np.ndarray]
    kind: int
    antialias: bool

    def infer(self, *inputs: Spec) -> Spec:
        return with_sides(inputs[0], self.new_sides(sides_of(inputs[-1])))

    def plan(self, batch: Batch, *inputs: Extents) -> Plan:
        return super().plan(batch, inputs[0])

    def edit(self, batch: Batch, mapping: Mapping) -> None:
        sides = mapping.extents[:, HEIGHT:CHANNEL]
        refuse_rows(sides == 0, lambda row: "the image has no pixels to resize.")
        original = sides_of(batch.values[self.node.inputs[1]]) if len(self.node.inputs) > 1 else sides
        high, size = (with_rank(part, 3).astype(np.float64) for part in (sides, self.new_sides(original)))
        filters = np.full((2, len(size)), self.kind)
        if self.kind in _OVERSHOOTING:
            # An axis that keeps its size counts as growing, and needs only one tap.
            filters[1, (size <= high).all(axis=1)] = NEAREST
        mapping.resample(np.zeros_like(high), high, size, filters, self.antialias)
        mapping.drop_taps_outside()


class _Resizing(Step):
    interpolation: str = Arg("str", "The filter, as Pillow has it.", "bilinear", choices=list(_FILTERS))
    antialias: bool = Arg("bool", "Widen the filter when shrinking. Only bilinear can do without.", True)

    def new_sides(self, sides: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def check(self) -> None:
        if not self.antialias and _FILTERS[self.interpolation] in _OVERSHOOTING:
            raise ArgumentError(f"'{self.interpolation}' needs antialias=True.")

    def infer(self, source: Spec) -> Spec:
        require_type(source.dtype, ["uint8", "float32"])
        return with_sides(source, self.new_sides(sides_of(checked(source))))

    def lower(self, parts: Lowering, source: str) -> None:
        kind, inputs = _FILTERS[self.interpolation], [source]
        if kind in _OVERSHOOTING and parts.specs[source].dtype == np.uint8:
            # Pillow and torch clip to 8 bits between the axes. One pass is levels away on sharp black and white.
            inputs.insert(0, parts.add(_Resample, source, new_sides=self._new_width, kind=kind, antialias=True))
        parts.add(_Resample, *inputs, new_sides=self.new_sides, kind=kind, antialias=self.antialias)

    def _new_width(self, sides: np.ndarray) -> np.ndarray:
        return np.column_stack([sides[:, 0], self.new_sides(sides)[:, 1]])


@step("resize")
class Resize(_Resizing):
    """Resample each image. A side that follows from the aspect ratio drops its fraction."""

    size: list[int] | None = Arg("int", "The shorter side, or the height and width.", many=True, minimum=1)
    max_size: int | None = Arg("int", "The most that the longer side may be. Without `size`, what it is.", minimum=1)

    def check(self) -> None:
        super().check()
        require_count(self, "size", 1, 2)
        if self.size is None and self.max_size is None:
            raise ArgumentError("no size is given. Pass 'size' or 'max_size'.")

    def new_sides(self, sides: np.ndarray) -> np.ndarray:
        sides = sides.astype(np.float64)
        refuse_rows(sides == 0, lambda row: "the image has no pixels to resize.")
        new = np.full_like(sides, self.size) if self.size and len(self.size) == 2 else self._in_proportion(sides)
        refuse_huge(new)
        refuse_rows(
            new == 0,
            lambda row: (
                f"a {sides[row, 0]:.0f}x{sides[row, 1]:.0f} image would have no pixels left at a 'max_size' of "
                f"{self.max_size}. Raise that, or remove the file."
            ),
        )
        return new

    def _in_proportion(self, sides: np.ndarray) -> np.ndarray:
        if self.size:
            sides = np.floor(self.size[0] * sides / sides.min(axis=1, keepdims=True))
        if self.max_size is None:
            return sides
        longer = sides.max(axis=1, keepdims=True)
        keeps = (longer <= self.max_size) & bool(self.size)
        return np.where(keeps, sides, np.floor(self.max_size * sides / longer))


@step("random_resized_crop")
class RandomResizedCrop(RandomBox, _Resizing):
    """Cut out a window of random area, ratio and place, and resize that.

    If ten tries give none that fits, it is the largest window of an allowed ratio, in the middle.
    """

    size: list[int] = Size()
    scale: list[float] = Arg("float", "The least and greatest share of the area.", [0.08, 1.0], many=True, minimum=0)
    ratio: list[float] = Arg("float", "The least and greatest width over height.", [3 / 4, 4 / 3], many=True)

    def check(self) -> None:
        super().check()
        require_count(self, "size", 2)
        refuse_huge(np.array([self.size], np.float64))

    def new_sides(self, sides: np.ndarray) -> np.ndarray:
        return np.full(sides.shape, self.size, np.float64)

    def lower(self, parts: Lowering, source: str) -> None:
        super().lower(parts, parts.add(MappedCrop, source, windows=self._windows))

    def _windows(self, batch: Batch, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        corners, sizes, found = self.try_boxes(batch, sides, lambda box, whole: (box > 0) & (box <= whole))
        if not found.all():
            whole = sides[~found]
            longest = np.rint(np.column_stack([whole[:, 1] / min(self.ratio), whole[:, 0] * max(self.ratio)]))
            sizes[~found] = np.minimum(np.maximum(longest, 1), whole)
            corners[~found] = (whole - sizes[~found]) // 2
        return corners, sizes
