"""What a round can do to an RGB image, and the table in which the loops and the kernel get it."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from feedline_server.ops.common.pieces import Pieces


class Operation(enum.IntEnum):
    """With what each takes from a piece's `matrix`."""

    NOTHING = 0  # the result is left unwritten
    WARP = 1  # 2x3, from a point of the result to one of the source
    FILTER = 2  # 3x3 weights
    COLOUR = 3  # 3x4, as ColourMatrix has it
    BITS = 4  # the bits that stay, the first level that is inverted, and what is added to the levels below 128
    SCALE = 5  # a factor and an offset
    # From here on they need the image's histogram.
    CONTRAST = 6  # a factor, and the weights of the channels' means in the grey that stays
    STRETCH = 7
    EQUALIZE = 8


# An image, or a frame of a video.
PIECE = np.dtype(
    [
        *((name, np.int64) for name in ("source", "target", "height", "width", "pixels", "operation", "histogram")),
        ("matrix", np.float32, 12),
    ]
)


class Sampling(NamedTuple):
    """How a round's warps read the source."""

    is_linear: bool
    border: int
    fill: float


@dataclass(frozen=True)
class Round(Pieces):
    """Its table is of PIECE."""

    sampling: Sampling


class Lookup(NamedTuple):
    """A parameter that each sample takes from a constant table."""

    values: np.ndarray  # a row for each entry
    indices: dict[str, int]  # the value that indexes each axis of the table, and its extent
    label: str = ""  # of the node that looks it up


class Element(NamedTuple):
    """One integer of each sample of a value."""

    value: str
    place: int


@dataclass(frozen=True)
class Case:
    """What one branch does to `source`."""

    source: str
    operation: Operation
    lookup: Lookup  # of each entry's `matrix`, without its unused end
    sampling: Sampling | None = None
    is_centred: bool = False  # a warp keeps the image's centre in place
    scale: Element | None = None  # multiplies a warp's offsets
