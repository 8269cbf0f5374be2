"""The operator, and its launch on a GPU."""

from collections.abc import Sequence

import numpy as np

from feedline.errors import ArgumentError
from feedline_server.graph.context import Batch, PerSample, refuse_rows
from feedline_server.graph.declaration import Arg, Input, KernelOperator, Output, Plan, operator
from feedline_server.graph.kernel import Kernel, Stream
from feedline_server.graph.ragged import DeviceRagged, Extents, Ragged, Spec
from feedline_server.ops.colour.debayer.on_cpu import BILINEAR, CORRELATED, EDGE_AWARE, GRAY, demosaic
from feedline_server.ops.common import borders
from feedline_server.ops.common.axes import require_type, shown
from feedline_server.ops.common.images import THREADS, WALK, channels_of, grid_over, image_columns, image_layout
from feedline_server.ops.common.pieces import PieceCutter, Pieces, check_arguments

_METHODS = {"bilinear_ocv": BILINEAR, "edgeaware_ocv": EDGE_AWARE, "gray_ocv": GRAY, "default_npp": CORRELATED}


@operator("debayer")
class Debayer(KernelOperator):
    """Make RGB images of the values of a sensor with a Bayer filter.

    An image that is 2 pixels high or wide is reflected at its edges, where OpenCV gives black.
    """

    mosaic = Input(
        "uint8 or uint16, with an even height and width. HW, or HWC with one channel, or one of these after F."
    )
    result = Output("HWC or FHWC, of the same type.")

    blue_position: PerSample = Arg(
        "int",
        "The y and x of blue in the 2x2 tile that starts at the second row and column, as in OpenCV's names: [0, 0] "
        "is BG, whose first pixel is red. It may differ between frames, if `per_frame` marks it.",
        required=True,
        many=True,
        per_sample=True,
        minimum=0,
        maximum=1,
    )
    algorithm: str | None = Arg(
        "str",
        '"bilinear_ocv" takes the mean of the nearest values of a colour, and "gray_ocv" makes one channel of those. '
        '"edgeaware_ocv" takes green along the axis on which green changes less, and "default_npp" along that on '
        'which the pixel\'s own colour does. Each runs on every worker. As in DALI, the default is "default_npp" if '
        'the graph puts the operator on the GPU, and otherwise "bilinear_ocv". "vng_ocv" is refused.',
        choices=[*_METHODS, "vng_ocv"],
    )

    follows_shapes = True

    def check(self) -> None:
        if self.algorithm == "vng_ocv":
            raise ArgumentError('the algorithm "vng_ocv" is not supported. Use "edgeaware_ocv".')

    @property
    def _method(self) -> int:
        return _METHODS[self.algorithm or ("default_npp" if self.node.device == "gpu" else "bilinear_ocv")]

    def infer(self, source: Spec) -> Spec:
        require_type(source.dtype, ["uint8", "uint16"])
        check_arguments([self.blue_position], source, 2)
        layout, shapes = self._result(source.layout, source.extents())
        return Spec.from_extents(source.dtype, shapes, layout)

    def plan(self, batch: Batch, source: Extents) -> Plan:
        layout, shapes = self._result(source.layout, source.shapes)
        cutter = PieceCutter(batch, source, [self.blue_position])
        columns, blue = image_columns(cutter, source, layout), cutter.columns(self.blue_position, 2).astype(np.int64)
        return Plan(shapes, cutter.pieces(cutter.share(shapes.prod(axis=1)), **columns, blue=blue))

    def cpu(self, params: Pieces, inputs: Sequence[Ragged], out: Ragged) -> None:
        demosaic(params.placed(inputs[0], out), self._method, np.empty(0, out.dtype))

    def gpu(self, stream: Stream, params: Pieces, inputs: Sequence[DeviceRagged], out: DeviceRagged) -> None:
        if not len(table := params.placed(inputs[0], out)):
            return
        constants = {"EDGE_AWARE": EDGE_AWARE, "GRAY": GRAY, "CORRELATED": CORRELATED, **WALK, **borders.KERNEL_NAMES}
        kernel = Kernel.of("colour/debayer/debayer.cu", "debayer", Piece=table.dtype, Element=out.dtype, **constants)
        stream.launch(kernel, grid_over(table, table["width"]), THREADS, [stream.upload(table), self._method])

    def _result(self, given: str, shapes: np.ndarray) -> tuple[str, np.ndarray]:
        """Its layout and shapes."""
        layout = image_layout(given, shapes.shape[1], ["HW", "HWC", "FHW", "FHWC"])
        channels, kept = channels_of(shapes, layout), shapes[:, : layout.index("W") + 1]
        refuse_rows(
            np.abs(channels - 1) > 0,
            lambda row: f"needs 1 channel, and the image has {channels[row]:.0f}. Frames need the layout FHW.",
        )
        sides = kept[:, -2:]
        refuse_rows(sides % 2 == 1, lambda row: f"the height and the width must be even, not {shown(sides[row])}.")
        return layout.removesuffix("C") + "C", np.insert(kept, kept.shape[1], 1 if self._method == GRAY else 3, axis=1)


@operator("experimental.debayer")
class ExperimentalDebayer(Debayer):
    """Another name for `debayer`."""
