"""slice"""

from dataclasses import replace

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, Input, Needs, Output, Plan, operator
from feedline_server.graph.lowering import CompositeOperator, Lowering
from feedline_server.graph.ragged import Extents, Spec
from feedline_server.ops.cast import as_type
from feedline_server.ops.common.axes import ForAxes, axes_or_all, shown
from feedline_server.ops.common.borders import BORDERS, CONSTANT
from feedline_server.ops.common.convert import round_half_away, truncate
from feedline_server.ops.common.owned import OwnedKernel
from feedline_server.ops.gather.base import Gather
from feedline_server.ops.gather.window import Window, channel_axis

# Beyond this, floats skip integers.
_FARTHEST = 2.0**52


def coordinates(kind: str, doc: str) -> PerSample:
    return Arg(kind, doc, many=True, per_sample=True)


@operator("slice")
class Slice(CompositeOperator):
    """Cut a box out of each sample. `node[...]` is often simpler.

    Give its start and either its end or its shape, each in elements or as a fraction of the extent. Both ends are
    rounded to the nearest element. By default the coordinates are x, then y.
    """

    data = Input("Any tensors.")
    anchor = Input("The start, in place of the arguments.", optional=True, host_needs=Needs.DATA)
    shape_input = Input("The shape, which must come with `anchor`.", optional=True, host_needs=Needs.DATA)
    result = Output("The boxes.")

    start = coordinates("int", "The start. The default is 0.")
    rel_start = coordinates("float", "The start, as a fraction.")
    end = coordinates("int", "The excluded end. The default is the extent.")
    rel_end = coordinates("float", "The excluded end, as a fraction.")
    shape = coordinates("int", "The extents of the box.")
    rel_shape = coordinates("float", "The extents of the box, as fractions.")
    axes = coordinates("int", "The axes that the coordinates are for. An empty list means all.")
    axis_names: str | None = Arg("str", 'Those axes by name. The default is "WH", or [1, 0] without a layout.')
    normalized_anchor: bool = Arg("bool", "Whether an `anchor` input of floats holds fractions.", True)
    normalized_shape: bool = Arg("bool", "Whether a `shape_input` of floats holds fractions.", True)
    out_of_bounds_policy: str = Arg(
        "str",
        "What a box that leaves the sample does: fail, shrink, or go on with one of `filter`'s borders.",
        "error",
        choices=["error", "trim_to_shape", *BORDERS],
    )
    fill_values: np.ndarray = Arg("float", "What to pad with: one, or one a channel.", [0.0], many=True, finite=False)
    dtype: np.dtype | None = Arg("dtype", "The type to convert to, as `cast` does.")

    def check(self) -> None:
        self.refuse_together("start", "rel_start")
        self.refuse_together("end", "rel_end", "shape", "rel_shape")
        self.refuse_together("axes", "axis_names")
        named = {"start", "rel_start", "end", "rel_end", "shape", "rel_shape"} & set(self.node.args)
        if len(self.node.inputs) != (1 if named else 3):
            raise ArgumentError(
                "give the box either by arguments, such as 'start' and 'shape', or by both an anchor and a shape input."
            )

    def infer(self, *inputs: Spec) -> Spec:
        source = inputs[0]
        if len(inputs) > 1:
            self._bind_inputs(*inputs[1:])
        _, extents = self.box(None, source.extents(), source.layout)
        return Spec.from_extents(source.dtype if self.dtype is None else self.dtype, extents, source.layout)

    def lower(self, parts: Lowering, *inputs: str) -> None:
        dtype = parts.specs[self.node.outputs[0]].dtype
        # A fill value is in the result's type.
        padded = BORDERS.get(self.out_of_bounds_policy) == CONSTANT
        source = as_type(parts, inputs[0], dtype) if padded else inputs[0]
        as_type(parts, parts.add(_Cut, source, owner=self), dtype)

    def _bind_inputs(self, anchor: Spec, shape: Spec) -> None:
        given = ("start", "anchor", anchor, self.normalized_anchor), ("shape", "shape", shape, self.normalized_shape)
        for (argument, role, spec, normalized), value in zip(given, self.node.inputs[1:], strict=True):
            numbers, absent = PerSample.of_input(role, value), PerSample.of_input(role, None)
            numbers.supplied_by(spec)
            relative = normalized and spec.dtype.kind == "f"
            setattr(self, argument, absent if relative else numbers)
            setattr(self, f"rel_{argument}", numbers if relative else absent)

    def box(self, batch: Batch | None, source: np.ndarray, layout: str) -> tuple[np.ndarray, np.ndarray]:
        """Its start and its extents, on every axis."""
        if (chosen := self._axes(batch, source.shape[1], layout)) is None:
            return np.full_like(source, np.nan), np.full_like(source, np.nan)
        axes, for_axes = chosen
        starts, extents = np.zeros_like(source), source.copy()
        span = self._span(for_axes, np.take_along_axis(source, axes, 1))
        for whole, part in zip((starts, extents), span, strict=True):
            np.put_along_axis(whole, axes, part, 1)

        def refuse(bad: np.ndarray, problem: str) -> None:
            ends = starts + extents
            box = "the box from {} to {} " + problem
            refuse_rows(bad, lambda row: box.format(shown(starts[row]), shown(ends[row]), shape=shown(source[row])))

        refuse(extents < 0, "ends before it starts.")
        refuse(np.abs(starts) + extents > _FARTHEST, "is too far out.")
        if self.out_of_bounds_policy == "trim_to_shape":
            starts, ends = np.clip(starts, 0, source), np.clip(starts + extents, 0, source)
            return starts, ends - starts
        if self.out_of_bounds_policy == "error":
            advice = 'Pass out_of_bounds_policy="pad" or "trim_to_shape" to allow that.'
            refuse((starts < 0) | (starts + extents > source), f"leaves a sample of shape {{shape}}. {advice}")
        elif BORDERS[self.out_of_bounds_policy] != CONSTANT:
            refuse((source == 0) & (extents > 0), "cannot be filled from an empty sample of shape {shape}.")
        elif (count := len(self.fill_values)) != 1:
            channels = extents[:, channel_axis(count, layout, "fill_values")]
            refuse(np.abs(channels - count) > 0, f"does not have {count} channels, as 'fill_values' does.")
        return starts, extents

    def _axes(self, batch: Batch | None, ndim: int, layout: str) -> tuple[np.ndarray, ForAxes] | None:
        names = self.axis_names
        if names is None and not self.axes.given:
            if not layout and ndim < 2:
                raise ArgumentError(f"by default it cuts the axes 1 and 0, but the input has {ndim}. Give 'axes'.")
            names, layout = "WH", layout or "HW"
        return axes_or_all(self.axes, names, batch, ndim, layout)

    def _span(self, for_axes: ForAxes, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        def coordinate(absolute: PerSample, relative: PerSample) -> np.ndarray | None:
            if relative.given:
                return for_axes(relative) * lengths
            return for_axes(absolute) if absolute.given else None

        start, shape, end = (coordinate(getattr(self, n), getattr(self, f"rel_{n}")) for n in ("start", "shape", "end"))
        start = np.zeros_like(lengths) if start is None else start
        end = start + shape if shape is not None else lengths if end is None else end
        extent = round_half_away(end) - round_half_away(start)
        if shape is not None and self.shape.given:
            # A whole number of elements holds wherever the box starts, so the graph can show it.
            extent = np.where(shape == np.trunc(shape), shape, extent)
        return round_half_away(start), extent


class _Cut(OwnedKernel, Gather):
    owner: Slice

    def plan(self, batch: Batch, source: Extents) -> Plan:
        owner = self.owner
        starts, extents = owner.box(batch, source.shapes.astype(np.float64), source.layout)
        border = BORDERS.get(owner.out_of_bounds_policy)
        window = Window.cut(source.shapes, starts, extents)
        if border == CONSTANT:
            fills = np.tile(truncate(owner.fill_values, source.dtype), (len(batch), 1))
            window = replace(window, fills=fills, fill_axis=channel_axis(fills.shape[1], source.layout, "fill_values"))
        return Plan(extents, window if border is None else replace(window, border=border))
