"""Which outputs are clips, which of their frames a strip shows, and what it calls them."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from feedline._graph.python_function import FUNCTION_OPERATORS
from feedline_server.control.preview.lineage import Output
from feedline_server.control.preview.samples import MAX_SAMPLE_BYTES

_MOST_FRAMES = 8
_VIDEO_READERS = ("readers.video", "readers.video_resize", "experimental.readers.video")
# After these, a clip's frames may no longer be those that its reader has numbered.
_REORDERING = ("sequence_rearrange", "subscript", "permute_batch", "cat", "stack", "custom_operator")


class Strip(NamedTuple):
    axis: int
    length: int  # of the whole clip
    places: list[int]  # those that are shown

    @property
    def note(self) -> str:
        return f"{len(self.places)} of {self.length:,} frames" if len(self.places) < self.length else ""

    def names(self, numbers: np.ndarray | None) -> list[str]:
        """The frames' numbers in their video, or else their places in the clip."""
        if numbers is None:
            return [f"{place + 1}/{self.length}" for place in self.places]
        return ["pad" if number < 0 else str(number) for number in numbers[self.places].tolist()]


def clip_layout(output: Output, shape: tuple[int, ...]) -> str | None:
    """The output's own, or a guess for a video's frames that have lost theirs. None if it is no clip."""
    if {"F", "H", "W"} <= set(output.layout):
        return output.layout
    if output.layout or len(shape) != 4 or not output.nearest(*_VIDEO_READERS, "decoders.video"):
        return None
    return next((layout for layout in ("FHWC", "FCHW", "CFHW") if shape[layout.index("C")] in (1, 3)), None)


def strips_of(shapes: Mapping[Output, tuple[int, ...]]) -> dict[Output, Strip]:
    """For those that are clips. Huge frames are fewer, so that half of a sample's bytes are left for the rest."""
    axes = {each: layout.index("F") for each, shape in shapes.items() if (layout := clip_layout(each, shape))}
    lengths = {each: shapes[each][axis] for each, axis in axes.items()}
    frame_bytes = sum(math.prod(shapes[each]) // length * each.dtype.itemsize for each, length in lengths.items())
    most = min(_MOST_FRAMES, max(1, MAX_SAMPLE_BYTES // 2 // max(1, frame_bytes)))
    return {
        each: Strip(axes[each], length, np.linspace(0, length - 1, min(length, most)).round().astype(int).tolist())
        for each, length in lengths.items()
    }


def frame_numbers_of(clip: Output, length: int, outputs: Iterable[Output]) -> Output | None:
    """The output in which the clip's reader gives each frame's number."""
    if not (reader := clip.nearest(*_VIDEO_READERS)) or clip.nearest(*_REORDERING, *FUNCTION_OPERATORS):
        return None
    given = [each.name for each in reader.op.schema.outputs_for(reader.op.node.args)]
    for output in outputs:
        last = output.lineage[0]
        if last.op is reader.op and given[last.output] == "frame_num" and list(output.extents) == [length]:
            return output
    return None
