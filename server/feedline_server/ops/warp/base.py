"""The base of the operators that plan a Warp."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, as_single, refuse_rows
from feedline_server.graph.declaration import Arg, KernelOperator, Output, Plan
from feedline_server.graph.kernel import Kernel, Stream, grid_for
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec, refuse_oversize
from feedline_server.ops.common import borders
from feedline_server.ops.common.axes import assumed_layout, require_one_for_each_channel, require_type, with_rank
from feedline_server.ops.common.borders import CONSTANT
from feedline_server.ops.common.convert import round_half_away
from feedline_server.ops.common.frames import Frames, require_sequences
from feedline_server.ops.image.base import MAX_EXTENT, ImageOperator, refuse_huge
from feedline_server.ops.image.mapping import CHANNEL, to_five_axes
from feedline_server.ops.warp.on_cpu import warp_on_cpu
from feedline_server.ops.warp.parts import BENT, FARTHEST, PART, Warp

TYPES = ["uint8", "int16", "uint16", "int32", "float32"]
IMAGES = "uint8, int16, uint16, int32 or float32. F may come first, and C before or after the spatial axes."
SIZE = Arg("float", "The result's height and width, after the depth of a volume.", [], many=True, per_sample=True)
# A GPU's block takes a square of the result, so that what it reads lies close together whatever the angle.
_THREADS, _SIDE = 256, 32
_MOST_UNROLLED = 4


def Interpolation(default: str) -> Any:
    return Arg(
        "interp", "Take the pixel that holds a point, or blend those around it.", default, choices=["nn", "linear"]
    )


def given_size(size: PerSample, frames: Frames, lengths: np.ndarray) -> np.ndarray:
    """Rounded, or `lengths` if there is none."""
    if not size.ref and not size.constant:
        return lengths
    extents = np.maximum(round_half_away(asked := Frames(frames.batch, []).vectors(size, lengths.shape[1])), 1)
    refuse_rows(asked <= 0, lambda row: f"'size' is {asked[row].tolist()}, but each extent must be positive.")
    return extents


class WarpOperator(KernelOperator):
    """Extents here are the spatial ones, as floats in the layout's order, with a row for each sample."""

    result = Output("The warped samples.")

    interp_type: str
    dtype: np.dtype | None = None

    def varying(self) -> list[PerSample]:
        """The arguments that may differ between frames."""
        return []

    def geometry(self, frames: Frames, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The result's extents, and for each row of `frames` the matrix that leads back to the source."""
        raise NotImplementedError

    def bend(self, batch: Batch, parts: np.ndarray) -> None:
        """Fill in `bend` and `terms`, if straight lines do not stay straight."""

    def outside(self, dtype: np.dtype) -> tuple[int, np.ndarray]:
        """The border, and its fill values for an input of this type."""
        raise NotImplementedError

    def infer(self, source: Spec, *others: Spec) -> Spec:
        require_type(source.dtype, TYPES)
        require_sequences(self.varying(), source.layout)
        layout, space = _layout_and_space(source.layout, source.ndim)
        shapes = source.extents()
        shapes[:, space] = self.geometry(Frames(None, self.varying()), shapes[:, space])[0]
        refuse_huge(shapes[:, space])
        return Spec.from_extents(self.dtype or source.dtype, shapes, layout)

    def plan(self, batch: Batch, source: Extents, *others: Extents) -> Plan:
        layout, space = _layout_and_space(source.layout, source.shapes.shape[1])
        frames = Frames(batch, self.varying(), source.shapes[:, 0])
        lengths, shapes = source.shapes[:, space], source.shapes.copy()
        # Beyond this, float32 cannot tell neighbouring pixels apart.
        refuse_rows(lengths > MAX_EXTENT, lambda row: f"the input is over the limit of {MAX_EXTENT:,} pixels across.")
        extents, matrices = self.geometry(frames, lengths.astype(np.float64))
        refuse_huge(extents)
        shapes[:, space] = extents
        refuse_oversize(shapes, self.dtype or source.dtype)
        border, fill = self.outside(source.dtype)
        has_result = shapes.prod(axis=1) > 0
        if border != CONSTANT:
            refuse_rows(
                has_result & (source.counts == 0),
                lambda row: "the image has no pixels. Use a border with a fill value.",
            )
        if len(fill) > 1:
            require_one_for_each_channel("fill_value", len(fill), to_five_axes(source.shapes, layout)[:, CHANNEL])
        kept = has_result[frames.samples]
        table = _parts(frames, source.shapes, shapes, space, matrices)
        self.bend(batch, table)
        is_linear, has_depth = self.interp_type == "linear", lengths.shape[1] == 3
        return Plan(shapes, Warp(frames.samples[kept], table[kept], is_linear, has_depth, border, fill))

    def cpu(self, params: Warp, inputs: Sequence[Ragged], out: Ragged) -> None:
        warp_on_cpu(params, inputs[0], out)

    def gpu(self, stream: Stream, params: Warp, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        source = inputs[0]
        if not len(parts := params.with_offsets(source, out)):
            return
        channels = int(parts["channels"][0])
        kernel = Kernel.of(
            "warp/warp.cu",
            "warp",
            Part=PART,
            In=source.dtype,
            Out=out.dtype,
            Offset=np.dtype(np.int32 if max(source.counts.max(), out.counts.max()) < 1 << 31 else np.int64),
            LINEAR=params.is_linear,
            HAS_DEPTH=params.has_depth,
            BORDER=params.border,
            CHANNELS=channels if channels <= _MOST_UNROLLED and (parts["channels"] == channels).all() else 0,
            BENDS=bool(parts["bend"].any()),
            THREADS=_THREADS,
            SIDE=_SIDE,
            FARTHEST=FARTHEST,
            **BENT,
            **borders.KERNEL_NAMES,
        )
        grid = grid_for(parts["planes"] * (-(-parts["extents"] // [1, _SIDE, _SIDE])).prod(axis=1))
        tables = stream.upload(parts), stream.upload(params.fill)
        stream.launch(kernel, grid, _THREADS, [source.pointer, out.pointer, *tables, len(params.fill)])


class ByMatrix(WarpOperator):
    """Takes its matrix as an argument or as a second input."""

    matrix: PerSample
    inverse_map: bool = Arg("bool", "The matrix leads from the result to the input. If False, the other way.", True)

    def check(self) -> None:
        if ("matrix" in self.node.args) == (len(self.node.inputs) > 1):
            raise ArgumentError("give the matrix once: either as 'matrix' or as a second input.")

    def varying(self) -> list[PerSample]:
        return [self.matrix]

    def infer(self, *inputs: Spec) -> Spec:
        if len(inputs) > 1:
            self.matrix = PerSample.of_input("matrix", self.node.inputs[1])
            self.matrix.supplied_by(inputs[1])
        return super().infer(*inputs)


def _layout_and_space(layout: str, ndim: int) -> tuple[str, slice]:
    layout = assumed_layout(layout, ndim, ImageOperator.assumed_layouts)
    if not (found := re.fullmatch("F?(?:C(D?HW)|(D?HW)C?)", layout)):
        raise ArgumentError(f"needs a layout such as HWC, CHW, FHWC or DHWC, not {layout!r}. Use fn.transpose.")
    return layout, slice(*found.span(1 if found[1] else 2))


def _parts(frames: Frames, source: np.ndarray, target: np.ndarray, space: slice, matrices: np.ndarray) -> np.ndarray:
    table, counts = np.zeros(len(frames), PART), frames.counts[frames.samples]
    source, target = source[frames.samples], target[frames.samples]
    table["source"], table["target"] = (shapes.prod(axis=1) // counts * frames.numbers for shapes in (source, target))
    table["planes"] = source[:, : space.start].prod(axis=1) // counts
    table["channels"] = source[:, space.stop :].prod(axis=1)
    table["lengths"], table["extents"] = with_rank(source[:, space], 3), with_rank(target[:, space], 3)
    _, rows, columns = matrices.shape
    table["matrix"][:, :rows, [*range(columns - 1), 3]] = as_single(matrices)
    return table
