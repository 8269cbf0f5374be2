"""The base of the operators that edit a Mapping, alone or fused into a chain."""

import enum
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from feedline._core.schema import Ref
from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, refuse_rows
from feedline_server.graph.declaration import Input, KernelOperator, Output, Plan
from feedline_server.graph.document import Node, blaming
from feedline_server.graph.kernel import Stream
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec
from feedline_server.ops.cast import Cast
from feedline_server.ops.common.axes import assumed_layout
from feedline_server.ops.image.map_cpu import map_on_cpu
from feedline_server.ops.image.map_gpu import map_on_gpu
from feedline_server.ops.image.mapping import AXES, MapParams, Mapping, axes_of, to_five_axes

MAX_EXTENT = 1 << 24


class Stage(enum.IntEnum):
    """The part of a Mapping that an operator edits. A chain may use each of the later ones once, in order."""

    ANYWHERE = 0
    RESAMPLE = 1
    PAD = 2
    FINISH = 3
    CAST = 4


class MappedOperator(KernelOperator):
    """Runs as one pass of the mapping kernel."""

    def cpu(self, params: MapParams, inputs: Sequence[Ragged], out: Ragged) -> None:
        map_on_cpu(params, inputs[0], out)

    def gpu(self, stream: Stream, params: MapParams, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        map_on_gpu(stream, params, inputs[0], out)


class ImageOperator(MappedOperator):
    images = Input("Images, videos or volumes. The layout has H and W and may have F, D and C.")
    result = Output("The transformed samples.")

    # The layout of samples that have none, by their number of axes.
    assumed_layouts: ClassVar[dict[int, str]] = {2: "HW", 3: "HWC", 4: "FHWC", 5: "FDHWC"}

    @property
    def stage(self) -> Stage:
        return Stage.ANYWHERE

    @property
    def first_stage(self) -> Stage:
        """Earlier than `stage` for an operator that takes up several."""
        return self.stage

    def edit(self, batch: Batch, mapping: Mapping) -> None:
        raise NotImplementedError

    def describe(self, dtype: np.dtype, extents: np.ndarray, layout: str) -> tuple[np.dtype, str]:
        """Do to `extents` (one row of five, NaN where unknown) what `edit` will; return the new type and layout."""
        return dtype, layout

    def infer(self, source: Spec) -> Spec:
        layout = self.layout_of(source.layout, source.ndim)
        extents = to_five_axes(source.extents(), layout)
        dtype, layout = self.describe(source.dtype, extents, layout)
        return Spec.from_extents(dtype, extents[:, axes_of(layout)], layout)

    def plan(self, batch: Batch, source: Extents) -> Plan:
        mapping = self.identity(source)
        self.edit(batch, mapping)
        return Plan(*mapping.finish())

    def identity(self, source: Extents) -> Mapping:
        return Mapping(source, self.layout_of(source.layout, source.shapes.shape[1]))

    def layout_of(self, layout: str, ndim: int) -> str:
        layout = assumed_layout(layout, ndim, self.assumed_layouts)
        if not set("HW") <= set(layout) <= set(AXES) or len(set(layout)) != len(layout):
            raise ArgumentError(f"needs a layout with H and W and any of F, D and C, each once, not {layout!r}.")
        return layout


class Chain(MappedOperator):
    """Image operators, and perhaps a last cast, that each feed only the next."""

    def __init__(self, members: Sequence[ImageOperator | Cast]) -> None:
        self.members = members
        nodes = [member.node for member in members]
        args = {f"{i}.{key}": Ref(value) for i, node in enumerate(nodes) for key, value in node.refs.items()}
        label = " + ".join(node.label for node in nodes)
        self.node = Node("+".join(node.op for node in nodes), label, nodes[0].inputs, args, nodes[-1].outputs)

    def plan(self, batch: Batch, *inputs: Extents) -> Plan:
        assert isinstance(self.members[0], ImageOperator)
        mapping = self.members[0].identity(inputs[0])
        for member in self.members:
            if isinstance(member, Cast):
                mapping.tone.cast = member.dtype
            else:
                with blaming(member.node.label):
                    member.edit(batch, mapping)
        return Plan(*mapping.finish())


def refuse_huge(sizes: np.ndarray) -> None:
    refuse_rows(
        sizes > MAX_EXTENT,
        lambda row: f"the result would be {np.nanmax(sizes[row]):,.0f} pixels across; the limit is {MAX_EXTENT:,}.",
    )
