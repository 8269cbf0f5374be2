"""resize, resize_crop_mirror and random_resized_crop"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, as_single, refuse_rows
from feedline_server.graph.declaration import Arg, HostOperator, Operator, Output, operator
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.common.convert import round_half_away
from feedline_server.ops.image.base import refuse_huge
from feedline_server.ops.image.mapping import CHANNEL, HEIGHT, SPATIAL, Mapping, to_five_axes
from feedline_server.ops.image.resample import Resampler
from feedline_server.ops.image.window import CropWindow
from feedline_server.ops.random.crop_window import RandomWindow

_AXES = "spatial axes"


class _ToSize(Resampler):
    size: PerSample = Arg("float", "The size along each spatial axis, or one for all.", many=True, per_sample=True)
    resize_x: PerSample = Arg("float", "The width.", 0.0, per_sample=True)
    resize_y: PerSample = Arg("float", "The height.", 0.0, per_sample=True)
    resize_z: PerSample = Arg("float", "The depth.", 0.0, per_sample=True)
    resize_shorter: PerSample = Arg("float", "The shortest side; the aspect ratio is kept.", 0.0, per_sample=True)
    resize_longer: PerSample = Arg("float", "The longest side; the aspect ratio is kept.", 0.0, per_sample=True)
    mode: str = Arg(
        "str",
        'For an axis without a size, "default" takes the others\' mean scale and "stretch" keeps the extent. '
        '"not_larger" and "not_smaller" keep the aspect ratio and treat the sizes as bounds.',
        "default",
        choices=["default", "stretch", "not_larger", "not_smaller"],
    )
    max_size: list[float] | None = Arg("float", "An upper bound for each axis, or one for all.", many=True, minimum=0)
    roi_start: PerSample = Arg("float", "Where the region to resize starts.", many=True, per_sample=True)
    roi_end: PerSample = Arg("float", "Where it ends. An end before the start flips.", many=True, per_sample=True)
    roi_relative: bool = Arg("bool", "The region is given in fractions of the extents, not in pixels.", False)
    subpixel_scale: bool = Arg("bool", "When a size is rounded, adjust the region so that the scale stays.", True)

    def check(self) -> None:
        ways = ("size", "resize_x resize_y resize_z", "resize_shorter", "resize_longer")
        self.refuse_together(*ways)
        self.refuse_together("mode", "resize_shorter resize_longer")
        if not any(name in self.node.args for way in ways for name in way.split()):
            raise ArgumentError("no size is given. Pass size, resize_x, resize_y, resize_shorter or resize_longer.")
        if self.roi_start.given != self.roi_end.given:
            raise ArgumentError("'roi_start' and 'roi_end' go together. Give both or neither.")

    def describe(self, dtype: np.dtype, extents: np.ndarray, layout: str) -> tuple[np.dtype, str]:
        extents[:, SPATIAL] = self._geometry(None, extents, layout)[2]
        return self.result_type(dtype), layout

    def edit(self, batch: Batch, mapping: Mapping) -> None:
        self.resample(batch, mapping, *self._geometry(batch, mapping.extents, mapping.layout))

    def _geometry(self, batch: Batch | None, extents: np.ndarray, layout: str) -> list[np.ndarray]:
        """The region's two ends and the output's extents."""
        rank = _spatial_rank(layout)
        whole = extents[:, CHANNEL - rank : CHANNEL].astype(np.float64)
        refuse_rows(whole == 0, lambda row: "the image has no pixels to resize.")
        if batch is not None and self._has_fixed_size(rank):
            return _in_three_axes(whole, 0, whole, self.size.constant)
        low, high = np.zeros_like(whole), whole
        if self.roi_start.given:
            unit = whole if self.roi_relative else 1
            low, high = (end.columns(batch, rank, _AXES) * unit for end in (self.roi_start, self.roi_end))
        # A region without extent still has a colour: that of its one point.
        wanted = wanted_size(*self._asked(batch, rank), np.maximum(np.abs(high - low), 1e-3), self.max_size)
        size = np.maximum(1, round_half_away(np.abs(wanted)))
        refuse_huge(size)
        centre, reach = (low + high) / 2, (high - low) / 2 * np.where(wanted < 0, -1, 1)
        if self.subpixel_scale:
            reach = reach * size / np.maximum(np.abs(wanted), 1 / 16)
        return _in_three_axes(whole, centre - reach, centre + reach, size)

    def _has_fixed_size(self, rank: int) -> bool:
        """The usual case, which needs none of the arithmetic: whole images become so many whole pixels."""
        sides, plain = self.size.constant or (), not self.roi_start.given and self.max_size is None
        is_whole = len(sides) in (1, rank) and all(side >= 1 and side == int(side) for side in sides)
        return plain and is_whole and self.mode in ("default", "stretch")

    def _asked(self, batch: Batch | None, rank: int) -> tuple[np.ndarray, str]:
        if self.size.given:
            return self.size.columns(batch, rank, _AXES), self.mode
        for side, mode in ((self.resize_shorter, "not_smaller"), (self.resize_longer, "not_larger")):
            if side.given:
                return np.repeat(side.values(batch)[:, None], rank, axis=1), mode
        sides = (self.resize_z, self.resize_y, self.resize_x)[-rank:]
        return np.stack([side.values(batch) for side in sides], axis=1), self.mode


@operator("resize")
class Resize(_ToSize):
    """Resample to a new size.

    Lists are in the order depth, height, width. A size of 0 is one that is not given, and a negative
    size also flips. The result is rounded once, after all axes are done.
    """

    result = Output("The resized samples.")
    original_size = Output("The input's spatial extents, as int32.", only_if="save_attrs")

    save_attrs: bool = Arg("bool", "Also return the original size.", False)

    def infer(self, source: Spec) -> Spec | tuple[Spec, Spec]:  # type: ignore[override]
        resized = super().infer(source)
        return (resized, Spec(np.dtype(np.int32), (_spatial_rank(resized.layout),))) if self.save_attrs else resized

    def split(self) -> Sequence[Operator]:
        if not self.save_attrs:
            return [self]
        args = {key: value for key, value in self.node.args.items() if key != "save_attrs"}
        return [Resize(replace(self.node, args=args, outputs=self.node.outputs[:1])), _OriginalSize(self)]


@operator("experimental.resize")
class ExperimentalResize(Resize):
    """Another name for `resize`."""


@operator("resize_crop_mirror")
class ResizeCropMirror(CropWindow, _ToSize):
    """Give what `resize`, `crop` and `flip` would in turn. Only the pixels of the window are computed.

    A window that is larger than the resized image goes on beyond its edges, whose pixels repeat.
    """

    mirror: PerSample = Arg("int", "The axes to reverse: a sum of 1 for W, 2 for H and 4 for D.", 0, per_sample=True)

    def describe(self, dtype: np.dtype, extents: np.ndarray, layout: str) -> tuple[np.dtype, str]:
        result = super().describe(dtype, extents, layout)
        extents[:, SPATIAL] = self.window_size(None, extents[:, SPATIAL], layout)
        return result

    def edit(self, batch: Batch, mapping: Mapping) -> None:
        low, high, resized = self._geometry(batch, mapping.extents, mapping.layout)
        size, step = self.window_size(batch, resized, mapping.layout), (high - low) / resized
        low = low + step * self.window_corner(batch, resized, size)
        self.resample(batch, mapping, low, low + step * size, size)
        mapping.flip(self.mirror.values(batch)[:, None] // [4, 2, 1] % 2 != 0)


class _OriginalSize(HostOperator):
    def __init__(self, resize: Resize) -> None:
        self.node = replace(resize.node, args={}, outputs=resize.node.outputs[1:])
        self._layout_of = resize.layout_of

    def compute(self, batch: Batch, source: Extents) -> Ragged:
        layout = self._layout_of(source.layout, source.shapes.shape[1])
        extents = to_five_axes(source.shapes, layout)
        return Ragged.from_dense(extents[:, CHANNEL - _spatial_rank(layout) : CHANNEL].astype(np.int32))


@operator("random_resized_crop")
class RandomResizedCrop(RandomWindow, Resampler):
    """Resize a window of random area, ratio and place to a fixed size."""

    size: list[int] = Arg("int", "The height and width, or one number for both.", required=True, many=True, minimum=1)

    def check(self) -> None:
        super().check()
        if len(self.size) not in (1, 2):
            raise ArgumentError(f"'size' has {len(self.size)} values. Give the height and width, or one for both.")
        refuse_huge(np.array([self.size], np.float64))

    def describe(self, dtype: np.dtype, extents: np.ndarray, layout: str) -> tuple[np.dtype, str]:
        if "D" in layout:
            raise ArgumentError(f"takes images and videos, not volumes ({layout}). Use resize with a region.")
        extents[:, HEIGHT:CHANNEL] = self.size
        return self.result_type(dtype), layout

    def edit(self, batch: Batch, mapping: Mapping) -> None:
        extents = mapping.extents[:, HEIGHT:CHANNEL]
        refuse_rows(extents == 0, lambda row: "the image has no pixels to resize.")
        corner, window = self.windows(batch, extents)
        self.resample(batch, mapping, *_in_three_axes(extents, corner, corner + window, self.size))


def wanted_size(asked: np.ndarray, mode: str, region: np.ndarray, max_size: list[float] | None) -> np.ndarray:
    """The size before rounding. NaN, for what the graph does not show, passes through."""
    rank = region.shape[1]
    limit = np.full(rank, np.inf) if max_size is None else np.array(max_size)
    if len(limit) not in (1, rank):
        raise ArgumentError(f"'max_size' has {len(limit)} values. Give one, or one for each of the {rank} {_AXES}.")
    limit = np.where(limit > 0, limit, np.inf)
    given, scales = asked != 0, _single(np.abs(asked) / region)
    count = given.sum(axis=1, keepdims=True)
    if mode in ("default", "stretch"):
        mean = np.where(given, scales, 1).prod(axis=1, keepdims=True) ** (1 / np.maximum(count, 1))
        length = np.minimum(np.where(given, np.abs(asked), region * (mean if mode == "default" else 1)), limit)
    else:
        bounds = np.where(given, scales, np.inf if mode == "not_larger" else 0)
        scale = (np.min if mode == "not_larger" else np.max)(bounds, axis=1, keepdims=True)
        length = region * np.minimum(np.where(count > 0, scale, 1), (limit / region).min(axis=1, keepdims=True))
    return _single(np.where(asked < 0, -length, length))


def _in_three_axes(like: np.ndarray, *low_high_size: Any) -> list[np.ndarray]:
    """Adds a depth of one pixel where there is none."""
    results = np.ones((3, len(like), 3))
    results[0] = 0
    for result, values in zip(results, low_high_size, strict=True):
        result[:, -like.shape[1] :] = values
    return list(results)


def _single(values: np.ndarray) -> np.ndarray:
    """DALI works sizes out in single precision, which decides how one of exactly k + 1/2 is rounded."""
    return as_single(values).astype(np.float64)


def _spatial_rank(layout: str) -> int:
    return 3 if "D" in layout else 2
