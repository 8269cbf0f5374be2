"""bb_flip, bbox_paste and coord_flip"""

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, HostOperator, Input, Needs, Output, operator
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.common.axes import require_type, shown
from feedline_server.ops.common.convert import convert
from feedline_server.ops.detection.checks import require_table, width_of

# Coordinates pass through a few 64-bit arrays.
_BYTES_A_COORDINATE = 32


def _stored(batch: Batch, source: Ragged) -> np.ndarray:
    """Every sample's coordinates, as float64."""
    batch.claim(int(source.offsets[-1]) * _BYTES_A_COORDINATE)
    return source.spread().data.astype(np.float64)


def _like(source: Extents, coordinates: np.ndarray) -> Ragged:
    return Ragged.from_flat(convert(coordinates.ravel(), source.dtype), source.shapes, source.layout)


class BoxMove(HostOperator):
    boxes = Input("float32, four numbers a box, as fractions of the image's extents.", host_needs=Needs.DATA)
    moved = Output("The boxes in their new places.")

    ltrb: bool = Arg("bool", "Whether a box is left, top, right and bottom, and not x, y, width and height.", False)

    def infer(self, source: Spec) -> Spec:
        require_type(source.dtype, ["float32"])
        _require_fours(source.extents())
        return source

    def compute(self, batch: Batch, source: Ragged) -> Ragged:
        _require_fours(source.shapes)
        pairs = _stored(batch, source).reshape(-1, 2, 2)
        with np.errstate(invalid="ignore"):
            moved = self.move(batch, np.repeat(np.arange(len(batch)), source.counts // 4), pairs[:, 0], pairs[:, 1])
        return _like(source, np.stack(moved, axis=1))

    def move(self, batch: Batch, rows: np.ndarray, corner: np.ndarray, rest: np.ndarray) -> list[np.ndarray]:
        """The new `corner` and `rest`, which is the far corner or the size. `rows` has each box's sample."""
        raise NotImplementedError


def _require_fours(shapes: np.ndarray) -> None:
    # A flat list of boxes will do, as in DALI.
    last = shapes[:, -1] if shapes.shape[1] else np.ones(len(shapes))
    refuse_rows(
        (last % 4 > 0) & shapes.all(axis=1),
        lambda row: f"the shape {shown(shapes[row])} does not hold four numbers for each box.",
    )


@operator("bb_flip")
class BbFlip(BoxMove):
    """Mirror boxes, as `flip` mirrors their image."""

    horizontal: PerSample = Arg("int", "Unless 0, left and right change places.", 1, per_sample=True)
    vertical: PerSample = Arg("int", "Unless 0, top and bottom change places.", 0, per_sample=True)

    def move(self, batch: Batch, rows: np.ndarray, corner: np.ndarray, rest: np.ndarray) -> list[np.ndarray]:
        flips = np.stack([self.horizontal.values(batch), self.vertical.values(batch)], axis=1)[rows] != 0
        if self.ltrb:
            return [np.where(flips, 1 - rest, corner), np.where(flips, 1 - corner, rest)]
        return [np.where(flips, 1 - corner - rest, corner), rest]


@operator("bbox_paste")
class BboxPaste(BoxMove):
    """Move boxes to where `paste`, given the same arguments, puts their image."""

    ratio: PerSample = Arg("float", "The canvas's extents over the image's.", required=True, per_sample=True, minimum=1)
    paste_x: PerSample = Arg("float", "The image's place, from 0 at the left to 1 at the right.", 0.5, per_sample=True)
    paste_y: PerSample = Arg("float", "The image's place, from 0 at the top to 1 at the bottom.", 0.5, per_sample=True)

    def move(self, batch: Batch, rows: np.ndarray, corner: np.ndarray, rest: np.ndarray) -> list[np.ndarray]:
        scale = 1 / self.ratio.values(batch)[rows, None]
        shift = np.stack([self.paste_x.values(batch), self.paste_y.values(batch)], axis=1)[rows] * (1 - scale)
        return [corner * scale + shift, rest * scale + shift * self.ltrb]


@operator("coord_flip")
class CoordFlip(HostOperator):
    """Mirror points about a centre."""

    points = Input("float32, with a row of one to three coordinates for each point.", host_needs=Needs.DATA)
    moved = Output("The points in their new places.")

    layout: str = Arg("str", 'The order of the coordinates. The default is "x", "xy" or "xyz".', "")
    flip_x: PerSample = Arg("int", "Unless 0, x is mirrored.", 1, per_sample=True)
    flip_y: PerSample = Arg("int", "Unless 0, y is mirrored.", 0, per_sample=True)
    flip_z: PerSample = Arg("int", "Unless 0, z is mirrored.", 0, per_sample=True)
    center_x: PerSample = Arg("float", "The x that stays in place.", 0.5, per_sample=True)
    center_y: PerSample = Arg("float", "The y that stays in place.", 0.5, per_sample=True)
    center_z: PerSample = Arg("float", "The z that stays in place.", 0.5, per_sample=True)

    def check(self) -> None:
        if "".join(sorted(self.layout)) not in ("", "x", "xy", "xyz"):
            raise ArgumentError(f'\'layout\' must be "x", "xy" or "xyz", in any order, not {self.layout!r}.')
        self._widths = [len(self.layout)] if self.layout else [1, 2, 3]

    def infer(self, source: Spec) -> Spec:
        require_table(source, self._widths, "points")
        return source

    def compute(self, batch: Batch, source: Ragged) -> Ragged:
        width = width_of(source, self._widths, "points")
        names = self.layout or "xyz"[:width]
        flips, centres = (
            np.repeat([getattr(self, f"{kind}_{name}").values(batch) for name in names], source.shapes[:, 0], axis=1).T
            for kind in ("flip", "center")
        )
        points = _stored(batch, source).reshape(-1, width)
        return _like(source, np.where(flips != 0, 2 * centres - points, points))
