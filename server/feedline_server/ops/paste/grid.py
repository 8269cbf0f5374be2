"""grid_mask

A pixel's place within its tile, along each of the grid's axes, is a *phase*: a 64-bit integer that wraps round once a
tile. So the CPU and the GPU mask the very same pixels.
"""

from collections.abc import Sequence

import numpy as np

from feedline_server.graph.context import Batch, PerSample
from feedline_server.graph.declaration import Arg, Input, KernelOperator, Output, Plan, operator
from feedline_server.graph.kernel import Kernel, Stream
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec
from feedline_server.native.primitives import copy_bytes, native
from feedline_server.ops.common.groups import THREADS, by_groups, group_width
from feedline_server.ops.common.pieces import Pieces
from feedline_server.ops.paste.planes import as_planes, clear_bytes, height_axis

# In tiles. It puts a pixel that lies on an edge beyond that edge, however the arguments were rounded.
_NUDGE = 2.0**-23


@operator("grid_mask")
class GridMask(KernelOperator):
    """Set a grid of squares to 0, as GridMask does. Each square is at the top left of its tile."""

    data = Input("Images, videos or volumes, of any type. Without a layout, the first two axes are H and W.")
    result = Output("The masked samples.")

    tile: PerSample = Arg("int", "The side of a tile, in pixels.", 100, per_sample=True, minimum=1)
    ratio: PerSample = Arg("float", "The side of a square over that of a tile.", 0.5, per_sample=True)
    angle: PerSample = Arg("float", "Turns the grid about the top left pixel, in radians.", 0.0, per_sample=True)
    shift_x: PerSample = Arg("float", "Moves the grid along its own x axis, in pixels.", 0.0, per_sample=True)
    shift_y: PerSample = Arg("float", "Moves the grid along its own y axis, in pixels.", 0.0, per_sample=True)

    follows_shapes = True

    def infer(self, source: Spec) -> Spec:
        _axis(source.layout, source.ndim)
        return source

    def plan(self, batch: Batch, source: Extents) -> Plan:
        shapes, angle, tile = source.shapes, self.angle.values(batch), np.trunc(self.tile.values(batch))
        cos, sin = np.cos(angle), np.sin(angle)
        # For each axis of the grid: the phase of the first pixel, and its steps along a row and down a column.
        tiles = np.array([[-self.shift_x.values(batch), cos, -sin], [-self.shift_y.values(batch), sin, cos]]) / tile
        tiles[:, 0] += _NUDGE
        phases = (np.fmod(tiles.transpose(2, 0, 1), 1) * 2.0**62).astype(np.int64) << 2
        limits = np.rint(self.ratio.values(batch).clip(0, 1) * 2.0**32).astype(np.int64)
        planes = as_planes(shapes, _axis(source.layout, shapes.shape[1]))
        return Plan(shapes, Pieces.of_samples(count=source.counts, extents=planes, phases=phases, limit=limits))

    def cpu(self, params: Pieces, inputs: Sequence[Ragged], out: Ragged) -> None:
        _mask(params.placed(inputs[0], out), out.dtype.itemsize)

    def gpu(self, stream: Stream, params: Pieces, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        samples = params.placed(inputs[0], out)
        element = np.dtype(f"u{out.dtype.itemsize}")
        kernel = Kernel.of("paste/grid.cu", "grid_mask", Sample=samples.dtype, T=element)
        stream.launch(*by_groups(kernel, group_width([element]), out.counts), THREADS, [stream.upload(samples)])


def _axis(layout: str, ndim: int) -> int:
    return height_axis(layout, ndim) if layout or ndim < 2 else 0


@native
def _mask(samples: np.ndarray, size: int) -> None:
    for sample in samples:
        target, source, (planes, height, width, depth) = sample.target, sample.source, sample.extents
        pixel, limit, half = depth * size, np.uint64(sample.limit), np.uint64(32)
        # Unsigned, since only then may they wrap round.
        across_step, down_step = np.uint64(sample.phases[0, 1]), np.uint64(sample.phases[1, 1])
        for line in range(planes * height if width * pixel else 0):
            y = np.uint64(line % height)
            across = np.uint64(sample.phases[0, 0]) + y * np.uint64(sample.phases[0, 2])
            down = np.uint64(sample.phases[1, 0]) + y * np.uint64(sample.phases[1, 2])
            copy_bytes(target, source, width * pixel)
            x = 0
            while x < width:
                start = x
                while x < width and max(across, down) >> half < limit:
                    x, across, down = x + 1, across + across_step, down + down_step
                clear_bytes(target + start * pixel, (x - start) * pixel)
                while x < width and max(across, down) >> half >= limit:
                    x, across, down = x + 1, across + across_step, down + down_step
            target, source = target + width * pixel, source + width * pixel
