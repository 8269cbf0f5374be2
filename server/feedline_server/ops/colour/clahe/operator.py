"""The operator, and its launches on a GPU."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from feedline_server.graph.context import Batch, as_single, refuse_rows
from feedline_server.graph.declaration import Arg, Ignored, Input, KernelOperator, Output, Plan, operator
from feedline_server.graph.kernel import Kernel, Stream, grid_for
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec
from feedline_server.ops.colour.clahe.lab import LAB
from feedline_server.ops.colour.clahe.on_cpu import equalize_tiles
from feedline_server.ops.colour.equalize import LEVELS, refuse_uncountable
from feedline_server.ops.common import borders
from feedline_server.ops.common.axes import require_type
from feedline_server.ops.common.images import THREADS, WALK, channels_of, grid_over, image_columns, image_layout
from feedline_server.ops.common.pieces import PieceCutter, Pieces

_MOST_TILES = 256


@operator("clahe")
class Clahe(KernelOperator):
    """Contrast-limited adaptive histogram equalization, by OpenCV's rules.

    Each tile's histogram is clipped and equalized, and a pixel blends the results of the four nearest tiles. Only
    the conversions of `luma_only` differ from OpenCV's: by 1 in about 1% of the values, and rarely by more.
    """

    images = Input("uint8, with the layout HW or HWC, or one of these after F.")
    result = Output("The equalized images.")

    tiles_x: int = Arg("int", "The tiles across.", required=True, minimum=1, maximum=_MOST_TILES)
    tiles_y: int = Arg("int", "The tiles down.", required=True, minimum=1, maximum=_MOST_TILES)
    clip_limit: float = Arg(
        "float",
        "The most that a level may count, in multiples of the mean count. The rest is spread evenly. 0 is no limit.",
        required=True,
        minimum=0,
    )
    luma_only: bool = Arg(
        "bool", "Equalize only the lightness of RGB, the L* of L*a*b*. If False, each channel by itself.", True
    )
    bins = Ignored("int", LEVELS)  # DALI has a bin for each level, whatever this says

    follows_shapes = True

    def infer(self, source: Spec) -> Spec:
        require_type(source.dtype, ["uint8"])
        return replace(source, layout=self._layout(source.layout, source.extents()))

    def plan(self, batch: Batch, source: Extents) -> Plan:
        layout, cutter = self._layout(source.layout, source.shapes), PieceCutter(batch, source)
        refuse_uncountable(source.shapes[:, layout.index("H") :][:, :2].prod(axis=1))
        columns = image_columns(cutter, source, layout)
        sides, tiles = np.stack([columns["width"], columns["height"]], 1), np.array([self.tiles_x, self.tiles_y])
        # If either side does not divide, OpenCV lengthens both by a reflection.
        tile = sides // tiles + (sides % tiles).any(axis=1, keepdims=True)
        area = tile.prod(axis=1)
        limit = np.clip(float(as_single(self.clip_limit)) * area / LEVELS, 1, area) if self.clip_limit else area
        equalized = np.where(self.luma_only, 1, columns["channels"])
        tables = columns["planes"] * equalized * tiles.prod()
        return Plan(
            source.shapes,
            cutter.pieces(
                **columns,
                equalized=equalized,  # the channels that have histograms: fewer than all for lightness
                tiles=np.broadcast_to(tiles, tile.shape),
                tile=tile,
                limit=limit.astype(np.int64),
                tables=tables,
                first_table=tables.cumsum() - tables,
            ),
        )

    def cpu(self, params: Pieces, inputs: Sequence[Ragged], out: Ragged) -> None:
        equalize_tiles(params.placed(inputs[0], out), LAB)

    def plan_for_gpu(self, batch: Batch, params: Pieces, inputs: Sequence[Any], result: Extents) -> tuple[Pieces, int]:
        return params, int(params.table["tables"].sum()) * LEVELS

    def gpu(self, stream: Stream, params: Pieces, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        if not len(table := params.placed(inputs[0], out)):
            return
        constants = {"LEVELS": LEVELS, **WALK, **borders.KERNEL_NAMES}
        make, blend = (
            Kernel.of("colour/clahe/clahe.cu", name, Piece=table.dtype, LabTables=LAB.dtype, **constants)
            for name in ("make_tables", "blend_tables")
        )
        arguments = [stream.upload(table), stream.upload(LAB), stream.allocate(int(table["tables"].sum()) * LEVELS)]
        stream.launch(make, grid_for(table["tables"]), LEVELS, arguments)
        stream.launch(blend, grid_over(table, table["width"]), THREADS, arguments)

    def _layout(self, given: str, shapes: np.ndarray) -> str:
        layout = image_layout(given, shapes.shape[1], ["HW", "HWC", "FHW", "FHWC"])
        channels = channels_of(shapes, layout)
        refuse_rows(
            self.luma_only & ((channels == 2) | (channels > 3)),
            lambda row: (
                f"lightness needs 1 or 3 channels, and the image has {channels[row]:.0f}. Pass luma_only=False."
            ),
        )
        return layout
