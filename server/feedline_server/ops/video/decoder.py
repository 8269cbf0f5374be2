"""decoders.video"""

import io
import os

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.data.formats.video.clips import Clip
from feedline_server.data.formats.video.index import Index
from feedline_server.data.formats.video.library import VideoError, require_av
from feedline_server.data.formats.video.scan import scan
from feedline_server.data.formats.video.timeline import PAD_MODES, Timeline
from feedline_server.data.formats.video.watching import watched
from feedline_server.graph.context import Batch, PerSample
from feedline_server.graph.declaration import Arg, Ignored, Input, Needs, Output, operator
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.decoders.pictures import require_files
from feedline_server.ops.video.decoding import LONGEST_CLIP, CodedClips, blaming_row, for_each_row
from feedline_server.ops.video.pixels import FILL_VALUE, Pixels, VideoOperator

FPS = Arg(
    "float",
    "Beyond DALI: take the video as if it had so many frames a second, each being the one on show at its moment. "
    "Lengths, strides, steps and starts then count those.",
    minimum=1e-6,
    maximum=1e4,
)
PAD_DOC = (
    'What stands for frames past the end: "constant" is `fill_value`, "edge" or "repeat" the last frame, "symmetric" '
    'or "reflect_1001" goes back from the last frame, and "reflect" or "reflect_101" from the one before it.'
)
_MOST = 2**31 - 1
# The memory that is claimed for a scan before anything is known of the file. It does for 720p.
_FIRST_ROOM = 8 << 20


class _NeedsRoomError(Exception):
    """Its argument is the bytes."""


@operator("decoders.video")
class DecodeVideo(VideoOperator):
    """Decode videos from their bytes, as from a tar or a table. See [Video](../guides/video.md).

    Without arguments it gives all frames. It must look through each file every time, which `readers.video` does once.
    """

    role = "decoder"

    encoded = Input("The bytes of video files.", host_needs=Needs.DATA)
    video = Output("The frames in RGB, as uint8 in the layout FHWC.")

    frames: PerSample = Arg(
        "int", "The frames' numbers, in any order.", many=True, per_sample=True, minimum=-_MOST, maximum=_MOST
    )
    start_frame: PerSample = Arg("int", "The first frame. The default is 0.", per_sample=True, minimum=0, maximum=_MOST)
    end_frame: PerSample = Arg("int", "The frame to stop before.", per_sample=True, minimum=1, maximum=_MOST)
    sequence_length: PerSample = Arg("int", "How many frames.", per_sample=True, minimum=1, maximum=LONGEST_CLIP)
    stride: PerSample = Arg(
        "int", "From one frame to the next. The default is 1.", per_sample=True, minimum=1, maximum=_MOST
    )
    clip_pos: PerSample = Arg(
        "float",
        "Beyond DALI: where `sequence_length` frames lie, from 0 at the video's start to 1 at its end. A random number "
        "gives a random clip.",
        per_sample=True,
        minimum=0,
        maximum=1,
    )
    fps: float | None = FPS
    pad_mode: str = Arg("str", f'{PAD_DOC} With "none" the clip ends early.', "constant", choices=PAD_MODES)
    fill_value: list[int] = FILL_VALUE

    affine = Ignored("bool", True)
    build_index = Ignored("bool", True)

    @property
    def pixels(self) -> Pixels:
        return Pixels(fill=self.fill_value)

    def check(self) -> None:
        self.refuse_together("frames", "start_frame end_frame sequence_length stride clip_pos")
        self.refuse_together("end_frame", "sequence_length clip_pos")
        self.refuse_together("start_frame", "clip_pos")
        if "clip_pos" in self.node.args and "sequence_length" not in self.node.args:
            raise ArgumentError("'clip_pos' needs 'sequence_length', or the clip is the whole video.")

    def infer(self, source: Spec) -> Spec:
        require_files(source)
        if self.frames.constant is not None:
            return self.pixels.spec(len(self.frames.constant))
        return self.pixels.spec(None if self.pad_mode == "none" else self.sequence_length.constant)

    def coded(self, batch: Batch, files: Ragged) -> tuple[CodedClips, list[Ragged]]:
        require_av()
        indices = _indices_of(batch, files)
        numbers = (self.start_frame, self.end_frame, self.sequence_length, self.stride, self.clip_pos)
        given = {one.name: one.values(batch).tolist() for one in numbers if one.name in self.node.args}
        listed = self.frames.ragged(batch) if "frames" in self.node.args else None
        clips = []
        for row in range(len(batch)):
            with blaming_row(row):
                timeline = Timeline(indices[row], 0, indices[row].frames, self.fps)
                if listed is None:
                    places = self._evenly(len(timeline), **{name: values[row] for name, values in given.items()})
                else:
                    places = listed[row].reshape(-1).astype(np.int64)
                frames = timeline.frames(places, self.pad_mode)
                if self.pad_mode == "none" and (frames < 0).any():
                    raise VideoError(
                        f"it has {len(timeline):,} frames, and so no frame {places[frames < 0][0]}. Give a 'pad_mode'."
                    )
                _require_short(len(frames))
                clips.append(Clip(indices[row], frames, len(files[row])))
        data = batch.room_for(Extents.of(Spec(files.dtype, ()), np.array([[clip.nbytes] for clip in clips])))
        for row, clip in enumerate(clips):
            np.concatenate([files[row][start : start + size] for start, size in clip.spans], out=data[row])
        return CodedClips(clips, data), []

    def _evenly(self, count: int, **given: float) -> np.ndarray:
        start, stride = int(given.get("start_frame", 0)), int(given.get("stride", 1))
        end = int(given.get("end_frame", count))
        if "sequence_length" in given:
            span = (int(given["sequence_length"]) - 1) * stride + 1
            starts = max(count - span, 0) + 1
            start += min(int(given.get("clip_pos", 0) * starts), starts - 1)
            end = start + span
        if start >= count:
            raise VideoError(f"'start_frame' is {start}, and it has {count:,} frames.")
        if end <= start:
            raise VideoError(f"'end_frame' is {end}, and must be above 'start_frame' ({start}).")
        places = range(start, min(end, count) if self.pad_mode == "none" else end, stride)
        _require_short(len(places))
        return np.arange(places.start, places.stop, stride)


def _indices_of(batch: Batch, files: Ragged) -> dict[int, Index]:
    """Only the batch's own thread may claim memory. So a scan that needs more stops, and is begun again."""
    indices: dict[int, Index] = {}
    rooms, claimed = [_FIRST_ROOM] * len(batch), 0

    def scan_row(row: int) -> None:
        def needs(nbytes: int) -> None:
            if nbytes > rooms[row]:
                raise _NeedsRoomError(nbytes)

        if row not in indices:
            try:
                file = files[row]
                indices[row] = watched(row, file, lambda: scan(io.BytesIO(file.data), len(file), needs))[0]
            except _NeedsRoomError as error:
                rooms[row] = error.args[0]

    while waiting := [row for row in range(len(batch)) if row not in indices]:
        each = sorted(rooms[row] + len(files[row]) for row in waiting)  # BytesIO copies the file
        more = max(sum(each[-(os.cpu_count() or 1) :]) - claimed, 0)
        batch.claim(more)
        claimed += more
        for_each_row(batch, scan_row)
    return indices


def _require_short(frames: int) -> None:
    if frames > LONGEST_CLIP:
        raise VideoError(f"the clip has {frames:,} frames, and the limit is {LONGEST_CLIP:,}. Give 'sequence_length'.")
