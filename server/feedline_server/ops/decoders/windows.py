"""decoders.image_crop and decoders.image_slice"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from feedline_server.graph.context import Batch, refuse_rows
from feedline_server.graph.declaration import Input, Needs, operator
from feedline_server.graph.ragged import Spec
from feedline_server.ops.common.axes import shown, with_rank
from feedline_server.ops.decoders.image import ImageDecoder
from feedline_server.ops.gather.slice import Slice
from feedline_server.ops.image.window import CropWindow, require_fit


@operator("decoders.image_crop")
class DecodeImageCrop(CropWindow, ImageDecoder):
    """Give what `decoders.image` and then `crop` would, without the work on pixels outside the window."""

    def infer(self, *inputs: Spec) -> Spec:
        whole = super().infer(*inputs)
        extents = whole.extents()
        extents[:, :2] = self.window_size(None, with_rank(extents[:, :2], 3), "HWC")[:, 1:]
        return Spec.from_extents(whole.dtype, extents, whole.layout)

    def windows(self, batch: Batch, extents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        whole = with_rank(extents, 3)
        size = self.window_size(batch, whole, "HWC")
        require_fit(size, whole, "HWC", "Pass a smaller window, or decode all of it and resize first.")
        return self.window_corner(batch, whole, size)[:, 1:].copy(), size[:, 1:].astype(np.int64)


@operator("decoders.image_slice")
class DecodeImageSlice(ImageDecoder):
    """Give what `decoders.image` and then `slice` would, without the work on pixels outside the box.

    By default the coordinates are x, then y, and inputs of floats are fractions, as `random_bbox_crop` gives them.
    The axes are H and W alone, and the box must lie within the image.
    """

    encoded = ImageDecoder.encoded
    anchor = Input("The start, in place of the arguments.", optional=True, host_needs=Needs.DATA)
    shape_input = Input("The shape, which must come with `anchor`.", optional=True, host_needs=Needs.DATA)

    start, rel_start, end, rel_end = Slice.start, Slice.rel_start, Slice.end, Slice.rel_end
    shape, rel_shape, axes, axis_names = Slice.shape, Slice.rel_shape, Slice.axes, Slice.axis_names
    normalized_anchor, normalized_shape = Slice.normalized_anchor, Slice.normalized_shape

    def check(self) -> None:
        # With padding it accepts any box, which leaves the message to `windows`.
        self._slice = Slice(replace(self.node, args={**self.node.args, "out_of_bounds_policy": "pad"}))
        self._slice.check()

    def describe_outputs(self, specs: Mapping[str, Spec]) -> tuple[Spec, ...]:
        (whole,) = super().describe_outputs(specs)
        (part,) = self._slice.describe_outputs({**specs, self.node.inputs[0]: Spec(whole.dtype, (None, None), "HW")})
        return (replace(whole, shape=(*part.shape, whole.shape[2])),)

    def windows(self, batch: Batch, extents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts, sizes = self._slice.box(batch, extents.astype(np.float64), "HW")
        refuse_rows(
            (starts < 0) | (sizes == 0) | (starts + sizes > extents),
            lambda row: (
                f"the box from {shown(starts[row])} to {shown(starts[row] + sizes[row])} is empty or leaves "
                f"an image of height and width {shown(extents[row])}. fn.slice takes such a box, after decoders.image."
            ),
        )
        return starts.astype(np.int64), sizes.astype(np.int64)
