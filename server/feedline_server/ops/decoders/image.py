"""decoders.image, and its forms that decode only a window"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, refuse_rows
from feedline_server.graph.declaration import Arg, Ignored, Input, KernelOperator, Needs, Output, Plan, operator
from feedline_server.graph.kernel import Stream
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec
from feedline_server.ops.common.axes import shown, with_rank
from feedline_server.ops.decoders.headers import read_headers
from feedline_server.ops.decoders.on_cpu import decode_on_cpu
from feedline_server.ops.decoders.on_gpu import GpuDecoding
from feedline_server.ops.decoders.pictures import Pictures, channels_of, require_files
from feedline_server.ops.gather.slice import Slice
from feedline_server.ops.image.window import CropWindow, require_fit
from feedline_server.ops.random.crop_window import RandomWindow


class ImageDecoder(KernelOperator):
    role = "decoder"

    encoded = Input("The bytes of image files.", host_needs=Needs.DATA)
    images = Output("The pixels, in the layout HWC.")

    output_type: str = Arg(
        "image_type",
        "The colour space. `ANY_DATA` keeps every band of the file, alpha too. "
        "`RAW` gives the stored numbers unscaled, such as a palette's indices.",
        "rgb",
    )
    dtype: np.dtype = Arg(
        "dtype",
        "The pixels' type. White is its largest value, or 1 for floats, and a file of floats keeps its values. "
        "Under `RAW` it must hold the stored numbers. A file whose values it would clip is a bad sample.",
        "uint8",
        choices=["uint8", "uint16", "uint32", "int8", "int16", "int32", "float32", "float64"],
    )
    adjust_orientation: bool = Arg("bool", "Turn the image upright, as its EXIF data says.", True)
    jpeg_fancy_upsampling: bool = Arg("bool", "Either way chroma is upsampled smoothly, as Pillow does.", False)
    use_fast_idct: bool = Arg("bool", "Either way the accurate transform is used, as Pillow does.", False)

    affine = Ignored("bool", True)
    device_memory_padding = Ignored("int", 16777216)
    device_memory_padding_jpeg2k = Ignored("int", 0)
    host_memory_padding = Ignored("int", 8388608)
    host_memory_padding_jpeg2k = Ignored("int", 0)
    hw_decoder_load = Ignored("float", 0.65)
    hybrid_huffman_threshold = Ignored("int", 1000000)
    preallocate_height_hint = Ignored("int", 0)
    preallocate_width_hint = Ignored("int", 0)

    as_pillow = False

    def infer(self, *inputs: Spec) -> Spec:
        require_files(inputs[0])
        if self.output_type == "raw" and self.dtype == np.int8:
            raise ArgumentError("INT8 cannot hold the RAW numbers of an 8-bit file. Pass dtype=types.INT16.")
        return Spec(self.dtype, (None, None, channels_of(self.output_type)), "HWC")

    def windows(self, batch: Batch, extents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The top left corner and the size of the part to keep."""
        return np.zeros_like(extents), extents

    def plan(self, batch: Batch, *inputs: Ragged) -> Plan:
        raw = self.output_type == "raw"
        jpegs, headers = read_headers(inputs[0], self.adjust_orientation, raw=raw, as_pillow=self.as_pillow)
        shapes = headers[:, :3].copy()
        corners, shapes[:, :2] = self.windows(batch, headers[:, :2])
        if channels := channels_of(self.output_type):
            shapes[:, 2] = channels
        return Plan(shapes, Pictures(self.output_type, jpegs, headers, corners, self.as_pillow, batch.memo))

    def cpu(self, params: Pictures, inputs: Sequence[Ragged], out: Ragged) -> None:
        decode_on_cpu(params, inputs[0], out)

    def plan_for_gpu(
        self, batch: Batch, params: Pictures, inputs: Sequence[Ragged], result: Extents
    ) -> tuple[GpuDecoding, int]:
        decoding = GpuDecoding(batch, params, inputs[0], result)
        return decoding, decoding.scratch_bytes

    def gpu(self, stream: Stream, params: GpuDecoding, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        params.queue(stream, inputs[0], out)

    def review(self, params: GpuDecoding) -> bool:
        return params.review()


@operator("decoders.image")
class DecodeImage(ImageDecoder):
    """Decode JPEG, PNG, BMP, TIFF, WebP, AVIF, PNM, PFM, JPEG 2000 and GIF files, at their full depth.

    The format is told by the content, not the name. An 8-bit picture gives the pixels that Pillow gives. A GPU worker
    decodes baseline JPEGs in kernels, and every other file on CPU threads.
    """

    cache_batch_copy = Ignored("bool", True)
    cache_debug = Ignored("bool", False)
    cache_size = Ignored("int", 0)
    cache_threshold = Ignored("int", 0)
    cache_type = Ignored("str", "")


@operator("decoders.image_random_crop")
class DecodeImageRandomCrop(RandomWindow, ImageDecoder):
    """Decode images as `decoders.image` does, and keep a window of random area, ratio and place."""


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
