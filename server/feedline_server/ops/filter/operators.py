"""filter and experimental.filter"""

import numpy as np

from feedline._core.schema import refuse_unknown
from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, SampleError, refuse_rows
from feedline_server.graph.declaration import Arg, Input, Output, Plan, operator
from feedline_server.graph.kernel import table_of
from feedline_server.graph.lowering import CompositeOperator, Lowering
from feedline_server.graph.ragged import Extents, Spec
from feedline_server.ops.cast import as_type
from feedline_server.ops.common.axes import require_type, shown, with_rank
from feedline_server.ops.common.borders import BORDERS, CONSTANT
from feedline_server.ops.common.owned import OwnedKernel
from feedline_server.ops.filter.on_cpu import filter_on_cpu
from feedline_server.ops.filter.on_gpu import filter_on_gpu
from feedline_server.ops.filter.parts import TYPES, Parts

# The kernels keep positions within a row in 32 bits, with room for a reflection.
_LONGEST_ROW = 1 << 29


def _space(layout: str, ndim: int) -> slice:
    """The spatial axes. Frames and planar channels come before them."""
    rest = layout.removeprefix("F")
    spatial = rest[1:] if rest.startswith("C") else rest.removesuffix("C")
    if "F" in spatial or "C" in spatial:
        raise ArgumentError(f"the layout is {layout!r}, but F must come first, and C before or after the rest.")
    count = len(spatial) if layout else ndim
    if count not in (2, 3):
        advice = "" if layout else " Without a layout every axis is spatial; give one with fn.reshape."
        raise ArgumentError(f"it needs 2 or 3 spatial axes, and the input has {count}.{advice}")
    return slice(layout.index(spatial), layout.index(spatial) + count)


@operator("filter")
class Filter(CompositeOperator):
    """Correlate images or volumes with a filter: `out[p] = sum of filter[k] * data[p + k - anchor]`.

    Each frame and channel is filtered by itself, in float32. An integer result is rounded, halves to even, and
    saturates. The filter, the anchor and the fill value may differ between frames, if `per_frame` marks them.
    """

    data = Input(
        "8- or 16-bit integers, float16 or float32, with 2 or 3 spatial axes. F may come first, and C before or after "
        "the spatial axes."
    )
    filter = Input("float32 weights, with one axis for each spatial one. Their shape may differ between samples.")
    fill_value = Input("A scalar for the constant border, in place of 0.", optional=True)
    result = Output("The filtered samples.")

    anchor: PerSample = Arg(
        "int",
        "The place in the filter that lies over the result's element, by axis. -1 is half the extent, rounded down.",
        [-1],
        many=True,
        per_sample=True,
        minimum=-1,
    )
    border: str = Arg(
        "str",
        'What lies around `abcd`: "reflect_101" or "101" (`cb abcd cb`), "reflect_1001", "1001" or "reflect" '
        '(`ba abcd dc`), "wrap" (`cd abcd ab`), "clamp" or "edge" (`aa abcd dd`), or "constant", "const" or "pad". '
        "Letter case and the underscore do not matter.",
        "reflect_101",
    )
    mode: str = Arg("str", '"same" keeps the shape. "valid" keeps only where the whole filter fits.', "same")
    dtype: np.dtype | None = Arg("dtype", "The type of the result: the input's, which is the default, or float32.")

    def check(self) -> None:
        refuse_unknown("border", [self.border.lower()], BORDERS)
        refuse_unknown("mode", [self.mode.lower()], ["same", "valid"])

    def infer(self, source: Spec, weights: Spec, *fill: Spec) -> Spec:
        require_type(source.dtype, TYPES)
        require_type(weights.dtype, ["float32"], "the filter")
        dtype = source.dtype if self.dtype is None else self.dtype
        if dtype not in (source.dtype, np.float32):
            raise ArgumentError(f"'dtype' must be the input's type, {source.dtype}, or float32, not {dtype}.")
        space = _space(source.layout, source.ndim)
        spatial = space.stop - space.start
        fills = [("the fill value", item, 0) for item in fill]
        for role, spec, ndim in [("the filter", weights, spatial), *fills]:
            if spec.ndim - _is_per_frame(role, spec, source) != ndim:
                raise ArgumentError(
                    f"{role} has {spec.ndim} axes, and needs {ndim}, or one more that fn.per_frame has marked."
                )
        extents = weights.extents()[:, -spatial:]
        if not (self.anchor.spec and _is_per_frame("'anchor'", self.anchor.spec, source)):
            _anchors(self.anchor.columns(None, spatial, "spatial axes"), extents, np.zeros(1, np.int64))
        return Spec.from_extents(dtype, self.result_shapes(source.extents(), extents, space), source.layout)

    def lower(self, parts: Lowering, *inputs: str) -> None:
        fill = [as_type(parts, value, parts.specs[inputs[0]].dtype) for value in inputs[2:]]
        used = fill if BORDERS[self.border.lower()] == CONSTANT else []
        parts.add(_Correlate, *inputs[:2], *used, owner=self, dtype=self.dtype)

    def result_shapes(self, shapes: np.ndarray, extents: np.ndarray, space: slice) -> np.ndarray:
        refuse_rows(extents == 0, lambda row: f"the filter is empty: its shape is {shown(extents[row])}.")
        if self.mode.lower() == "same":
            return shapes
        sides = shapes[:, space]
        refuse_rows(
            extents > sides,
            lambda row: f'with mode="valid" the filter, {shown(extents[row])}, must fit into {shown(sides[row])}.',
        )
        result = shapes.copy()
        result[:, space] = sides - extents + 1
        return result


