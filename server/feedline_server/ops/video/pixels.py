"""Turns decoded frames into upright pixels, with the same bytes on the CPU and on a GPU."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg, HostOperator
from feedline_server.graph.kernel import Kernel, Stream, copied, grid_for
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec
from feedline_server.ops.video.convert_cpu import convert_clips
from feedline_server.ops.video.decoding import CodedClips
from feedline_server.ops.video.planes import CLIP, GAIN_BITS, PLACE, Boxes, decode_planes

FILL_VALUE = Arg(
    "int", "The colour of constant padding: one value, or one for each channel.", [0], many=True, minimum=0, maximum=255
)

_BYTE = np.dtype(np.uint8)
_THREADS, _TILE = 256, 64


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
        """Whole frames, in the host stage."""
        out = batch.room_for(Extents.of(self.spec(None), coded.shapes))
        planes = decode_planes(batch, coded, Boxes.whole(coded), self.image_type)
        batch.in_parallel(lambda run: self.on_cpu(planes.table[run], planes.part(run), out.part(run)), out.counts)
        return out

    def on_cpu(self, table: np.ndarray, planes: Ragged, out: Ragged) -> None:
        table = copied(table)
        table["source"], table["target"] = planes.starts, out.starts
        values = out.data if self.dtype == _BYTE else np.empty(out.size, np.uint8)
        convert_clips(planes.data, planes.data.view(np.int32), table, self._colour, values)
        if self.dtype != _BYTE:
            np.divide(values, np.float32(255 if self.normalized else 1), out=out.data)

    def on_gpu(self, stream: Stream, table: np.ndarray, planes: DeviceRagged, out: DeviceRagged) -> None:
        table = copied(table)
        table["source"], table["target"] = planes.addresses, out.addresses
        tiles = table["frames"] * -(-table["height"] // _TILE) * -(-table["width"] // _TILE)
        kernel = convert_kernel(self.dtype, self.normalized and self.dtype != _BYTE)
        fill = np.uint32(int.from_bytes(self._colour.tobytes(), "little"))
        stream.launch(kernel, grid_for(np.maximum(tiles, 1)), _THREADS, [stream.upload(table), fill])

    @property
    def _colour(self) -> np.ndarray:
        return np.resize(np.array(self.fill, np.uint8), 3)


class VideoOperator(HostOperator):
    """Its first output is frames. A program may take that apart (steps.py), to convert them in the kernel stage."""

    @property
    def pixels(self) -> Pixels:
        raise NotImplementedError

    def coded(self, batch: Batch, *inputs: Any, **_: Any) -> tuple[CodedClips, list[Ragged]]:
        """The clips, and the other outputs."""
        raise NotImplementedError

    def compute(self, batch: Batch, *inputs: Any, **_: Any) -> tuple[Ragged, ...]:
        coded, others = self.coded(batch, *inputs)
        return self.pixels.of(batch, coded), *others


@functools.cache
def convert_kernel(out: np.dtype, normalized: bool) -> Kernel:
    sizes = {"TILE": _TILE, "THREADS": _THREADS, "GAIN_BITS": GAIN_BITS}
    return Kernel.of(
        "video/convert.cu", "convert_video", Clip=CLIP, Place=PLACE, Out=out, NORMALIZED=normalized, **sizes
    )
