"""The random window of Inception-style augmentation, and random_crop_generator and roi_random_crop."""

import math

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.data.order import rng
from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, HostOperator, Input, Needs, Output, operator
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.native.primitives import brief
from feedline_server.ops.common.axes import INTEGERS, require_type, shown
from feedline_server.ops.random.base import RandomOperator

_FARTHEST = 2**31 - 1


class RandomWindow(RandomOperator):
    random_area: list[float] = Arg(
        "float",
        "The least and greatest share of the image's area. A draw above 1 is an attempt that fails.",
        [0.08, 1.0],
        many=True,
        minimum=0,
    )
    random_aspect_ratio: list[float] = Arg(
        "float", "The least and greatest width over height.", [0.75, 1.333333], many=True, minimum=0
    )
    num_attempts: int = Arg(
        "int", "Tries before the largest window of an allowed ratio is taken.", 10, minimum=1, maximum=10_000
    )

    def check(self) -> None:
        super().check()
        for name in ("random_area", "random_aspect_ratio"):
            ends = getattr(self, name)
            if len(ends) not in (1, 2) or not 1e-9 < ends[0] <= ends[-1]:
                raise ArgumentError(f"'{name}' needs a lower and an upper end, both above 0, not {ends}.")

    def windows(self, batch: Batch, extents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For images of these heights and widths, each window's top left corner and its size."""
        draws = rng.uniform(self.sample_keys(batch), 2 + 2 * self.num_attempts).reshape(len(batch), -1, 2)
        limits = tuple(float(ends[end]) for ends in (self.random_area, self.random_aspect_ratio) for end in (0, -1))
        return _choose(draws, np.ascontiguousarray(extents), limits)


@brief
def _choose(draws: np.ndarray, extents: np.ndarray, limits: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """A sample's first pair of draws is for the place, and each later one is an attempt."""
    smallest, largest, narrowest, widest = limits
    corners, sizes = np.empty(extents.shape, np.int64), np.empty(extents.shape, np.int64)
    for row in range(len(extents)):
        height, width = float(max(extents[row, 0], 1)), float(max(extents[row, 1], 1))
        for attempt in range(1, draws.shape[1]):
            area = height * width * (smallest + draws[row, attempt, 0] * (largest - smallest))
            ratio = narrowest * (widest / narrowest) ** draws[row, attempt, 1]
            size = max(1.0, np.rint(math.sqrt(area / ratio))), max(1.0, np.rint(math.sqrt(area * ratio)))
            if size[0] <= extents[row, 0] and size[1] <= extents[row, 1]:
                break
        else:
            ratio = min(max(width / height, narrowest), widest)
            size = min(height, width / ratio), min(width, height * ratio)
            shrink = math.sqrt(min(1.0, largest * height * width / (size[0] * size[1])))
            size = max(1.0, np.rint(size[0] * shrink)), max(1.0, np.rint(size[1] * shrink))
        for axis in range(2):
            sizes[row, axis] = min(int(size[axis]), extents[row, axis])
            corners[row, axis] = int(draws[row, 0, axis] * (extents[row, axis] - sizes[row, axis] + 1))
    return corners, sizes


@operator("random_crop_generator")
class RandomCropGenerator(RandomWindow, HostOperator):
    """Draw the window that `random_resized_crop` would, so that an image and its mask can both be cut to it."""

    image_shape = Input("Integers: a height, a width and perhaps the channels.", host_needs=Needs.DATA)
    anchor = Output("The window's top and left, as int32.")
    shape = Output("Its height and width, as int32.")

    def infer(self, source: Spec) -> tuple[Spec, Spec]:
        require_type(source.dtype, INTEGERS)
        if source.ndim != 1 or source.shape[0] not in (None, 2, 3):
            raise ArgumentError(
                f"the input must list an image's two or three extents, but has the shape {shown(source.extents()[0])}. "
                "Pass images.shape(), not the images."
            )
        return (Spec(np.dtype(np.int32), (2,)),) * 2

    def compute(self, batch: Batch, source: Ragged) -> tuple[Ragged, ...]:
        counts = source.counts
        refuse_rows((counts < 2) | (counts > 3), lambda row: f"the input has {counts[row]} extents. Give two or three.")
        sides = source.data[source.starts[:, None] + np.arange(2)].astype(np.float64)
        refuse_rows(
            (sides < 0) | (sides > _FARTHEST),
            lambda row: f"the height and width must be from 0 to {_FARTHEST:,}, not {shown(sides[row])}.",
        )
        return tuple(Ragged.from_dense(part.astype(np.int32)) for part in self.windows(batch, sides.astype(np.int64)))


def _coordinates(doc: str, minimum: int = -_FARTHEST, required: bool = False) -> PerSample:
    return Arg("int", doc, many=True, per_sample=True, minimum=minimum, maximum=_FARTHEST, required=required)


@operator("roi_random_crop")
class RoiRandomCrop(RandomOperator, HostOperator):
    """Draw the place of a window that holds as much of a region as it can.

    On each axis the window covers the region or, if it is the shorter, lies within it. Given the data or `in_shape`,
    it also stays inside the data. Every list has a value for each axis, channels included.
    """

    role = "measure"

    data = Input("Gives the shape to stay inside, in place of `in_shape`.", optional=True)
    anchor = Output("The window's start on each axis, as int64.")

    crop_shape = _coordinates("The window's extents.", minimum=0, required=True)
    roi_start = _coordinates("The region's start.", required=True)
    roi_end = _coordinates("The region's excluded end.")
    roi_shape = _coordinates("The region's extents, in place of `roi_end`.", minimum=0)
    in_shape = _coordinates("The shape to stay inside.", minimum=0)

    def check(self) -> None:
        self.refuse_together("roi_end", "roi_shape")
        if not self.roi_end.given and not self.roi_shape.given:
            raise ArgumentError("the region has no end. Give 'roi_end' or 'roi_shape'.")
        if self.in_shape.given and self.node.inputs:
            raise ArgumentError("'in_shape' and an input to take the shape from exclude each other. Give one of them.")

    def infer(self, *inputs: Spec) -> Spec:
        first, _ = self._range(None, [item.extents() for item in inputs])
        is_shown = inputs or all(part.length is not None for part in self._lists if part.ref)
        return Spec(np.dtype(np.int64), (first.shape[1] if is_shown else None,))

    def compute(self, batch: Batch, *inputs: Extents) -> Ragged:
        batch.claim(128 * len(batch) * max(len(part.constant or ()) for part in self._lists))
        first, last = self._range(batch, [item.shapes for item in inputs])
        fractions = rng.uniform(self.sample_keys(batch), first.shape[1]).reshape(first.shape)
        return Ragged.from_dense((first + np.floor(fractions * (last - first + 1))).astype(np.int64))

    @property
    def _lists(self) -> list[PerSample]:
        lists = self.crop_shape, self.roi_start, self.roi_end, self.roi_shape, self.in_shape
        return [part for part in lists if part.given]

    def _range(self, batch: Batch | None, shapes: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The first and the last start that the window may have."""
        ndim = shapes[0].shape[1] if shapes else max(part.values(batch).shape[1] for part in self._lists)
        crop, start, end, *whole = (np.trunc(part.columns(batch, ndim, "axes")) for part in self._lists)
        end = end + start if self.roi_shape.given else end

        def region(row: int) -> str:
            return f"the region from {shown(start[row])} to {shown(end[row])}"

        refuse_rows(end < start, lambda row: f"{region(row)} ends before it starts.")
        first, last = np.minimum(start, end - crop), np.maximum(start, end - crop)
        if not (whole := whole + shapes):
            return first, last
        (shape,) = whole
        refuse_rows((start < 0) | (end > shape), lambda row: f"{region(row)} leaves the shape {shown(shape[row])}.")
        refuse_rows(
            crop > shape,
            lambda row: f"a window of {shown(crop[row])} does not fit the shape {shown(shape[row])}. Use fn.pad first.",
        )
        return np.maximum(first, 0), np.minimum(last, shape - crop)
