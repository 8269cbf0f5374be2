"""Multiplies each pixel by a matrix and adds an offset, in float32. matrix.cu adds the terms in the same order."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import KernelOperator, Plan
from feedline_server.graph.kernel import Kernel, Stream, grid_for
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec
from feedline_server.native.floats import SINGLE, converter, move
from feedline_server.native.primitives import native
from feedline_server.native.vectors import Memory, Value, interleaved, steps, vectorised
from feedline_server.ops.common.axes import require_type
from feedline_server.ops.common.groups import THREADS, group_width
from feedline_server.ops.common.pieces import PieceCutter, Pieces, check_arguments

_LANES = 8
# Elements at a time on the CPU. Their floats, before and after, take 24 KiB.
_RUN = 3072
_GROUPS_A_THREAD = 2


class ColourMatrix(KernelOperator):
    """A subclass gives `matrices`."""

    follows_shapes = True

    input_types: ClassVar[Sequence[str]] = ("uint8", "int16", "int32", "float16", "float32")
    dtype: np.dtype | None = None
    # Of the input and of the result. None treats every element alike, whatever the layout.
    channels: tuple[int, int] | None = (3, 3)

    def matrices(self, cutter: PieceCutter, source: np.dtype, target: np.dtype) -> np.ndarray:
        """For each piece, or for all: a row for each channel of the result, with the offset in the last column."""
        raise NotImplementedError

    def infer(self, source: Spec) -> Spec:
        require_type(source.dtype, self.input_types)
        if self.dtype is not None:
            require_type(self.dtype, self.input_types, "'dtype'")
        layout = source.layout or {3: "HWC", 4: "FHWC", 5: "FDHWC"}.get(source.ndim, "")
        check_arguments(self._arguments, Spec(source.dtype, source.shape, layout))
        if self.channels and not layout.endswith("C"):
            found = f"the layout {layout!r}" if layout else f"{source.ndim} axes and no layout"
            raise ArgumentError(f"the input has {found}, but its channels must come last, as in HWC. See fn.transpose.")
        return Spec.from_extents(self.dtype or source.dtype, self._result_shapes(source.extents()), layout)

    def plan(self, batch: Batch, source: Extents) -> Plan:
        shapes, (before, after) = self._result_shapes(source.shapes), self.channels or (1, 1)
        cutter = PieceCutter(batch, source, self._arguments)
        # With room for the largest, so that one compiled loop serves all.
        matrices = np.zeros((len(cutter.samples), 12), np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            own = self.matrices(cutter, source.dtype, source.dtype if self.dtype is None else self.dtype)
            matrices[:, : after * (before + 1)] = own.reshape(-1, after * (before + 1))
        pixels = cutter.counts // before
        return Plan(shapes, cutter.pieces(pixels * after, pixels=pixels, matrix=matrices))

    def cpu(self, params: Pieces, inputs: Sequence[Ragged], out: Ragged) -> None:
        (source,) = inputs
        loops = converter(source.dtype, SINGLE), converter(SINGLE, out.dtype)
        sizes = source.dtype.itemsize, out.dtype.itemsize
        transform_pixels(params.placed(source, out), *(self.channels or (1, 1)), *loops, *sizes)

    def gpu(self, stream: Stream, params: Pieces, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        (source,) = inputs
        if not len(table := params.placed(source, out)):
            return
        (before, after), width = self.channels or (1, 1), group_width([source.dtype, out.dtype])
        types = {"Piece": table.dtype, "In": source.dtype, "Out": out.dtype}
        sizes = {"BEFORE": before, "AFTER": after, "WIDTH": width, "THREADS": THREADS}
        kernel = Kernel.of("colour/matrix.cu", "colour_matrix", **types, **sizes)
        jobs = -(-table["pixels"] // (THREADS * width * _GROUPS_A_THREAD))
        stream.launch(kernel, grid_for(jobs), THREADS, [stream.upload(table)])

    @property
    def _arguments(self) -> list[PerSample]:
        return [getattr(self, name) for name in self.node.refs]

    def _result_shapes(self, shapes: np.ndarray) -> np.ndarray:
        if self.channels is None:
            return shapes
        (before, after), found = self.channels, shapes[:, -1]
        refuse_rows(
            np.abs(found - before) > 0,
            lambda row: f"the image has {found[row]:.0f} channels, and needs {before}. See fn.color_space_conversion.",
        )
        result = shapes.copy()
        result[:, -1] = after
        return result


def _multiplier(before: int, after: int) -> Any:
    def multiply(results: Memory, values: Memory, matrix: Memory, pixels: Value) -> None:
        """Goes on to a whole number of vectors."""
        rows = [[matrix.load(row * (before + 1) + column) for column in range(before + 1)] for row in range(after)]
        for first in steps(pixels, _LANES):
            mixed = values.load(first * before, _LANES * before)
            channels = [mixed.pick(range(channel, mixed.lanes, before)) for channel in range(before)]
            totals = []
            for *weights, offset in rows:
                products = [channel * weight for channel, weight in zip(channels, weights, strict=True)]
                totals.append(sum(products[1:], products[0]) + offset)
            results.store(first * after, interleaved(totals))

    return vectorised(multiply)


_ONE_TO_ONE, _ONE_TO_THREE = _multiplier(1, 1), _multiplier(1, 3)
_THREE_TO_ONE, _THREE_TO_THREE = _multiplier(3, 1), _multiplier(3, 3)


@native
def transform_pixels(
    pieces: np.ndarray, before: int, after: int, read: int, write: int, size: int, result_size: int
) -> None:
    values, results = np.zeros(_RUN, np.float32), np.zeros(_RUN, np.float32)
    matrix, ends = np.zeros(12, np.float32), np.empty(2, np.int64)
    run = _RUN // max(before, after)
    for piece in pieces:
        for i in range(len(matrix)):
            matrix[i] = piece.matrix[i]
        for first in range(0, piece.pixels, run):
            count = min(run, piece.pixels - first)
            move(read, ends, np.int64(values.ctypes.data), piece.source + first * before * size, count * before)
            if before == 1 and after == 1:
                _ONE_TO_ONE(results, values, matrix, count)
            elif before == 1:
                _ONE_TO_THREE(results, values, matrix, count)
            elif after == 1:
                _THREE_TO_ONE(results, values, matrix, count)
            else:
                _THREE_TO_THREE(results, values, matrix, count)
            move(write, ends, piece.target + first * after * result_size, np.int64(results.ctypes.data), count * after)