@operator("experimental.filter")
class ExperimentalFilter(Filter):
    """Another name for `filter`."""


class _Correlate(OwnedKernel):
    owner: Filter

    follows_shapes = True
    cpu = staticmethod(filter_on_cpu)
    gpu = staticmethod(filter_on_gpu)

    def plan(self, batch: Batch, source: Extents, weights: Extents, *fill: Extents) -> Plan:
        owner, space = self.owner, _space(source.layout, source.shapes.shape[1])
        spatial = space.stop - space.start
        extents = weights.shapes[:, -spatial:]
        shapes = owner.result_shapes(source.shapes, extents, space)
        given = {
            "the filter": weights,
            "the fill value": fill[0] if fill else None,
            "'anchor'": owner.anchor.ragged(batch),
        }
        by_frame = {role: item for role, item in given.items() if item is not None and item.layout.startswith("F")}
        for role, item in by_frame.items():
            _refuse_other_frames(role, item.shapes[:, 0], source.shapes[:, 0])
        frames = source.shapes[:, 0] if by_frame else np.ones(len(batch), np.int64)
        samples = np.repeat(np.arange(len(batch)), frames)
        anchors = _anchors(self._given_anchors(batch, frames, samples, spatial), extents[samples], samples)
        channels = source.shapes[:, space.stop :].prod(axis=1)
        rows = np.maximum(source.shapes[:, space], extents).max(axis=1) * channels
        refuse_rows(
            rows > _LONGEST_ROW, lambda row: f"an axis holds {rows[row]:,} values; the limit is {_LONGEST_ROW:,}."
        )

        def share(amounts: np.ndarray) -> np.ndarray:
            return amounts[samples] // frames[samples]

        frame = np.arange(len(samples)) - (np.cumsum(frames) - frames)[samples]
        table = table_of(
            source=frame * share(source.counts),
            target=frame * share(shapes.prod(axis=1)),
            weights=frame * share(weights.counts) * ("the filter" in by_frame),
            fill=frame * ("the fill value" in by_frame),
            planes=share(source.shapes[:, : space.start].prod(axis=1)),
            channels=channels[samples],
            lengths=with_rank(source.shapes[samples, space], 3),
            extents=with_rank(shapes[samples, space], 3),
            taps=with_rank(extents[samples], 3),
            anchor=(with_rank(anchors + 1, 3) - 1) * (owner.mode.lower() == "same"),
        )
        has_result = (table["planes"] > 0) & (table["channels"] > 0) & table["extents"].all(axis=1)
        return Plan(shapes, Parts(samples[has_result], table[has_result], BORDERS[owner.border.lower()]))

    def _given_anchors(self, batch: Batch, frames: np.ndarray, samples: np.ndarray, spatial: int) -> np.ndarray:
        given = self.owner.anchor.ragged(batch)
        if not given.layout.startswith("F"):
            return self.owner.anchor.columns(batch, spatial, "spatial axes")[samples]
        each = 1 if given.size == len(samples) else spatial
        refuse_rows(given.counts != frames * each, lambda row: f"'anchor' needs {spatial} values for each frame.")
        return np.broadcast_to(given.data.reshape(len(samples), each), (len(samples), spatial)).astype(np.float64)


def _is_per_frame(role: str, spec: Spec, source: Spec) -> bool:
    if not spec.layout.startswith("F"):
        return False
    if not source.layout.startswith("F"):
        raise ArgumentError(f"{role} is given for each frame, but the input's layout, {source.layout!r}, has no F.")
    _refuse_other_frames(role, spec.extents()[:, 0], source.extents()[:, 0])
    return True


def _refuse_other_frames(role: str, own: np.ndarray, frames: np.ndarray) -> None:
    refuse_rows(
        np.abs(own - frames) > 0,
        lambda row: f"{role} is given for {own[row]:.0f} frames, and the sample has {frames[row]:.0f}.",
    )


def _anchors(given: np.ndarray, extents: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """For each part."""
    if (outside := (given >= extents).any(axis=1)).any():
        part = outside.argmax()
        problem = f"the anchor {shown(given[part])} lies outside a filter of shape {shown(extents[part])}."
        raise SampleError(int(samples[part]), problem)
    return np.nan_to_num(np.where(given < 0, extents // 2, given)).astype(np.int64)
