"""The operator, and its launches on a GPU."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, Input, KernelOperator, Output, Plan, operator
from feedline_server.graph.kernel import Kernel, Stream, grid_for
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec
from feedline_server.ops.common.axes import require_type
from feedline_server.ops.common.images import THREADS, WALK, grid_over, image_columns, image_layout
from feedline_server.ops.common.pieces import PieceCutter, Pieces, check_arguments
from feedline_server.ops.compression.on_cpu import distort

# The example tables of the standard (K.1 and K.2), which are those of quality 50.
_LUMA = [
    (16, 11, 10, 16, 24, 40, 51, 61),
    (12, 12, 14, 19, 26, 58, 60, 55),
    (14, 13, 16, 24, 40, 57, 69, 56),
    (14, 17, 22, 29, 51, 87, 80, 62),
    (18, 22, 37, 56, 68, 109, 103, 77),
    (24, 35, 55, 64, 81, 104, 113, 92),
    (49, 64, 78, 87, 103, 121, 120, 101),
    (72, 92, 95, 98, 112, 100, 103, 99),
]
_CHROMA = np.pad([(17, 18, 24, 47), (18, 21, 26, 66), (24, 26, 56, 99), (47, 66, 99, 99)], (0, 4), constant_values=99)
_TABLES = np.array([_LUMA, _CHROMA], np.int32)
# A GPU's block takes a strip of 16 rows, and has a thread for each row of its 8x8 blocks.
_STRIP_WIDTH = 64


@operator("jpeg_compression_distortion")
class JpegCompressionDistortion(KernelOperator):
    """Give images the artefacts of JPEG: the pixels that libjpeg decodes from its own file, with 4:2:0 chroma."""

    images = Input("uint8 RGB, with the layout HWC or FHWC.")
    result = Output("The distorted images.")

    quality: PerSample = Arg(
        "int", "From 1, the worst, to 100. A number beyond these counts as the nearer one.", 50, per_sample=True
    )

    follows_shapes = True

    def infer(self, source: Spec) -> Spec:
        require_type(source.dtype, ["uint8"])
        source = replace(source, layout=_layout(source.layout, source.extents()))
        check_arguments([self.quality], source)
        return source

    def plan(self, batch: Batch, source: Extents) -> Plan:
        cutter = PieceCutter(batch, source, [self.quality])
        columns = image_columns(cutter, source, _layout(source.layout, source.shapes))
        quality = cutter.columns(self.quality, 1)[:, 0].clip(1, 100).astype(np.int64)
        percent = np.where(quality < 50, 5000 // quality, 200 - 2 * quality)
        # Y, and Cb and Cr of a quarter of its size, in whole strips.
        room = -(-columns["height"] // 16) * -(-columns["width"] // _STRIP_WIDTH) * 24 * _STRIP_WIDTH
        rooms = room * columns["planes"]
        return Plan(source.shapes, cutter.pieces(**columns, percent=percent, room=room, scratch=rooms.cumsum() - rooms))

    def cpu(self, params: Pieces, inputs: Sequence[Ragged], out: Ragged) -> None:
        if len(table := params.placed(inputs[0], out)):
            distort(table, _TABLES, int(table["room"].max()), int(table["width"].max()))

    def plan_for_gpu(self, batch: Batch, params: Pieces, inputs: Sequence[Any], result: Extents) -> tuple[Pieces, int]:
        return params, _scratch_bytes(params.table)

    def gpu(self, stream: Stream, params: Pieces, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        if not len(table := params.placed(inputs[0], out)):
            return
        quantize, restore = (
            Kernel.of("compression/distortion.cu", name, Piece=table.dtype, STRIP_WIDTH=_STRIP_WIDTH, **WALK)
            for name in ("quantize_blocks", "restore_pixels")
        )
        arguments = [stream.upload(table), stream.allocate(_scratch_bytes(table))]
        strips = table["planes"] * table["room"] // (24 * _STRIP_WIDTH)
        stream.launch(quantize, grid_for(strips), 3 * _STRIP_WIDTH, [*arguments, stream.upload(_TABLES)])
        stream.launch(restore, grid_over(table, table["width"]), THREADS, arguments)


def _layout(given: str, shapes: np.ndarray) -> str:
    layout, channels = image_layout(given, shapes.shape[1], ["HWC", "FHWC"]), shapes[:, -1]
    refuse_rows(
        np.abs(channels - 3) > 0,
        lambda row: f"needs RGB, but the image has {channels[row]:.0f} channels. See fn.color_space_conversion.",
    )
    return layout


def _scratch_bytes(table: np.ndarray) -> int:
    return int((table["planes"] * table["room"]).sum())
