"""Turns decoded frames into upright pixels, with FFmpeg's own conversion."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.data.formats.video.library import as_damage, require_av
from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.video.decoding import CodedClips

FILL_VALUE = Arg(
    "int", "The colour of constant padding: one value, or one for each channel.", [0], many=True, minimum=0, maximum=255
)

_FORMATS = {"rgb": "rgb24", "ycbcr": "yuv444p"}
_BYTE = np.dtype(np.uint8)

# Setting up a conversion takes longer than converting a frame.
_own = threading.local()


@dataclass(frozen=True)
class Pixels:
    """What an operator makes of frames."""

    image_type: str = "rgb"  # or "ycbcr", which is the file's own values with the chroma at full size
    dtype: np.dtype = _BYTE
    normalized: bool = False  # floats are from 0 to 1
    fill: Sequence[int] = (0,)

    def spec(self, frames: int | None) -> Spec:
        if len(self.fill) not in (1, 3):
            raise ArgumentError(f"'fill_value' has {len(self.fill)} values. Give one, or one for each of 3 channels.")
        return Spec(self.dtype, (frames, None, None, 3), "FHWC")

    def of(self, batch: Batch, coded: CodedClips) -> Ragged:
        out = batch.room_for(Extents.of(self.spec(None), coded.shapes))

        def store(row: int, places: np.ndarray, frame: Any) -> None:
            track, pixels = coded.clips[row].track, self._converted(frame)
            pixels = pixels.swapaxes(0, 1) if track.transposed else pixels
            out[row][places] = self._scaled(pixels[:: -1 if track.flips_y else 1, :: -1 if track.flips_x else 1])

        coded.decode(batch, store)
        for row, clip in enumerate(coded.clips):
            out[row][clip.frames < 0] = self._scaled(np.array(self.fill, np.uint8))
        return out

    def _converted(self, frame: Any) -> np.ndarray:
        if not hasattr(_own, "reformatter"):
            _own.reformatter = require_av().video.reformatter.VideoReformatter()
        with as_damage():
            converted = _own.reformatter.reformat(frame, format=_FORMATS[self.image_type], threads=1)
        return converted.to_ndarray(channel_last=True)

    def _scaled(self, pixels: np.ndarray) -> np.ndarray:
        return pixels / np.float32(255) if self.normalized and self.dtype.kind == "f" else pixels
