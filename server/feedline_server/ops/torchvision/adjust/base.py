"""Plans one round of operations, and starts it on either device."""

from collections.abc import Callable, Sequence

import numpy as np

from feedline_server.graph.context import Batch, refuse_rows
from feedline_server.graph.declaration import KernelOperator, Plan
from feedline_server.graph.kernel import Kernel, Stream
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec
from feedline_server.ops.common.pieces import PieceCutter, Pieces
from feedline_server.ops.torchvision.adjust.colours import recolour
from feedline_server.ops.torchvision.adjust.levels import change_levels
from feedline_server.ops.torchvision.adjust.operations import GRAY_UNITS, Operation, warp_matrices
from feedline_server.ops.torchvision.adjust.warps import warp

# A thread for each level.
_THREADS = 256
# The GPU counts an image's elements in 32 bits.
_MOST_PIXELS = 1 << 29


class Adjust(KernelOperator):
    """Takes HWC."""

    choose: Callable[[Batch, np.ndarray], tuple[np.ndarray, np.ndarray]]
    as_pillow: bool
    taps: int
    fill: list[float] | None

    def infer(self, source: Spec) -> Spec:
        return Spec(source.dtype, source.shape, "HWC")

    def plan(self, batch: Batch, source: Extents) -> Plan:
        require_rgb(source.shapes[:, 2])
        refuse_rows(source.counts > 3 * _MOST_PIXELS, lambda row: f"the image has over {_MOST_PIXELS:,} pixels.")
        sides, cutter = source.shapes[:, :2], PieceCutter(batch, source)
        operations, amounts = self.choose(batch, sides)
        columns = {
            "height": sides[:, 0],
            "width": sides[:, 1],
            "operation": operations,
            "amount": amounts,
            "matrix": warp_matrices(operations, amounts, sides),
            "fill": np.full((len(batch), 3), np.trunc(self.fill or 0.0)),
        }
        return Plan(source.shapes, cutter.pieces(**{name: part[cutter.samples] for name, part in columns.items()}))

    def cpu(self, params: Pieces, inputs: Sequence[Ragged], out: Ragged) -> None:
        table = params.placed(inputs[0], out)
        group = np.digitize(table["operation"], [Operation.POSTERIZE, Operation.SHEAR_X])
        # Each loop is compiled when it is first needed.
        if len(pieces := table[group == 0]):
            recolour(pieces, out.data, np.float32(255 if out.dtype == np.uint8 else 1), self.as_pillow)
        if len(pieces := table[group == 1]):
            change_levels(pieces)
        if len(pieces := table[group == 2]):
            warp(pieces, self.taps, self.as_pillow, self.fill is not None)

    def gpu(self, stream: Stream, params: Pieces, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        if not len(table := params.placed(inputs[0], out)):
            return
        kernel = Kernel.of(
            "torchvision/adjust/adjust.cu",
            "adjust_images",
            Piece=table.dtype,
            T=out.dtype,
            THREADS=_THREADS,
            GRAY_UNITS=GRAY_UNITS,
            **Operation.__members__,
        )
        options = self.taps, int(self.as_pillow), int(self.fill is not None)
        stream.launch(kernel, (len(table), 1), _THREADS, [stream.upload(table), *options])


def require_rgb(channels: np.ndarray) -> None:
    refuse_rows(
        np.abs(channels - 3) > 0,
        lambda row: f"the image has {channels[row]:.0f} channels, and needs 3. See fn.color_space_conversion.",
    )
