"""Where each element of a result comes from."""

from dataclasses import dataclass, replace

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.ops.common.axes import dense_strides, require_one_for_each_channel, with_rank
from feedline_server.ops.common.borders import CONSTANT
from feedline_server.ops.common.pieces import RowParams


@dataclass(frozen=True)
class Window(RowParams):
    """Along each axis, position p of the result is position `starts + p` of a line through the source.

    The arrays are int64, with a row for each sample and a column for each of at least one axis. Offsets and strides
    count elements.
    """

    extents: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray  # of the lines; the border decides what lies beyond them
    strides: np.ndarray
    offsets: np.ndarray  # one for each sample: where all of its lines start
    border: int = CONSTANT
    fills: np.ndarray | None = None  # in the source's type: one for each sample and position of `fill_axis`, or one
    fill_axis: int = 0
    holes: np.ndarray | None = None  # parts of the result to fill too: sample, hole, start or end, axis

    @staticmethod
    def strided(extents: np.ndarray, strides: np.ndarray, offsets: np.ndarray | int = 0) -> "Window":
        """A window that stays inside the source."""
        extents, strides = (with_rank(part.astype(np.int64), max(part.shape[1], 1)) for part in (extents, strides))
        return Window(extents, np.zeros_like(extents), extents, strides, offsets + np.zeros(len(extents), np.int64))

    @staticmethod
    def cut(source: np.ndarray, starts: np.ndarray, extents: np.ndarray) -> "Window":
        """A box of the source, which may reach beyond it."""
        whole = Window.strided(source, dense_strides(source))
        if not source.shape[1]:
            return whole
        return replace(whole, starts=starts.astype(np.int64), extents=extents.astype(np.int64))

    @property
    def leaves_source(self) -> np.ndarray:
        """For each sample."""
        beyond = (self.starts < 0) | (self.starts + self.extents > self.lengths)
        return beyond.any(axis=1) & self.extents.all(axis=1)


def channel_axis(count: int, layout: str, argument: str) -> int:
    """The axis along which `count` fill values differ."""
    if count != 1 and "C" not in layout:
        raise ArgumentError(f"'{argument}' has {count} values, which needs a layout with C, not {layout!r}. Give one.")
    return max(layout.find("C"), 0)


def fill_axis(count: int, shapes: np.ndarray, layout: str) -> int:
    """`channel_axis` for the argument `fill_value`, which must suit these shapes."""
    axis = channel_axis(count, layout, "fill_value")
    require_one_for_each_channel("fill_value", count, shapes[:, axis])
    return axis
