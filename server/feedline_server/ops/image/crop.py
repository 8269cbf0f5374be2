"""crop, crop_mirror_normalize and flip"""

from typing import Any, ClassVar

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, operator
from feedline_server.ops.common.axes import require_one_for_each_channel
from feedline_server.ops.common.convert import convert
from feedline_server.ops.image.base import ImageOperator, Stage
from feedline_server.ops.image.mapping import CHANNEL, SPATIAL, Mapping, Tone
from feedline_server.ops.image.window import CropWindow, require_fit


@operator("crop")
class Crop(CropWindow, ImageOperator):
    """Cut a window out of each sample."""

    out_of_bounds_policy: str = Arg(
        "str", "What a window larger than the sample leads to.", "error", choices=["error", "pad", "trim_to_shape"]
    )
    fill_values: list[float] = Arg("float", "The padding: one value, or one for each channel.", [0.0], many=True)
    dtype: np.dtype | None = Arg("dtype", "The type of the result. The default is the input's.")

    assumed_layouts: ClassVar[dict[int, str]] = ImageOperator.assumed_layouts | {4: "DHWC"}

    @property
    def stage(self) -> Stage:
        if self.dtype is not None:
            return Stage.FINISH
        return Stage.PAD if self.out_of_bounds_policy == "pad" else Stage.ANYWHERE

    @property
    def first_stage(self) -> Stage:
        return min(self.stage, Stage.PAD)

    def describe(self, dtype: np.dtype, extents: np.ndarray, layout: str) -> tuple[np.dtype, str]:
        extents[:, SPATIAL] = self._size(None, extents, layout)
        return dtype if self.dtype is None else self.dtype, layout

    def edit(self, batch: Batch, mapping: Mapping) -> None:
        # Without any of these the window is the whole sample, as it usually is for crop_mirror_normalize.
        if any(name.startswith(("crop", "out_of_bounds")) for name in self.node.args):
            size = self._size(batch, mapping.extents, mapping.layout)
            mapping.crop(self.window_corner(batch, mapping.extents[:, SPATIAL], size), size.astype(np.int64))
        if self.out_of_bounds_policy == "pad":
            mapping.tone.fill = np.array(self.fill_values, np.float32)
        if self.dtype is not None:
            mapping.tone.finished = mapping.tone.cast = self.dtype

    def _size(self, batch: Batch | None, extents: np.ndarray, layout: str) -> np.ndarray:
        if self.out_of_bounds_policy == "pad":
            require_one_for_each_channel("fill_values", len(self.fill_values), extents[:, CHANNEL])
        whole = extents[:, SPATIAL]
        size = self.window_size(batch, whole, layout)
        if self.out_of_bounds_policy == "trim_to_shape":
            return np.minimum(size, whole)
        if self.out_of_bounds_policy == "error":
            require_fit(size, whole, layout, "Resize first, pass a smaller window, or set out_of_bounds_policy='pad'.")
        return size


@operator("crop_mirror_normalize")
class CropMirrorNormalize(Crop):
    """Crop, mirror, compute `scale * (x - mean) / std + shift` in float32, and change the layout and type.

    `fill_values` are written as given, not normalised.
    """

    mirror: PerSample = Arg("int", "Unless 0, reverse W.", 0, per_sample=True)
    mean: PerSample = Arg("float", "One value, or one for each channel.", [0.0], many=True, per_sample=True)
    std: PerSample = Arg("float", "One value, or one for each channel.", [1.0], many=True, per_sample=True)
    scale: float = Arg("float", "Multiplies the normalised values.", 1.0)
    shift: float = Arg("float", "Is added last.", 0.0)
    output_layout: str = Arg("str", 'The input\'s axes in the order wanted; "" keeps the order.', "CHW")
    pad_output: bool = Arg("bool", "Add channels, up to a power of two. They hold 0, or a single fill value.", False)
    dtype: np.dtype = Arg("dtype", "The type of the result.", "float32")

    _last_tone: tuple[object, tuple[Any, ...]] | None = None

    @property
    def first_stage(self) -> Stage:
        """An earlier operator's padding becomes a normalised fill value, and a Mapping has one for the batch."""
        needs_fill = self.out_of_bounds_policy == "pad" or self.pad_output
        return Stage.PAD if needs_fill or self.mean.ref or self.std.ref else Stage.FINISH

    def describe(self, dtype: np.dtype, extents: np.ndarray, layout: str) -> tuple[np.dtype, str]:
        super().describe(dtype, extents, layout)
        if self.output_layout and sorted(self.output_layout) != sorted(layout):
            raise ArgumentError(
                f"'output_layout' is {self.output_layout!r}, which is not an order of the input's axes {layout!r}. "
                "Pass one that is, or '' to keep them."
            )
        self._statistics(None, extents)
        self._pad_channels(extents)
        return self.dtype, self.output_layout or layout

    def edit(self, batch: Batch, mapping: Mapping) -> None:
        super().edit(batch, mapping)
        flipped = np.zeros((len(batch), 3), bool)
        flipped[:, 2] = self.mirror.values(batch)
        mapping.flip(flipped)
        self._normalise(batch, mapping.tone, mapping.extents)
        self._pad_channels(mapping.extents)
        mapping.layout = self.output_layout or mapping.layout

    def _normalise(self, batch: Batch, tone: Tone, extents: np.ndarray) -> None:
        # With constant statistics nothing else decides on the tone, or on whether they suit the images.
        given = tone.sampled, tone.fill.tobytes(), extents[:, CHANNEL].tobytes()
        if (last := self._last_tone) and last[0] == given:
            tone.mean, tone.gain, tone.shift, tone.fill = last[1]
            return
        mean, std = self._statistics(batch, extents)
        with np.errstate(over="ignore"):
            tone.mean, tone.gain = mean.astype(np.float32), (self.scale / std).astype(np.float32)
        tone.shift = np.float32(self.shift)
        if self.first_stage == Stage.FINISH:
            tone.fill = tone.normalised(convert(tone.fill, tone.sampled), 0)
        if not self.mean.ref and not self.std.ref:
            self._last_tone = given, (tone.mean, tone.gain, tone.shift, tone.fill)

    def _statistics(self, batch: Batch | None, extents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # A constant stays one row, so that the whole batch shares one lookup table.
        mean, std = (arg.values(batch if arg.ref else None) for arg in (self.mean, self.std))
        require_one_for_each_channel("mean", mean.shape[1], extents[:, CHANNEL])
        require_one_for_each_channel("std", std.shape[1], extents[:, CHANNEL])
        refuse_rows(std == 0, lambda row: "'std' holds a 0, and nothing can be divided by it.")
        return mean, std

    def _pad_channels(self, extents: np.ndarray) -> None:
        if self.pad_output:
            extents[:, CHANNEL] = 2 ** np.ceil(np.log2(np.maximum(extents[:, CHANNEL], 1)))


@operator("flip")
class Flip(ImageOperator):
    """Reverse the chosen axes."""

    horizontal: PerSample = Arg("int", "Unless 0, reverse W.", 1, per_sample=True)
    vertical: PerSample = Arg("int", "Unless 0, reverse H.", 0, per_sample=True)
    depthwise: PerSample = Arg("int", "Unless 0, reverse D.", 0, per_sample=True)

    def edit(self, batch: Batch, mapping: Mapping) -> None:
        flags = (self.depthwise, self.vertical, self.horizontal)
        mapping.flip(np.stack([flag.values(batch) != 0 for flag in flags], axis=1))
