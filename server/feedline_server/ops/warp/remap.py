"""experimental.remap"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, Input, Plan, operator
from feedline_server.graph.kernel import Stream, copied
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec, Stored
from feedline_server.ops.common.axes import require_type, shown
from feedline_server.ops.common.borders import CONSTANT
from feedline_server.ops.common.frames import Frames, is_per_frame, require_sequences
from feedline_server.ops.common.images import image_layout
from feedline_server.ops.warp.base import Interpolation, WarpOperator
from feedline_server.ops.warp.parts import MAPPED, Warp

_MAPS = ("mapx", "mapy")


@operator("experimental.remap")
class Remap(WarpOperator):
    """Read each pixel from the point that two maps give: `result[y, x] = data(mapx[y, x], mapy[y, x])`.

    Outside the image lies 0. The maps may differ between frames, if their layout starts with F.
    """

    data = Input("uint8, int16, uint16, int32 or float32, with the layout HW, HWC or CHW, or one of these after F.")
    mapx = Input("float32, with the image's height and width, and at most one channel.")
    mapy = Input("As `mapx`.")

    interp = Interpolation("linear")
    pixel_origin: str = Arg(
        "str",
        "The point of the first pixel that is (0, 0). OpenCV uses the centre.",
        "corner",
        choices=["corner", "center"],
    )

    follows_shapes = True

    def check(self) -> None:
        self.interp_type = self.interp
        # Only their shapes are read on the host.
        self._maps = [PerSample.of_input(*pair) for pair in zip(_MAPS, self.node.inputs[1:], strict=True)]

    def varying(self) -> list[PerSample]:
        return self._maps

    def geometry(self, frames: Frames, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return lengths, np.zeros((len(frames), 2, 3))

    def outside(self, dtype: np.dtype) -> tuple[int, np.ndarray]:
        return CONSTANT, np.zeros(1, np.float32)

    def infer(self, source: Spec, *maps: Spec) -> Spec:
        source = replace(source, layout=image_layout(source.layout, source.ndim))
        for argument, spec in zip(self._maps, maps, strict=True):
            require_type(spec.dtype, ["float32"], f"'{argument.name}'")
            argument.spec = spec
        require_sequences(self._maps, source.layout)
        self._require_sizes(source.layout, source.extents(), [spec.extents() for spec in maps])
        return super().infer(source)

    def plan(self, batch: Batch, source: Extents, *maps: Extents) -> Plan:
        source = replace(source, layout=image_layout(source.layout, source.shapes.shape[1]))
        self._require_sizes(source.layout, source.shapes, [one.shapes for one in maps])
        plan = super().plan(batch, source)
        samples, parts = plan.params.samples, plan.params.table
        parts["bend"], parts["terms"] = MAPPED, 0.5 * (self.pixel_origin == "center")
        # Until the launch, a part's maps count elements from the start of their sample.
        first = parts["target"] // (parts["planes"] * parts["channels"])
        for axis, (argument, one) in enumerate(zip(self._maps, maps, strict=True)):
            parts["maps"][:, axis] = first * (is_per_frame(argument) & (one.shapes[samples, 0] > 1))
        return plan

    def cpu(self, params: Warp, inputs: Sequence[Ragged], out: Ragged) -> None:
        super().cpu(_with_addresses(params, inputs[1:]), inputs, out)

    def gpu(self, stream: Stream, params: Warp, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        super().gpu(stream, _with_addresses(params, inputs[1:]), inputs, out)

    def _require_sizes(self, layout: str, shapes: np.ndarray, maps: Sequence[np.ndarray]) -> None:
        for argument, own in zip(self._maps, maps, strict=True):
            _require_size(argument.name, own[:, is_per_frame(argument) :], shapes[:, layout.index("H") :][:, :2])


def _require_size(name: str, shapes: np.ndarray, sides: np.ndarray) -> None:
    if shapes.shape[1] not in (2, 3):
        raise ArgumentError(f"'{name}' has {shapes.shape[1]} axes, and needs H and W. Mark frames with fn.per_frame.")
    refuse_rows(
        np.abs(np.hstack([shapes[:, :2] - sides, shapes[:, 2:] - 1])) > 0,
        lambda row: f"'{name}' has the shape {shown(shapes[row])}, and needs the image's, {shown(sides[row])}.",
    )


def _with_addresses(warp: Warp, maps: Sequence[Stored]) -> Warp:
    table = copied(warp.table)
    table["maps"] = 4 * table["maps"] + np.stack([one.addresses[warp.samples] for one in maps], axis=1)
    return replace(warp, table=table)
