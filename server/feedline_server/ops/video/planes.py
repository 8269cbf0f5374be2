"""Keeps a box of each decoded frame as the decoder gave it, for the conversion kernels.

A clip's bytes are a PLACE for each of its frames, and then the box of each distinct frame. A box is a plane of luma and
two of chroma, or is `packed`: three bytes a pixel, which FFmpeg has converted.
"""

import functools
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline_server.data.formats.video.index import Track
from feedline_server.data.formats.video.library import as_damage, require_av
from feedline_server.graph.context import Batch
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.video.decoding import CodedClips

# What the kernels read of one clip. Sides are a box's, as decoded, and `pitch` is the pixels from one row to the next.
_NUMBERS = "source target frames height width pitch box_bytes packed shares_rows transposed"
CLIP = np.dtype([*((name, np.int64) for name in _NUMBERS.split()), ("flips", np.int64, 2)])
# `box` is -1 for constant padding. With `fields`, even and odd rows each have chroma rows of their own.
PLACE = np.dtype(
    [(name, np.int32) for name in ("box", "fields", "black", "y_gain", "v_red", "u_green", "v_green", "u_blue")]
)
GAIN_BITS = 13
# Rows are stored in whole groups of so many pixels, which wide loads need.
GROUP = 16

# The formats that the kernels convert, and whether two rows share their chroma. Two columns do in all of them.
_SHARES_ROWS = {"yuv420p": True, "yuvj420p": True, "yuva420p": True, "yuv422p": False, "yuvj422p": False}
# The shares of red and of blue in luma, by the matrix's number in H.273. One that says nothing is BT.601.
_SHARES = dict.fromkeys((0, 2, 3, 5, 6), (0.299, 0.114)) | {
    1: (0.2126, 0.0722),
    4: (0.30, 0.11),
    7: (0.212, 0.087),
    9: (0.2627, 0.0593),
}
_FULL_RANGE = 2
_PACKED_FORMATS = {"rgb": "rgb24", "ycbcr": "yuv444p"}

# Setting up FFmpeg's conversion takes longer than converting a frame.
_own = threading.local()


@dataclass(frozen=True)
class Boxes:
    """For each clip, the part of its frames that is kept. Rows and columns are those of the frames as decoded."""

    low: np.ndarray
    high: np.ndarray
    sides: np.ndarray  # of the whole frames
    flips: np.ndarray  # which of the two axes end up reversed
    transposed: np.ndarray  # one column

    @classmethod
    def around(cls, coded: CodedClips, low: np.ndarray, high: np.ndarray) -> "Boxes":
        """Those that have these boxes of the upright frames, and share no chroma with what they leave out."""
        tracks = [clip.track for clip in coded.clips]
        turns = np.array([(track.transposed, track.flips_y, track.flips_x) for track in tracks])
        upright, transposed = np.stack([low, high, coded.shapes[:, 1:3], turns[:, 1:]]), turns[:, :1]
        low, high, sides, flips = np.where(transposed, upright[..., ::-1], upright)
        low, high = np.where(flips, (sides - high, sides - low), (low, high))
        return cls(low - low % (4, 2), np.minimum(high + -high % (4, 2), sides), sides, flips, transposed)

    @classmethod
    def whole(cls, coded: CodedClips) -> "Boxes":
        sides = coded.shapes[:, 1:3]
        return cls.around(coded, 0 * sides, sides)

    def upright(self) -> np.ndarray:
        """`low` and `high`, in the upright frames."""
        bounds = np.where(self.flips, (self.sides - self.high, self.sides - self.low), (self.low, self.high))
        return np.where(self.transposed, bounds[..., ::-1], bounds)


@dataclass(frozen=True)
class Planes(Ragged):
    """Each clip's bytes, and a row of `table` that says how they lie."""

    table: np.ndarray  # of CLIP


def decode_planes(batch: Batch, coded: CodedClips, boxes: Boxes, image_type: str) -> Planes:
    packed = np.array([image_type != "rgb" or not _is_for_kernels(clip.track) for clip in coded.clips])
    while True:
        planes = _room_for(batch, coded, boxes, packed)
        store = _Store(planes, coded, boxes, _PACKED_FORMATS[image_type])
        coded.decode(batch, store)
        if not store.misfits:
            return planes
        packed[list(store.misfits)] = True


def _is_for_kernels(track: Track) -> bool:
    """FFmpeg interpolates the chroma of other frames, from where the file says it lies. PyAV does not tell that."""
    return track.pixel_format in _SHARES_ROWS and track.matrix in _SHARES and track.height % 2 == 0


