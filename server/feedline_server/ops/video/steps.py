"""The steps that stand in for a VideoOperator, so that its frames reach the kernel stage as the decoder gave them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feedline._core.schema import Ref
from feedline_server.graph.context import Batch
from feedline_server.graph.declaration import HostOperator, KernelOperator, Operator, Plan
from feedline_server.graph.document import blaming
from feedline_server.graph.kernel import Stream
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged
from feedline_server.ops.image.base import MappedOperator
from feedline_server.ops.image.reach import reach, within
from feedline_server.ops.video.decoding import CodedClips
from feedline_server.ops.video.pixels import VideoOperator
from feedline_server.ops.video.planes import Boxes, Planes, decode_planes


def steps_for(video: VideoOperator, mapped: MappedOperator | None) -> tuple[Operator, list[Operator]]:
    """The step that reads, and those that follow. These take the place of `mapped`, if that alone gets the frames."""
    frames = video.node.outputs[0]
    # No name from a user holds a zero.
    coded, planes = f"{frames}\0coded", f"{frames}\0planes"
    rest = [_Decode(video, mapped, coded, planes), _Convert(video, planes)]
    return _Read(video, coded), [*rest, _MapBoxes(mapped, planes)] if mapped else rest


@dataclass(frozen=True)
class _Coded(Extents):
    """Has the extents of the whole frames."""

    clips: CodedClips


@dataclass(frozen=True)
class _Decoded(Planes):
    upright_shapes: np.ndarray  # of the boxes
    mapping: Plan | None  # of the boxes too


class _Read(HostOperator):
    def __init__(self, video: VideoOperator, coded: str) -> None:
        self._video = video
        self.node = replace(video.node, outputs=[coded, *video.node.outputs[1:]])

    def host_reads(self) -> list[str]:
        return self._video.host_reads()

    def compute(self, batch: Batch, *inputs: Ragged) -> tuple[Any, ...]:
        clips, others = self._video.coded(batch, *inputs)
        return _Coded(**vars(Extents.of(self._video.pixels.spec(None), clips.shapes)), clips=clips), *others


class _Decode(HostOperator):
    """Plans the Mapping first, and so keeps only what that reads."""

    def __init__(self, video: VideoOperator, mapped: MappedOperator | None, coded: str, planes: str) -> None:
        self._image_type, self._mapped = video.pixels.image_type, mapped
        refs = {name: Ref(value) for name, value in mapped.node.refs.items()} if mapped else {}
        self.node = replace(video.node, inputs=[coded], args=refs, outputs=[planes])

    def compute(self, batch: Batch, coded: _Coded) -> _Decoded:
        shapes, plan = coded.shapes.copy(), None
        if self._mapped:
            with blaming(self._mapped.node.label):
                plan = self._mapped.plan(batch, coded)
            boxes = Boxes.around(coded.clips, *reach(plan.params, coded.shapes))
            low, high = boxes.upright()
            shapes[:, 1:3], plan = high - low, Plan(plan.shapes, within(plan.params, coded.shapes, low, high))
        else:
            boxes = Boxes.whole(coded.clips)
        planes = decode_planes(batch, coded.clips, boxes, self._image_type)
        return _Decoded(**vars(planes), upright_shapes=shapes, mapping=plan)


class _Convert(KernelOperator):
    def __init__(self, video: VideoOperator, planes: str) -> None:
        self._pixels = video.pixels
        self.node = replace(video.node, inputs=[planes], args={}, outputs=video.node.outputs[:1])

    def plan(self, batch: Batch, planes: _Decoded) -> Plan:
        return Plan(planes.upright_shapes, planes.table)

    def cpu(self, table: np.ndarray, inputs: Sequence[Ragged], out: Ragged) -> None:
        self._pixels.on_cpu(table, inputs[0], out)

    def gpu(self, stream: Stream, table: np.ndarray, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        self._pixels.on_gpu(stream, table, inputs[0], out)


class _MapBoxes(MappedOperator):
    def __init__(self, mapped: MappedOperator, planes: str) -> None:
        self.node, self._planes = mapped.node, planes

    def plan(self, batch: Batch, boxes: Extents) -> Plan:
        planes = batch.values[self._planes]
        assert isinstance(planes, _Decoded) and planes.mapping
        return planes.mapping
