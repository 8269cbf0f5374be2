"""tensor_resize"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, as_single, refuse_rows
from feedline_server.graph.declaration import Arg, Input, Output, Plan, operator
from feedline_server.graph.ragged import Extents, Spec, refuse_oversize
from feedline_server.ops.common.axes import named_axes, numbered_axes, shown
from feedline_server.ops.common.convert import round_half_away
from feedline_server.ops.image.base import refuse_huge
from feedline_server.ops.image.mapping import AXES, Mapping
from feedline_server.ops.image.resample import Resampling
from feedline_server.ops.image.resize import Resize, wanted_size

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round": round_half_away,
    "truncate": np.trunc,
    "ceil": np.ceil,
}


@operator("tensor_resize")
class TensorResize(Resampling):
    """Resample chosen axes of any tensors, as `resize` does those of images.

    The axes that change must lie within three neighbouring ones. Lists have an item for each chosen axis, or one for
    all. The other axes keep their extents, and `mode` takes no notice of them.
    """

    data = Input("uint8, int16, uint16 or float32.")
    result = Output("The resized samples.")

    sizes: PerSample = Arg("float", "The new extents.", many=True, per_sample=True)
    scales: PerSample = Arg("float", "The new extents as multiples of the old ones.", many=True, per_sample=True)
    axes: list[int] | None = Arg("int", "The chosen axes. The default is all.", many=True)
    axis_names: str | None = Arg("str", "Those axes by name.")
    size_rounding: str = Arg("str", "How an extent becomes a whole number.", "round", choices=list(_ROUNDINGS))
    alignment: PerSample = Arg(
        "float",
        "The point that stays in place when `subpixel_scale` adjusts the region: 0 is its start, 1 its end.",
        [0.5],
        many=True,
        per_sample=True,
    )
    mode, max_size, subpixel_scale = Resize.mode, Resize.max_size, Resize.subpixel_scale
    roi_start, roi_end, roi_relative = Resize.roi_start, Resize.roi_end, Resize.roi_relative

    def check(self) -> None:
        self.refuse_together("axes", "axis_names")
        if self.sizes.given == self.scales.given:
            raise ArgumentError("give either 'sizes' or 'scales'.")
        if self.scales.given and self.mode.startswith("not_"):
            raise ArgumentError(f"mode={self.mode!r} works the scales out from 'sizes'. Give those, not 'scales'.")
        if self.roi_start.given != self.roi_end.given:
            raise ArgumentError("'roi_start' and 'roi_end' go together. Give both or neither.")

    def infer(self, source: Spec) -> Spec:
        if not source.ndim:
            raise ArgumentError("the input is a scalar, so it has no axis to resize.")
        shapes = self._geometry(None, source.extents(), source.layout)[2]
        return Spec.from_extents(self.result_type(source.dtype), shapes, source.layout)

    def plan(self, batch: Batch, source: Extents) -> Plan:
        refuse_rows(source.shapes == 0, lambda row: "the sample has no elements to resize.")
        whole = source.shapes.astype(np.float64)
        low, high, shapes = self._geometry(batch, whole, source.layout)
        refuse_oversize(shapes, self.result_type(source.dtype))
        changes, places = (low != 0) | (high != whole) | (shapes != whole), np.arange(whole.shape[1])
        first, last = changes.argmax(axis=1)[:, None], (changes * places).max(axis=1, keepdims=True)
        refuse_rows(
            last - first > 2,
            lambda row: f"from {shown(whole[row])} to {shown(shapes[row])}, the axes that change span more than three.",
        )
        # The last axis that changes becomes W. Those after it are channels, and those before the first are frames.
        roles = np.where(places < first, 0, np.minimum(places - last + 3, 4))[:, :, None] == np.arange(len(AXES))
        extents, high, size = (np.where(roles, part[:, :, None], 1).prod(axis=1) for part in (whole, high, shapes))
        low = (roles * low[:, :, None]).sum(axis=1)
        mapping = Mapping(replace(source, shapes=extents.astype(np.int64)), AXES)
        self.resample(batch, mapping, *(part[:, 1:4].copy() for part in (low, high, size)))
        return Plan(shapes, mapping.finish()[1])

    def _geometry(self, batch: Batch | None, whole: np.ndarray, layout: str) -> tuple[np.ndarray, ...]:
        """The region's two ends and the result's extents, on every axis."""
        axes = named_axes(self.axis_names or "", layout) or numbered_axes(self.axes or [], whole.shape[1])
        axes = axes or list(range(whole.shape[1]))

        def given(argument: PerSample) -> np.ndarray:
            return argument.columns(batch, len(axes), "axes")

        start, end = np.zeros_like(whole[:, axes]), whole[:, axes]
        asked = given(self.sizes) if self.sizes.given else given(self.scales) * end
        if self.roi_start.given:
            start, end = (given(one) * (end if self.roi_relative else 1) for one in (self.roi_start, self.roi_end))
        wanted = wanted_size(as_single(asked), self.mode, np.maximum(np.abs(end - start), 1e-3), self.max_size)
        size = np.maximum(1, _ROUNDINGS[self.size_rounding](np.abs(wanted)))
        refuse_huge(size)
        start, end = np.where(wanted < 0, [end, start], [start, end])
        if self.subpixel_scale:
            gain = (end - start) * (size / np.maximum(np.abs(wanted), 1 / 16) - 1)
            start, end = start - gain * given(self.alignment), end + gain * (1 - given(self.alignment))
        low, high, shapes = np.zeros_like(whole), whole.copy(), whole.copy()
        low[:, axes], high[:, axes], shapes[:, axes] = start, end, size
        return low, high, shapes
