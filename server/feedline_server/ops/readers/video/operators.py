"""readers.video, readers.video_resize and experimental.readers.video

DALI's two readers differ in which clips a video has, and in how a list's bounds are rounded.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feedline_server.data.formats.video.segment_list import Bounds
from feedline_server.data.formats.video.timeline import PAD_MODES
from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import Arg, Ignored, Operator, as_tuple, operator
from feedline_server.graph.document import Node
from feedline_server.graph.ragged import Extents, Ragged, Spec
from feedline_server.ops.image.resize import Resize
from feedline_server.ops.readers.video.base import ClipReader
from feedline_server.ops.video.decoder import PAD_DOC
from feedline_server.ops.video.decoding import CodedClips
from feedline_server.ops.video.pixels import FILL_VALUE, Pixels, VideoOperator

_RESIZE_ARGS = {arg.name: arg for arg in Resize.schema.args if arg.name not in ("dtype", "save_attrs")}


@operator("readers.video")
class VideoReader(ClipReader):
    """Read clips of video files. See [Video](../guides/video.md).

    Each frame is the one that decoding the file from its start gives, at any frame rate. Only a clip's bytes are read.
    A GPU worker decodes on CPU threads too.
    """

    pad_sequences: bool = Arg("bool", "Also give the clips that run past a video's end, filled up with zeros.", False)
    file_list_frame_num: bool = Arg("bool", "The starts and ends in `file_list` are frames, and not seconds.", False)
    file_list_include_preceding_frame: bool = Arg(
        "bool", "Round a start in seconds down to a frame and an end up, and not the other way.", False
    )
    dtype: np.dtype = Arg("dtype", "The type of the pixels.", "uint8", choices=["uint8", "float32"])
    normalized: bool = Arg("bool", "Floats are from 0 to 1, and not to 255.", False)
    channels: int = Arg("int", "The number of channels.", 3, minimum=3, maximum=3)

    additional_decode_surfaces = Ignored("int", 2)
    skip_vfr_check = Ignored("bool", False)

    @property
    def pixels(self) -> Pixels:
        return Pixels(self.image_type, self.dtype, self.normalized)

    @property
    def padding(self) -> str:
        return "constant" if self.pad_sequences else "none"

    @property
    def bounds(self) -> Bounds:
        widens = self.file_list_include_preceding_frame and not self.file_list_frame_num
        return Bounds(self.file_list_frame_num, not widens, widens)

    def stepped_starts(self, count: int, step: int) -> range:
        return range(0, count if self.pad_sequences else count - self.span + 1, step)


@operator("readers.video_resize")
class VideoResizeReader(VideoReader, type("_ResizeArgs", (), _RESIZE_ARGS)):  # type: ignore[misc]
    """Give what `readers.video` and `resize` would in turn."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        # No name from a user holds a zero.
        own, clips = {name: value for name, value in node.args.items() if name in _RESIZE_ARGS}, f"{node.outputs[0]}\0"
        self._resize = Resize(replace(node, inputs=[clips], args=own, outputs=node.outputs[:1]))
        for name in _RESIZE_ARGS:  # so that both learn what supplies a per-sample argument
            setattr(self, name, getattr(self._resize, name))

    def check(self) -> None:
        super().check()
        self._resize.check()

    def infer(self) -> tuple[Spec, ...]:
        clips, *others = super().infer()
        return *as_tuple(self._resize.infer(clips)), *others

    def split(self) -> Sequence[Operator]:
        return [_Unresized(self), self._resize]

    def compute(self, batch: Batch) -> tuple[Ragged, ...]:
        """For a mix, which needs all of a source's outputs in the host stage."""
        clips, *others = super().compute(batch)
        plan = self._resize.plan(batch, clips)
        out = batch.room_for(Extents.of(self.pixels.spec(None), plan.shapes))
        batch.in_parallel(
            lambda run: self._resize.cpu(plan.params[run], [clips.part(run)], out.part(run)), clips.counts
        )
        return out, *others


class _Unresized(VideoOperator):
    def __init__(self, reader: VideoResizeReader) -> None:
        self.reader = reader
        self.node = replace(reader.node, args={}, outputs=[*reader._resize.node.inputs, *reader.node.outputs[1:]])

    def infer(self) -> tuple[Spec, ...]:
        return VideoReader.infer(self.reader)

    @property
    def pixels(self) -> Pixels:
        return self.reader.pixels

    def coded(self, batch: Batch) -> tuple[CodedClips, list[Ragged]]:
        return self.reader.coded(batch)


@operator("experimental.readers.video")
class ExperimentalVideoReader(ClipReader):
    """As `readers.video`, with other ways to pad and to choose frames. See [Video](../guides/video.md).

    As in DALI, a clip takes up `sequence_length` times `stride` frames, and padding adds at most one to a video.
    """

    pad_mode: str = Arg("str", f'{PAD_DOC} With "none" such a clip is left out.', "none", choices=PAD_MODES)
    fill_value: list[int] = FILL_VALUE
    uniform_sample: bool = Arg(
        "bool", "Give each video one clip, spread evenly from its first frame to its last.", False
    )
    file_list_format: str = Arg(
        "str", "What the starts and ends in `file_list` are.", "timestamps", choices=["timestamps", "frames"]
    )
    file_list_rounding: str = Arg(
        "str",
        "Which way they are rounded to frames.",
        "start_down_end_up",
        choices=["start_down_end_up", "start_up_end_down", "all_up", "all_down"],
    )

    file_list_include_end = Ignored("bool", True)  # DALI leaves the end's frame out either way

    @property
    def pixels(self) -> Pixels:
        return Pixels(self.image_type, fill=self.fill_value)

    @property
    def padding(self) -> str:
        return self.pad_mode

    @property
    def bounds(self) -> Bounds:
        rounding = self.file_list_rounding
        start_up, end_up = (rounding in ("all_up", own) for own in ("start_up_end_down", "start_down_end_up"))
        return Bounds(self.file_list_format == "frames", start_up, end_up)

    def check(self) -> None:
        super().check()
        self.refuse_together("uniform_sample", "clips_per_video")

    def stepped_starts(self, count: int, step: int) -> range:
        if self.uniform_sample:
            return range(min(count, 1))
        whole = range(0, count - self.sequence_length * self.stride + 1, step)
        return whole if self.pad_mode == "none" else range(0, min(len(whole) * step + 1, count), step)

    def places(self, start: int, count: int) -> np.ndarray:
        if self.uniform_sample:
            return np.floor(np.linspace(0, count - 1, self.sequence_length) + 0.5).astype(np.int64)
        return super().places(start, count)
