"""torchvision.random_erasing"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from feedline_server.data.order import rng
from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg, Plan
from feedline_server.graph.lowering import Lowering
from feedline_server.graph.ragged import Extents, Spec
from feedline_server.ops.common.axes import dense_strides, require_one_for_each_channel, require_type
from feedline_server.ops.common.convert import truncate
from feedline_server.ops.elementwise.arithmetic import Apply
from feedline_server.ops.gather.base import Gather
from feedline_server.ops.gather.window import Window
from feedline_server.ops.noise.gaussian import GaussianNoise
from feedline_server.ops.torchvision.base import (
    Step,
    checked,
    image_layout,
    require_for_channels,
    side_axes,
    sides_of,
    step,
)
from feedline_server.ops.torchvision.boxes import BOX_DRAWS, RandomBox

# The counters of a sample's further keys, which the box's draws do not use.
_CHANCE, _NOISE = BOX_DRAWS, BOX_DRAWS + 1


class _Fill(Gather):
    follows_shapes = False

    boxes: Callable[[Batch, np.ndarray], np.ndarray]  # by sample, box, start or end, and y or x
    value: list[float]

    def infer(self, source: Spec) -> Spec:
        return checked(source)

    def plan(self, batch: Batch, source: Extents) -> Plan:
        shapes, layout = source.shapes, image_layout(source.layout, 3)
        require_one_for_each_channel("value", len(self.value), shapes[:, layout.index("C")])
        boxes = self.boxes(batch, sides_of(source))
        holes = np.zeros((*boxes.shape[:3], 3), np.int64)
        holes[:, :, 1] = shapes[:, None]
        holes[..., side_axes(layout)] = boxes
        fills = truncate(np.tile(self.value, (len(batch), 1)), source.dtype)
        window = Window.strided(shapes, dense_strides(shapes))
        return Plan(shapes, replace(window, fills=fills, fill_axis=layout.index("C"), holes=holes))


class _Noise(GaussianNoise):
    keys: Callable[[Batch, int], np.ndarray]

    def sample_keys(self, batch: Batch) -> np.ndarray:
        return self.keys(batch, _NOISE)


@step("random_erasing")
class RandomErasing(RandomBox, Step):
    """Fill a box of random area, ratio and place. If ten tries give none smaller than the image, it stays as it is."""

    p: float = Arg("float", "The chance that an image is erased.", 0.5, minimum=0, maximum=1)
    scale: list[float] = Arg(
        "float", "The least and greatest share of the area.", [0.02, 0.33], many=True, minimum=0, maximum=1
    )
    ratio: list[float] = Arg("float", "The least and greatest height over width.", [0.3, 3.3], many=True)
    value: list[float] = Arg("float", "What to fill with: one value, or one for each channel.", [0.0], many=True)
    noise: bool = Arg("bool", "Fill with draws from the standard normal distribution instead.", False)

    def check(self) -> None:
        super().check()
        self.refuse_together("value", "noise")

    def infer(self, source: Spec) -> Spec:
        require_for_channels("value", self.value, source)
        if self.noise:
            require_type(source.dtype, ["float32", "float64"])
        return checked(source)

    def lower(self, parts: Lowering, source: str) -> None:
        erased = parts.add(_Fill, source, boxes=self._box, value=self.value)
        if self.noise:
            noisy = parts.add(_Noise, erased, keys=self._keys)
            parts.add(Apply, erased, parts.add(_Fill, noisy, boxes=self._around_box, value=[0.0]), function="add")

    def _keys(self, batch: Batch, counter: int) -> np.ndarray:
        return rng.derive(self.sample_keys(batch), np.full(len(batch), counter))

    def _box(self, batch: Batch, sides: np.ndarray) -> np.ndarray:
        # With the sides exchanged, since this ratio is the height over the width.
        corners, sizes, found = self.try_boxes(batch, sides[:, ::-1], np.less)
        erases = found & (rng.uniform(self._keys(batch, _CHANCE), 1) < self.p)
        return np.stack([corners, corners + sizes * erases[:, None]], axis=1)[:, None, :, ::-1]

    def _around_box(self, batch: Batch, sides: np.ndarray) -> np.ndarray:
        """What lies before and after the box, along each axis."""
        box, around = self._box(batch, sides)[:, 0], np.zeros((len(batch), 4, 2, 2), np.int64)
        around[:, :, 1] = sides[:, None]
        for axis in range(2):
            around[:, axis, 1, axis] = box[:, 0, axis]
            around[:, 2 + axis, 0, axis] = box[:, 1, axis]
        return around