def _room_for(batch: Batch, coded: CodedClips, boxes: Boxes, packed: np.ndarray) -> Planes:
    (height, width), frames = (boxes.high - boxes.low).T, coded.shapes[:, 0]
    shares_rows = np.array([_SHARES_ROWS.get(clip.track.pixel_format, False) for clip in coded.clips])
    pitch = width + -width % GROUP
    box_bytes = pitch * np.where(packed, 3 * height, height + (height >> shares_rows))
    sizes = frames * PLACE.itemsize + box_bytes * [len(clip.numbers) for clip in coded.clips]
    table = np.zeros(len(frames), CLIP)
    table["frames"], table["height"], table["width"], table["pitch"] = frames, height, width, pitch
    table["box_bytes"], table["packed"], table["shares_rows"] = box_bytes, packed, shares_rows
    table["transposed"], table["flips"] = boxes.transposed[:, 0], boxes.flips
    return Planes(**vars(batch.room_for(Extents.of(Spec(np.dtype(np.uint8), ()), sizes[:, None]))), table=table)


class _Store:
    """Takes the decoder's frames. `misfits` are the rows with a frame that should have been packed after all."""

    def __init__(self, planes: Planes, coded: CodedClips, boxes: Boxes, packed_format: str) -> None:
        self.misfits: set[int] = set()
        self._packed_format = packed_format
        self._corners = boxes.low.tolist()
        self._places, self._planes = [], []
        for row, (clip, facts) in enumerate(zip(coded.clips, planes.table, strict=True)):
            places, data = np.split(planes[row], [len(clip.frames) * PLACE.itemsize])
            self._places.append(places.view(PLACE))
            self._places[row]["box"] = -1
            self._planes.append(_planes_in(data.reshape(-1, facts["box_bytes"]), facts))

    def __call__(self, row: int, box: int, places: np.ndarray, frame: Any) -> None:
        targets, (top, left) = self._planes[row], self._corners[row]
        if len(targets) == 1:
            height, width = targets[0].shape[1:3]
            targets[0][box] = self._packed(frame)[top : top + height, left : left + width]
            self._places[row]["box"][places] = box
            return
        # Each field is converted as a frame of half the height would be.
        if frame.colorspace not in _SHARES or (frame.interlaced_frame and frame.height % 4):
            self.misfits.add(row)
            return
        is_full = frame.color_range == _FULL_RANGE or frame.format.name.startswith("yuvj")
        shares_rows = targets[1].shape[1] < targets[0].shape[1]
        self._places[row][places] = box, frame.interlaced_frame and shares_rows, *_gains(frame.colorspace, is_full)
        corners = [(top, left), *2 * [(top >> shares_rows, left >> 1)]]
        for plane, target, (y, x) in zip(frame.planes, targets, corners, strict=False):
            stride = plane.line_size
            target[box] = np.ndarray(target.shape[1:], np.uint8, plane, y * stride + x, (stride, 1))

    def _packed(self, frame: Any) -> np.ndarray:
        conversion = require_av().video.reformatter
        if not hasattr(_own, "reformatter"):
            _own.reformatter = conversion.VideoReformatter()
        # PyAV's default filter, and the two flags that make every kind of CPU give the same bytes.
        flags = conversion.Interpolation
        exact = flags.BILINEAR | flags.BITEXACT | flags.ACCURATE_RND
        with as_damage():
            converted = _own.reformatter.reformat(frame, format=self._packed_format, interpolation=exact, threads=1)
        return converted.to_ndarray(channel_last=True)


def _planes_in(boxes: np.ndarray, facts: Any) -> list[np.ndarray]:
    """Each plane of all of a clip's boxes, without the ends of the rows' last groups."""
    count, height, width, pitch = len(boxes), facts["height"], facts["width"], facts["pitch"]
    if facts["packed"]:
        return [boxes.reshape(count, height, pitch, 3)[:, :, :width]]
    luma, chroma = np.split(boxes, [height * pitch], axis=1)
    chroma = chroma.reshape(count, 2, height >> facts["shares_rows"], pitch // 2)[..., : (width + 1) // 2]
    return [luma.reshape(count, height, pitch)[..., :width], chroma[:, 0], chroma[:, 1]]


@functools.cache
def _gains(matrix: int, is_full: bool) -> tuple[int, ...]:
    """A PLACE from `black` on. They are rounded twice, as FFmpeg's are, so that the pixels are the same."""
    red, blue = _SHARES[matrix]
    green = 1 - red - blue
    chroma = np.array([1 - red, -blue * (1 - blue) / green, -red * (1 - red) / green, 1 - blue]) * 2
    fine = np.rint(np.array([255 / 219, *chroma * 255 / 224]) * 65536)
    if is_full:
        fine = np.trunc([65536, *fine[1:] * 224 / 255])
    return 0 if is_full else 16, *np.floor(fine / (65536 >> GAIN_BITS) + 0.5).astype(int).tolist()
